// Package mad is the wire format of the connection manager: the management
// datagram (MAD), the messages of the InfiniBand CM inside it, and the header
// that RDMA CM puts at the start of a request's private data.
//
// In every message, "local" and "remote" are from the sender's side. Messages
// are plain comparable values that never point into the bytes they came from.
// Their zero values encode as zeros, and different ones may be used concurrently.
// Nothing here does I/O.
package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Size is the length of every MAD, which is the whole payload of one datagram
// from QP1 to QP1.
const Size = 256

const (
	headerLen = 24

	baseVersion  = 1
	classCM      = 0x07
	classVersion = 2
	methodSend   = 0x03
)

// Errors from parsing. They are returned as they are, so that a flood of bad
// datagrams allocates nothing.
var (
	// ErrLength means that a datagram is not [Size] bytes long.
	ErrLength = errors.New("management datagram is not 256 bytes long")
	// ErrClass means that a MAD is not for the connection manager.
	ErrClass = errors.New("management datagram is not for the connection manager")
	// ErrVersion means that a MAD has a version or method that the CM does not use.
	ErrVersion = errors.New("connection manager message has an unknown version or method")
	// ErrAttribute means that a MAD holds no known CM message.
	ErrAttribute = errors.New("unknown connection manager message")
)

// Attribute says which message a MAD holds.
type Attribute uint16

// The messages of the connection manager.
const (
	AttrREQ Attribute = 0x10 + iota
	AttrMRA
	AttrREJ
	AttrREP
	AttrRTU
	AttrDREQ
	AttrDREP
	AttrSIDRREQ
	AttrSIDRREP
	AttrLAP
	AttrAPR
)

var attributeNames = [...]string{
	"REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR",
}

// Valid reports whether a is one of the constants from [AttrREQ] to [AttrAPR].
func (a Attribute) Valid() bool { return a >= AttrREQ && a <= AttrAPR }

// String returns a name such as "DREQ" or "SIDR_REP".
func (a Attribute) String() string {
	if !a.Valid() {
		return fmt.Sprintf("attribute %#04x", uint16(a))
	}
	return attributeNames[a-AttrREQ]
}

// Message is a pointer to one of [REQ], [MRA], [REJ], [REP], [RTU], [DREQ],
// [DREP], [SIDRREQ], [SIDRREP], [LAP] and [APR].
type Message interface {
	// Attribute returns the message's type.
	Attribute() Attribute
	// String describes the message in one line, starting with its name.
	String() string

	layout(codec)
}

// MAD is a management datagram of the connection manager's class.
// Reserved bits are ignored when parsing and sent as zeros.
type MAD struct {
	Status        uint16
	ClassSpecific uint16
	// TID is the transaction ID. A reply repeats its request's.
	TID uint64
	// Modifier holds vendor options in a REQ, REP or SIDR_REP, and is otherwise 0. See [MAD.ECE].
	Modifier uint32
	Message  Message
}

// Peek checks the header of the MAD in b, and returns which message it holds.
// It never allocates.
func Peek(b []byte) (Attribute, error) {
	switch {
	case len(b) != Size:
		return 0, ErrLength
	case b[1] != classCM:
		return 0, ErrClass
	case b[0] != baseVersion || b[2] != classVersion || b[3] != methodSend:
		return 0, ErrVersion
	}
	a := Attribute(binary.BigEndian.Uint16(b[16:]))
	if !a.Valid() {
		return a, ErrAttribute
	}
	return a, nil
}

// Parse decodes the payload of a datagram for QP1.
func Parse(b []byte) (MAD, error) {
	a, err := Peek(b)
	if err != nil {
		return MAD{}, err
	}
	m := MAD{Message: newMessage(a)}
	m.layout(codec{b: b})
	return m, nil
}

// Append appends the [Size] bytes of m, whose Message must not be nil. Numbers
// are cut to the width of their fields.
func (m MAD) Append(b []byte) []byte {
	b = append(b, make([]byte, Size)...)
	out := b[len(b)-Size:]
	out[0], out[1], out[2], out[3] = baseVersion, classCM, classVersion, methodSend
	binary.BigEndian.PutUint16(out[16:], uint16(m.Message.Attribute()))
	m.layout(codec{b: out, write: true})
	return b
}

func (m *MAD) layout(c codec) {
	number(c, at{4, 0, 16}, &m.Status)
	number(c, at{6, 0, 16}, &m.ClassSpecific)
	number(c, at{8, 0, 64}, &m.TID)
	number(c, at{20, 0, 32}, &m.Modifier)
	m.Message.layout(c.from(headerLen))
}

func newMessage(a Attribute) Message {
	switch a {
	case AttrREQ:
		return new(REQ)
	case AttrMRA:
		return new(MRA)
	case AttrREJ:
		return new(REJ)
	case AttrREP:
		return new(REP)
	case AttrRTU:
		return new(RTU)
	case AttrDREQ:
		return new(DREQ)
	case AttrDREP:
		return new(DREP)
	case AttrSIDRREQ:
		return new(SIDRREQ)
	case AttrSIDRREP:
		return new(SIDRREP)
	case AttrLAP:
		return new(LAP)
	default:
		return new(APR)
	}
}
