package cm_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// threePaths connects three IDs to target, and returns its ends of them.
func threePaths(w *world, quirks rxe.Quirks) (target *host, ids []*cm.ID) {
	client := w.host()
	target = w.host(func(h *host) { h.rxe.Quirks = quirks })
	target.listen(target.id())
	for range 3 {
		_, id := connect(client, target)
		ids = append(ids, id)
	}
	synctest.Wait()
	return target, ids
}

// cmTrace returns a function that gives the CM's events from now on, with the IDs named A, B and C.
func cmTrace(h *host) func() []string {
	names := map[trace.Object]string{}
	for i, e := range h.traced(trace.CMQPCreate) {
		names[e.Object] = string(rune('A' + i))
	}
	start := len(h.events)
	return func() (lines []string) {
		synctest.Wait()
		for _, e := range h.events[start:] {
			if strings.HasPrefix(string(e.Name), "cm_") || strings.HasPrefix(string(e.Name), "icm_") {
				lines = append(lines, strings.Join(strings.Fields(fmt.Sprint(names[e.Object], " ", e.Name, " ", e.State, " ", e.Status)), " "))
			}
		}
		return lines
	}
}

func TestLinkDownHangEmergesFromTheQuirk(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		h, ids := threePaths(w, rxe.QuirkStuckCursor)
		h.untidy = true
		h.fault("link-down")
		lines := cmTrace(h)
		check(ids[0].Disconnect())
		fails(w.t, h.after(0, cm.EventDisconnected, -110).Err, nil, "down")
		check(ids[1].Disconnect())
		check(ids[2].Disconnect())
		check(errors.Join(ids[0].DestroyQP(), ids[0].Close(), ids[1].DestroyQP()))
		start := time.Now()
		stuck, ok := errors.AsType[*cm.StuckError](ids[1].Close())
		if !ok || time.Since(start) != 10*time.Second || len(stuck.Holders) != 1 {
			w.t.Fatalf("closing B gave %v after %v", stuck, time.Since(start))
		}
		fails(w.t, stuck, nil, "still held by a DREQ posted 10s ago, which has had no completion")
		if diff := cmp.Diff([]string{
			"A cm_disconnect", "A icm_send_dreq ESTABLISHED", "A cm_sent_dreq",
			"A icm_mad_send_err DREQ_SENT LOC_PROT_ERR", "A cm_event_handler DISCONNECTED", "A cm_event_done DISCONNECTED",
			"B cm_disconnect", "B icm_send_dreq ESTABLISHED", "B cm_sent_dreq",
			"C cm_disconnect", "C icm_send_dreq ESTABLISHED", "C cm_sent_dreq",
			"A cm_qp_destroy", "A cm_id_destroy", "B cm_qp_destroy", "B cm_id_destroy",
		}, lines()); diff != "" {
			w.t.Error(diff)
		}
		equal(w.t, "what holds C", ids[2].Info().InFlight, 1)

		closed := make(chan error)
		go func() { closed <- ids[2].Close() }()
		synctest.Wait()
		check(h.Close())
		equal(w.t, "C's Close once the manager is closed", <-closed, nil)
	})
}

// As on Linux 5.10, QP1 sends again after the outage, and never receives.
func TestStuckCursorOnceTheLinkIsBack(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		client, h := w.host(), w.host(func(h *host) { h.rxe.Quirks = rxe.QuirkStuckCursor })
		h.listen(h.id())
		var peers, ids [4]*cm.ID
		for i := range ids {
			peers[i], ids[i] = connect(client, h)
		}
		h.fault("link-down for=1s")
		for _, id := range ids[:3] {
			check(id.Disconnect())
		}
		h.after(0, cm.EventDisconnected, -110)
		h.next(cm.EventTimewaitExit)
		client.silent()
		check(ids[3].Disconnect())
		for _, peer := range peers[1:] {
			equal(w.t, "the peer's ID", client.after(0, cm.EventDisconnected, 0).ID, peer)
			check(peer.Disconnect())
		}
		for range ids[1:] {
			equal(w.t, "the status without a DREP", h.next(cm.EventDisconnected).Status, -110)
		}
	})
}

func TestLinkDownWithoutTheQuirk(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		h, ids := threePaths(w, 0)
		h.fault("link-down")
		for _, id := range ids { // at once, so that some find QP1 stopped
			check(id.Disconnect())
		}
		for _, id := range ids {
			equal(w.t, "the ID", h.after(0, cm.EventDisconnected, -110).ID, id)
		}
		equal(w.t, "the failed sends", len(h.traced(trace.ICMMADSendErr)), 3)
	})
}

