package explorer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestSettle(t *testing.T) {
	running := lab.Activity{Programs: 1}
	for name, c := range map[string]struct {
		// during holds for a minute, and running after it.
		during           lab.Activity
		traffic, holding time.Duration
		timeout          time.Duration
		want             time.Duration
	}{
		"no program":      {want: 300 * time.Millisecond},
		"an idle server":  {during: running, want: time.Second},
		"retries":         {during: running, traffic: 4 * time.Second, want: 5 * time.Second},
		"endless traffic": {during: running, traffic: time.Hour, want: maxTraffic},
		"a late packet":   {during: running, holding: 10 * time.Second, want: 11 * time.Second},
		"a CM timer":      {during: lab.Activity{Programs: 1, Awaiting: true}, want: 61 * time.Second},
		"an ended ID":     {during: lab.Activity{Programs: 1, Ending: true}, want: quietEnding},

		"a CM timer beyond the timeout": {during: lab.Activity{Programs: 1, Awaiting: true}, timeout: 2050 * time.Millisecond, want: 2100 * time.Millisecond},
		"an ended ID at the timeout":    {during: lab.Activity{Programs: 1, Ending: true}, timeout: time.Millisecond, want: quietEnding},
		"both":                          {during: lab.Activity{Programs: 1, Awaiting: true, Ending: true}, timeout: 2050 * time.Millisecond, want: 2*time.Second + quietEnding},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			limited, cancel := context.WithTimeout(t.Context(), cmp.Or(c.timeout, time.Hour))
			defer cancel()
			settle(t.Context(), limited.Done(), func() (time.Time, bool) {
				return start.Add(min(time.Since(start), c.traffic)), time.Since(start) <= c.holding
			}, func() lab.Activity {
				if time.Since(start) <= time.Minute {
					return c.during
				}
				return running
			})
			if got := time.Since(start); got != c.want {
				t.Errorf("with %s it takes %v, want %v", name, got, c.want)
			}
		})
	}
}

func TestALongAnswerOfTheHealthCommand(t *testing.T) {
	before, after := askHealth(t.Context(), "echo qp 1; seq 10000"), askHealth(t.Context(), "echo qp 2; seq 10000")
	if got := compare(before, after).lines; got != "- qp 1\n+ qp 2\n" {
		t.Errorf("the change is %q", got)
	}
	m := &monitor{ask: func(ctx context.Context) health { return askHealth(ctx, "yes") }}
	if err := m.learn(t.Context(), nil); err == nil || !strings.Contains(err.Error(), "more than 1 MiB") || len(err.Error()) > 200 {
		t.Errorf("an endless answer gives %.200v", err)
	}
}

func TestRoom(t *testing.T) {
	for _, c := range []struct {
		kind                                  fabric.Kind
		interfaces, programs, instances, want int
	}{
		{fabric.Veth, 2, 2, 128, 48},
		{fabric.Veth, 2, 0, 8192, maxJobs},
		{fabric.Memory, 2, 2, 128, 31},
		{fabric.Veth, 10, 2, 128, 4},
		{fabric.Veth, 2, 200, 128, 1},
	} {
		if got := room(c.kind, c.interfaces, c.programs, c.instances); got != c.want {
			t.Errorf("%+v: %d", c, got)
		}
	}
}

func endedBy(s syscall.Signal, killed string) *trial {
	return &trial{Result: &lab.Result{Programs: []lab.Program{{Host: "a", Args: []string{"/bin/server"}, Status: syscall.WaitStatus(s), Ended: true, Killed: killed}}}}
}

func holds(running bool, objects ...verdict.Object) *trial {
	p := verdict.Process{Owner: verdict.Owner{Host: "a", Program: "server"}, Running: running}
	for _, o := range objects {
		p.Hold(o)
	}
	return &trial{Result: &lab.Result{Tally: verdict.Tally{Processes: []verdict.Process{p}}}}
}

