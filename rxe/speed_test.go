package rxe_test

import (
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// polled is a link on which, as on a busy socket, the polling program gets to each
// packet before the device's goroutine does.
type polled struct {
	link.Link
	woken, closed chan struct{}
	closing       sync.Once
}

func (*polled) Spin(int) bool { return false }

func (l *polled) Wake() {
	select {
	case l.woken <- struct{}{}:
	default:
	}
}

func (l *polled) Wait() error {
	select {
	case <-l.woken:
		return nil
	case <-l.closed:
		return net.ErrClosed
	}
}

func (l *polled) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return l.Link.Close()
}

func pollOnly(l link.Link) link.Link {
	return &polled{Link: l, woken: make(chan struct{}, 1), closed: make(chan struct{})}
}

func TestAckRidesWithAPromptReplyAndIsNeverLost(t *testing.T) {
	for name, release := range map[string]func(s *script){
		"poll":    func(s *script) { s.expectNothing() },
		"silence": func(*script) { time.Sleep(500 * time.Microsecond) },
		"close":   func(s *script) { check(s.t, s.qp.Close()) },
		"reset":   func(s *script) { moveTo(s.t, s.qp, rxe.StateReset) },
		"drain":   func(s *script) { check(s.t, s.qp.Drain(s.t.Context())) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScript(t, rxe.Config{}, rxe.QPConfig{})
				check(t, s.dev.Close())
				s.start(pollOnly(s.wire.Reopen()), rxe.Config{})
				s.open(rxe.QPConfig{}, func(a *rxe.QPAttr) { a.Timeout = 0 })
				receive := func(psn roce.PSN) {
					s.postRecv(s.qp, 1, 0, 8)
					s.send(data(roce.SendOnly, psn, 8))
					s.expect(1, rxe.StatusSuccess)
				}
				for psn := range roce.PSN(17) {
					time.Sleep(time.Microsecond)
					receive(psn)
					s.post(s.qp, rxe.SendWR{Op: rxe.OpSend})
					if lines := s.drain(); (lines[0] == "SEND_ONLY 16!" && lines[1] == "ACK 16") != (psn == 16) {
						t.Fatalf("round %d: the device sent %q", psn, lines)
					}
				}
				receive(17)
				s.expectWire()
				release(s)
				s.expectWire("ACK 17")
			})
		})
	}
}

// transfer returns a function that moves one message between two hosts.
func transfer(tb testing.TB, op rxe.Op, size int) func() {
	tb.Helper()
	a, b := twoSides()
	tb.Cleanup(func() { ok(a.dev.Close()); ok(b.dev.Close()) })
	qa, qb := connected(a, b, nil)
	src, dst := must(a.pd.RegisterMR(make([]byte, size), allAccess)), must(b.pd.RegisterMR(make([]byte, size), allAccess))
	wr := rxe.SendWR{Op: op, SGL: []rxe.SGE{src.SGE(0, size)}, Remote: dst.Remote(0)}
	recv := rxe.RecvWR{SGL: []rxe.SGE{dst.SGE(0, size)}}
	return func() {
		if op == rxe.OpSend {
			ok(qb.PostRecv(recv))
			defer b.wait()
		}
		ok(qa.PostSend(wr))
		ok(a.wait().Err)
	}
}

var dataOps = map[rxe.Op]int{rxe.OpWrite: 256 << 10, rxe.OpRead: 256 << 10, rxe.OpSend: 256 << 10, rxe.OpFetchAdd: 8}

func BenchmarkTransfer(b *testing.B) {
	for op, size := range dataOps {
		b.Run(op.String(), func(b *testing.B) {
			move := transfer(b, op, size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for b.Loop() {
				move()
			}
		})
	}
}