func TestIfdownTrace(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		h, ids := threePaths(w, rxe.QuirkStuckCursor)
		h.fault("ifdown")
		lines := cmTrace(h)
		var want []string
		for i, id := range ids {
			fails(w.t, id.Disconnect(), nil, "cannot tell 192.0.2.1")
			want = append(want, "ABC"[i:i+1]+" cm_disconnect", "ABC"[i:i+1]+" icm_send_drep_err TIMEWAIT")
		}
		h.silent()
		for i, id := range ids {
			check(errors.Join(id.DestroyQP(), id.Close()))
			want = append(want, "ABC"[i:i+1]+" cm_qp_destroy", "ABC"[i:i+1]+" cm_id_destroy")
		}
		if diff := cmp.Diff(want, lines()); diff != "" {
			w.t.Error(diff)
		}
	})
}

func TestFlushedQP1GivesNoEventAndNoHang(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		h, ids := threePaths(w, rxe.QuirkFlushOnLinkDown)
		h.fault("link-down")
		check(ids[0].Disconnect())
		h.silent()
		equal(w.t, "the state", ids[0].Info().State, "DREQ_SENT")
	})
}

func TestRejectAfterDestroyQP(t *testing.T) {
	for quirks, want := range map[rxe.Quirks]int{0: 0, rxe.QuirkKeepDestroyedQP: 1} {
		inEmptyWorld(t, func(w *world) {
			a, b := w.host(func(h *host) { h.rxe.Quirks, h.untidy = quirks, quirks != 0 }), w.host()
			b.listen(b.id())
			check(a.connecting(b.at(port)).DestroyQP())
			check(b.own(b.next(cm.EventConnectRequest).ID).Reject(nil))
			a.after(0, cm.EventRejected, 28)
			equal(w.t, "the changes to the destroyed QP", len(a.traced(trace.ModifyAfterDestroy)), want)
		})
	}
}

// session is a connection's whole life: connect, write, send, disconnect, close.
// Whatever fails, each request must complete once and each call must return.
type session struct {
	t         *testing.T
	receives  int
	completed bool
}

func (s *session) setup(c *cm.Conn) error {
	mr := must(c.RegisterMR(make([]byte, 4096), rxe.AccessLocalWrite))
	return c.QP().PostRecv(slices.Repeat([]rxe.RecvWR{{SGL: []rxe.SGE{mr.SGE(0, 4096)}}}, s.receives)...)
}

func (s *session) finish(c *cm.Conn, outstanding int) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	if err := c.Disconnect(ctx); ctx.Err() != nil {
		s.t.Errorf("Disconnect hangs: %v", err)
	}
	n, _ := c.CQ().Poll(make([]rxe.WC, 64))
	equal(s.t, "the number of completions left", n, outstanding)
	start := time.Now()
	if err := c.Close(); err != nil || time.Since(start) != 0 {
		s.t.Errorf("Close took %v: %v", time.Since(start), err)
	}
}

func (s *session) run(a, b *host) {
	ctx, cancel := context.WithCancel(context.Background())
	l := must(b.Listen(fmt.Sprintf(":%d", port), cm.ListenConfig{Conn: cm.ConnConfig{Setup: s.setup}}))
	var server sync.WaitGroup
	server.Go(func() {
		for c, err := l.Accept(ctx); err == nil; c, err = l.Accept(ctx) {
			select {
			case <-c.Done():
			case <-ctx.Done():
			}
			s.finish(c, s.receives)
		}
	})
	if c, err := a.Dial(ctx, b.at(port).String(), cm.ConnConfig{Setup: s.setup}); err == nil {
		s.completed = true
		for range 2 {
			check(c.QP().PostSend(rxe.SendWR{ID: 1, Op: rxe.OpSend, SGL: []rxe.SGE{c.MRs()[0].SGE(0, 3000)}}))
		}
		left := 2 + s.receives
		for sends := 0; sends < 2; left-- {
			wc := completion(s.t, c.CQ())
			sends += int(wc.ID)
			s.completed = s.completed && wc.Err == nil
		}
		s.finish(c, left)
	}
	time.Sleep(2 * tries * activeRetry)
	cancel()
	server.Wait()
	check(l.Close())
}

func TestOutageAtEveryStage(t *testing.T) {
	for _, outage := range []string{"link-down", "carrier-loss", "addr-remove", "ifdown", "device-remove"} {
		for _, stage := range []string{"", "op=req", "op=rep", "op=rtu", "op=send_middle", "op=ack", "op=dreq", "op=drep"} {
			for _, length := range []string{"", "for=1s"} {
				for side := range 2 {
					if outage == "device-remove" && length != "" {
						continue
					}
					rule := strings.Join(strings.Fields(outage+" "+stage+" "+length), " ")
					t.Run(fmt.Sprint(rule, " on ", "ab"[side:side+1]), func(t *testing.T) { testOutage(t, rule, side) })
				}
			}
		}
	}
}