func TestWhatIsACrashAndWhatALeak(t *testing.T) {
	clean := holds(true)
	id := func(told string) verdict.Object { return verdict.Object{Kind: trace.KindID, Told: told} }
	qp := func(state string) verdict.Object {
		return verdict.Object{Kind: trace.KindQP, State: state, Told: "REJECTED"}
	}
	behind := func(n int, others, last verdict.Object) *trial {
		return holds(true, append(slices.Repeat([]verdict.Object{others}, n), last)...)
	}
	unchecked := holds(true)
	unchecked.Tally.Unchecked = []string{"server was checked only in part"}
	for name, c := range map[string]struct {
		got  *problem
		want string
	}{
		"a fault":                  {endedBy(syscall.SIGSEGV, "").crash(clean), "server on a was ended by a signal"},
		"the same without faults":  {endedBy(syscall.SIGSEGV, "").crash(endedBy(syscall.SIGSEGV, "")), "server on a"},
		"a new SIGKILL":            {endedBy(syscall.SIGKILL, "").crash(clean), "killed"},
		"the script's own SIGKILL": {endedBy(syscall.SIGKILL, "").crash(endedBy(syscall.SIGKILL, "")), ""},
		"the lab's SIGKILL":        {endedBy(syscall.SIGKILL, "its host crashed").crash(clean), ""},
		"SIGTERM":                  {endedBy(syscall.SIGTERM, "").crash(clean), ""},

		"an ended ID":          {holds(true, id("UNREACHABLE")).leak(clean), "server on a still holds 1 ID after UNREACHABLE"},
		"a QP":                 {holds(true, qp("ERR")).leak(clean), "1 QP after REJECTED"},
		"a QP in a pool":       {holds(true, qp("RESET")).leak(clean), ""},
		"an ID not told":       {holds(true, id("ESTABLISHED")).leak(clean), ""},
		"a program that ended": {holds(false, id("REJECTED")).leak(clean), ""},
		"as without faults":    {holds(true, id("REJECTED")).leak(holds(true, id("DISCONNECTED"))), ""},
		"one more":             {holds(true, id("REJECTED"), id("REJECTED")).leak(holds(true, id("DISCONNECTED"))), "1 ID"},

		"behind many live IDs":   {behind(100, id("ESTABLISHED"), id("REJECTED")).leak(clean), "1 ID after REJECTED"},
		"behind many ended QPs":  {behind(100, qp("ERR"), id("REJECTED")).leak(clean), "1 ID after REJECTED; server on a still holds 100 QPs"},
		"one more than the many": {behind(100, qp("ERR"), qp("ERR")).leak(behind(99, qp("ERR"), qp("ERR"))), "holds 1 QP"},

		"lost events": {unchecked.findings(), "checked only in part"},
	} {
		if (c.got == nil) != (c.want == "") || c.got != nil && !strings.Contains(c.got.summary, c.want) {
			t.Errorf("%s: got %+v, want %q", name, c.got, c.want)
		}
	}
}

func TestAShortTimeoutIsPointedOut(t *testing.T) {
	for timeout, want := range map[time.Duration]bool{10 * time.Second: true, DefaultTimeout: false} {
		hung := holds(true)
		hung.timeout, hung.CutShort = timeout, errors.New("too long")
		hung.Tally.Processes[0].Wait(verdict.Wait{For: verdict.CMEvent, Object: verdict.Object{Kind: trace.KindID, State: "REQ_SENT"}})
		if p := hung.hang(hung); strings.Contains(p.summary, "too short") != want || !strings.Contains(p.details, "REQ_SENT") {
			t.Errorf("after %v: %+v", timeout, p)
		}
	}
}

func TestAnIdleServerIsNoPartOfAHangsCause(t *testing.T) {
	client := verdict.Process{Owner: verdict.Owner{Host: "b", Program: "client"}, Running: true}
	alone, beside := holds(false), holds(true)
	for _, hung := range []*trial{alone, beside} {
		hung.CutShort, hung.Tally.Processes = errors.New("too long"), append(hung.Tally.Processes, client)
	}
	if a, b := alone.hang(holds(true)).cause, beside.hang(holds(true)).cause; a != b || !strings.Contains(a, "client on b") {
		t.Errorf("the causes are %q and %q", a, b)
	}
}

func TestASecondRun(t *testing.T) {
	for _, c := range []struct {
		first, second, want report.Outcome
		repeated            bool
	}{
		{Hung, Hung, Hung, true},
		{Hung, report.Passed, Hung, false},
		{Hung, Crashed, Hung, false},
		{report.Unreached, Leaked, Leaked, false},
		{report.Unreached, report.Passed, report.Passed, false},
	} {
		got := better(report.Case{Outcome: c.first}, report.Case{Outcome: c.second})
		if got.Outcome != c.want || (got.Repeated != nil) != got.Wrong() || got.Wrong() && *got.Repeated != c.repeated {
			t.Errorf("%+v: %+v", c, got)
		}
	}
}
