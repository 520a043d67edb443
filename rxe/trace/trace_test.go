package trace_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/gorxe/gorxe/rxe/trace"
)

// The CM lines are those of Linux 6.1 and 6.12 for the same values.
func TestString(t *testing.T) {
	id := func(e trace.Event) trace.Event {
		e.Object, e.Device = trace.Object{Kind: trace.KindID, Serial: 3}, "rxe0"
		e.Src, e.Dst = netip.MustParseAddrPort("192.0.2.2:7471"), netip.MustParseAddrPort("192.0.2.1:57807")
		return e
	}
	const head = "cm.id=3 src=192.0.2.2:7471 dst=192.0.2.1:57807 "
	for want, e := range map[string]trace.Event{
		"cm_disconnect: " + head + "tos=0":            id(trace.Event{Name: trace.CMDisconnect}),
		"cm_qp_destroy: " + head + "tos=32 qp_num=17": id(trace.Event{Name: trace.CMQPDestroy, QPN: 17, TOS: 32}),
		"cm_id_attach: " + head + "device=rxe0":       id(trace.Event{Name: trace.CMIDAttach}),
		"cm_add_one: device name=rxe0":                {Name: trace.CMAddOne, Device: "rxe0"},

		"cm_event_handler: " + head + "tos=0 DISCONNECTED (10/-110)":       id(trace.Event{Name: trace.CMEventHandler, Status: "DISCONNECTED", Code: -110, Detail: "(10/-110)"}),
		"cm_event_done: " + head + "tos=0 DISCONNECTED consumer returns 0": id(trace.Event{Name: trace.CMEventDone, Status: "DISCONNECTED"}),
		"cm_id_destroy: cm.id=0 src=0.0.0.0:0 dst=0.0.0.0:0 tos=0":         {Name: trace.CMIDDestroy},

		"icm_send_dreq: local_id=1471828315 remote_id=3491312434 state=ESTABLISHED lap_state=LAP_UNINIT": {Name: trace.ICMSendDREQ, LocalID: 1471828315, RemoteID: 3491312434, State: "ESTABLISHED"},
		"icm_mad_send_err: state=DREQ_SENT completion status=LOC_QP_OP_ERR":                              {Name: trace.ICMMADSendErr, LocalID: 1, State: "DREQ_SENT", Status: "LOC_QP_OP_ERR", Detail: "why"},
		"icm_send_rej: local_id=4279841586 remote_id=0 state=REQ_SENT reason=REJ_TIMEOUT":                {Name: trace.ICMSendREJ, LocalID: 4279841586, State: "REQ_SENT", Status: "REJ_TIMEOUT", Code: 4},
		"icm_issue_rej: local_id=1 remote_id=2":                                                          {Name: trace.ICMIssueREJ, LocalID: 1, RemoteID: 2},

		"gid_add: index=0 gid=::ffff:192.0.2.1 netdev=eth0": {Name: trace.GIDAdd, Src: netip.MustParseAddrPort("192.0.2.1:0"), Detail: "eth0"},
		`wc_error: device=rxe0 object=QP#7 qpn=17 status=RETRY_EXC_ERR wr_id=0 detail="no reply\n\x1b[2J"`: {
			Name: trace.WCError, Device: "rxe0", Object: trace.Object{Kind: trace.KindQP, Serial: 7},
			QPN: 17, Status: "RETRY_EXC_ERR", Detail: "no reply\n\x1b[2J",
		},
	} {
		if got := e.String(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func FuzzStringIsOnePrintableLine(f *testing.F) {
	for _, name := range []trace.Name{trace.CMEventHandler, trace.CMAddOne, trace.ICMSendREJ, trace.GIDAdd, trace.PacketDrop, "", "\n"} {
		f.Add(string(name), "a\r\n\x1b[2J\xff\u202e")
	}
	f.Fuzz(func(t *testing.T, name, text string) {
		got := trace.Event{
			Name: trace.Name(name), Device: text, Site: text, State: text, Previous: text, Status: text, Detail: text,
			Object: trace.Object{Kind: trace.Kind(text)}, Src: netip.AddrPortFrom(netip.IPv6Loopback().WithZone(text), 1),
		}.String()
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("not printable: %q", got)
		}
	})
}

func TestFreeWhenOff(t *testing.T) {
	detached := new(trace.Tracer)
	detached.Attach(new(trace.Buffer))()
	for name, tracer := range map[string]*trace.Tracer{"nil": nil, "new": new(trace.Tracer), "detached": detached} {
		allocs := testing.AllocsPerRun(100, func() { tracer.Emit(trace.Event{Name: trace.QPState, Detail: name}) })
		if allocs != 0 || tracer.On() {
			t.Errorf("%s tracer: %v allocations for each event, on = %v", name, allocs, tracer.On())
		}
	}
}

func codes(b *trace.Buffer) (list []int) {
	for _, e := range b.Events() {
		list = append(list, e.Code)
	}
	return list
}

func TestEachRecorderGetsWhatComesWhileAttached(t *testing.T) {
	var tracer trace.Tracer
	var first, second trace.Buffer
	detach := tracer.Attach(&first)
	tracer.Emit(trace.Event{Code: 1})
	tracer.Attach(&second)
	tracer.Emit(trace.Event{Code: 2})
	detach()
	detach()
	tracer.Emit(trace.Event{Code: 3})
	if a, b := codes(&first), codes(&second); !slices.Equal(a, []int{1, 2}) || !slices.Equal(b, []int{2, 3}) {
		t.Errorf("got %v and %v", a, b)
	}
	if first.Events()[0].Time.IsZero() {
		t.Error("the event has no time")
	}
}

func TestBufferKeepsTheLatest(t *testing.T) {
	b := trace.NewBuffer(3)
	for i := range 8 {
		b.Record(trace.Event{Code: i})
	}
	if got := codes(b); !slices.Equal(got, []int{5, 6, 7}) || b.Dropped() != 5 {
		t.Errorf("kept %v and dropped %d", got, b.Dropped())
	}
}

func TestBufferWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := trace.NewBuffer(2)
		b.Record(trace.Event{Code: 0})
		go func() {
			for i := range 5 {
				time.Sleep(time.Second)
				b.Record(trace.Event{Code: i + 1})
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var seen []int
		e, err := b.Wait(ctx, func(e trace.Event) bool { seen = append(seen, e.Code); return e.Code == 4 })
		if err != nil || e.Code != 4 || !slices.Equal(seen, []int{0, 1, 2, 3, 4}) {
			t.Errorf("got %v, %v after looking at %v", e, err, seen)
		}
		if _, err := b.Wait(ctx, func(trace.Event) bool { return false }); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("waiting for nothing gave %v", err)
		}
	})
}

func TestSiteIsTheCaller(t *testing.T) {
	for range 2 { // the second answer is remembered
		_, _, line, _ := runtime.Caller(0)
		direct := trace.Site()
		var emitted string
		trace.RecorderFunc(func(trace.Event) { emitted = trace.Site() }).Record(trace.Event{})
		throughSync := sync.OnceValue(trace.Site)()
		for offset, got := range map[int]string{1: direct, 3: emitted, 4: throughSync} {
			if want := fmt.Sprint("trace/trace_test.go:", line+offset); got != want {
				t.Errorf("Site() = %q, want %q", got, want)
			}
		}
	}
}
