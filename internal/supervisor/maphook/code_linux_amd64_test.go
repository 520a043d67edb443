package maphook

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
)

func TestOnlyWholeInstructionsThatCanMoveAreHooked(t *testing.T) {
	for _, c := range []struct {
		name, before, moved string
		isCall, diverted    bool
	}{
		{"munmap", "f30f1efa b80b000000", "b80b000000", true, false},
		{"arguments after the number", "b819000000 4d89ca 4989d8", "b819000000 4d89ca 4989d8", true, false},
		{"the function syscall", "4d89c8 4c8b4c2408", "4c8b4c2408", true, false},
		{"another call", "b801000000", "", true, false},
		{"another register", "41b80b000000", "", true, false},
		{"a store that ends in the same bytes", "c745b80b000000", "", true, false},
		{"an address that is relative", "b80b000000 488d3d00010000", "", true, false},
		{"a branch", "b80b000000 7402", "", true, false},
		{"a breakpoint", "cc0b000000", "", true, false},
		{"the middle of an instruction", "b80b000000 b9", "", false, false},
		{"a jump out of the object", "e900100000", "", true, true},
		{"a jump within it", "e910000000", "", true, false},
	} {
		before, _ := hex.DecodeString("c390" + strings.ReplaceAll(c.before, " ", ""))
		const call = 0x1800
		s, isCall := examine(before, call, patch.Range{Start: 0x1000, End: 0x2000})
		if isCall != c.isCall || s.diverted != c.diverted || hex.EncodeToString(s.moved) != strings.ReplaceAll(c.moved, " ", "") ||
			s.moved != nil && s.from != call-uint64(len(s.moved)) {
			t.Errorf("%s: %+v, %v", c.name, s, isCall)
		}
	}
}
