package verdict

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/trace"
)

func printed(t *Tally, failed bool) string {
	var b strings.Builder
	_ = t.Print(&b, failed)
	return b.String()
}

func TestARunThatTestedNothingFails(t *testing.T) {
	tally := Tally{Rules: []Rule{{"a", "drop op=dreq", 0}, {"", "link-down", 1}}}
	const want = `lifecycle check: 0 errors, 0 warnings
check failed: no program opened an RDMA device, so nothing was tested
check failed: the fault rule 'drop op=dreq' on a never fired
checked: 0 devices, 0 connections, 0 packets sent and 0 received; 'drop op=dreq' on a: 0 hits; 'link-down': 1 hit
`
	if got := printed(&tally, false); got != want {
		t.Error(got)
	}
	if tally.Devices, tally.Rules[0].Hits = 1, 1; tally.Problems() != nil {
		t.Error(tally.Problems())
	}
}

func TestLedgerHasOnlyRulesThatWereAdded(t *testing.T) {
	var ledger Rules
	hit := func(onHit func()) error { onHit(); return nil }
	refusal := errors.New("refused")
	for _, host := range []string{"a", "a", "b"} {
		_ = ledger.Add(host, fault.Rule{Action: fault.Drop}, hit)
	}
	err := ledger.Add("a", fault.Rule{Action: fault.LinkDown}, func(func()) error { return refusal })
	if got := ledger.List(); !errors.Is(err, refusal) || !slices.Equal(got, []Rule{{"a", "drop", 2}, {"b", "drop", 1}}) {
		t.Error(got, err)
	}
}

func TestHostsAddUp(t *testing.T) {
	now := time.Now()
	hosts := []Tally{
		{Devices: 1, Sent: 5, FirstFailure: &Completion{Time: now, Flushed: true}},
		{Devices: 2, Sent: 7, FirstFailure: &Completion{Time: now.Add(2)}},
		{FirstFailure: &Completion{Time: now.Add(1)}},
		{FirstFailure: &Completion{Time: now.Add(3)}},
	}
	hosts[0].Connect(End{1, 2}) // to the next host
	hosts[1].Connect(End{2, 1})
	hosts[1].Connect(End{3, 4}) // within one
	hosts[1].Connect(End{4, 3})
	hosts[1].Connect(End{5, 6}) // to a stranger
	var sum Tally
	for i, host := range hosts {
		var copied Tally
		text, _ := json.Marshal(host)
		if err := json.Unmarshal(text, &copied); err != nil {
			t.Fatal(err)
		}
		sum.Add(string(rune('a'+i)), copied)
	}
	if got := sum.Counts(); got != "3 devices, 3 connections, 12 packets sent and 0 received" || sum.FirstFailure.Host != "c" {
		t.Errorf("%s; the first failure is %+v", got, sum.FirstFailure)
	}
}

func TestACleanHostHidesNoErrorOfAnother(t *testing.T) {
	faulty := Tally{Devices: 1, Result: check.Result{Errors: 1, Findings: []check.Finding{{Severity: check.Error, Count: 1}}}}
	var sum Tally
	sum.Add("a", Tally{Devices: 1})
	sum.Add("b", faulty)
	sum.Add("c", Tally{Devices: 1})
	if got := sum.Problems(); !slices.Equal(got, []string{"the checker found 1 error"}) || len(sum.Findings) != 1 || sum.Findings[0].Host != "b" {
		t.Errorf("the problems are %q, and the findings %+v", got, sum.Findings)
	}
}

func TestWhatEndedProcessesLeftMattersOnlyInAFailedRun(t *testing.T) {
	tally := Tally{Devices: 1, FirstFailure: &Completion{Status: "WR_FLUSH_ERR", Flushed: true}}
	tally.Process(Owner{Program: "ended", PID: 1}).Wait(Wait{For: CompletionEvent})
	running := tally.Process(Owner{Program: "run\x1bning", PID: 2})
	running.Running = true
	for qpn := range uint32(100) {
		running.Wait(Wait{For: Requests, Object: Object{Kind: trace.KindQP, QPN: qpn, State: "RTS"}, Recvs: 2})
	}
	running.Wait(Wait{For: CMEvent})
	for _, failed := range []bool{false, true} {
		got := printed(&tally, failed)
		if strings.Contains(got, "ended[1] was waiting") != failed || strings.Contains(got, "WR_FLUSH_ERR") != failed || strings.Contains(got, "\x1b") ||
			!strings.Contains(got, "for 2 receives of QP 2, in RTS\n    for a CM event, on a channel that has no ID\n    for 97 more of these\n") {
			t.Errorf("failed: %v\n%s", failed, got)
		}
	}
}

func TestEndedProcessesMakeRoom(t *testing.T) {
	var tally Tally
	tally.Process(Owner{PID: -1}).Running = true
	for pid := range 1000 {
		tally.Process(Owner{PID: pid})
	}
	if list := tally.Processes; len(list) != MaxProcesses || !list[0].Running || list[len(list)-1].PID != 999 {
		t.Errorf("%d processes, the first %+v", len(list), list[0])
	}
}

func TestAProgramWhoseEventsWereLostFailsTheCheck(t *testing.T) {
	for lost, want := range []string{"", "server[7] on a was checked only in part"} {
		attached := Attached{Check: true}
		attached.Follow(Owner{"a", "server", 7})(trace.Event{}, uint64(lost))
		var sum Tally
		attached.AddTo(&sum)
		if got, _, _ := strings.Cut(strings.Join(sum.Problems(), ""), ","); got != want {
			t.Errorf("with %d lost, the problems are %q", lost, sum.Problems())
		}
	}
}

func TestASendThatIsRefusedSaysWhy(t *testing.T) {
	w := Wait{For: Requests, Object: Object{Kind: trace.KindQP, QPN: 2, State: "RTS"}, Sends: 1, PeerNotReady: true}
	if got := w.String(); got != "1 send of QP 2, in RTS; the peer has no receive posted" {
		t.Error(got)
	}
}
