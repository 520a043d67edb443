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

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The timers that a kernel shows on the wire.
const (
	activeRetry  = 4608 * time.Millisecond
	passiveRetry = 4096 * time.Millisecond
	timewait     = 512 * time.Millisecond
	afterMRA     = 66048 * time.Millisecond
	tries        = 16
)

const port = 7174

// world is a network of hosts in a synctest bubble.
type world struct {
	t     *testing.T
	net   *link.Network
	count int
}

// inWorld runs a test with the hosts 192.0.2.1 and 192.0.2.2.
func inWorld(t *testing.T, test func(w *world, a, b *host)) {
	t.Helper()
	inEmptyWorld(t, func(w *world) { test(w, w.host(), w.host()) })
}

func inEmptyWorld(t *testing.T, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(&world{t: t, net: link.NewNetwork()}) })
}

// host is a device and its manager. When the test ends, it must hold nothing.
type host struct {
	*cm.Manager
	t      *testing.T
	addr   netip.Addr
	wire   *link.Memory
	faults *fault.Link
	dev    *rxe.Device
	queue  *cm.Queue
	rxe    rxe.Config
	cm     cm.Config
	quiet  bool // no trace is kept
	untidy bool // the test leaves things open or misuses them on purpose

	mu     sync.Mutex
	events []trace.Event
}

func (w *world) plug() (*link.Memory, netip.Addr) {
	w.count++
	addr := netip.AddrFrom4([4]byte{192, 0, 2, byte(w.count)})
	v6 := netip.MustParsePrefix(fmt.Sprintf("2001:db8::%d/64", w.count))
	return w.net.AddHost(fmt.Sprintf("eth%d", w.count), netip.PrefixFrom(addr, 24), v6), addr
}

func (w *world) host(options ...func(*host)) *host {
	h := &host{t: w.t}
	h.wire, h.addr = w.plug()
	for _, option := range options {
		option(h)
	}
	h.start()
	w.t.Cleanup(h.audit)
	return h
}

func quiet(h *host) { h.quiet = true }

func (h *host) start() {
	h.faults, h.rxe.Tracer = fault.Wrap(h.wire), new(trace.Tracer)
	if !h.quiet {
		h.rxe.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.events = append(h.events, e)
		}))
	}
	h.dev = must(rxe.New(h.faults, h.rxe))
	h.Manager = must(cm.New(h.cm, h.dev))
	h.queue = h.NewQueue()
}

func (h *host) audit() {
	tidy := !h.untidy && !h.t.Failed()
	time.Sleep(tries * activeRetry) // for disconnections that linger
	synctest.Wait()
	if n := h.Entries(); tidy && n != 0 {
		h.t.Errorf("%v still has %d entries; its IDs are %+v", h.addr, n, h.IDs())
	}
	for _, gid := range h.dev.GIDs() {
		if tidy && gid.Refs != 0 {
			h.t.Errorf("%v still has %d references", gid.GID, gid.Refs)
		}
	}
	if err := errors.Join(h.Close(), h.dev.Close()); err != nil {
		h.t.Error(err)
	}
	for _, e := range h.traced(trace.ObjectLeak, trace.WCAfterDestroy, trace.ModifyAfterDestroy) {
		if tidy {
			h.t.Errorf("%v: %s of %v", h.addr, e.Name, e.Object)
		}
	}
}

// traced returns the events with those names, in order.
func (h *host) traced(names ...trace.Name) []trace.Event {
	synctest.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.events), func(e trace.Event) bool { return !slices.Contains(names, e.Name) })
}

func (h *host) at(port uint16) netip.AddrPort { return netip.AddrPortFrom(h.addr, port) }

func (h *host) fault(rule string) {
	must(h.faults.Add(must(fault.Parse(rule))))
	h.sync()
}

func (h *host) sync() {
	h.dev.Sync(context.Background())
	synctest.Wait()
}

// next returns the next event, which must be of that type.
func (h *host) next(want cm.EventType) cm.Event {
	h.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	e, err := h.queue.Get(ctx)
	if err != nil || e.Type != want {
		h.t.Fatalf("%v got %v (%v), want %v", h.addr, e, err, want)
	}
	return e
}

// after is next for an event that is due after exactly d, with a status.
func (h *host) after(d time.Duration, want cm.EventType, status int) cm.Event {
	h.t.Helper()
	start := time.Now()
	e := h.next(want)
	if took := time.Since(start); took != d || e.Status != status {
		h.t.Fatalf("%v came after %v with status %d, want %v and %d", e, took, e.Status, d, status)
	}
	return e
}

// silent lets every timer run out, and expects no event.
func (h *host) silent() {
	h.t.Helper()
	time.Sleep(time.Hour)
	if e, ok, _ := h.queue.Poll(); ok {
		h.t.Fatalf("%v got %v, want nothing", h.addr, e)
	}
}

