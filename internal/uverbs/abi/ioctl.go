package abi

import (
	"errors"
	"fmt"
	"slices"
)

// Ioctl is the request number of the uverbs ioctl.
const Ioctl = 0xc0181b01

// ErrNoMethod reports a method of the ioctl, or a mandatory attribute, that is not
// served. The library then sends the same call as a whole command, if there is one.
var ErrNoMethod = errors.New("the device does not have this method")

// IoctlHeader is what the ioctl's argument points to. The attributes follow it.
type IoctlHeader struct {
	Length, Object, Method, Attrs uint16
	_                             uint64
	Driver                        uint32
	_                             uint32
}

// Attr is an attribute of the ioctl. Data is an input of up to 8 bytes itself, and
// the address of a longer one or of an output.
type Attr struct {
	ID, Length, Flags uint16
	_                 uint16
	Data              uint64
}

const (
	ioctlHeaderSize = 24
	attrSize        = 16
	attrFlagsAt     = 4

	attrMandatory = 1 << 0
	attrFilled    = 1 << 1

	// The attributes that hold the provider's part of a request and of a reply.
	providerIn, providerOut = 0x1000, 0x1001

	extendedBit = 1 << 31
)

// method is an object of the ioctl with one of its methods.
type method struct{ object, method uint16 }

var methods = map[method]struct {
	attrs  uint16 // how many it knows, from 0 on
	decode func(*IoctlCall) (Command, error)
}{
	{0, 0}: {3, (*IoctlCall).whole},
	{0, 2}: {2, (*IoctlCall).queryPort},
	{0, 5}: {4, (*IoctlCall).queryGIDTable},
	{0, 6}: {4, (*IoctlCall).queryGID},
	{7, 2}: {4, (*IoctlCall).adviseMR},
	// Refusing these would overwrite errno while a library cleans up after a failure.
	{1, 0}: {1, destroying(DeallocPD)},
	{3, 1}: {2, destroying(DestroyCQ)},
	{4, 1}: {2, destroying(DestroyQP)},
	{5, 1}: {2, destroying(DestroySRQ)},
	{6, 0}: {1, destroying(DestroyAH)},
	{7, 1}: {1, destroying(DeregMR)},
	{8, 0}: {1, destroying(DeallocMW)},
}

// IoctlCall is a program's call of the ioctl.
type IoctlCall struct {
	Command
	addr   uint64
	attrs  []Attr
	read   func(addr uint64, b []byte) error
	unread error // why an input could not be read
}

// ReadIoctl decodes the call whose argument is addr. read copies from the program.
func ReadIoctl(addr uint64, read func(addr uint64, b []byte) error) (*IoctlCall, error) {
	c := &IoctlCall{addr: addr, read: read}
	b := make([]byte, ioctlHeaderSize)
	if err := read(addr, b); err != nil {
		return nil, err
	}
	h, _ := Decode[IoctlHeader](b)
	if h.Length > MaxCommand || int(h.Length) != ioctlHeaderSize+attrSize*int(h.Attrs) {
		return nil, fmt.Errorf("%w: %d attributes in %d bytes", ErrMalformed, h.Attrs, h.Length)
	}
	m, known := methods[method{h.Object, h.Method}]
	if !known {
		return nil, ErrNoMethod
	}
	b = make([]byte, h.Length-ioctlHeaderSize)
	if err := read(addr+ioctlHeaderSize, b); err != nil {
		return nil, err
	}
	for one := range slices.Chunk(b, attrSize) {
		a, _ := Decode[Attr](one)
		if a.ID >= m.attrs && a.ID != providerIn && a.ID != providerOut && a.Flags&attrMandatory != 0 {
			return nil, ErrNoMethod
		}
		c.attrs = append(c.attrs, a)
	}
	var err error
	if c.Command, err = m.decode(c); c.unread != nil {
		return nil, c.unread
	}
	return c, err
}

// attr returns an attribute, which is zero if the call lacks it.
func (c *IoctlCall) attr(id uint16) Attr {
	if i := slices.IndexFunc(c.attrs, func(a Attr) bool { return a.ID == id }); i >= 0 {
		return c.attrs[i]
	}
	return Attr{}
}