func testOutage(t *testing.T, rule string, side int) {
	inWorld(t, func(w *world, a, b *host) {
		victim := []*host{a, b}[side]
		victim.fault(rule)
		during := session{t: w.t, receives: 3}
		during.run(a, b)
		if len(victim.traced(trace.PortState, trace.GIDDelete)) < 2 && len(victim.traced(trace.GIDDelete)) == 0 {
			w.t.Error("the outage never came")
		}
		if strings.HasPrefix(rule, "carrier-loss op") && strings.HasSuffix(rule, "for=1s") && !during.completed {
			w.t.Error("a short loss of carrier broke the connection")
		}
		victim.faults.Clear()
		victim.sync()
		if strings.HasPrefix(rule, "device-remove") {
			victim.restart()
		}
		afterwards := session{t: w.t, receives: 3}
		if afterwards.run(a, b); !afterwards.completed {
			w.t.Error("no new connection works")
		}
	})
}

// restart replaces the host's device and manager, and tells no peer.
func (h *host) restart() {
	check(errors.Join(h.wire.Close(), h.Close(), h.dev.Close()))
	h.wire = h.wire.Reopen()
	h.start()
}

func TestDeviceRemoval(t *testing.T) {
	for name, remove := range map[string]func(*host){
		"the interface goes":   func(h *host) { h.wire.Remove() },
		"the device is closed": func(h *host) { h.untidy = true; h.dev.Close() },
		"RemoveDevice":         func(h *host) { check(h.RemoveDevice(h.dev)) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				wildcard, bound := b.listen(b.id()), b.id()
				check(bound.Bind(b.at(port + 1)))
				check(bound.Listen(0))
				_, live := connect(a, b)
				a.connecting(b.at(port + 1)) // waits in the backlog
				synctest.Wait()
				remove(b)
				synctest.Wait()
				for _, id := range []*cm.ID{wildcard, bound, live} {
					e := b.next(cm.EventDeviceRemoval)
					equal(w.t, "the ID", e.ID, id)
					fails(w.t, e.Err, cm.ErrNoDevice, "rxe0 was removed")
				}
				b.silent()
				equal(w.t, "the IDs that are still held", len(b.IDs()), 3)
				fails(w.t, live.Disconnect(), cm.ErrNoDevice, "")
				equal(w.t, "the changes to destroyed QPs", len(b.traced(trace.ModifyAfterDestroy)), 0)
				if name == "RemoveDevice" {
					equal(w.t, "the QP's state", qpState(live.QP()), rxe.StateError)
					a.next(cm.EventRejected)
					a.next(cm.EventDisconnected)
					check(b.AddDevice(b.dev))
					connect(a, b) // the wildcard listener is still there
				}
			})
		})
	}
}

func TestBothDisconnectAtOnce(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		w.net.SetLatency(time.Millisecond)
		listener := b.listen(b.id())
		active, passive := connect(a, b)
		check(errors.Join(listener.Close(), active.Disconnect(), passive.Disconnect()))
		equal(w.t, "a's status", a.next(cm.EventDisconnected).Status, 0)
		equal(w.t, "b's status", b.next(cm.EventDisconnected).Status, 0)
		a.silent()
		b.silent()

		client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{})
		result := make(chan error)
		go func() { result <- client.Disconnect(w.t.Context()) }()
		check(errors.Join(server.Disconnect(w.t.Context()), <-result, client.Close(), server.Close()))

		client, server = pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{})
		check(errors.Join(client.Close(), server.Close(), active.Close(), passive.Close()))
		time.Sleep(time.Second)
		equal(w.t, "the entries left", a.Entries()+b.Entries(), 0)
	})
}

func TestAddressEvents(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		id := a.id()
		for dst, status := range map[string]int{"192.0.2.99:1": -110, "198.51.100.1:1": -101} {
			check(id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort(dst), time.Second))
			e := a.next(cm.EventAddrError)
			equal(w.t, "the status for "+dst, e.Status, status)
			fails(w.t, e.Err, nil, "cannot reach")
		}
		a.route(id, b.at(port))
		a.wire.AddAddr(netip.MustParsePrefix("192.0.2.50/24"))
		a.silent()
		a.wire.SetMAC(roce.MAC{2, 9, 9, 9, 9, 9})
		equal(w.t, "the ID", a.next(cm.EventAddrChange).ID, id)
		a.silent()

		abandoned := a.id()
		check(abandoned.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort("192.0.2.99:1"), 0))
		check(abandoned.Close())
		a.silent()
	})
}
