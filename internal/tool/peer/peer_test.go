package peer

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/rxetest"
)

// outcome is how a run has ended.
type outcome struct {
	Summary
	text string // the reasons and details of its lines
	err  error
}

// run runs a peer on one host towards another, with changes to the usual options.
func run(ctx context.Context, on *rxetest.Host, to string, change func(*Options)) (o outcome) {
	options := Options{Host: netip.MustParseAddr(to), Type: "rc", QPN: 17, RemoteQPN: 17, Size: 8192, Length: 5000, AckTimeout: time.Second}
	change(&options)
	o.Summary, o.err = Run(ctx, on.Device(), options, func(b Batch) {
		for _, line := range b.Lines {
			o.text += line.Reason + ": " + line.Detail + "\n"
		}
	})
	return o
}

// meet runs a responder for a minute, and a requester against it.
func meet(t *testing.T, responder, requester func(*Options)) (resp, req outcome) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		a, b := net.AddHost("a"), net.AddHost("b")
		var running sync.WaitGroup
		running.Go(func() {
			resp = run(t.Context(), b, "10.0.0.1", func(o *Options) { o.Timeout = time.Minute; responder(o) })
		})
		time.Sleep(2 * arpPatience)
		req = run(t.Context(), a, "10.0.0.2", requester)
		running.Wait()
	})
	return resp, req
}

func (o outcome) want(t *testing.T, failure string, words ...string) {
	t.Helper()
	if (o.err == nil) != (failure == "") || o.err != nil && !strings.Contains(o.err.Error(), failure) {
		t.Errorf("the error is %v, want %q", o.err, failure)
	}
	for _, w := range words {
		if !strings.Contains(o.text, w) {
			t.Errorf("no line has %q:\n%s", w, o.text)
		}
	}
}

func TestWrongDataFailsTheRun(t *testing.T) {
	fill := make([]byte, 5000)
	Pattern("counter32be").fill(fill)
	fill[4099] ^= 0x80
	resp, req := meet(t, func(o *Options) { o.Expect = "counter32be" },
		func(o *Options) { o.Ops, o.Fill, o.Expect = []string{"send", "write", "read"}, fill, "counter32be" })
	const words = "wrong_data: from byte 4099 of the message on, the data is 80 00 00 04 01 00 00 04, and should be 00 00 00 04 01 00 00 04; 1 of"
	resp.want(t, "2 messages had other data than --expect counter32be", words)
	req.want(t, "1 message had other data", words)
	if resp.CheckedBytes != 10000 || resp.Served != 3 || req.CheckedBytes != 5000 || req.Completed != 3 {
		t.Errorf("the summaries are %+v and %+v", resp.Summary, req.Summary)
	}
}

func TestARunThatFallsShortFails(t *testing.T) {
	resp, req := meet(t, func(o *Options) { o.Count = 3 }, func(o *Options) { o.Ops, o.Count, o.Expect = []string{"write"}, 2, "00" })
	resp.want(t, "--timeout 1m0s is over, and 2 of 3 requests have been served")
	req.want(t, "--expect has checked nothing")
}

func TestBothEndsExplainARefusal(t *testing.T) {
	resp, req := meet(t, func(o *Options) { o.RKey = 0x1234 }, func(o *Options) { o.Ops, o.RemoteRKey = []string{"read", "send"}, 0x34120000 })
	resp.want(t, "", "access_denied: the R_Key is 0x34120000, and should be 0x1234: its bytes are in the wrong order")
	req.want(t, "read: ", "the host has not taken PSN 0x0", "the key, the range or the region's rights are wrong")

	resp, req = meet(t, func(o *Options) { o.RemotePSN = 0x010000 }, func(o *Options) { o.Ops, o.PSN, o.Length = []string{"send"}, 1, 8 })
	resp.want(t, "", "duplicate_request: the PSN is 0x1, and should be 0x10000: its bytes are in the wrong order")
	req.want(t, "send: ", "unexpected_response: the PSN is 0xffff, and should be 0x1")

	resp, _ = meet(t, func(o *Options) { o.MTU = 512 }, func(o *Options) { o.Ops = []string{"send"} })
	resp.want(t, "", "invalid_request: RC_SEND_FIRST carries 1024 bytes, but this QP's path MTU is 512")
}

