// Package layers decodes and builds RoCEv2 packets with
// github.com/google/gopacket. It is for tools; package roce is faster.
//
// A packet is a [RoCE] layer on UDP, followed by a [CM] layer if it carries a
// connection manager message, or else by a payload. Call [Register] once to make
// gopacket go on from UDP by itself.
package layers

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// The layer types. Their numbers are RoCEv2's UDP port and the one after.
var (
	LayerTypeRoCE = gopacket.RegisterLayerType(roce.Port,
		gopacket.LayerTypeMetadata{Name: "RoCE", Decoder: gopacket.DecodeFunc(decodeRoCE)})
	LayerTypeCM = gopacket.RegisterLayerType(roce.Port+1,
		gopacket.LayerTypeMetadata{Name: "CM", Decoder: gopacket.DecodeFunc(decodeCM)})
)

var (
	// ErrICRC means that a packet's invariant CRC is wrong.
	ErrICRC = errors.New("bad ICRC")
	// ErrNoHeaders means that the ICRC was needed before [RoCE.SetHeadersForICRC].
	ErrNoHeaders = errors.New("the ICRC covers the IP and UDP headers: call SetHeadersForICRC first")
)

// Register makes gopacket decode UDP datagrams to port 4791 as [RoCE]. It changes
// a table of the whole process, so call it before any goroutine decodes packets.
func Register() { layers.RegisterUDPPortLayerType(roce.Port, LayerTypeRoCE) }

// RoCE is the base transport header, its extension headers and the ICRC.
// Its payload is the packet's data without padding.
//
// The zero value is ready to decode into or to fill in. A decoded layer points into
// the caller's bytes. Decoding and serializing both change it, so neither may run
// concurrently with another use.
type RoCE struct {
	// Packet holds the header fields. Its Payload is set by decoding; serializing
	// ignores it and takes the layers that follow.
	roce.Packet
	// ICRC is the invariant CRC as [roce.ICRC] returns it.
	ICRC uint32

	transport []byte
	network   gopacket.NetworkLayer
	udp       *layers.UDP
}

var (
	_ gopacket.DecodingLayer     = (*RoCE)(nil)
	_ gopacket.SerializableLayer = (*RoCE)(nil)
)

// LayerType returns [LayerTypeRoCE].
func (r *RoCE) LayerType() gopacket.LayerType { return LayerTypeRoCE }

// CanDecode returns [LayerTypeRoCE].
func (r *RoCE) CanDecode() gopacket.LayerClass { return LayerTypeRoCE }

// LayerContents returns the transport headers that were decoded.
func (r *RoCE) LayerContents() []byte {
	return r.transport[:min(r.Opcode.HeaderLen(), len(r.transport))]
}

// LayerPayload returns the data that was decoded.
func (r *RoCE) LayerPayload() []byte { return r.Payload }

// NextLayerType returns [LayerTypeCM] for a connection manager message and
// gopacket.LayerTypePayload for anything else.
func (r *RoCE) NextLayerType() gopacket.LayerType {
	if r.Opcode.Service() == roce.ServiceUD && r.DestQP == roce.GSIQPN {
		if _, err := mad.Peek(r.Payload); err == nil {
			return LayerTypeCM
		}
	}
	return gopacket.LayerTypePayload
}

// DecodeFromBytes decodes a UDP payload, which it keeps. It does not check the ICRC.
func (r *RoCE) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	r.transport, r.ICRC = nil, 0
	if err := r.Parse(data); err != nil {
		if errors.Is(err, roce.ErrTruncated) {
			df.SetTruncated()
		}
		return err
	}
	r.transport, r.ICRC = data, binary.LittleEndian.Uint32(data[len(data)-roce.ICRCLen:])
	return nil
}

// SetHeadersForICRC names the *layers.IPv4 or *layers.IPv6 and the UDP layer that
// carry the packet. They are read whenever the ICRC is computed.
// gopacket.NewPacket sets them by itself.
func (r *RoCE) SetHeadersForICRC(network gopacket.NetworkLayer, udp *layers.UDP) {
	r.network, r.udp = network, udp
}

// VerifyICRC checks the bytes that were last decoded. It returns [ErrICRC] if
// they are corrupt, and [roce.ErrTruncated] if the capture cut them short.
func (r *RoCE) VerifyICRC() error {
	h, err := r.header()
	switch {
	case err != nil:
		return err
	case r.transport == nil || int(r.udp.Length) > len(r.udp.Contents)+len(r.transport):
		return roce.ErrTruncated
	case !roce.Verify(&h, r.transport):
		return ErrICRC
	}
	return nil
}

// SerializeTo puts the headers before what is in b, and the padding and the ICRC
// after it. With opts.ComputeChecksums it sets ICRC first, which needs
// [RoCE.SetHeadersForICRC].
func (r *RoCE) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	n := len(b.Bytes())
	trailer, err := b.AppendBytes(roce.PadLen(n) + roce.ICRCLen)
	if err != nil {
		return err
	}
	clear(trailer)
	headers, err := b.PrependBytes(r.Opcode.HeaderLen())
	if err != nil {
		return err
	}
	r.AppendHeaders(headers[:0], n)
	transport := b.Bytes()
	if opts.ComputeChecksums {
		h, err := r.header()
		if err != nil {
			return err
		}
		r.ICRC = roce.ICRC(&h, transport)
	}
	binary.LittleEndian.PutUint32(transport[len(transport)-roce.ICRCLen:], r.ICRC)
	return nil
}

// header returns the fields of the outer layers that the ICRC covers.
func (r *RoCE) header() (roce.Header, error) {
	if r.network == nil || r.udp == nil {
		return roce.Header{}, ErrNoHeaders
	}
	h := roce.Header{SrcPort: uint16(r.udp.SrcPort)}
	switch ip := r.network.(type) {
	case *layers.IPv4:
		if len(ip.Options) > 0 {
			return h, roce.ErrIPOptions
		}
		h.ID, h.IPFlags = ip.Id, uint8(ip.Flags)
		h.Src, _ = netip.AddrFromSlice(ip.SrcIP.To4())
		h.Dst, _ = netip.AddrFromSlice(ip.DstIP.To4())
	case *layers.IPv6:
		h.Src, _ = netip.AddrFromSlice(ip.SrcIP.To16())
		h.Dst, _ = netip.AddrFromSlice(ip.DstIP.To16())
	}
	if !h.Src.IsValid() || !h.Dst.IsValid() {
		return h, fmt.Errorf("the %v layer has no IP addresses for the ICRC", r.network.LayerType())
	}
	return h, nil
}

func decodeRoCE(data []byte, b gopacket.PacketBuilder) error {
	r := &RoCE{}
	if p, ok := b.(gopacket.Packet); ok {
		r.network, r.udp = outerLayers(p)
	}
	if r.udp != nil && r.udp.DstPort != roce.Port { // gopacket also matches the source port
		return gopacket.LayerTypePayload.Decode(data, b)
	}
	if err := r.DecodeFromBytes(data, b); err != nil {
		return err
	}
	b.AddLayer(r)
	return b.NextDecoder(r.NextLayerType())
}

// outerLayers returns the last IP and UDP layers so far, which in a tunnel are
// not the packet's network and transport layers.
func outerLayers(p gopacket.Packet) (network gopacket.NetworkLayer, udp *layers.UDP) {
	for _, l := range p.Layers() {
		switch l := l.(type) {
		case *layers.UDP:
			udp = l
		case gopacket.NetworkLayer:
			network = l
		}
	}
	return network, udp
}
