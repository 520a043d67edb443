package transport_test

import (
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// Kernel rxe's answer has the PSN of the last request other than a READ, or 0xffffff.
func TestAnyPSNAnswersAKeepAlive(t *testing.T) {
	s := newScript(t)
	s.qp.SetKeepAlive(s.now, 8*time.Second, 0)
	for _, psn := range []roce.PSN{1<<24 - 1, 1<<24 - 1000, 0, 1000} { // relative to the first
		s.sleep(15 * time.Second)
		if sent, p := len(s.drain()), s.packet(0); sent != 8 || !p.IsKeepAlive() || p.PSN != outPSN.Add(-1) {
			t.Fatalf("%d packets, the first being %+v", sent, p)
		}
		s.send(ack(psn))
	}
	s.expectDrops(drop.StaleResponse, 0)
	s.expectDrops(drop.UnexpectedResponse, 0)

	// The answer to a request still counts, while keep-alives await theirs.
	s.post(request(1, transport.OpSend, 8))
	s.send(ack(0))
	s.expect(1, transport.Success)
	s.sleep(16*time.Second - 1)
	s.expectState(transport.RTS)
	s.sleep(1)
	s.expectState(transport.Error)
}

func TestAKeepAlivesAnswerAcknowledgesNothing(t *testing.T) {
	s := newScript(t)
	s.qp.SetKeepAlive(s.now, time.Second, 0)
	crosses := func(answer roce.PSN) {
		t.Helper()
		s.sleep(time.Second)
		s.post(request(1, transport.OpSend, 8))
		s.send(ack(answer))
		s.expectNothing()
		s.send(ack(answer))
		s.expect(1, transport.Success)
	}
	s.qp.SetSendPSN(1<<24 - 1)
	crosses(1)

	// With READs alone, the numbers come round to that of the last SEND.
	s.post(request(2, transport.OpSend, 8), request(3, transport.OpRead, 8))
	s.send(data(roce.ReadResponseOnly, 3, 8))
	s.expect(2, transport.Success)
	s.expect(3, transport.Success)
	s.qp.SetSendPSN(outPSN.Add(2))
	crosses(2)
}

func TestARequestRenewsTheRoundsOfKeepAlives(t *testing.T) {
	s := newScript(t)
	s.qp.SetKeepAlive(s.now, time.Second, 3)
	for psn := range roce.PSN(2) {
		asked := 0
		for range 10 {
			if s.sleep(time.Second); len(s.drain()) > 0 {
				asked++
				s.send(ack(psn.Add(-1)))
			}
		}
		if asked != 3 || s.qp.Deadline() != 0 {
			t.Fatalf("%d rounds, and then the deadline %v", asked, s.qp.Deadline())
		}
		s.post(request(1, transport.OpSend, 8))
		s.send(ack(psn))
		s.expect(1, transport.Success)
		s.drain()
	}
}
