package rxe_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// valve is a link that a test can make hold its sender back.
type valve struct {
	link.Link
	shut atomic.Bool
}

func (v *valve) Room(roce.Header) (int, time.Duration) {
	if v.shut.Load() {
		return 0, time.Millisecond
	}
	return 1 << 20, 0
}

// heldBack runs body with a QP whose link has no room.
func heldBack(t *testing.T, kind rxe.QPType, body func(s *script, v *valve)) {
	t.Helper()
	scripted(t, kind, func(s *script) {
		check(s.t, s.dev.Close())
		v := &valve{Link: s.wire.Reopen()}
		v.shut.Store(true)
		s.start(v, rxe.Config{NoProbes: true})
		s.open(rxe.QPConfig{Type: kind})
		body(s, v)
	})
}

func TestTimeoutStartsWhenThePacketLeaves(t *testing.T) {
	heldBack(t, rxe.RC, func(s *script, v *valve) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		time.Sleep(12*ackTimeout + 1)
		s.expectWire()
		s.expectNothing()
		v.shut.Store(false)
		time.Sleep(ackTimeout)
		s.expectWire("SEND_ONLY 0 [8]!")
		time.Sleep(time.Millisecond)
		s.expectWire("SEND_ONLY 0 [8]!")
	})
}

func TestStuckLinkHoldsNothingForEver(t *testing.T) {
	heldBack(t, rxe.UC, func(s *script, _ *valve) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8), s.request(2, rxe.OpSend, 8))
		time.Sleep(time.Second - 1)
		s.expectNothing()
		time.Sleep(time.Nanosecond)
		s.expectWire("UC_SEND_ONLY 0 [8]", "UC_SEND_ONLY 1 [8]")
		s.expect(1, rxe.StatusSuccess)
		s.expect(2, rxe.StatusSuccess)
	})
}

// An ACK cannot pass the answer to an earlier READ, and its completion cannot pass it.
func TestCompletionWaitsForAnAckThatIsHeldBack(t *testing.T) {
	heldBack(t, rxe.RC, func(s *script, v *valve) {
		s.postRecv(s.qp, 1, 0, 8)
		read := s.at(data(roce.ReadRequest, 0, 0), 0, 8)
		s.send(read, data(roce.SendOnly, 1, 8), read)
		s.expectWire()
		s.expectNothing()
		v.shut.Store(false)
		time.Sleep(time.Millisecond)
		s.expectWire("READ_RESPONSE_ONLY 0 [8]", "ACK 1") // once, though it was asked for twice
		s.expect(1, rxe.StatusSuccess)
	})
}

// sinkFunc is a completion sink that is a function.
type sinkFunc func(rxe.WC)

func (f sinkFunc) Complete(wc rxe.WC) bool { f(wc); return true }

// The program may exit at the sight of a completion, so the sender must have its answer by then.
func TestNoCompletionIsShownBeforeItsAckHasLeft(t *testing.T) {
	unasked := data(roce.SendOnly, 0, 8)
	unasked.AckReq = false
	for want, p := range map[string]roce.Packet{
		"message": data(roce.SendOnly, 0, 8), "message without AckReq": unasked, "refusal": data(roce.SendOnly, 0, 9),
	} {
		t.Run(want, func(t *testing.T) {
			scripted(t, rxe.RC, func(s *script) {
				var left atomic.Int32
				s.tap.Attach(func(r link.Record) {
					if r.Direction == link.Sent {
						left.Add(1)
					}
				})
				seen := make(chan int32, 1)
				cq := must(s.dev.CreateCQEx(rxe.CQConfig{Depth: 1, Sink: sinkFunc(func(rxe.WC) { seen <- left.Load() })}))
				s.open(rxe.QPConfig{RecvCQ: cq})
				s.postRecv(s.qp, 1, 0, 8)
				s.send(p)
				if synctest.Wait(); <-seen != 1 {
					s.t.Error("the completion came first")
				}
			})
		})
	}
}
