package cm_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func heapInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// load returns n, or less under the race detector, which is ten times slower.
func load(n, underRace int) int {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return underRace
	}
	return n
}

func TestChurn(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b := w.host(quiet), w.host(quiet)
		pd, _ := b.verbs()
		mr := must(pd.RegisterMR(make([]byte, 8), rxe.AccessLocalWrite|rxe.AccessRemoteWrite))
		defer mr.Close()
		b.serve(":7174", cm.ListenConfig{Conn: cm.ConnConfig{PD: pd}})
		var heap, goroutines int
		start := time.Now()
		rounds := load(10000, 1000)
		for round := range rounds {
			if round == 500 {
				synctest.Wait()
				heap, goroutines = heapInUse(), runtime.NumGoroutine()
			}
			c := must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{}))
			check(c.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite, Inline: fmt.Appendf(nil, "%08d", round), Remote: mr.Remote(0)}))
			check(completion(w.t, c.CQ()).Err)
			check(c.Close())
		}
		synctest.Wait()
		last := make([]byte, 8)
		must(mr.ReadAt(last, 0))
		equal(w.t, "the last write", string(last), fmt.Sprintf("%08d", rounds-1))
		equal(w.t, "the time spent on timers", time.Since(start), 0)
		// The runtime counts a goroutine for a moment after the bubble has seen it end.
		if grown := heapInUse() - heap; grown > 512<<10 || runtime.NumGoroutine() > goroutines+10 {
			w.t.Errorf("the heap grew by %d bytes, and the goroutines from %d to %d", grown, goroutines, runtime.NumGoroutine())
		}
	})
}

func TestManyDialsAtOnce(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b := w.host(quiet), w.host(quiet)
		b.serve(":7174", cm.ListenConfig{})
		conns, start := make([]*cm.Conn, 1000), time.Now()
		var wg sync.WaitGroup
		for i := range conns {
			wg.Go(func() { conns[i] = must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{})) })
		}
		wg.Wait()
		equal(w.t, "the time spent on timers", time.Since(start), 0)
		a.untidy = true
		check(a.Close()) // more teardown messages than QP1's send queue holds
		synctest.Wait()
		equal(w.t, "b's IDs", len(b.IDs()), 1)
	})
}

// Bursts beyond the peer's backlog and its room for unread messages lose nothing.
func TestBurstsArePaced(t *testing.T) {
	for name, end := range map[string]func(*host) error{
		"Close":        func(h *host) error { return h.Close() },
		"RemoveDevice": func(h *host) error { return h.RemoveDevice(h.dev) },
	} {
		t.Run(name, func(t *testing.T) {
			inEmptyWorld(t, func(w *world) {
				a, b := w.host(quiet), w.host(quiet)
				w.net.SetLatency(time.Millisecond) // so that a burst arrives all at once
				b.serve(":7174", cm.ListenConfig{})
				var wg sync.WaitGroup
				for range load(5000, 700) {
					wg.Go(func() { must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{})) })
				}
				wg.Wait()
				equal(w.t, "the repeated messages", a.Counters().Repeated, 0)
				time.Sleep(time.Second)
				a.untidy = true
				check(end(a))
				time.Sleep(time.Second)
				equal(w.t, "b's IDs", len(b.IDs()), 1)
			})
		})
	}
}

func TestQueueCloseIsPaced(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b := w.host(quiet), w.host(quiet)
		w.net.SetLatency(time.Millisecond) // so that a burst arrives all at once
		b.serve(":7174", cm.ListenConfig{})
		n := load(5000, 700)
		for i := range n {
			id := a.route(must(a.NewID(a.queue)), b.at(port))
			check(id.Connect(&cm.ConnParam{QPN: uint32(100 + i)}))
			a.next(cm.EventConnectResponse)
			check(id.Establish())
		}
		a.listen(must(a.NewID(a.queue)))
		time.Sleep(time.Second)

		before := a.Counters().Sent
		go a.queue.Close()
		synctest.Wait()
		equal(w.t, "the teardown messages before the first pause", a.Counters().Sent-before, 128)
		equal(w.t, "the IDs left, without the listener", len(a.IDs()), n-128)
		_, _, err := a.queue.Poll()
		fails(w.t, err, cm.ErrClosed, "")
		time.Sleep(time.Second)
		equal(w.t, "b's IDs", len(b.IDs()), 1)
	})
}

