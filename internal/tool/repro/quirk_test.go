package repro

import (
	"fmt"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/rxe"
)

// withAndWithout runs a program on a host with a quirk and on one without, and
// compares what it says each time.
func withAndWithout(t *testing.T, quirk rxe.Quirks, program func(*stage) string, with, without string) {
	inMemory(t, func(t *testing.T, lab fabric.Kind) {
		s := Scenario{affected: "a", peer: "b", quirk: quirk, program: func(s *stage) outcome { return outcome{observed: program(s)} }}
		for variant, want := range map[Variant]string{Reported: with, Fixed: without} {
			if got := s.Run(t.Context(), variant, lab).Account(); got != want {
				t.Errorf("%s:\ngot  %s\nwant %s", variant, got, want)
			}
		}
	})
}

// bounce takes the host's link down while f runs.
func (h *node) bounce(f func()) {
	h.fault("link-down")
	do(h.dev.Sync(h.ctx))
	f()
	h.dev.Faults.Clear()
	do(h.dev.Sync(h.ctx))
}

// reaches reports whether a new REQ of the affected host arrives.
func reaches(s *stage, listener *endpoint) bool {
	s.affected.dial(s.peer, rxe.QPConfig{})
	return listener.gets(cm.EventConnectRequest, 20*time.Second)
}

func TestQuirkStuckCursor(t *testing.T) {
	withAndWithout(t, rxe.QuirkStuckCursor, func(s *stage) string {
		listener := s.peer.listen()
		first := s.affected.dial(s.peer, rxe.QPConfig{})
		listener.accept(first, rxe.QPConfig{})
		second := s.affected.dial(s.peer, rxe.QPConfig{})
		listener.accept(second, rxe.QPConfig{})
		var ended bool
		var closeErr error
		s.affected.bounce(func() {
			do(first.Disconnect())
			first.expect(cm.EventDisconnected)
			do(first.Close())
			do(second.Disconnect())
			ended = second.gets(cm.EventDisconnected, 30*time.Second)
			closeErr = second.Close()
		})
		return fmt.Sprintf("second DREQ ends: %v, Close: %T", ended, closeErr)
	}, "second DREQ ends: false, Close: *cm.StuckError", "second DREQ ends: true, Close: <nil>")
}

func TestQuirkKeepDestroyedQP(t *testing.T) {
	withAndWithout(t, rxe.QuirkKeepDestroyedQP, func(s *stage) string {
		a := s.affected
		listener := s.peer.listen()
		e := a.dial(s.peer, rxe.QPConfig{})
		request := listener.request()
		do(e.DestroyQP())
		kept := e.QP() != nil
		do(request.Reject(nil))
		e.expect(cm.EventRejected)
		return fmt.Sprintf("kept: %v, modified: %v", kept, a.modifiedDestroyedQP())
	}, "kept: true, modified: true", "kept: false, modified: false")
}

func TestQuirkFlushOnLinkDown(t *testing.T) {
	withAndWithout(t, rxe.QuirkFlushOnLinkDown, func(s *stage) string {
		listener := s.peer.listen()
		idle := s.affected.dial(s.peer, rxe.QPConfig{})
		listener.accept(idle, rxe.QPConfig{})
		do(idle.qp.PostRecv(s.affected.recv(0)))
		doomed := s.affected.dial(s.peer, rxe.QPConfig{})
		listener.accept(doomed, rxe.QPConfig{})
		var ended bool
		s.affected.bounce(func() {
			do(doomed.Disconnect())
			ended = doomed.gets(cm.EventDisconnected, 30*time.Second)
			doomed.destroy()
		})
		return fmt.Sprintf("DISCONNECTED: %v, idle QP: %v, flushed: %d, new REQ leaves: %v",
			ended, must(idle.qp.Query()).State, len(pollAll(idle.qp.Config().RecvCQ)), reaches(s, listener))
	}, "DISCONNECTED: false, idle QP: ERR, flushed: 1, new REQ leaves: false",
		"DISCONNECTED: true, idle QP: RTS, flushed: 0, new REQ leaves: true")
}
