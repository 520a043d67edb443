package decode

import (
	"fmt"
	"io"
	"math/bits"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
)

const (
	blockSection        = 0x0a0d0d0a
	blockInterface      = 1
	blockObsoletePacket = 2
	blockSimplePacket   = 3
	blockStatistics     = 5
	blockPacket         = 6

	byteOrderMagic   = 0x1a2b3c4d
	optionResolution = 9
	optionOffset     = 14

	maxInterfaces = 1 << 16
)

func (i pcapInterface) time(units uint64) time.Time {
	hi, lo := bits.Mul64(units%i.perSecond, 1e9)
	ns, _ := bits.Div64(hi, lo, i.perSecond)
	return time.Unix(int64(units/i.perSecond)+i.offset, int64(ns))
}

func (r *Reader) nextBlock() (dissect.Frame, error) {
	for {
		kind, body, err := r.readBlock()
		switch {
		case err != nil:
		case kind == blockInterface:
			err = r.addInterface(body)
		case kind == blockStatistics:
			if len(body) >= 12 && r.order.Uint32(body) < uint32(len(r.interfaces)) {
				r.stopped = r.interfaces[r.order.Uint32(body)].time(r.timestamp(body))
			}
		case body != nil:
			return r.packetBlock(kind, body)
		}
		if err != nil {
			return dissect.Frame{}, err
		}
	}
}

// readBlock returns the body of an interface, statistics or packet block, and skips others.
func (r *Reader) readBlock() (kind uint32, body []byte, err error) {
	b, err := r.begin(8)
	if err != nil {
		return 0, nil, err
	}
	head := [8]byte(b)
	if kind = r.order.Uint32(head[:]); kind == blockSection {
		if err := r.startSection(); err != nil {
			return 0, nil, err
		}
	}
	length := r.order.Uint32(head[4:])
	if length < 12 || length%4 != 0 {
		return 0, nil, fmt.Errorf("%w: a block claims %d bytes", errCorrupt, length)
	}
	switch kind {
	case blockInterface, blockStatistics, blockPacket, blockSimplePacket, blockObsoletePacket:
	default:
		_, err := io.CopyN(io.Discard, r.in, int64(length-8))
		return kind, nil, midRecord(err)
	}
	if b, err = r.read(length - 8); err != nil {
		return 0, nil, err
	}
	if r.order.Uint32(b[len(b)-4:]) != length {
		return 0, nil, fmt.Errorf("%w: a block's two lengths differ", errCorrupt)
	}
	return kind, b[:len(b)-4], nil
}

func (r *Reader) startSection() error {
	magic, err := r.in.Peek(4)
	switch {
	case err != nil:
		return midRecord(err)
	case le.Uint32(magic) == byteOrderMagic:
		r.order = le
	case be.Uint32(magic) == byteOrderMagic:
		r.order = be
	default:
		return fmt.Errorf("%w: a section has no byte order mark", errCorrupt)
	}
	r.interfaces = r.interfaces[:0]
	return nil
}

func (r *Reader) addInterface(b []byte) error {
	if len(b) < 8 || len(r.interfaces) == maxInterfaces {
		return fmt.Errorf("%w: interface %d is malformed or one too many", errCorrupt, len(r.interfaces))
	}
	i := pcapInterface{link: dissect.LinkType(r.order.Uint16(b)), snapLength: r.order.Uint32(b[4:]), perSecond: 1e6}
	for b = b[8:]; len(b) >= 4; {
		code, size := r.order.Uint16(b), int(r.order.Uint16(b[2:]))
		if b = b[4:]; size > len(b) {
			break
		}
		switch {
		case code == optionResolution && size == 1:
			if i.perSecond = resolution(b[0]); i.perSecond == 0 {
				return fmt.Errorf("%w: time resolution %#x is too fine", errCorrupt, b[0])
			}
		case code == optionOffset && size == 8:
			i.offset = int64(r.order.Uint64(b))
		}
		b = b[(size+3)&^3:] // blocks are whole words, so the padding is there
	}
	r.interfaces = append(r.interfaces, i)
	return nil
}

// resolution returns the units per second that code stands for, or 0 if they overflow.
func resolution(code byte) uint64 {
	if code&0x80 != 0 {
		return 1 << (code & 0x7f)
	}
	if code > 19 {
		return 0
	}
	n := uint64(1)
	for range code {
		n *= 10
	}
	return n
}

// timestamp returns that of a packet or statistics block.
func (r *Reader) timestamp(b []byte) uint64 {
	return uint64(r.order.Uint32(b[4:]))<<32 | uint64(r.order.Uint32(b[8:]))
}

func (r *Reader) packetBlock(kind uint32, b []byte) (dissect.Frame, error) {
	if kind == blockSimplePacket && len(b) >= 4 && len(r.interfaces) > 0 {
		i, length := r.interfaces[0], r.order.Uint32(b)
		kept := min(length, uint32(len(b)-4))
		if i.snapLength != 0 {
			kept = min(kept, i.snapLength)
		}
		return dissect.Frame{Link: i.link, Time: time.Unix(0, 0), Data: b[4:][:kept], Length: int(length)}, nil
	}
	if len(b) < 20 || r.order.Uint32(b[12:]) > uint32(len(b)-20) {
		return dissect.Frame{}, fmt.Errorf("%w: a packet is longer than its block", errCorrupt)
	}
	index := r.order.Uint32(b)
	if kind == blockObsoletePacket {
		index = uint32(r.order.Uint16(b))
	}
	if index >= uint32(len(r.interfaces)) {
		return dissect.Frame{}, fmt.Errorf("%w: a packet names the unknown interface %d", errCorrupt, index)
	}
	i := r.interfaces[index]
	return dissect.Frame{
		Interface: int(index),
		Link:      i.link,
		Time:      i.time(r.timestamp(b)),
		Data:      b[20:][:r.order.Uint32(b[12:])],
		Length:    int(r.order.Uint32(b[16:])),
	}, nil
}