// own has an ID closed at the end of the test.
func (h *host) own(id *cm.ID) *cm.ID {
	h.t.Cleanup(func() {
		if err := errors.Join(id.DestroyQP(), id.Close()); err != nil {
			h.t.Error(err)
		}
	})
	return id
}

func (h *host) id() *cm.ID { return h.own(must(h.NewID(h.queue))) }

func (h *host) listen(id *cm.ID) *cm.ID {
	check(id.Bind(netip.AddrPortFrom(netip.Addr{}, port)))
	check(id.Listen(0))
	return id
}

// route resolves the address and the route of id.
func (h *host) route(id *cm.ID, dst netip.AddrPort) *cm.ID {
	h.t.Helper()
	check(id.ResolveAddr(netip.AddrPort{}, dst, 0))
	h.next(cm.EventAddrResolved)
	check(id.ResolveRoute())
	h.next(cm.EventRouteResolved)
	return id
}

// verbs returns a PD and a CQ that last until the end of the test.
func (h *host) verbs() (*rxe.PD, rxe.QPConfig) {
	pd, cq := must(h.dev.AllocPD()), must(h.dev.CreateCQ(64))
	h.t.Cleanup(func() {
		for _, qp := range h.dev.QPs() {
			if qp.PD() == pd {
				qp.Close()
			}
		}
		cq.Close()
		pd.Close()
	})
	return pd, rxe.QPConfig{SendCQ: cq, RecvCQ: cq}
}

func (h *host) withQP(id *cm.ID) *cm.ID {
	must(id.CreateQP(h.verbs()))
	h.t.Cleanup(func() { id.DestroyQP() })
	return id
}

// connecting returns an ID with a QP that has sent its request.
func (h *host) connecting(dst netip.AddrPort) *cm.ID {
	h.t.Helper()
	id := h.withQP(h.route(h.id(), dst))
	check(id.Connect(nil))
	return id
}

// accepting accepts the next request.
func (h *host) accepting() *cm.ID {
	h.t.Helper()
	id := h.withQP(h.own(h.next(cm.EventConnectRequest).ID))
	check(id.Accept(nil))
	return id
}

// connect returns both ends of a connection to b, which must be listening.
func connect(a, b *host) (active, passive *cm.ID) {
	a.t.Helper()
	active, passive = a.connecting(b.at(port)), b.accepting()
	a.next(cm.EventEstablished)
	b.next(cm.EventEstablished)
	return active, passive
}

// serve accepts connections until the end of the test, and closes each when it ends.
func (h *host) serve(address string, cfg cm.ListenConfig) *cm.Listener {
	l := must(h.Listen(address, cfg))
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for c, err := l.Accept(ctx); err == nil; c, err = l.Accept(ctx) {
			wg.Go(func() {
				select {
				case <-c.Done():
				case <-ctx.Done():
				}
				c.Close()
			})
		}
	})
	h.t.Cleanup(func() {
		cancel()
		wg.Wait()
		l.Close()
	})
	return l
}

// pair returns both ends of a connection that Dial makes to an address of b.
func pair(a, b *host, address string, dial, accept cm.ConnConfig) (client, server *cm.Conn) {
	a.t.Helper()
	l := must(b.Listen(fmt.Sprintf(":%d", port), cm.ListenConfig{Conn: accept}))
	defer l.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	accepted := make(chan *cm.Conn, 1)
	go func() {
		c, _ := l.Accept(ctx)
		accepted <- c
	}()
	client, err := a.Dial(ctx, address, dial)
	if server = <-accepted; err != nil || server == nil {
		a.t.Fatalf("dialling %s: %v; accepted %v", address, err, server)
	}
	a.t.Cleanup(func() {
		if err := errors.Join(client.Close(), server.Close()); err != nil {
			a.t.Error(err)
		}
	})
	return client, server
}

func completion(t *testing.T, cq *rxe.CQ) rxe.WC {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	var wc [1]rxe.WC
	if _, err := cq.Wait(ctx, wc[:]); err != nil {
		t.Fatalf("no completion: %v", err)
	}
	return wc[0]
}

// talk checks that two connected QPs carry a message each way.
func talk(t *testing.T, one, other *rxe.QP) {
	t.Helper()
	for range 2 {
		buf := make([]byte, 5)
		mr := must(other.PD().RegisterMR(buf, rxe.AccessLocalWrite))
		check(other.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, 5)}}))
		check(one.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")}))
		err := completion(t, one.Config().SendCQ).Err
		if err != nil || completion(t, other.Config().RecvCQ).Err != nil || string(buf) != "hello" {
			t.Fatalf("sending: %v; received %q", err, buf)
		}
		check(mr.Close())
		one, other = other, one
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %+v, want %+v", what, got, want)
	}
}

// fails checks the kind of an error, if kind is not nil, and words in it.
func fails(t *testing.T, err, kind error, words string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want %v with %q", err, kind, words)
	}
}

func text(private []byte) string { return strings.TrimRight(string(private), "\x00") }

func qpState(qp *rxe.QP) rxe.State { return must(qp.Query()).State }
