package transport

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// The ladders of package rxe test the protocols on the wire. Here is what the wire
// does not show.

// silentHost has no receives, and ignores what it is told.
type silentHost struct{}

func (silentHost) TakeRecv(*Recv) bool  { return false }
func (silentHost) Complete(*Completion) {}
func (silentHost) StateChanged(State)   {}
func (silentHost) LinkRoom(*Path) int   { return 1 << 20 }
func (silentHost) Wake()                {}
func (silentHost) Raise(Event, error)   {}

// A deadline that outlived the flush would fail a request that the queue no longer has.
func TestFlushLeavesNoDeadline(t *testing.T) {
	const now = time.Second
	out := new(Batch)
	nak := func(q *QP, s roce.Syndrome) {
		q.Receive(now, &q.Path.Header, &roce.Packet{Opcode: roce.Ack, PKey: roce.DefaultPKey, Syndrome: s}, out)
	}
	for timer, start := range map[string]func(*QP){
		"ACK timeout": func(q *QP) { q.Transmit(now, out) },
		"probe":       func(q *QP) { q.Probes = true; q.Transmit(now, out) },
		"RNR wait":    func(q *QP) { q.Transmit(now, out); nak(q, roce.RNRNak(1)) },
	} {
		for way, fail := range map[string]func(*QP){
			"a modify":      func(q *QP) { q.SetState(Error) },
			"a failure":     (*QP).Fail,
			"a fatal NAK":   func(q *QP) { nak(q, roce.NakRemoteAccess) },
			"a failed send": func(q *QP) { q.Sent(errors.New("down")) },
		} {
			q := &QP{
				Config: Config{Service: roce.ServiceRC, Host: silentHost{}, Driver: silentHost{}, Counters: new(Counters)},
				Params: Params{MTU: 256, Timeout: 14, RNRRetry: rnrForever},
			}
			q.Path.Header.Src, q.Path.Header.Dst = netip.IPv6Loopback(), netip.IPv6Loopback()
			q.SetPeer(new(Peer))
			q.SetState(RTS)
			q.Post().Op = OpSend
			out.Reset()
			if start(q); q.Deadline() == 0 {
				t.Fatalf("the %s did not start", timer)
			}
			if fail(q); q.State() != Error || q.Sends() != 0 || q.Deadline() != 0 {
				t.Errorf("%s, then %s: state %d, %d requests and a deadline of %v", timer, way, q.State(), q.Sends(), q.Deadline())
			}
		}
	}
}
