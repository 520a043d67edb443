package mad

import (
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// codec moves fields between a message and its bytes, in either direction, so
// that each layout is written down once. When writing, b starts out as zeros.
type codec struct {
	b     []byte
	write bool
}

// at places a field as the specification's tables do: its first byte, how many
// bits below that byte's top it starts, and its width in bits.
type at struct{ offset, bit, width int }

func (c codec) from(offset int) codec { return codec{c.b[offset:], c.write} }

func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c codec, f at, v *T) {
	size := (f.bit + f.width + 7) / 8
	span := c.b[f.offset : f.offset+size]
	shift := size*8 - f.bit - f.width
	mask := ^uint64(0) >> (64 - f.width)
	if c.write {
		x := (uint64(*v) & mask) << shift
		for i := size - 1; i >= 0; i, x = i-1, x>>8 {
			span[i] |= byte(x)
		}
		return
	}
	var x uint64
	for _, b := range span {
		x = x<<8 | uint64(b)
	}
	*v = T(x >> shift & mask)
}

func (c codec) flag(offset, bit int, v *bool) {
	switch mask := byte(0x80) >> bit; {
	case !c.write:
		*v = c.b[offset]&mask != 0
	case *v:
		c.b[offset] |= mask
	}
}

func (c codec) bytes(offset int, v []byte) {
	if c.write {
		copy(c.b[offset:], v)
	} else {
		copy(v, c.b[offset:])
	}
}

// gid reads all zeros as the zero Addr, and an IPv4-mapped GID as IPv4.
func (c codec) gid(offset int, v *netip.Addr) {
	raw := v.As16()
	c.bytes(offset, raw[:])
	if !c.write && raw != [16]byte{} {
		*v = netip.AddrFrom16(raw).Unmap()
	}
}

// ids handles the two communication IDs that most messages start with.
func (c codec) ids(local, remote *uint32) {
	number(c, at{0, 0, 32}, local)
	number(c, at{4, 0, 32}, remote)
}

// mtu reads a code that names no MTU as 0.
func (c codec) mtu(f at, v *roce.MTU) {
	code := v.Code()
	number(c, f, &code)
	if !c.write {
		*v = roce.MTUFromCode(code)
	}
}

// scattered handles a number whose bytes lie apart, the most significant first.
func (c codec) scattered(v *uint32, offsets ...int) {
	for i, offset := range offsets {
		shift := 8 * (len(offsets) - 1 - i)
		if c.write {
			c.b[offset] = byte(*v >> shift)
		} else {
			*v |= uint32(c.b[offset]) << shift
		}
	}
}
