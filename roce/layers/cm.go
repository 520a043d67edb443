package layers

import (
	"errors"

	"github.com/google/gopacket"

	"github.com/gorxe/gorxe/roce/mad"
)

// CM is a management datagram of the connection manager. It is the last layer
// of its packet.
//
// The zero value is ready to decode into, and needs a Message to be serialized. Only
// LayerContents points into the caller's bytes. Decoding may not run concurrently
// with another use.
type CM struct {
	mad.MAD

	contents []byte
}

var (
	_ gopacket.DecodingLayer     = (*CM)(nil)
	_ gopacket.SerializableLayer = (*CM)(nil)
)

// LayerType returns [LayerTypeCM].
func (c *CM) LayerType() gopacket.LayerType { return LayerTypeCM }

// CanDecode returns [LayerTypeCM].
func (c *CM) CanDecode() gopacket.LayerClass { return LayerTypeCM }

// LayerContents returns the datagram that was decoded.
func (c *CM) LayerContents() []byte { return c.contents }

// LayerPayload returns nil: private data is part of the message.
func (c *CM) LayerPayload() []byte { return nil }

// NextLayerType returns gopacket.LayerTypeZero.
func (c *CM) NextLayerType() gopacket.LayerType { return gopacket.LayerTypeZero }

// DecodeFromBytes decodes the payload of a [RoCE] layer, which it keeps.
func (c *CM) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) (err error) {
	if len(data) < mad.Size {
		df.SetTruncated()
	}
	c.contents = data
	c.MAD, err = mad.Parse(data)
	return err
}

// SerializeTo puts the datagram before what is in b.
func (c *CM) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	if c.Message == nil {
		return errors.New("the CM layer has no Message")
	}
	room, err := b.PrependBytes(mad.Size)
	if err == nil {
		copy(room, c.Append(nil))
	}
	return err
}

func decodeCM(data []byte, b gopacket.PacketBuilder) error {
	c := &CM{}
	if err := c.DecodeFromBytes(data, b); err != nil {
		return err
	}
	b.AddLayer(c)
	return nil
}