func TestAnotherQPsKeyIsNotHeldAgainstThisOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		a, b := net.AddHost("a"), net.AddHost("b")
		var running sync.WaitGroup
		running.Go(func() { run(t.Context(), b, "10.0.0.1", func(o *Options) { o.Timeout, o.RKey = time.Minute, 0x100 }) })
		running.Go(func() {
			bystander := run(t.Context(), b, "10.0.0.1", func(o *Options) { o.Timeout, o.QPN, o.RKey = time.Minute, 18, 0x200 })
			if bystander.want(t, "", "access_denied"); strings.Contains(bystander.text, "should be 0x200") {
				t.Error(bystander.text)
			}
		})
		time.Sleep(2 * arpPatience)
		run(t.Context(), a, "10.0.0.2", func(o *Options) { o.Ops, o.RemoteRKey = []string{"read"}, 0x300 })
		running.Wait()
	})
}

func TestDropsLeaveRoomForOtherLines(t *testing.T) {
	l := newLog(Options{})
	l.size = maxBacklog - 10*lineBytes
	for range 20 {
		l.observe(&diagnose.Sighting{Refusal: diagnose.Refusal{Reason: drop.BadFrame}, Detail: func() string { return "" }})
	}
	l.add(Line{Type: Completed})
	if lines := l.batch.Lines; len(lines) == 0 || lines[len(lines)-1].Type != Completed || len(lines)+l.batch.Lost != 21 {
		t.Errorf("the batch is %+v", l.batch)
	}
}

func TestUCTakesAnyFirstPSNAndSaysSo(t *testing.T) {
	resp, _ := meet(t, func(o *Options) { o.Type = "uc" }, func(o *Options) { o.Type, o.Ops, o.PSN = "uc", []string{"write"}, 9 })
	resp.want(t, "", "PSN 0x0 was expected, but UC starts afresh", "wrote 904 bytes at 0x1000")
}

func TestNumbersThatAreTakenAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		a, _ := net.AddHost("a"), net.AddHost("b")
		var running sync.WaitGroup
		running.Go(func() { run(t.Context(), a, "10.0.0.2", func(o *Options) { o.Timeout = time.Minute }).want(t, "") })
		time.Sleep(2 * arpPatience)
		run(t.Context(), a, "10.0.0.2", func(o *Options) { o.RKey = 0x100 }).want(t, "already has a QP 0x11")
		run(t.Context(), a, "10.0.0.2", func(o *Options) { o.QPN, o.RKey = 18, 0xff }).want(t, "differs from 0xff in its low byte at most")
		run(t.Context(), a, "10.0.0.9", func(o *Options) { o.Ops = []string{"send"} }).want(t, "give its address with --mac")
		running.Wait()
		run(t.Context(), a, "10.0.0.2", func(o *Options) { o.Timeout = time.Second }).want(t, "", "RC QP 0x11 at 10.0.0.1")
	})
}

func TestAResponderEndsAtItsCountWhileRequestsGoOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		net.SetLatency(time.Millisecond)
		a, b := net.AddHost("a"), net.AddHost("b")
		var running sync.WaitGroup
		running.Go(func() {
			run(t.Context(), a, "10.0.0.2", func(o *Options) { o.Ops, o.Length, o.Count = []string{"send"}, 8, 5000 }).want(t, "retry count")
		})
		run(t.Context(), b, "10.0.0.1", func(o *Options) { o.Count = 1 }).want(t, "")
		running.Wait()
	})
}

func TestAResponderEndsWithItsInterface(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		a, _ := net.AddHost("a"), net.AddHost("b")
		time.AfterFunc(time.Minute, a.RemoveDevice)
		run(t.Context(), a, "10.0.0.2", func(*Options) {}).want(t, "removed")
	})
}

func TestASlowReaderLosesLinesAndNoCounts(t *testing.T) {
	const frames, kept = maxBacklog/lineBytes + 10, maxBacklog / lineBytes
	l := newLog(Options{})
	for range frames {
		l.observe(&diagnose.Sighting{Sent: true})
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var got Batch
	if l.report(ctx, func(b Batch) { got = b }); len(got.Lines) != kept || got.Lost != 10 || l.summary.Sent != frames {
		t.Errorf("%d lines, %d lost, %d counted", len(got.Lines), got.Lost, l.summary.Sent)
	}
}

func TestALateFrameLeavesTheSummaryAlone(t *testing.T) {
	l := newLog(Options{})
	summary := l.end()
	l.observe(&diagnose.Sighting{Refusal: diagnose.Refusal{Reason: drop.BadFrame}})
	if len(summary.Drops) != 0 || len(l.batch.Lines) != 0 {
		t.Errorf("the summary has %v, and %d lines follow it", summary.Drops, len(l.batch.Lines))
	}
}
