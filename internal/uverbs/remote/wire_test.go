package remote

import (
	"bytes"
	"testing"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

func FuzzRequest(f *testing.F) {
	f.Add(appendRequest(nil, 7, &uverbs.Request{Action: uverbs.Write, File: 3, Ref: 9, Writable: true, Command: []byte("command"), Value: []byte{1}}))
	f.Add(bytes.Repeat([]byte{0xff}, headerSize))
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) < headerSize {
			return
		}
		serial, r, body, err := parseHeader((*[headerSize]byte)(b))
		if err != nil {
			return
		}
		copy(body, b[headerSize:])
		again := appendRequest(nil, serial, &r)
		if len(body) > abi.MaxCommand+maxValue || !bytes.Equal(again[8:], append(b[8:headerSize:headerSize], body...)) || again[4] != b[4] {
			t.Errorf("% x became % x", b, again)
		}
	})
}
