package rxe_test

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// talk is two hosts that send each other a message in turn.
type talk struct {
	a, b   *host
	qa, qb *rxe.QP
	flags  rxe.SendFlags

	mu   sync.Mutex
	sent []roce.Packet // by b
}

var lateAcks = rxe.QPConfig{LateAcks: true}

// talking runs a test after 100 quick round trips.
func talking(t *testing.T, a, b rxe.QPConfig, flags rxe.SendFlags, body func(*testing.T, *talk)) {
	synctest.Test(t, func(t *testing.T) {
		network := link.NewNetwork()
		k := &talk{a: newHost(t, network, 1, rxe.Config{}), b: newHost(t, network, 2, rxe.Config{}), flags: flags}
		k.qa, k.qb = k.a.newQP(a), k.b.newQP(b)
		join(t, k.qa, k.qb, ipv4Index)
		for range 100 {
			k.say(k.a, k.qa, k.b, k.qb)
			k.say(k.b, k.qb, k.a, k.qa)
		}
		k.b.tap.Attach(func(r link.Record) {
			if p := (roce.Packet{}); r.Direction == link.Sent && p.Parse(r.Packet.Data) == nil {
				k.mu.Lock()
				defer k.mu.Unlock()
				k.sent = append(k.sent, p)
			}
		})
		body(t, k)
	})
}

func (k *talk) say(from *host, own *rxe.QP, to *host, other *rxe.QP) {
	to.postRecv(other, 1, 0, 8)
	from.post(own, rxe.SendWR{ID: 2, Op: rxe.OpSend, Flags: k.flags, Inline: []byte("hello")})
	if to.expect(1, rxe.StatusSuccess); k.flags&rxe.SendUnsignaled == 0 {
		from.expect(2, rxe.StatusSuccess)
	}
}

func (k *talk) expectFromB(t *testing.T, want ...roce.Opcode) {
	t.Helper()
	synctest.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	var got []roce.Opcode
	for _, p := range k.sent {
		got = append(got, p.Opcode)
	}
	if k.sent = nil; !slices.Equal(got, want) {
		t.Errorf("b sent %v, want %v", got, want)
	}
}

func TestUnsignalledRequestIsAcknowledgedWithItsReply(t *testing.T) {
	talking(t, lateAcks, lateAcks, rxe.SendUnsignaled, func(t *testing.T, k *talk) {
		k.say(k.a, k.qa, k.b, k.qb)
		k.expectFromB(t)
		k.say(k.b, k.qb, k.a, k.qa)
		k.expectFromB(t, roce.SendOnly, roce.Ack)

		// After a pause the exchange is no longer quick.
		time.Sleep(time.Millisecond)
		k.say(k.a, k.qa, k.b, k.qb)
		k.expectFromB(t, roce.Ack)
	})
}

func TestSignalledRequestIsAcknowledgedAtOnce(t *testing.T) {
	talking(t, lateAcks, lateAcks, 0, func(t *testing.T, k *talk) {
		k.say(k.a, k.qa, k.b, k.qb)
		k.expectFromB(t, roce.Ack)
	})
}

func TestLastMessageOfAnExchangeDoesNotFail(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *talk){
		"silence":      func(*testing.T, *talk) {},
		"QP closed":    func(t *testing.T, k *talk) { check(t, k.qb.Close()) },
		"error state":  func(t *testing.T, k *talk) { moveTo(t, k.qb, rxe.StateError); k.b.inject("drop") },
		"device close": func(t *testing.T, k *talk) { check(t, k.b.dev.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			talking(t, lateAcks, lateAcks, rxe.SendUnsignaled, func(t *testing.T, k *talk) {
				k.say(k.a, k.qa, k.b, k.qb)
				k.expectFromB(t)
				end(t, k)
				time.Sleep(time.Minute)
				if k.a.expectNothing(); k.a.dev.Counters().Probes != 0 {
					t.Error("the sender had to ask")
				}
			})
		})
	}
}

func TestReceiverMayVanishUnlessItChoseLateAcks(t *testing.T) {
	for _, sender := range []rxe.QPConfig{{}, lateAcks} {
		talking(t, sender, rxe.QPConfig{}, rxe.SendUnsignaled, func(t *testing.T, k *talk) {
			k.say(k.a, k.qa, k.b, k.qb)
			k.b.inject("drop")
			time.Sleep(time.Minute)
			k.a.expectNothing()
		})
	}
}

// Like kernel rxe, this peer acknowledges only what asks for it.
func TestPeerThatOwesNoAckIsAskedButForOneTrialOfLateAcks(t *testing.T) {
	for want, cfg := range []rxe.QPConfig{{}, lateAcks} {
		synctest.Test(t, func(t *testing.T) {
			s, unasked := newScript(t, rxe.Config{}, cfg), 0
			for psn := range roce.PSN(200) {
				s.postRecv(s.qp, 1, 0, 8)
				s.send(data(roce.SendOnly, psn, 8))
				s.expect(1, rxe.StatusSuccess)
				s.post(s.qp, rxe.SendWR{Op: rxe.OpSend, Flags: rxe.SendUnsignaled})
				if s.drain(); s.packet(1).AckReq {
					s.send(ack(psn))
				} else {
					unasked++
				}
			}
			if unasked != want {
				t.Errorf("with LateAcks %v, %d messages asked for no ACK, want %d", cfg.LateAcks, unasked, want)
			}
		})
	}
}
