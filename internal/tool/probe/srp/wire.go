package srp

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

var be = binary.BigEndian

// The types of information unit.
const (
	typeCommand       = 0x02
	typeTargetLogout  = 0x80
	typeCreditRequest = 0x81
	typeEventRequest  = 0x82
	typeLoginResponse = 0xc0
	typeResponse      = 0xc1
	typeLoginReject   = 0xc2
)

const (
	commandSize  = 64
	responseSize = 36
	maxResponse  = 1024

	serviceGUIDPath = "/sys/module/ib_srpt/parameters/srpt_service_guid"
)

type portID [16]byte

// parseID takes 16 or 32 hex digits, with or without 0x and colons.
func parseID(what, text string) ([]byte, error) {
	id, err := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(strings.ToLower(text), "0x"), ":", ""))
	if err != nil || len(id) != 8 && len(id) != 16 {
		return nil, fmt.Errorf("the SRP %s %q is not 16 or 32 hex digits, such as 0x0002c90300a1b2c3 or 0002:c903:00a1:b2c3", what, text)
	}
	return id, nil
}

// targetID doubles a GUID, as Linux's target wants it.
func targetID(text string) (id portID, err error) {
	b, err := parseID("target", text)
	copy(id[copy(id[:], b):], b)
	return id, err
}

// initiatorID puts zeros before a GUID.
func initiatorID(text string) (id portID, err error) {
	b, err := parseID("initiator", text)
	copy(id[len(id)-len(b):], b)
	return id, err
}

type loginRequest struct {
	initiator, target portID
	endOthers         bool
}

// encode returns the short form, which fits an RDMA CM request.
func (r loginRequest) encode() []byte {
	b := make([]byte, 56)
	be.PutUint16(b[8:], 0x0002) // direct data descriptors
	if !r.endOthers {
		b[10] = 1
	}
	be.PutUint32(b[12:], commandSize)
	copy(b[16:], r.initiator[:])
	copy(b[32:], r.target[:])
	return b
}

func (r loginRequest) refusal(b []byte) error {
	if len(b) < 8 || b[0] != typeLoginReject {
		return errors.New("SRP login rejected with no reason; check that the port is an SRP target's")
	}
	reason := be.Uint32(b[4:])
	return errors.New("SRP login rejected: " + cmp.Or(map[uint32]string{
		0x10000: "the target cannot open a channel",
		0x10001: "the target port is not enabled, or is out of resources",
		0x10002: "the target does not take commands of this size",
		0x10003: fmt.Sprintf("the target's port ID is not %#x; Linux has its service GUID in %s", r.target[:], serviceGUIDPath),
		0x10004: "the target does not take direct data descriptors",
		0x10005: "the target does not take a second channel from one initiator",
		// The standard calls this "channel limit reached". Linux sends it for its access lists.
		0x10006: fmt.Sprintf("no access list entry for this initiator (%#x), or too many channels", r.initiator[:]),
	}[reason], fmt.Sprintf("reason %#08x", reason)))
}

func parseLoginResponse(b []byte) (credits int64, err error) {
	if len(b) < 52 || b[0] != typeLoginResponse {
		return 0, ulp.Malformed("the connection was accepted without an SRP login response; check that the port is an SRP target's")
	}
	if size := be.Uint32(b[16:]); size < commandSize {
		return 0, ulp.Malformed("the SRP target takes commands of only %d bytes", size)
	}
	return int64(int32(be.Uint32(b[4:]))), nil
}

func encodeCommand(tag uint64, c scsi.Command, to rxe.Remote) []byte {
	b := make([]byte, commandSize)
	b[0], b[5] = typeCommand, 0x01 // one direct descriptor, for data in
	be.PutUint64(b[8:], tag)
	copy(b[20:], c.LUN[:])
	copy(b[32:], c.CDB[:])
	be.PutUint64(b[48:], to.Addr)
	be.PutUint32(b[56:], to.RKey)
	be.PutUint32(b[60:], uint32(c.Length))
	return b
}

// unit is a response or a request of the target's.
type unit struct {
	kind    byte
	credits int32
	tag     uint64
	status  byte
	sense   []byte
}

func parseUnit(b []byte) (unit, error) {
	if len(b) < 16 || b[0] == typeResponse && len(b) < responseSize {
		return unit{}, ulp.Malformed("an SRP information unit has only %d bytes", len(b))
	}
	iu := unit{kind: b[0], credits: int32(be.Uint32(b[4:])), tag: be.Uint64(b[8:])}
	switch iu.kind {
	case typeCreditRequest, typeEventRequest:
		return iu, nil
	case typeTargetLogout:
		return unit{}, fmt.Errorf("the SRP target logged this initiator out (reason %#x)", be.Uint32(b[4:]))
	case typeResponse:
		return iu, iu.parseOutcome(b)
	}
	return unit{}, ulp.Malformed("an SRP information unit has the unknown type %#02x", iu.kind)
}

func (iu *unit) parseOutcome(b []byte) error {
	var responseLen, senseLen uint64
	if b[18]&0x01 != 0 {
		responseLen = uint64(be.Uint32(b[32:]))
	}
	if b[18]&0x02 != 0 {
		senseLen = uint64(be.Uint32(b[28:]))
	}
	rest := b[responseSize:]
	if responseLen+senseLen > uint64(len(rest)) {
		return ulp.Malformed("an SRP response announces %d more bytes and has %d", responseLen+senseLen, len(rest))
	}
	if responseLen >= 4 && rest[3] != 0 {
		return fmt.Errorf("the SRP target did not accept the command (response code %d)", rest[3])
	}
	iu.status, iu.sense = b[19], rest[responseLen:][:senseLen]
	return nil
}

// answer confirms a request of the target's.
func (iu unit) answer() []byte {
	return be.AppendUint64([]byte{iu.kind - 0x40, 7: 0}, iu.tag)
}
