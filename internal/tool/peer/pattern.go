package peer

import (
	"encoding/hex"
	"fmt"
	"strings"
)

// Pattern is endless data: "counter" for the bytes 0 to 255, "counter32le" or "counter32be" for
// 32-bit words from 0 on, or bytes in hexadecimal that repeat. The empty one is none.
type Pattern string

// PatternNames describes the patterns.
const PatternNames = "counter, counter32le, counter32be, or bytes in hexadecimal that repeat"

// bytes returns the function that gives the pattern's byte at an offset, or nil if it is no pattern.
func (p Pattern) bytes() func(offset int) byte {
	switch p {
	case "counter":
		return func(i int) byte { return byte(i) }
	case "counter32le":
		return func(i int) byte { return byte(i / 4 >> (8 * (i % 4))) }
	case "counter32be":
		return func(i int) byte { return byte(i / 4 >> (8 * (3 - i%4))) }
	}
	unit, err := hex.DecodeString(strings.TrimPrefix(string(p), "0x"))
	if err != nil || len(unit) == 0 {
		return nil
	}
	return func(i int) byte { return unit[i%len(unit)] }
}

func (p Pattern) validate() error {
	if p != "" && p.bytes() == nil {
		return fmt.Errorf("%q is no pattern; use %s, such as deadbeef", string(p), PatternNames)
	}
	return nil
}

func (p Pattern) fill(b []byte) {
	if at := p.bytes(); at != nil {
		for i := range b {
			b[i] = at(i)
		}
	}
}

// mismatch compares data with the pattern from offset on. It says where they first differ, or returns "".
func (p Pattern) mismatch(data []byte, offset int) string {
	at, first, wrong := p.bytes(), 0, 0
	for i := len(data) - 1; i >= 0; i-- {
		if data[i] != at(offset+i) {
			first, wrong = i, wrong+1
		}
	}
	if wrong == 0 {
		return ""
	}
	got := data[first:min(first+shownBytes, len(data))]
	want := make([]byte, len(got))
	for i := range want {
		want[i] = at(offset + first + i)
	}
	return fmt.Sprintf("from byte %d of the message on, the data is % x, and should be % x; %d of %d bytes differ", offset+first, got, want, wrong, len(data))
}
