package link

import (
	"bytes"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// datagram returns the nth UD packet for a QP, which holds a connection request.
func datagram(h roce.Header, iface int, qpn uint32, n int) Packet {
	p := roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), DestQP: qpn, PSN: roce.PSN(n), Payload: mad.MAD{Message: &mad.REQ{}}.Append(nil)}
	return Packet{Header: h, Data: p.Append(nil, &h), Interface: iface}
}

func wantVerdict(t *testing.T, packets []Packet, want Verdict) {
	t.Helper()
	for i, p := range packets {
		if p.Verdict != want {
			t.Fatalf("packet %d from %v to %v has verdict %d, want %d", i, p.Header.Src, p.Header.Dst, p.Verdict, want)
		}
	}
}

// scriptedHost is a guard with a stack that delivers what the test says.
type scriptedHost struct {
	*testing.T
	guard guard

	queue            []Packet
	lost, lookups    int
	waking, unrouted bool
	backlog          bool
	wakes            atomic.Int32
}

func withScriptedHost(t *testing.T, test func(h *scriptedHost)) {
	synctest.Test(t, func(t *testing.T) {
		h := &scriptedHost{T: t}
		h.guard.init(h, func() { h.wakes.Add(1) })
		defer h.guard.timer.Stop()
		test(h)
	})
}

func (h *scriptedHost) collect(each func(netip.AddrPort, netip.Addr, []byte)) (lost int) {
	for _, p := range h.queue {
		each(netip.AddrPortFrom(p.Header.Src, p.Header.SrcPort), p.Header.Dst, p.Data)
	}
	lost, h.queue, h.lost = h.lost, nil, 0
	return lost
}

func (h *scriptedHost) canAsk(int) bool        { return true }
func (h *scriptedHost) wakeOnDelivery(on bool) { h.waking = on }
func (h *scriptedHost) caughtUp() bool         { return !h.backlog }

func (h *scriptedHost) routeBack(flow) returnPath {
	h.lookups++
	return returnPath{exists: !h.unrouted}
}

// screen lends the guard a batch, and expects these packets with the verdict.
func (h *scriptedHost) screen(batch []Packet, verdict Verdict, want ...Packet) {
	h.Helper()
	batch = slices.Clone(batch)
	for i := range batch {
		batch[i].Data = bytes.Clone(batch[i].Data)
		defer clear(batch[i].Data)
	}
	got := h.guard.screen(batch)
	if !slices.EqualFunc(got, want, func(a, b Packet) bool { return a.Header == b.Header && bytes.Equal(a.Data, b.Data) }) {
		h.Fatalf("got %d packets, want %d or others", len(got), len(want))
	}
	wantVerdict(h.T, got, verdict)
}

func (h *scriptedHost) sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func datagramsFrom(src netip.Addr, qpn uint32, count int) (packets []Packet) {
	for i := range count {
		packets = append(packets, datagram(roce.Header{Src: src, Dst: addrB4}, 1, qpn, i))
	}
	return packets
}

func TestGuardWaitsForALateStack(t *testing.T) {
	withScriptedHost(t, func(h *scriptedHost) {
		late, connected := datagramsFrom(addrA4, 17, 3), makePackets(roce.Header{Src: addrA4, Dst: addrB4}, 1, 64)
		h.screen(slices.Concat(late[:2], connected), VerdictAdmitted, connected...)
		if h.sleep(holdTime - 1); !h.waking {
			h.Error("the stack's copy would not end a Wait")
		}
		h.screen(nil, VerdictAdmitted)
		h.queue = late
		h.screen(late[2:], VerdictAdmitted, late...)
	})
}

func TestGuardGivesUpAndThenRests(t *testing.T) {
	withScriptedHost(t, func(h *scriptedHost) {
		dropped, passed := datagramsFrom(addrA4, 17, 2), datagramsFrom(addr("192.0.2.3"), 17, 1)
		h.queue = passed
		h.screen(slices.Concat(dropped, passed), VerdictAdmitted, passed...)
		if h.sleep(holdTime); h.wakes.Load() != 1 {
			h.Fatalf("woken %d times", h.wakes.Load())
		}
		h.screen(nil, VerdictFiltered, dropped...)
		if h.sleep(time.Hour); h.wakes.Load() != 1 || !h.waking || h.guard.held != nil || h.guard.flows != nil {
			h.Errorf("an idle guard was woken %d times, or keeps memory", h.wakes.Load()-1)
		}
	})
}

