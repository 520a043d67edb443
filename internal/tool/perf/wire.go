package perf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/gorxe/gorxe/rxe"
)

// A run is agreed in the private data of its connections, all big-endian:
//
//	request     "gorxeperf1", session (8), size (4), QPs (4), index in Ops (1), round trips (1):
//	            0 for none, 1 with signalled echoes, 2 with unsignalled ones
//	acceptance  "gorxeperf1", the address (8) and key (4) of the server's buffer
//	rejection   the reason as text
const (
	magic         = "gorxeperf1"
	requestLen    = len(magic) + 18
	acceptanceLen = len(magic) + 12
)

var be = binary.BigEndian

// request is what each connection of a run tells the server.
type request struct {
	Session uint64
	Op      Op
	Size    int
	QPs     int
	// RoundTrips gives each QP its own part of the buffer, and has SENDs echoed.
	RoundTrips bool
	// Unsignalled asks for echoes without completions, where they are short enough to be inline.
	Unsignalled bool
}

// memory returns the size of the buffer at each end: two messages for each QP
// that makes round trips, and otherwise one that they all share.
func (r request) memory() int {
	if r.RoundTrips {
		return 2 * r.QPs * r.Size
	}
	return r.Size
}

func (r request) encode() []byte {
	b := be.AppendUint32(be.AppendUint32(be.AppendUint64([]byte(magic), r.Session), uint32(r.Size)), uint32(r.QPs))
	b = append(b, byte(slices.Index(Ops, r.Op)), 0)
	if r.Unsignalled {
		b[len(b)-1] = 2
	} else if r.RoundTrips {
		b[len(b)-1] = 1
	}
	return b
}

func parseRequest(b []byte) (request, error) {
	if len(b) < requestLen || !bytes.HasPrefix(b, []byte(magic)) || int(b[requestLen-2]) >= len(Ops) {
		return request{}, errors.New("this port serves gorxe perf")
	}
	b = b[len(magic):]
	r := request{Session: be.Uint64(b), Size: int(be.Uint32(b[8:])), QPs: int(be.Uint32(b[12:])), Op: Ops[b[16]], RoundTrips: b[17] != 0, Unsignalled: b[17] == 2}
	return r, r.check()
}

func encodeAcceptance(buffer rxe.Remote) []byte {
	return be.AppendUint32(be.AppendUint64([]byte(magic), buffer.Addr), buffer.RKey)
}

func parseAcceptance(b []byte) (rxe.Remote, bool) {
	if len(b) < acceptanceLen || !bytes.HasPrefix(b, []byte(magic)) {
		return rxe.Remote{}, false
	}
	b = b[len(magic):]
	return rxe.Remote{Addr: be.Uint64(b), RKey: be.Uint32(b[8:])}, true
}
