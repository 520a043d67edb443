// Package remote carries a [uverbs.Backend] over a Unix stream socket, so that
// the programs of several supervisors can share a daemon's devices.
//
// The daemon trusts nothing that it reads: a request is a fixed header and two
// bounded strings of bytes, with at most one descriptor. Replies and notices go
// the other way as one ordered gob stream.
package remote

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// version changes whenever the messages, or the types of package uverbs in them, do.
const version = 1

const (
	headerSize = 24
	maxValue   = 64
)

// message is what the daemon sends: first a greeting, then notices and replies.
type message struct {
	Version int    // of a greeting
	Refusal string // of a greeting
	Notice  *uverbs.Notice
	Reply   *uverbs.Reply
	Serial  uint32 // of the request that Reply answers
}

var le = binary.LittleEndian

func appendRequest(b []byte, serial uint32, r *uverbs.Request) []byte {
	action := uint32(r.Action)
	if r.Writable {
		action |= 1 << 8
	}
	for _, word := range [...]uint32{serial, action, uint32(r.File), r.Device, uint32(r.Ref)} {
		b = le.AppendUint32(b, word)
	}
	b = le.AppendUint16(b, uint16(len(r.Command)))
	b = le.AppendUint16(b, uint16(len(r.Value)))
	return append(append(b, r.Command...), r.Value...)
}

// parseHeader returns a request whose Command and Value have the announced
// lengths and, in that order, make up body.
func parseHeader(h *[headerSize]byte) (serial uint32, r uverbs.Request, body []byte, err error) {
	command, value := int(le.Uint16(h[20:])), int(le.Uint16(h[22:]))
	if command > abi.MaxCommand || value > maxValue {
		return 0, r, nil, fmt.Errorf("a request of %d and %d bytes is too long", command, value)
	}
	body = make([]byte, command+value)
	return le.Uint32(h[:]), uverbs.Request{
		Action: uverbs.Action(h[4]), Writable: h[5] != 0, File: uverbs.File(le.Uint32(h[8:])), Device: le.Uint32(h[12:]),
		Ref: uverbs.File(le.Uint32(h[16:])), Command: body[:command], Value: body[command:],
	}, body, nil
}

// readRequest reads no byte of the next request, which would lose its descriptor.
func readRequest(conn *net.UnixConn) (uint32, uverbs.Request, error) {
	var header [headerSize]byte
	n, descriptor, err := readWithDescriptor(conn, header[:])
	if err == nil {
		_, err = io.ReadFull(conn, header[n:])
	}
	var serial uint32
	var r uverbs.Request
	var body []byte
	if err == nil {
		serial, r, body, err = parseHeader(&header)
	}
	if err == nil {
		_, err = io.ReadFull(conn, body)
	}
	if err != nil && descriptor != nil {
		err = errors.Join(err, descriptor.Close())
	}
	r.Descriptor = descriptor
	return serial, r, err
}
