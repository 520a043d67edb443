package conntrack

import (
	"testing"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// The tests on captures are in package decode, which reads them.

func TestTrackerIsBounded(t *testing.T) {
	evicted := 0
	tr := Tracker{Evicted: func(*Flow) { evicted++ }}
	for qp := range uint32(3 * maxConnections) {
		tr.Add(&dissect.Packet{Packet: roce.Packet{Opcode: roce.SendOnly, DestQP: qp + 2}, HasBTH: true})
	}
	if kept := len(tr.Connections()); kept != maxConnections || len(tr.bindings) != kept || evicted != 2*kept {
		t.Errorf("%d kept, %d keys, %d evicted", kept, len(tr.bindings), evicted)
	}
}
