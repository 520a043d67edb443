// Package ping is both ends of rping's exchange, which uses SEND, READ and WRITE
// on one RC connection:
//
//	client                          server
//	SEND where the data is    ->
//	                          <-    READ it
//	                          <-    SEND go ahead
//	SEND where to put it      ->
//	                          <-    WRITE it there
//	                          <-    SEND go ahead
package ping

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// DefaultPort is rping's.
	DefaultPort = 7174
	// maxSize is the most data in one ping: just above rping's own limit.
	maxSize = 64 << 10

	// Every SEND has this length: an address, a key and a size, big-endian.
	messageLen = 16
	// Only one message is ever under way; spare receives cost nothing.
	receives = 4
	// Sends that wait only for their acknowledgement take room too.
	sendDepth = 64
)

// advert is a message that says where a buffer is. A go-ahead is all zeros.
type advert struct {
	rxe.Remote
	size uint32
}

func (a advert) marshal() []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, messageLen), a.Addr)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, a.RKey), a.size)
}

func parseAdvert(b []byte) (advert, error) {
	if len(b) != messageLen {
		return advert{}, fmt.Errorf("the peer does not speak rping's protocol: its message has %d bytes, not %d", len(b), messageLen)
	}
	be := binary.BigEndian
	return advert{rxe.Remote{Addr: be.Uint64(b), RKey: be.Uint32(b[8:])}, be.Uint32(b[12:])}, nil
}

// connConfig is either side's terms.
func connConfig() cm.ConnConfig {
	return cm.ConnConfig{QP: rxe.QPConfig{SendDepth: sendDepth, RecvDepth: receives}, Setup: postReceives}
}

// postReceives has the connection's first MR take the messages.
func postReceives(c *cm.Conn) error {
	mr, err := c.RegisterMR(make([]byte, receives*messageLen), rxe.AccessLocalWrite)
	for slot := 0; slot < receives && err == nil; slot++ {
		err = channel{conn: c, inbox: mr}.postRecv(slot)
	}
	return err
}

// channel is a connection that was made with connConfig.
type channel struct {
	conn  *cm.Conn
	inbox *rxe.MR
}

func newChannel(c *cm.Conn) channel { return channel{c, c.MRs()[0]} }

func (c channel) postRecv(slot int) error {
	return c.conn.QP().PostRecv(rxe.RecvWR{ID: uint64(slot), SGL: []rxe.SGE{c.inbox.SGE(slot*messageLen, messageLen)}})
}

// send returns without waiting. A failure shows in the next wait.
func (c channel) send(a advert) error {
	return c.conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Flags: rxe.SendUnsignaled, Inline: a.marshal()})
}

// receive waits for the next message.
func (c channel) receive(ctx context.Context) (advert, error) {
	wc, err := c.wait(ctx, rxe.WCRecv)
	if err != nil {
		return advert{}, err
	}
	message := make([]byte, wc.ByteLen)
	if _, err := c.inbox.ReadAt(message, int64(wc.ID)*messageLen); err != nil {
		return advert{}, err
	}
	if err := c.postRecv(int(wc.ID)); err != nil {
		return advert{}, err
	}
	return parseAdvert(message)
}

// wait waits for the next completion, which must be of that kind.
func (c channel) wait(ctx context.Context, op rxe.WCOp) (rxe.WC, error) {
	var wcs [1]rxe.WC
	if _, err := c.conn.CQ().Wait(ctx, wcs[:]); err != nil {
		return rxe.WC{}, err
	}
	switch wc := wcs[0]; {
	case wc.Status == rxe.StatusFlushed && c.conn.Err() != nil:
		return wc, c.conn.Err()
	case wc.Err == nil && wc.Op != op:
		return wc, errors.New("the peer does not speak rping's protocol: it sent a message out of turn")
	default:
		return wc, wc.Err
	}
}
