package rxetest_test

import (
	"math"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

func names(r rxetest.Report) []string {
	var all []string
	for _, f := range r.Failures {
		all = append(all, f.Name)
	}
	return all
}

// impatient writes once, and insists on success within a number of retries.
func impatient(retries int) func(rxetest.T, *rxetest.Network) {
	return func(t rxetest.T, net *rxetest.Network) {
		client, server := net.Connect(net.AddHost("a"), net.AddHost("b"), func(attr *rxe.QPAttr) { attr.RetryCount = retries })
		ok(t, write(t, client, server, 1))
	}
}

func TestEachFaultDoesWhatItSays(t *testing.T) {
	// state is what a WRITE of two packets comes to, when the first has the fault.
	type state struct {
		Status               rxe.Status
		Arrived, Repeated    uint64
		Up, Carrier, Address bool
		PeerAlive, Disrupted bool
	}
	for fault, want := range map[rxetest.Fault]state{
		rxetest.Drop:         {rxe.StatusSuccess, 3, 2, true, true, true, true, false},
		rxetest.Duplicate:    {rxe.StatusSuccess, 3, 0, true, true, true, true, false},
		rxetest.Delay:        {rxe.StatusSuccess, 2, 0, true, true, true, true, false},
		rxetest.LinkDown:     {rxe.StatusLocalQPOperation, 0, 0, false, false, true, true, true},
		rxetest.IfDown:       {rxe.StatusLocalQPOperation, 0, 0, false, false, false, true, true},
		rxetest.RemoveDevice: {rxe.StatusLocalQPOperation, 0, 0, false, false, false, true, true},
		rxetest.CarrierLoss:  {rxe.StatusRetryExceeded, 0, 14, true, false, true, true, true},
		rxetest.Crash:        {rxe.StatusRetryExceeded, 0, 14, true, true, true, false, true},
	} {
		t.Run(string(fault), func(t *testing.T) {
			rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
				a, b := net.AddHost("a"), net.AddHost("b")
				client, server := net.Connect(a, b)
				wc, _ := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{client.MR.SGE(0, 2000)}, Remote: server.MR.Remote(0)})
				time.Sleep(time.Minute)
				counters, iface := b.Device().Counters(), a.Device().Port().Interface
				_, noAddress := a.Device().FindGID(a.Addr())
				_, dead := server.QP.Query()
				if got := (state{wc.Status, counters.PacketsReceived, a.Device().Counters().Retransmits, iface.Up, iface.Up && iface.Carrier,
					noAddress == nil, dead == nil, net.Disrupted()}); got != want {
					t.Errorf("got %+v, want %+v", got, want)
				}

				a.Restart()
				a.LinkUp()
				a.SetCarrier(true)
				b.Restart()
				client, server = net.Connect(a, b)
				ok(t, write(t, client, server, 2000))
			}, rxetest.Only(string(fault)+":a:rc_write_first:1"))
		})
	}
}

func TestSinglesAreNamedBySenderKindAndOccurrence(t *testing.T) {
	r := rxetest.Survey(t, impatient(0))
	want := []string{
		"drop:a:rc_write_only:1", "delay:a:rc_write_only:1", "link-down:a:rc_write_only:1", "crash:a:rc_write_only:1",
		"drop:b:ack:1", "delay:b:ack:1", "link-down:b:ack:1", "crash:b:ack:1",
	}
	if !slices.Equal(names(r), want) || r.Packets != 2 || r.Cases != 11 || r.Pairs+r.Unreached+r.Omitted != 0 {
		t.Errorf("%v: %v", r, names(r))
	}
}

func TestPairsReachRetransmissions(t *testing.T) {
	drops := rxetest.Faults(rxetest.Drop, rxetest.Drop)
	all := rxetest.Survey(t, impatient(1), drops, rxetest.Pairs(math.MaxInt))
	want := []string{
		"drop:a:rc_write_only:1,drop:a:rc_write_only:2", "drop:a:rc_write_only:1,drop:b:ack:1",
		"drop:b:ack:1,drop:a:rc_write_only:2", "drop:b:ack:1,drop:b:ack:2",
	}
	if !slices.Equal(names(all), want) || all.Cases != 7 || all.Pairs != 4 {
		t.Errorf("%v: %v", all, names(all))
	}
	some, again := rxetest.Survey(t, impatient(1), drops, rxetest.Pairs(3)), rxetest.Survey(t, impatient(1), drops, rxetest.Pairs(3))
	if some.Pairs != 3 || some.Omitted != 1 || !slices.Equal(names(some), names(again)) {
		t.Errorf("with a budget: %v: %v, and then %v", some, names(some), names(again))
	}
}

func TestPacketsInFlightAtTheEndAreExplored(t *testing.T) {
	r := rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
		client, _ := net.Connect(net.AddHost("a"), net.AddHost("b"))
		ok(t, client.QP.PostSend(rxe.SendWR{Op: rxe.OpWrite}))
	})
	if r.Packets != 2 {
		t.Errorf("a WRITE and its ACK: %v", r)
	}
}