func (c *IoctlCall) input(id uint16) []byte {
	a := c.attr(id)
	if a.Length <= 8 {
		return le.AppendUint64(nil, a.Data)[:a.Length]
	}
	b := make([]byte, a.Length)
	if err := c.read(a.Data, b); err != nil {
		c.unread = err
	}
	return b
}

// number returns an input that is a number of up to 8 bytes.
func (c *IoctlCall) number(id uint16) uint64 {
	a := c.attr(id)
	if a.Length > 0 && a.Length < 8 {
		return a.Data & (1<<(8*a.Length) - 1)
	}
	return a.Data
}

func (c *IoctlCall) output(id uint16) Buffer {
	a := c.attr(id)
	return Buffer{a.Data, int(a.Length)}
}

// whole decodes the method that carries any command in the layout of the write ABI.
func (c *IoctlCall) whole() (Command, error) {
	const request, reply, command = 0, 1, 2
	word, body := uint32(c.number(command)), c.input(request)
	op, extended := Op(word&^extendedBit), word&extendedBit != 0
	if !extended && ops[op].reply > 0 {
		body = body[min(8, len(body)):]
	}
	if op == ModifySRQ {
		body = append(body, c.input(providerIn)...)
	}
	return NewCommand(op, extended, body, [2]Buffer{c.output(reply), c.output(providerOut)})
}

// destroying decodes the method that does what op does.
func destroying(op Op) func(*IoctlCall) (Command, error) {
	return func(c *IoctlCall) (Command, error) {
		const handle, reply = 0, 1
		return NewCommand(op, false, Encode(uint32(min(c.number(handle), uint64(NoHandle)))), [2]Buffer{c.output(reply)})
	}
}

func (c *IoctlCall) queryPort() (Command, error) {
	const port, reply = 0, 1
	return Command{Op: QueryPort, Args: QueryPortRequest{Port: uint8(min(c.number(port), 0xff))}, Out: [2]Buffer{c.output(reply)}}, nil
}

func (c *IoctlCall) queryGID() (Command, error) {
	const port, index, flags, entry = 0, 1, 2, 3
	args := QueryGIDRequest{Port: c.number(port), Index: c.number(index), Flags: c.number(flags)}
	return Command{Op: QueryGID, Args: args, Out: [2]Buffer{c.output(entry)}}, nil
}

func (c *IoctlCall) queryGIDTable() (Command, error) {
	const entrySize, flags, entries, count = 0, 1, 2, 3
	args := QueryGIDTableRequest{EntrySize: c.number(entrySize), Flags: c.number(flags)}
	cmd := Command{Op: QueryGIDTable, Args: args, Out: [2]Buffer{c.output(count), c.output(entries)}}
	if cmd.Out[0].Size != 8 {
		return cmd, ErrMalformed
	}
	return cmd, nil
}

func (c *IoctlCall) adviseMR() (Command, error) {
	const pd, advice, flags, list = 0, 1, 2, 3
	args := AdviseMRRequest{PD: uint32(c.number(pd)), Advice: c.number(advice), Flags: c.number(flags)}
	sges := c.input(list)
	for i := range len(sges) / SGESize {
		args.SGL = append(args.SGL, SGEAt(sges, i))
	}
	return Command{Op: AdviseMR, Args: args}, nil
}

// Piece is some bytes for an address in the program.
type Piece struct {
	Addr uint64
	Data []byte
}

// Answer returns what to write in the program for a reply: that, cut or padded with
// zeros to its room, and the flags by which the library tells valgrind of it.
func (c *IoctlCall) Answer(reply []byte) (pieces []Piece) {
	for _, out := range c.Out {
		if out.Size == 0 {
			continue
		}
		part := make([]byte, out.Size)
		reply = reply[copy(part, reply):]
		pieces = append(pieces, Piece{out.Addr, part})
		if i := slices.IndexFunc(c.attrs, func(a Attr) bool { return a.Data == out.Addr && int(a.Length) == out.Size }); i >= 0 {
			at := c.addr + uint64(ioctlHeaderSize+i*attrSize+attrFlagsAt)
			pieces = append(pieces, Piece{at, Encode(c.attrs[i].Flags | attrFilled)})
		}
	}
	return pieces
}