func TestSilentPeerHoldsUpNoOtherDial(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b, silent := w.host(quiet), w.host(quiet), w.host(quiet)
		silent.fault("drop")
		b.serve(":7174", cm.ListenConfig{})
		ctx, cancel := context.WithTimeout(w.t.Context(), 1500*time.Millisecond)
		defer cancel()
		var wg sync.WaitGroup
		start := time.Now()
		for range 1200 {
			wg.Go(func() {
				_, err := a.Dial(ctx, "192.0.2.3:7174", cm.ConnConfig{})
				fails(w.t, err, context.DeadlineExceeded, "192.0.2.3")
			})
		}
		synctest.Wait()
		check(must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{})).Close())
		equal(w.t, "the time that the other dial lost", time.Since(start), 0)
		wg.Wait()
		equal(w.t, "the time until all gave up", time.Since(start), 1500*time.Millisecond)
	})
}

// flood sends requests that never finish, each from a new QP.
func (p *peer) flood(from, to int) {
	req := p.req()
	for i := from; i < to; i++ {
		req.LocalID, req.QPN = uint32(1+i), uint32(100+i)
		p.inject(mad.MAD{Message: req}.Append(nil))
	}
}

func TestFloodLocksNobodyOut(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b := w.host(quiet), w.host(quiet)
		b.serve(":7174", cm.ListenConfig{})
		p := w.peer(b)
		heap, start := heapInUse(), time.Now()
		const burst, halfOpen = 1000, 4096
		requests := load(20000, 5000)
		for i := 0; i < requests; i += burst {
			p.flood(i, i+burst)
			check(must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{})).Close())
			p.inbox = p.collect()[:0]
		}
		equal(w.t, "the time that the real client lost", time.Since(start), 0)
		counters := b.Counters()
		if counters.Evicted == 0 || len(b.IDs()) > halfOpen+1 {
			w.t.Errorf("%d IDs are left, with the counters %+v", len(b.IDs()), counters)
		}
		if grown := heapInUse() - heap; grown > 64<<20 {
			w.t.Errorf("the heap grew by %d MiB", grown>>20)
		}
		time.Sleep(tries * activeRetry)
		equal(w.t, "the IDs once the timers ran out", len(b.IDs()), 1)
	})
}

// The manager is held up meanwhile, by a trace recorder, so that its inbox fills.
func TestCrowdedInboxShedsTheFlood(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		h := w.host(quiet)
		flooder, client := w.peer(h), w.peer(h)
		resume := make(chan struct{})
		detach := h.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) {
			if e.Name == trace.ICMNoListenerErr {
				<-resume
			}
		}))
		defer detach()
		for i := 0; i < 3000; i += 500 {
			flooder.flood(i, i+500)
			synctest.Wait()
		}
		flooder.send(&mad.DREQ{LocalID: 1, RemoteID: 2})
		client.send(client.req())
		close(resume)
		expect[*mad.REJ](client)
		counters := h.Counters()
		if counters.Shed < 900 || counters.Shed+counters.Received != 3002 {
			w.t.Errorf("the counters are %+v", counters)
		}
		answers := flooder.collect()
		equal(w.t, "the last answer", answers[len(answers)-1].Message.Attribute(), mad.AttrDREP)
	})
}

