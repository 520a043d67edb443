package rsocket

import (
	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// Each direction uses up to so many segments in turn. It is also the number of slots
	// in this side's table.
	segments = 4

	peerWrites = rxe.AccessLocalWrite | rxe.AccessRemoteWrite
)

// segment is a registered buffer. The zero value has no bytes.
type segment struct {
	buf []byte
	mr  *rxe.MR
}

// resize replaces the bytes of a segment that the device has no use for. The new ones are
// zero, as a peer can have bytes read that it never wrote. A failure changes nothing.
func (s *segment) resize(conn *cm.Conn, size int, access rxe.Access) (err error) {
	buf := make([]byte, size)
	if s.mr == nil {
		s.mr, err = conn.RegisterMR(buf, access)
	} else {
		err = s.mr.Reregister(rxe.MRChange{Buf: buf})
	}
	if err == nil {
		s.buf = buf
	}
	return err
}

func (s *segment) offer() offer { return offer{s.mr.Remote(0), uint32(len(s.buf))} }