func TestABodyThatFailsAnywayIsRunOnce(t *testing.T) {
	r := rxetest.Survey(t, func(t rxetest.T, net *rxetest.Network) { impatient(7)(t, net); t.Error("always") })
	if r.Cases != 1 || !slices.Equal(names(r), []string{"no-faults"}) {
		t.Errorf("%v: %v", r, names(r))
	}
}

func TestACaseWhosePacketNeverComes(t *testing.T) {
	r := rxetest.Survey(t, impatient(7), rxetest.Only("drop:a:dreq:1"))
	if r.Unreached != 1 || len(r.Failures) != 1 {
		t.Fatal(r)
	}
	contains(t, r.Failures[0].Log, "never sent the packet")
}

func TestEndlessRetriesAreAHang(t *testing.T) {
	t.Parallel()
	f := verdict(t, func(t rxetest.T, net *rxetest.Network) {
		client, _ := net.Connect(net.AddHost("a"), net.AddHost("b"))
		_, err := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpSend}) // for which there is no receive
		t.Error("released: ", err)
	}, rxetest.StormSize(5000))
	if contains(t, f.Log, "after 5000 packets", "explore_test.go:", "(*End).Do"); f.Outcome != rxetest.Hung || strings.Contains(f.Log, "released") {
		t.Errorf("%s: %s", f.Outcome, f.Log)
	}
}

func TestASpinningBodyIsReported(t *testing.T) {
	var stop atomic.Bool
	defer stop.Store(true)
	r := rxetest.Survey(t, func(rxetest.T, *rxetest.Network) {
		for !stop.Load() {
			continue
		}
	}, rxetest.Patience(100*time.Millisecond))
	if len(r.Failures) != 1 || r.Failures[0].Outcome != rxetest.Hung {
		t.Fatal(r)
	}
	contains(t, r.Failures[0].Log, "of real time", "CQ.Wait")
}

func TestThePrintedCommandReplaysOneCase(t *testing.T) {
	if isChild() {
		runs := 0
		t.Run("inner", func(t *testing.T) {
			rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) { runs++; impatient(0)(t, net) })
		})
		t.Logf("%d runs", runs)
		return
	}
	t.Parallel()
	out, passed := child(t, "-test.run=^"+t.Name()+"$")
	contains(t, out, " 11 runs", "8 went wrong", "/inner/crash:b:ack:1 (", "== drop:a:rc_write_only:1", "-x|", ".pcap", ".html", "run the case alone")
	command := regexp.MustCompile(`go test -run '(.*)'`).FindStringSubmatch(out)
	if passed || command == nil {
		t.Fatal(out)
	}
	out, passed = child(t, "-test.run="+command[1])
	if contains(t, out, " 1 runs", "--- FAIL: "+t.Name()+"/inner/drop:a:rc_write_only:1 (", "retry count exceeded"); passed {
		t.Error("the replay has passed")
	}
	out, passed = child(t, "-test.run="+t.Name()+"/inner/duplicate:b:ack:1")
	if contains(t, out, " 1 runs", "--- PASS: "+t.Name()+"/inner/duplicate:b:ack:1 ("); !passed {
		t.Error("the replay of a harmless case has failed")
	}
	out, _ = child(t, "-test.run="+t.Name()+"/inner/drop:a:rc_write_only:2")
	contains(t, out, "never sent the packet", "the last events") // which show what it sent instead
	if out, passed = child(t, "-test.run="+t.Name()+"/inner/matches-nothing"); passed {
		t.Errorf("a pattern has hidden the failures:\n%s", out)
	}
}

func TestExploreRefusesWrongUse(t *testing.T) {
	uses := map[string]rxetest.Option{
		"Veth is not for Explore": rxetest.Veth(), `"melt" is no fault`: rxetest.Faults("melt"), "at least one fault": rxetest.Faults(),
		"must not be negative": rxetest.Pairs(-1), "must be positive": rxetest.Timeout(0), "such as drop:a:req:1": rxetest.Only("x"),
		"sent no packet": {},
	}
	if isChild() {
		for _, opt := range uses {
			t.Run("use", func(t *testing.T) { rxetest.Explore(t, func(rxetest.T, *rxetest.Network) {}, opt) })
		}
		return
	}
	t.Parallel()
	out, _ := child(t, "-test.run=^"+t.Name()+"$")
	for want := range uses {
		contains(t, out, want)
	}
}

// Connect returns no error, so a body has no way to accept one that an outage brings.
func TestAnOutageBeforeConnectIsNoFailure(t *testing.T) {
	faults := rxetest.Faults(rxetest.LinkDown, rxetest.Crash, rxetest.CarrierLoss, rxetest.IfDown, rxetest.RemoveDevice)
	rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
		a, b := net.AddHost("a"), net.AddHost("b")
		for range 2 {
			onA, onB := net.Connect(a, b)
			if err := write(t, onA, onB, 8); err != nil && !net.Disrupted() {
				t.Error(err)
			}
		}
	}, faults)
}

func TestOutagesHaveTheNamesOfFaultRules(t *testing.T) {
	for _, f := range []rxetest.Fault{rxetest.LinkDown, rxetest.CarrierLoss, rxetest.IfDown, rxetest.RemoveDevice} {
		virtual(t, func(_ rxetest.T, net *rxetest.Network) { net.AddHost("a").AddFault(string(f)) })
	}
}
