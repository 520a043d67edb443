// Package abi is the memory layout of what rdma-core's libraries exchange with
// the kernel: uverbs commands in their write() form, ucma commands, and the
// rings of the rxe provider. It describes 64-bit little-endian programs.
//
// Everything that it decodes comes from a program that may write anything.
package abi

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// The versions that sysfs announces.
const (
	VerbsVersion    = 6
	ProviderVersion = 2
	CMVersion       = 4
)

// MaxCommand is the size of the longest command that is accepted.
const MaxCommand = 4096

const (
	headerSize   = 8
	exHeaderSize = 16
	extendedBit  = 1 << 31
)

var le = binary.LittleEndian

// ErrMalformed reports a command whose lengths contradict each other.
var ErrMalformed = errors.New("malformed command")

// Op is the number of a uverbs command.
type Op uint32

// The uverbs commands that the rxe provider sends.
const (
	GetContext        Op = 0
	QueryDevice       Op = 1
	QueryPort         Op = 2
	AllocPD           Op = 3
	DeallocPD         Op = 4
	CreateAH          Op = 5
	DestroyAH         Op = 8
	RegMR             Op = 9
	ReregMR           Op = 11
	DeregMR           Op = 13
	AllocMW           Op = 14
	DeallocMW         Op = 16
	CreateCompChannel Op = 17
	CreateCQ          Op = 18
	ResizeCQ          Op = 19
	DestroyCQ         Op = 20
	ReqNotifyCQ       Op = 23
	CreateQP          Op = 24
	QueryQP           Op = 25
	ModifyQP          Op = 26
	DestroyQP         Op = 27
	PostSend          Op = 28
	AttachMcast       Op = 30
	DetachMcast       Op = 31
	CreateSRQ         Op = 32
	ModifySRQ         Op = 33
	QuerySRQ          Op = 34
	DestroySRQ        Op = 35
	CreateXSRQ        Op = 39
)

type opInfo struct {
	name    string
	replies bool // the plain form's body starts with the address of its reply
}

var ops = [...]opInfo{
	GetContext: {"ibv_open_device", true}, QueryDevice: {"ibv_query_device", true}, QueryPort: {"ibv_query_port", true},
	AllocPD: {"ibv_alloc_pd", true}, DeallocPD: {"ibv_dealloc_pd", false},
	CreateAH: {"ibv_create_ah", true}, DestroyAH: {"ibv_destroy_ah", false},
	RegMR: {"ibv_reg_mr", true}, ReregMR: {"ibv_rereg_mr", true}, DeregMR: {"ibv_dereg_mr", false},
	AllocMW: {"ibv_alloc_mw", true}, DeallocMW: {"ibv_dealloc_mw", false},
	CreateCompChannel: {"ibv_create_comp_channel", true},
	CreateCQ:          {"ibv_create_cq", true}, ResizeCQ: {"ibv_resize_cq", true}, DestroyCQ: {"ibv_destroy_cq", true},
	ReqNotifyCQ: {"ibv_req_notify_cq", false},
	CreateQP:    {"ibv_create_qp", true}, QueryQP: {"ibv_query_qp", true},
	ModifyQP: {"ibv_modify_qp", false}, DestroyQP: {"ibv_destroy_qp", true}, PostSend: {"ibv_post_send", true},
	AttachMcast: {"ibv_attach_mcast", false}, DetachMcast: {"ibv_detach_mcast", false},
	CreateSRQ: {"ibv_create_srq", true}, ModifySRQ: {"ibv_modify_srq", false},
	QuerySRQ: {"ibv_query_srq", true}, DestroySRQ: {"ibv_destroy_srq", true}, CreateXSRQ: {"ibv_create_srq_ex", true},
}

func (o Op) info() opInfo {
	if uint64(o) < uint64(len(ops)) {
		return ops[o]
	}
	return opInfo{}
}

// String returns the name of the library call that sends the command.
func (o Op) String() string {
	if name := o.info().name; name != "" {
		return name
	}
	return fmt.Sprintf("uverbs command %d", uint32(o))
}

// Command is a uverbs command in either form.
type Command struct {
	Op       Op
	Extended bool
	// Body is what follows the headers and the address of the reply.
	Body []byte
	// Response is the address of the reply, and Room its size with the provider's part.
	Response uint64
	Room     int
	// CoreRoom is where the provider's part of an extended command's reply starts.
	CoreRoom int
}

// ParseCommand splits the bytes of one write to a uverbs descriptor.
func ParseCommand(b []byte) (Command, error) {
	if len(b) < headerSize {
		return Command{}, ErrMalformed
	}
	word, in, out := le.Uint32(b), int(le.Uint16(b[4:])), int(le.Uint16(b[6:]))
	c := Command{Op: Op(word &^ extendedBit), Extended: word&extendedBit != 0, Body: b[headerSize:]}
	if c.Extended {
		if len(c.Body) < exHeaderSize {
			return c, ErrMalformed
		}
		providerIn, providerOut := int(le.Uint16(c.Body[8:])), int(le.Uint16(c.Body[10:]))
		c.Response, c.Body = le.Uint64(c.Body), c.Body[exHeaderSize:]
		c.CoreRoom, c.Room = out*8, (out+providerOut)*8
		if (in+providerIn)*8 != len(c.Body) {
			return c, ErrMalformed
		}
		return c, nil
	}
	if in*4 != len(b) {
		return c, ErrMalformed
	}
	if c.Op.info().replies {
		if len(c.Body) < 8 {
			return c, ErrMalformed
		}
		c.Response, c.Body, c.Room = le.Uint64(c.Body), c.Body[8:], out*4
	}
	return c, nil
}

// Handle returns the first word of the body, which in most commands names an
// object. It is never a valid handle if the body is too short.
func (c Command) Handle() uint32 {
	if len(c.Body) < 4 {
		return NoHandle
	}
	return le.Uint32(c.Body)
}

// NoHandle is the handle of no object.
const NoHandle = ^uint32(0)

// Decode reads one of this package's structures from the start of b.
func Decode[T any](b []byte) (T, error) {
	var v T
	if _, err := binary.Decode(b, le, &v); err != nil {
		return v, fmt.Errorf("%w: %d bytes where %d are needed", ErrMalformed, len(b), binary.Size(v))
	}
	return v, nil
}

// Append appends one of this package's structures, or a number, to b.
func Append[T any](b []byte, v T) []byte {
	b, err := binary.Append(b, le, v)
	if err != nil {
		panic(err) // T has no fixed size
	}
	return b
}

// Encode returns the bytes of one of this package's structures, or of a number.
func Encode[T any](v T) []byte { return Append(nil, v) }
