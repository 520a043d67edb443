//go:build linux && (amd64 || arm64)

package patch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strings"
)

// Code is placed between the end of an object's text and the end of that page.
// The padding holds a list of pieces, each after a header of pieceTag and its length.
const (
	pieceTag    = "gorxe\xcc"
	pieceHeader = uint64(len(pieceTag) + 2)
	pieceAlign  = 8
)

// errNoRoom is the error for code that fits in no object's padding.
var errNoRoom = errors.New("the loaded objects have no padding left that could hold gorxe's code")

func alignUp(n, to uint64) uint64 { return (n + to - 1) / to * to }

func (o *Object) paddings() (all []Range) {
	for _, r := range o.Text {
		all = append(all, Range{alignUp(r.End, pieceAlign), alignUp(r.End, uint64(os.Getpagesize()))})
	}
	return all
}

// lastingPaddings returns those of the objects that dlclose cannot remove.
func (p *Process) lastingPaddings() (all []Range) {
	var needed []string
	for _, o := range p.Objects {
		needed = append(needed, o.needed...)
	}
	libc := p.Libc()
	for _, o := range p.Objects {
		if o.isProgram || o == libc || strings.HasPrefix(o.soname, "ld-linux") || slices.Contains(needed, o.soname) {
			all = append(all, o.paddings()...)
		}
	}
	return all
}

// Place puts code where it lasts until execve, within reach of a direct jump from
// near, and returns its address. build returns the code as it must be at an address.
// If the process already has that code, Place returns where.
func (p *Process) Place(near uint64, build func(at uint64) []byte) (uint64, error) {
	return p.placeIn(slices.DeleteFunc(p.lastingPaddings(), func(r Range) bool {
		return max(r.End, near)-min(r.Start, near) > native.reach
	}), build)
}

func (p *Process) placeIn(paddings []Range, build func(at uint64) []byte) (uint64, error) {
	var place uint64
	for _, r := range paddings {
		rest := readArray[byte](p, r.Start, r.End-r.Start)
		at := r.Start + pieceHeader
		for uint64(len(rest)) > pieceHeader && bytes.HasPrefix(rest, []byte(pieceTag)) {
			size := uint64(binary.LittleEndian.Uint16(rest[len(pieceTag):]))
			if code := build(at); uint64(len(code)) == size && bytes.HasPrefix(rest[pieceHeader:], code) {
				return at, nil
			}
			taken := alignUp(pieceHeader+size, pieceAlign)
			rest, at = rest[min(taken, uint64(len(rest))):], at+taken
		}
		if place == 0 && int(pieceHeader)+len(build(at)) <= len(rest) {
			place = at
		}
	}
	if place == 0 {
		return 0, errNoRoom
	}
	code := build(place)
	header := binary.LittleEndian.AppendUint16([]byte(pieceTag), uint16(len(code)))
	return place, p.Write(place-pieceHeader, append(header, code...))
}
