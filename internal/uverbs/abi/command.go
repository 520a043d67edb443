// Package abi is the memory layout of what rdma-core's libraries exchange with
// the kernel: uverbs commands and the ioctl that carries them, ucma commands, and
// the rings of the rxe provider. It describes 64-bit little-endian programs.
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

const headerSize = 8

var le = binary.LittleEndian

// The ways in which a command can be wrong in itself.
var (
	// ErrMalformed reports lengths that contradict each other.
	ErrMalformed = errors.New("malformed command")
	// ErrShort reports a request, or the room for a reply, that is too small.
	ErrShort = errors.New("short command")
	// ErrNoCommand reports a command that the device does not have.
	ErrNoCommand = errors.New("the device does not have this command")
)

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
	AttachMcast       Op = 30
	DetachMcast       Op = 31
	CreateSRQ         Op = 32
	ModifySRQ         Op = 33
	QuerySRQ          Op = 34
	DestroySRQ        Op = 35
	CreateXSRQ        Op = 39
)

// The commands that exist only as methods of the ioctl. Their numbers are this package's.
const (
	QueryGID Op = 1<<31 + iota
	QueryGIDTable
	AdviseMR
)

// Args is the body of a uverbs command: one of this package's requests, or a [Handle].
type Args interface{ isArgs() }

// Handle is the body of a command that only names an object.
type Handle uint32

// NoHandle is the handle of no object.
const NoHandle = ^uint32(0)

// NoArgs is the body of a command that has none.
type NoArgs struct{}

// opInfo describes a command in its plain form.
type opInfo struct {
	name   string
	decode func([]byte) Args
	// request is the least size of the body, and reply that of the reply's core. The
	// body of a command that has a reply follows the address of that.
	request, reply int
	extended       bool // the extended form exists too
}

var ops = map[Op]opInfo{
	GetContext:        {"ibv_open_device", args[NoArgs], 0, 8, false},
	QueryDevice:       {"ibv_query_device", args[NoArgs], 0, 176, true},
	QueryPort:         {"ibv_query_port", args[QueryPortRequest], 8, 40, false},
	AllocPD:           {"ibv_alloc_pd", args[NoArgs], 0, 4, false},
	DeallocPD:         {"ibv_dealloc_pd", args[Handle], 4, 0, false},
	CreateAH:          {"ibv_create_ah", args[CreateAHRequest], 48, 4, false},
	DestroyAH:         {"ibv_destroy_ah", args[Handle], 4, 0, false},
	RegMR:             {"ibv_reg_mr", args[RegMRRequest], 32, 12, false},
	ReregMR:           {"ibv_rereg_mr", args[ReregMRRequest], 40, 8, false},
	DeregMR:           {"ibv_dereg_mr", args[Handle], 4, 0, false},
	AllocMW:           {"ibv_alloc_mw", args[AllocMWRequest], 8, 8, false},
	DeallocMW:         {"ibv_dealloc_mw", args[Handle], 4, 0, false},
	CreateCompChannel: {"ibv_create_comp_channel", args[NoArgs], 0, 4, false},
	CreateCQ:          {"ibv_create_cq", args[CreateCQRequest], 24, 8, true},
	ResizeCQ:          {"ibv_resize_cq", args[ResizeCQRequest], 8, 8, false},
	DestroyCQ:         {"ibv_destroy_cq", args[Handle], 4, 8, false},
	ReqNotifyCQ:       {"ibv_req_notify_cq", args[ArmCQRequest], 8, 0, false},
	CreateQP:          {"ibv_create_qp", args[CreateQPRequest], 48, 32, true},
	QueryQP:           {"ibv_query_qp", args[Handle], 4, 128, false},
	ModifyQP:          {"ibv_modify_qp", args[ModifyQPRequest], 112, 0, true},
	DestroyQP:         {"ibv_destroy_qp", args[Handle], 4, 4, false},
	AttachMcast:       {"ibv_attach_mcast", args[McastRequest], 24, 0, false},
	DetachMcast:       {"ibv_detach_mcast", args[McastRequest], 24, 0, false},
	CreateSRQ:         {"ibv_create_srq", args[CreateSRQRequest], 24, 16, false},
	ModifySRQ:         {"ibv_modify_srq", args[ModifySRQRequest], 16, 0, false},
	QuerySRQ:          {"ibv_query_srq", args[Handle], 4, 16, false},
	DestroySRQ:        {"ibv_destroy_srq", args[Handle], 4, 4, false},
	CreateXSRQ:        {"ibv_create_srq_ex", args[CreateXSRQRequest], 40, 16, false},
	QueryGID:          {name: "ibv_query_gid"},
	QueryGIDTable:     {name: "ibv_query_gid_table"},
	AdviseMR:          {name: "ibv_advise_mr"},
}

// args decodes a body. The fields of the extended form are zero if it ends before them.
func args[T Args](body []byte) Args {
	var v T
	whole := make([]byte, binary.Size(v))
	copy(whole, body)
	v, _ = Decode[T](whole)
	return v
}

// String returns the name of the library call that sends the command.
func (o Op) String() string {
	if info, ok := ops[o]; ok {
		return info.name
	}
	return fmt.Sprintf("uverbs command %d", uint32(o))
}

// Buffer is room in the program for a part of a reply.
type Buffer struct {
	Addr uint64
	Size int
}

// Command is a decoded uverbs command.
type Command struct {
	Op       Op
	Extended bool
	Args     Args
	// Out is the room for the reply, which fills the first and goes on in the second:
	// for most commands its core and the provider's part.
	Out [2]Buffer
}

// NewCommand decodes the body of a command that the ioctl carries whole.
func NewCommand(op Op, extended bool, body []byte, out [2]Buffer) (Command, error) {
	c := Command{Op: op, Extended: extended, Out: out}
	switch info := ops[op]; {
	case info.decode == nil || extended && !info.extended:
		return c, ErrNoCommand
	case len(body) < info.request:
		return c, fmt.Errorf("%w: the request has %d bytes of %d", ErrShort, len(body), info.request)
	case out[0].Size < info.reply:
		return c, fmt.Errorf("%w: the reply needs %d bytes and has room for %d", ErrShort, info.reply, out[0].Size)
	default:
		c.Args = info.decode(body)
	}
	if r, ok := c.Args.(ModifySRQRequest); ok && r.Mask&SRQMaxWR != 0 {
		c.Out[0] = Buffer{r.MappingAddr, binary.Size(Mapping{})}
	}
	return c, nil
}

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