// Whatever is closed and whenever, every call returns and nothing is left.
func TestCloseAtAnyMoment(t *testing.T) {
	for seed := range uint64(load(200, 50)) {
		inWorld(t, func(w *world, a, b *host) {
			r := rand.New(rand.NewPCG(seed, 0))
			moment := func() time.Duration { return time.Duration(r.IntN(6)) * time.Millisecond }
			w.net.SetLatency(time.Millisecond)
			l := b.serve(":7174", cm.ListenConfig{})
			var wg sync.WaitGroup
			for range 8 {
				begin, timeout := moment(), moment()
				wg.Go(func() {
					time.Sleep(begin)
					ctx, cancel := context.WithTimeout(w.t.Context(), timeout)
					defer cancel()
					if c, err := a.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{}); err == nil {
						c.Disconnect(ctx)
						check(c.Close())
					}
				})
			}
			victim := []*host{a, b}[r.IntN(2)]
			time.Sleep(moment())
			switch r.IntN(4) {
			case 0:
				check(l.Close())
			case 1:
				check(victim.RemoveDevice(victim.dev))
			case 2:
				victim.untidy = true
				check(victim.Close())
			case 3:
				victim.untidy = true
				check(victim.dev.Close())
			}
			wg.Wait()
		})
	}
}

func TestBacklog(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		listener, p := b.id(), w.peer(b)
		check(listener.Bind(b.at(port)))
		check(listener.Listen(3))
		p.flood(0, 10)
		p.quietFor(time.Second)
		equal(w.t, "the queue's length", b.queue.Len(), 3)
		equal(w.t, "the dropped requests", b.Counters().BacklogFull, 7)

		a.connecting(b.at(port)) // takes the place of the peer's first
		synctest.Wait()
		for _, want := range []netip.Addr{p.addr, p.addr, a.addr} {
			equal(w.t, "the request's source", b.own(b.next(cm.EventConnectRequest).ID).RemoteAddr().Addr(), want)
		}
		p.flood(9, 10)
		equal(w.t, "the repeated request", b.own(b.next(cm.EventConnectRequest).ID).Info().RemoteID, 10)
	})
}

func TestHalfOpenLimit(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		h.listen(h.id())
		p.flood(0, 3)
		synctest.Wait()
		oldest := h.accepting()
		h.accepting()
		h.accepting()
		e := h.after(0, cm.EventUnreachable, -105)
		equal(h.t, "the ID", e.ID, oldest)
		fails(h.t, e.Err, cm.ErrEvicted, "before 2 newer ones")
		equal(h.t, "its QP's state", qpState(oldest.QP()), rxe.StateError)
		p.inbox = p.collect()[3:]
		equal(h.t, "the reason", expect[*mad.REJ](p).Reason, mad.RejectNoResources)
	}, func(h *host) { h.cm.MaxHalfOpen = 2 })
}

// BenchmarkIdleConnections reports the time and the memory for both ends of a connection.
func BenchmarkIdleConnections(b *testing.B) {
	for _, n := range []int{1000, 10000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			var spent time.Duration
			for b.Loop() {
				client, server, stop := twoHosts()
				l, accepted := must(server.Listen(":7174", cm.ListenConfig{})), make(chan *cm.Conn, n)
				go func() {
					for c, err := l.Accept(context.Background()); err == nil; c, err = l.Accept(context.Background()) {
						accepted <- c
					}
				}()
				heap, start := heapInUse(), time.Now()
				for range n {
					must(client.Dial(b.Context(), "192.0.2.2:7174", cm.ConnConfig{}))
					<-accepted
				}
				spent += time.Since(start)
				b.ReportMetric(float64(heapInUse()-heap)/float64(n), "bytes/conn")
				stop()
			}
			b.ReportMetric(float64(spent.Microseconds())/float64(n*b.N), "µs/conn")
		})
	}
}

// BenchmarkIdleHosts reports the memory of a link, a device and its manager.
func BenchmarkIdleHosts(b *testing.B) {
	for b.Loop() {
		network, heap := link.NewNetwork(), heapInUse()
		managers := make([]*cm.Manager, 1000)
		for i := range managers {
			addr := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, byte(i / 250), byte(1 + i%250)}), 16)
			managers[i] = must(cm.New(cm.Config{}, must(rxe.New(network.AddHost("eth0", addr), rxe.Config{}))))
		}
		b.ReportMetric(float64(heapInUse()-heap)/float64(len(managers)), "bytes/host")
		for _, m := range managers {
			dev := m.Devices()[0]
			check(m.Close())
			check(dev.Close())
		}
	}
}