func TestGuardUsesEachCopyOnce(t *testing.T) {
	withScriptedHost(t, func(h *scriptedHost) {
		p := datagramsFrom(addrA4, roce.GSIQPN, 1)[0]
		h.queue = []Packet{p, p}
		h.screen([]Packet{p, p, p}, VerdictAdmitted, p, p)
		h.sleep(holdTime)
		h.screen(nil, VerdictFiltered, p)
	})
}

func TestGuardKeepsCopiesOnlyWhileItIsBehind(t *testing.T) {
	withScriptedHost(t, func(h *scriptedHost) {
		packets := datagramsFrom(addrA4, 17, 3)
		h.queue, h.lost, h.backlog = packets, 1, true
		h.screen(packets[:1], VerdictAdmitted, packets[0])
		h.sleep(time.Minute)
		h.screen(nil, VerdictAdmitted)
		h.screen(packets[1:2], VerdictAdmitted, packets[1])

		h.backlog = false
		h.sleep(holdTime)
		h.screen(nil, VerdictAdmitted)
		h.screen(packets[2:], VerdictAdmitted)
		h.sleep(holdTime)
		h.screen(nil, VerdictFiltered, packets[2])
	})
}

func TestGuardAfterAnOverflow(t *testing.T) {
	withScriptedHost(t, func(h *scriptedHost) {
		known, stranger := datagramsFrom(addrA4, 17, 4), datagramsFrom(addr("192.0.2.3"), 17, 1)
		h.queue, h.lost = known[:1], 2
		h.screen(slices.Concat(stranger, known), VerdictAdmitted, known[:3]...)
		h.sleep(holdTime)
		if got := h.guard.screen(nil); len(got) != 2 || got[0].Verdict != VerdictPortFull || got[1].Verdict != VerdictFiltered {
			h.Errorf("the stranger's packet and the one beyond the overflow are %+v", got)
		}

		h.sleep(senderTime)
		h.lost = 1
		h.screen(known[:1], VerdictAdmitted)
		h.sleep(holdTime)
		h.screen(nil, VerdictPortFull, known[0])
	})
}

func TestGuardFollowsRoutes(t *testing.T) {
	for qpn, delay := range map[uint32]time.Duration{roce.GSIQPN: 1, 17: holdTime} {
		withScriptedHost(t, func(h *scriptedHost) {
			packets := datagramsFrom(addrA4, qpn, 10)
			for _, verdict := range []Verdict{VerdictAdmitted, VerdictNoRouteBack, VerdictAdmitted} {
				h.queue, h.unrouted = packets, verdict == VerdictNoRouteBack
				h.screen(packets, verdict, packets...)
				h.sleep(delay)
			}
			if h.lookups != 3 {
				h.Errorf("QP %d: %d lookups for 3 batches", qpn, h.lookups)
			}
		})
	}
}

func TestGuardIsBoundedUnderAFlood(t *testing.T) {
	const flood = 2 * maxCopies
	withScriptedHost(t, func(h *scriptedHost) {
		h.backlog = true
		g, judged := &h.guard, 0
		for i := 0; i < flood; i += 32 {
			var batch []Packet
			for j := i; j < i+32; j++ {
				p := datagramsFrom(netip.AddrFrom4([4]byte{10, byte(j >> 16), byte(j >> 8), byte(j)}), roce.GSIQPN, 1)[0]
				switch {
				case j%8 == 0:
					h.queue = append(h.queue, p)
				case i > flood-2*maxHeld:
					p.Data = append(p.Data, make([]byte, 9000)...)
				}
				stray := p
				stray.Header.SrcPort++
				batch, h.queue = append(batch, p), append(h.queue, stray)
			}
			judged += len(g.screen(batch))
			if len(g.held) > maxHeld+32 || g.heldBytes > maxHeldBytes || len(g.flows) > maxSenders || len(g.copies) > maxCopies {
				h.Fatalf("%d packets in %d bytes, %d flows, %d copies", len(g.held), g.heldBytes, len(g.flows), len(g.copies))
			}
		}
		if h.lookups > flood/8+maxLookups {
			h.Errorf("%d lookups for %d delivered packets", h.lookups, flood/8)
		}
		if h.sleep(holdTime); judged+len(g.screen(nil)) != flood {
			h.Error("not every packet got one verdict")
		}
	})
}
