package check

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/rxe/trace"
)

// These tests feed events directly, for orders and amounts that a real device
// does not give on demand. engine_test.go has real programs.

func feed(events ...trace.Event) *Checker {
	c := new(Checker)
	for _, e := range events {
		c.Record(e)
	}
	return c
}

func wantRules(t *testing.T, c *Checker, want ...Rule) {
	t.Helper()
	var got []Rule
	for _, f := range c.Findings() {
		got = append(got, f.Rule)
	}
	if !slices.Equal(got, want) {
		t.Errorf("want %v, got\n%s", want, report(c))
	}
}

func report(c *Checker) string { return new(c.Result()).Text() }

func obj(kind trace.Kind, serial int) trace.Object {
	return trace.Object{Kind: kind, Serial: uint64(serial)}
}

func TestKeyErrorMayPrecedeTheMRsEvent(t *testing.T) {
	mr, qp := obj(trace.KindMR, 1), obj(trace.KindQP, 2)
	made := trace.Event{Name: trace.ObjectCreate, Device: "rxe0", Object: mr, Key: 7}
	used := trace.Event{Name: trace.LocalKeyError, Device: "rxe0", Object: qp, QPN: 17, Key: 7}
	closed := trace.Event{Name: trace.ObjectDestroy, Device: "rxe0", Object: mr, Key: 7}
	wantRules(t, feed(made, used, closed), MRClosedInUse)
	wantRules(t, feed(made, used)) // a wrong key is no lifecycle mistake
	used.Device = "rxe1"
	wantRules(t, feed(made, closed, used))
}

func TestStaleRejectIsAnErrorOnlyAfterEarlyReuse(t *testing.T) {
	life := func(serial int, device, peer string, events ...string) (list []trace.Event) {
		e := trace.Event{Name: trace.CMSendREQ, Device: device, Object: obj(trace.KindID, serial), QPN: 17,
			Src: netip.MustParseAddrPort("192.0.2.1:9"), Dst: netip.MustParseAddrPort(peer + ":1")}
		list = append(list, trace.Event{Name: trace.ObjectCreate, Object: e.Object}, e)
		for _, e.Status = range events {
			e.Name, e.QPN, e.Code = trace.CMEventHandler, 0, 10
			list = append(list, e)
		}
		return list
	}
	for name, tc := range map[string]struct {
		before []trace.Event
		want   Rule
	}{
		"in use before":    {life(1, "rxe0", "192.0.2.2", "ESTABLISHED", "DISCONNECTED"), EarlyQPNReuse},
		"the caller's QP":  {life(1, "rxe0", "192.0.2.2", "CONNECT_RESPONSE"), EarlyQPNReuse},
		"after timewait":   {life(1, "rxe0", "192.0.2.2", "ESTABLISHED", "DISCONNECTED", "TIMEWAIT_EXIT"), StaleReject},
		"never connected":  {life(1, "rxe0", "192.0.2.2", "UNREACHABLE"), StaleReject},
		"another device's": {life(1, "rxe1", "192.0.2.2", "ESTABLISHED"), StaleReject},
		"another peer's":   {life(1, "rxe0", "192.0.2.3", "ESTABLISHED"), StaleReject},
		"after a restart":  {nil, StaleReject},
	} {
		t.Run(name, func(t *testing.T) {
			wantRules(t, feed(append(tc.before, life(2, "rxe0", "192.0.2.2", "REJECTED")...)...), tc.want)
		})
	}
}

func TestTracersAreKeptApart(t *testing.T) {
	var c Checker
	var tracers [2]trace.Tracer
	var all sync.WaitGroup
	for i := range tracers {
		defer tracers[i].Attach(c.NewRecorder())()
		tracers[i].Emit(trace.Event{Name: trace.ObjectCreate, Object: obj(trace.KindPD, 1), Site: fmt.Sprint("host.go:", i)})
	}
	for i := range tracers {
		all.Go(func() { tracers[i].Emit(trace.Event{Name: trace.ObjectLeak, Object: obj(trace.KindPD, 1)}) })
	}
	all.Wait()
	got := report(&c)
	for _, want := range []string{"PD#1 (made at host.go:", "also: 1 PD made at host.go:", "host.go:0", "host.go:1", "0 errors, 2 warnings\n"} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, got)
		}
	}
}

func TestEventsWithoutNewsAllocateNothing(t *testing.T) {
	var c Checker
	for _, r := range []trace.Recorder{&c, c.NewRecorder()} {
		if n := testing.AllocsPerRun(100, func() {
			r.Record(trace.Event{Name: trace.QPRetry})
			r.Record(trace.Event{Name: trace.QPState})
		}); n != 0 {
			t.Errorf("%T allocates %v times", r, n)
		}
	}
}

// churn is the life of one connection, with a mistake made at a new site.
func churn(c *Checker, n int) {
	qp, mr, id := obj(trace.KindQP, 3*n), obj(trace.KindMR, 3*n+1), obj(trace.KindID, 3*n+2)
	addr := netip.MustParseAddrPort("192.0.2.2:1")
	for _, e := range []trace.Event{
		{Name: trace.ObjectCreate, Object: id},
		{Name: trace.ObjectCreate, Object: qp, QPN: uint32(n + 17), Site: fmt.Sprint("churn.go:", n)},
		{Name: trace.ObjectCreate, Object: mr, Key: uint32(2 * n)},
		{Name: trace.CMSendREQ, Object: id, QPN: uint32(n + 17), Src: addr, Dst: addr},
		{Name: trace.CMEventHandler, Object: id, Status: "ESTABLISHED"},
		{Name: trace.LocalKeyError, Object: qp, Key: uint32(2*n + 1)},
		{Name: trace.ObjectDestroy, Object: qp, Recvs: 1},
		{Name: trace.ObjectDestroy, Object: mr, Key: uint32(2 * n)},
		{Name: trace.ObjectDestroy, Object: id, State: "LINGER"},
	} {
		c.Record(e)
	}
}

func TestMemoryIsBoundedUnderChurn(t *testing.T) {
	var c Checker
	done := 0
	heapAfter := func(n int) int64 {
		for ; done < n; done++ {
			churn(&c, done)
		}
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	const total = 16 * recent.Size
	if early, late := heapAfter(4*recent.Size), heapAfter(total); late-early > 256<<10 {
		t.Errorf("the heap grew from %d to %d bytes", early, late)
	}

	// A flood of warnings hides no error, and recent objects are still known.
	c.Record(trace.Event{Name: trace.WCAfterDestroy, Object: obj(trace.KindQP, 3*(total-recent.Size))})
	findings := c.Findings()
	if f := findings[0]; len(findings) != maxFindings+1 || f.Rule != CompletionAfterDestroy || f.Site != fmt.Sprint("churn.go:", total-recent.Size) {
		t.Errorf("%d findings, the first %+v", len(findings), f)
	}
	if want := fmt.Sprintf("1 error, %d warnings (%d not listed)\n", total, total-maxFindings); !strings.HasSuffix(report(&c), want) {
		t.Errorf("the report does not end in %q", want)
	}
}
