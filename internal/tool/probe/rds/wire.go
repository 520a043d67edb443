package rds

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/gorxe/gorxe/internal/checksum"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

var be = binary.BigEndian

const (
	headerSize      = 48
	fragmentSize    = 4096
	flagAckRequired = 2
)

// errRefused is every refusal: the peer gives the same reason for all.
var errRefused = errors.New("RDS connection rejected: the peer is connecting to this address itself, or does not speak version 3.1")

type version struct{ major, minor byte }

// oldVersion is what Linux proposes, and every release accepts.
var oldVersion = version{3, 1}

// encodeHello returns the private data of a request or an acceptance. It grants no
// credits, which turns flow control off.
func encodeHello(from, to netip.Addr, v version) []byte {
	const minorVersions = 0x03
	b := append(from.AsSlice(), to.AsSlice()...)
	return append(b, []byte{v.major, v.minor, 0, minorVersions, 23: 0}...)
}

func parseHello(b []byte, ipv6 bool) (version, error) {
	at := 2 * 4
	if ipv6 {
		at = 2 * 16
	}
	if len(b) >= at+2 {
		if v := (version{b[at], b[at+1]}); v == oldVersion || v.major == 4 {
			return version{v.major, min(v.minor, 1)}, nil
		}
	}
	return version{}, ulp.Malformed("the peer names neither RDS 3.1 nor 4; check that the port is RDS's")
}

type header struct {
	sequence, ack    uint64
	length           uint32
	srcPort, dstPort uint16
	flags            byte
}

func (h header) encode() []byte {
	b := make([]byte, headerSize)
	be.PutUint64(b, h.sequence)
	be.PutUint64(b[8:], h.ack)
	be.PutUint32(b[16:], h.length)
	be.PutUint16(b[20:], h.srcPort)
	be.PutUint16(b[22:], h.dstPort)
	b[24] = h.flags
	be.PutUint16(b[30:], checksum.Of(b))
	return b
}

func parseHeader(b []byte) (header, error) {
	if len(b) < headerSize {
		return header{}, ulp.Malformed("an RDS message has only %d bytes", len(b))
	}
	if be.Uint16(b[30:]) != 0 && checksum.Of(b[:headerSize]) != 0 {
		return header{}, ulp.Malformed("an RDS header has a bad checksum")
	}
	return header{be.Uint64(b), be.Uint64(b[8:]), be.Uint32(b[16:]), be.Uint16(b[20:]), be.Uint16(b[22:]), b[24]}, nil
}
