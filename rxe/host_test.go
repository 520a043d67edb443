package rxe_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	allAccess = rxe.AccessLocalWrite | rxe.AccessRemote | rxe.AccessBindMW
	ipv4Index = 1
	ipv6Index = 2
)

// host is a device on an in-memory network, with one of everything.
type host struct {
	t      *testing.T
	wire   *link.Memory
	faults *fault.Link
	tap    *link.Capture
	dev    *rxe.Device
	events *rxe.EventQueue
	pd     *rxe.PD
	cq     *rxe.CQ
	buf    []byte
	mr     *rxe.MR
}

func addr4(n byte) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, n}) }
func addr6(n byte) netip.Addr { return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: n}) }

func plugIn(network *link.Network, n byte) *link.Memory {
	return network.AddHost(string('a'+rune(n-1)), netip.PrefixFrom(addr4(n), 24), netip.PrefixFrom(addr6(n), 64))
}

// noise is made once, as the race detector slows a generator far more than a copy.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 1<<20+256)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// newHost makes the host with address n, and 1 MiB of registered random bytes.
func newHost(t *testing.T, network *link.Network, n byte, cfg rxe.Config) *host {
	t.Helper()
	h := &host{t: t, wire: plugIn(network, n), buf: slices.Clone(noise()[n:][:1<<20])}
	h.faults = fault.Wrap(h.wire)
	h.tap = link.NewCapture(h.faults)
	h.start(h.tap, cfg)
	t.Cleanup(func() { check(t, h.dev.Close()) })
	return h
}

func (h *host) start(l link.Link, cfg rxe.Config) {
	h.dev = must(rxe.New(l, cfg))
	h.events = h.dev.NewEventQueue()
	h.pd = must(h.dev.AllocPD())
	h.cq = must(h.dev.CreateCQ(4096))
	h.mr = must(h.pd.RegisterMR(h.buf, allAccess))
}

// twoHosts runs body in virtual time, with probes off so that packets can be counted.
func twoHosts(t *testing.T, body func(t *testing.T, a, b *host)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		network := link.NewNetwork()
		cfg := rxe.Config{NoProbes: true}
		body(t, newHost(t, network, 1, cfg), newHost(t, network, 2, cfg))
	})
}

// must is for set-up that cannot fail unless the engine is broken.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func second[T any](_ T, err error) error { return err }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks an error's kind, if that is not nil, and its words.
func wantError(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("error is %v, want one of kind %v", err, kind)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("error %q lacks %q", err, w)
		}
	}
}

func (h *host) newQP(cfg rxe.QPConfig) *rxe.QP {
	if cfg.SendCQ == nil {
		cfg.SendCQ = h.cq
	}
	if cfg.RecvCQ == nil {
		cfg.RecvCQ = h.cq
	}
	return must(h.pd.CreateQP(cfg))
}

func join(t *testing.T, a, b *rxe.QP, gidIndex int, adjust ...func(*rxe.QPAttr)) {
	t.Helper()
	ea, eb := must(a.Endpoint(gidIndex)), must(b.Endpoint(gidIndex))
	check(t, a.Connect(t.Context(), ea, eb, adjust...))
	check(t, b.Connect(t.Context(), eb, ea, adjust...))
}

// connect returns two connected QPs with different numbers.
func connect(a, b *host, kind rxe.QPType, adjust ...func(*rxe.QPAttr)) (qa, qb *rxe.QP) {
	a.t.Helper()
	check(a.t, b.newQP(rxe.QPConfig{}).Close())
	qa, qb = a.newQP(rxe.QPConfig{Type: kind}), b.newQP(rxe.QPConfig{Type: kind})
	join(a.t, qa, qb, ipv4Index, adjust...)
	return qa, qb
}

func (h *host) sgl(offset, length int) []rxe.SGE { return []rxe.SGE{h.mr.SGE(offset, length)} }

func (h *host) post(qp *rxe.QP, wrs ...rxe.SendWR) {
	h.t.Helper()
	check(h.t, qp.PostSend(wrs...))
}

func (h *host) postRecv(qp *rxe.QP, id uint64, offset, length int) {
	h.t.Helper()
	check(h.t, qp.PostRecv(rxe.RecvWR{ID: id, SGL: h.sgl(offset, length)}))
}

func (h *host) next() rxe.WC {
	h.t.Helper()
	ctx, cancel := context.WithTimeout(h.t.Context(), time.Minute)
	defer cancel()
	var wc [1]rxe.WC
	if _, err := h.cq.Wait(ctx, wc[:]); err != nil {
		h.t.Fatalf("waiting for a completion: %v", err)
	}
	return wc[0]
}

// expect waits for the next completion and checks it, and the words of its error.
func (h *host) expect(id uint64, status rxe.Status, words ...string) rxe.WC {
	h.t.Helper()
	wc := h.next()
	if wc.ID != id || wc.Status != status || (wc.Err == nil) != (status == rxe.StatusSuccess) {
		h.t.Fatalf("request %d completed with %v (%v), want request %d with %v", wc.ID, wc.Status, wc.Err, id, status)
	}
	if wc.Err != nil {
		wantError(h.t, wc.Err, nil, words...)
	}
	return wc
}

func (h *host) expectNothing() {
	h.t.Helper()
	synctest.Wait()
	var wc [1]rxe.WC
	if n := must(h.cq.Poll(wc[:])); n != 0 {
		h.t.Fatalf("request %d completed with %v (%v), want no completion", wc[0].ID, wc[0].Status, wc[0].Err)
	}
}

// expectEvents checks the events since the last call.
func (h *host) expectEvents(want ...rxe.EventType) []rxe.Event {
	h.t.Helper()
	synctest.Wait()
	var got []rxe.Event
	for {
		e, ok, err := h.events.Poll()
		check(h.t, err)
		if !ok {
			break
		}
		if len(got) == len(want) || e.Type != want[len(got)] {
			h.t.Fatalf("event %d is %v (%v), want %v", len(got), e.Type, e.Err, want)
		}
		got = append(got, e)
	}
	if len(got) != len(want) {
		h.t.Fatalf("got %d events, want %v", len(got), want)
	}
	return got
}

func (h *host) expectDrops(reason string, want uint64) {
	h.t.Helper()
	synctest.Wait()
	if got := h.dev.Counters().Dropped(reason); got != want {
		h.t.Fatalf("%d packets dropped as %s, want %d", got, reason, want)
	}
}

func (h *host) inject(rule string) {
	h.t.Helper()
	_, err := h.faults.Add(must(fault.Parse(rule)))
	check(h.t, err)
}

func expectState(t *testing.T, qp *rxe.QP, want rxe.State) rxe.QPInfo {
	t.Helper()
	synctest.Wait()
	info := must(qp.Query())
	if info.State != want {
		t.Fatalf("QP is in %v (%v), want %v", info.State, info.Err, want)
	}
	return info
}

func moveTo(t *testing.T, qp *rxe.QP, state rxe.State) {
	t.Helper()
	check(t, qp.Modify(t.Context(), rxe.QPAttr{State: state}, rxe.AttrState))
}
