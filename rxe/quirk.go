package rxe

import (
	"fmt"
	"slices"
	"strings"
)

// Quirks is a set of kernel bugs that a device reproduces on request.
type Quirks uint32

// The quirks.
const (
	// QuirkStuckCursor is rxe's send queue in Linux 5.10: when a request cannot be
	// sent, the transmit cursor stays on it. Once QP1 has been revived after such a
	// failure, nothing posted to it is sent or completed before a post that follows
	// the link's return, and it never receives again.
	QuirkStuckCursor Quirks = 1 << iota
	// QuirkKeepDestroyedQP is the RDMA CM of 2007: an ID keeps its QP after that
	// was destroyed, and modifies it when a reject arrives.
	QuirkKeepDestroyedQP
	// QuirkFlushOnLinkDown is rxe in Linux 6.12: setting the interface down moves
	// every QP to the error state, QP1 included, and nothing revives them.
	QuirkFlushOnLinkDown
)

var quirkNames = []string{"stuck-cursor", "keep-destroyed-qp", "flush-on-link-down"}

// ParseQuirks reads a comma-separated list of the names that [Quirks.String] gives.
func ParseQuirks(list string) (Quirks, error) {
	var set Quirks
	for name := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || r == ' ' }) {
		i := slices.Index(quirkNames, strings.ToLower(name))
		if i < 0 {
			return 0, invalid(fmt.Errorf("unknown quirk %q: choose from %s", name, strings.Join(quirkNames, ", ")))
		}
		set |= 1 << i
	}
	return set, nil
}

// String returns the names of the quirks in the set, separated by commas.
func (q Quirks) String() string { return strings.Join(flagNames(uint32(q), quirkNames), ",") }
