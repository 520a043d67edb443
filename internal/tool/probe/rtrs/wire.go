package rtrs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

var le = binary.LittleEndian

// RTRS.
const (
	magic       = 0x1bbd
	version     = 0x0200
	connections = 2
	nameSize    = 255

	typeInfoResponse = 1
	typeWrite        = 2
	typeRead         = 3
	typeNewKey       = 4

	descriptorSize = 16
	maxInfoSize    = 8 + math.MaxUint16*descriptorSize
	newKeySize     = 8

	// The type of immediate data is in its top bits.
	immShift        = 28
	immResponse     = 1
	immResponseInv  = 2
	immHeartbeat    = 8
	immHeartbeatAck = 9
)

// RNBD.
const (
	rnbdVersion = 2

	msgSessionInfo     = 0
	msgSessionResponse = 1
	msgOpen            = 2
	msgOpenResponse    = 3
	msgIO              = 4
	msgClose           = 5

	sessionInfoSize  = 36
	openResponseSize = 56
	sectorSize       = 512
)

// errno is one of the server's, which are Linux's on every client.
type errno uint32

func (e errno) Error() string {
	return fmt.Sprintf("%s (errno %d)", cmp.Or(map[errno]string{
		1: "not permitted", 2: "no such device on the server", 5: "I/O error", 6: "no such device on the server",
		12: "the server is out of memory", 13: "access denied", 15: "not a block device", 16: "busy",
		17: "already in use", 19: "no such device on the server", 20: "not a directory", 22: "invalid argument",
		104: "the server refuses the session",
	}[e], "unknown error"), uint32(e))
}

// encodeConnect takes the UUIDs of the path and of the session.
func encodeConnect(index uint16, uuids []byte) []byte {
	b := make([]byte, 56)
	le.PutUint16(b[2:], magic)
	le.PutUint16(b[4:], version)
	le.PutUint16(b[6:], index)
	le.PutUint16(b[8:], connections)
	copy(b[12:], uuids)
	if index == 0 {
		b[44] = 1 // make the session
	}
	return b
}

func refusal(b []byte) error {
	if len(b) < 6 || le.Uint16(b) != magic {
		return errors.New("RTRS connection rejected with no reason; check that the port is an RNBD server's")
	}
	return fmt.Errorf("RTRS connection rejected: %w", errno(-le.Uint16(b[4:])))
}

type limits struct{ depth, maxIO int }

func parseAccept(b []byte) (limits, error) {
	switch {
	case len(b) < 20 || le.Uint16(b) != magic:
		return limits{}, ulp.Malformed("the connection was accepted without RTRS's magic number; check that the port is an RNBD server's")
	case b[3] != version>>8:
		return limits{}, fmt.Errorf("the server speaks RTRS %d.%d, and the probe only %d", b[3], b[2], version>>8)
	case le.Uint16(b[4:]) != 0:
		return limits{}, refusal(b)
	}
	return limits{int(le.Uint16(b[6:])), int(min(le.Uint32(b[8:]), math.MaxInt32))}, nil
}

func encodeInfoRequest(name string) []byte {
	b := make([]byte, 272)
	copy(b[2:], name)
	return b
}

// parseInfo returns the server's first buffer.
func parseInfo(b []byte) (rxe.Remote, error) {
	if len(b) < 8 || le.Uint16(b) != typeInfoResponse {
		return rxe.Remote{}, ulp.Malformed("a message of %d bytes is not an RTRS info response", len(b))
	}
	if n := int(le.Uint16(b[2:])); n == 0 || len(b) < 8+n*descriptorSize {
		return rxe.Remote{}, ulp.Malformed("the RTRS info response has %d bytes for %d buffers", len(b), n)
	}
	return rxe.Remote{Addr: le.Uint64(b[8:]), RKey: le.Uint32(b[16:])}, nil
}

// encodeRequest wraps an RNBD message. The types are RTRS's: a "write" is any
// request with no data to come back.
func encodeRequest(message []byte, to rxe.Remote, length int) []byte {
	if length == 0 {
		return le.AppendUint16(le.AppendUint16(message, typeWrite), uint16(len(message)))
	}
	b := le.AppendUint16(le.AppendUint16(message, typeRead), uint16(len(message)))
	b = le.AppendUint16(le.AppendUint16(b, 0), 1) // no invalidation, one descriptor
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(b, to.Addr), to.RKey), uint32(length))
}

// parseResponse returns the key that the first buffer has from now on.
func parseResponse(m ulp.Message, key uint32) (uint32, error) {
	if kind := m.Imm >> immShift; !m.HasImm || kind != immResponse && kind != immResponseInv || m.Imm&(1<<19-1) != 0 {
		return key, ulp.Malformed("the immediate data %#08x is not an RTRS response for buffer 0", m.Imm)
	}
	if b := m.Data; len(b) > 0 {
		if len(b) < newKeySize || le.Uint16(b) != typeNewKey || le.Uint16(b[2:]) != 0 {
			return key, ulp.Malformed("an RTRS response carries %d bytes that are not a key for buffer 0", len(b))
		}
		key = le.Uint32(b[4:])
	}
	if e := errno(m.Imm >> 19 & 0x1ff); e != 0 {
		return key, e
	}
	return key, nil
}

func encodeSessionInfo() []byte {
	return []byte{0: msgSessionInfo, 4: rnbdVersion, sessionInfoSize - 1: 0}
}

func parseSessionInfo(b []byte) (string, error) {
	if len(b) < sessionInfoSize || le.Uint16(b) != msgSessionResponse {
		return "", ulp.Malformed("%d bytes are not RNBD's session information", len(b))
	}
	return fmt.Sprint("RNBD ", b[4]), nil
}

// encodeOpen leaves the mode at 0, which is read-only.
func encodeOpen(path string) []byte {
	b := []byte{0: msgOpen, 263: 0}
	copy(b[6:], path)
	return b
}

type device struct {
	ulp.Disk
	id uint32
}

func parseOpen(b []byte, path string) (device, error) {
	if len(b) < openResponseSize || le.Uint16(b) != msgOpenResponse {
		return device{}, ulp.Malformed("%d bytes are not an answer to RNBD's open", len(b))
	}
	d := device{id: le.Uint32(b[4:]), Disk: ulp.Disk{Name: path, BlockSize: uint32(le.Uint16(b[38:]))}}
	d.Blocks = le.Uint64(b[8:]) / uint64(max(d.BlockSize/sectorSize, 1))
	return d, nil
}

// encodeRead leaves the sector at 0, and the operation at 0, which is "read".
func encodeRead(device uint32, length int) []byte {
	b := []byte{0: msgIO, 31: 0}
	le.PutUint32(b[4:], device)
	le.PutUint32(b[20:], uint32(length))
	return b
}

func encodeClose(device uint32) []byte { return le.AppendUint32([]byte{msgClose, 3: 0}, device) }
