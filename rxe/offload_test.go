package rxe_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/test/nic"
)

// offloadBed moves data between two hosts. The one that sends it has a NIC that segments.
type offloadBed struct {
	a, b   *host
	qp     *rxe.QP
	nic    *nic.Link
	log    bytes.Buffer
	op     rxe.Op
	size   int
	chunks int
}

func newOffloadBed(t *testing.T, op rxe.Op, segment nic.Segmenter, noProbes bool) *offloadBed {
	o, network := &offloadBed{op: op}, link.NewNetwork()
	cfg := rxe.Config{NoProbes: noProbes, Logger: slog.New(slog.NewTextHandler(&o.log, &slog.HandlerOptions{Level: slog.LevelWarn}))}
	o.a, o.b = newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
	sender := map[rxe.Op]*host{rxe.OpWrite: o.a, rxe.OpRead: o.b}[op]
	check(t, sender.dev.Close())
	o.nic = nic.New(sender.wire.Reopen(), segment)
	sender.start(o.nic, cfg)
	o.qp, _ = connect(o.a, o.b, rxe.RC)
	return o
}

// forEachLoad runs a test with every kind of traffic that shares frames.
func forEachLoad(t *testing.T, first nic.Segmenter, test func(*testing.T, *offloadBed)) {
	for _, load := range []struct {
		op           rxe.Op
		size, chunks int
	}{
		{rxe.OpWrite, 256 << 10, 1}, {rxe.OpWrite, 1500, 1}, {rxe.OpWrite, 512, 8},
		{rxe.OpRead, 256 << 10, 1}, {rxe.OpRead, 1500, 1},
	} {
		for _, noProbes := range []bool{false, true} {
			t.Run(fmt.Sprintf("%d %v of %d, NoProbes %t", load.chunks, load.op, load.size, noProbes), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					o := newOffloadBed(t, load.op, first, noProbes)
					o.size, o.chunks = load.size, load.chunks
					test(t, o)
				})
			})
		}
	}
}

// packs repeats the load, and returns how many of those times super-frames were sent.
func (o *offloadBed) packs(times int) (packed int) {
	requests := make([]rxe.SendWR, o.chunks)
	for i := range requests {
		requests[i] = rxe.SendWR{Op: o.op, SGL: o.a.sgl(0, o.size), Remote: o.b.mr.Remote(0)}
	}
	for range times {
		before := o.nic.Packed()
		o.a.post(o.qp, requests...)
		for range requests {
			o.a.expect(0, rxe.StatusSuccess)
		}
		if synctest.Wait(); o.nic.Packed() > before {
			packed++
		}
	}
	return packed
}

func (o *offloadBed) warnings() int { return strings.Count(o.log.String(), "tx-udp-segmentation off") }

// expectRefusal repeats the load until the warning, and then expects only single frames.
func (o *offloadBed) expectRefusal(t *testing.T, within int) {
	t.Helper()
	for all, tries := 0, 0; o.warnings() == 0; all, tries = all+1, tries+o.packs(1) {
		if tries >= within || all == 200 {
			t.Fatalf("no warning after %d messages in super-frames", tries)
		}
	}
	if n := o.packs(10); n > 0 {
		t.Fatalf("%d messages in super-frames after the warning", n)
	}
}

// Otherwise the last packet of a READ's answer, which is too long for the frame before it,
// overtakes that in the receiver's GRO.
func TestSingleFramesAreChecksummedOnceOthersWere(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		var asked []bool
		s.tap.Attach(func(r link.Record) {
			if r.Direction == link.Sent {
				asked = append(asked, r.Packet.Checksummed)
			}
		})
		for _, length := range []int{1, 2 * scriptMTU, 1} {
			s.post(s.qp, s.request(0, rxe.OpWrite, length))
		}
		if want := []bool{false, true, true, true}; !slices.Equal(asked, want) {
			t.Errorf("checksums were asked for: %v, want %v", asked, want)
		}
	})
}

func TestSuperFramesStopWhereTheyAreSpoiled(t *testing.T) {
	for name, segment := range map[string]nic.Segmenter{"one ID": nic.RepeatsID, "lost whole": nic.LosesFrames} {
		t.Run(name, func(t *testing.T) {
			forEachLoad(t, segment, func(t *testing.T, o *offloadBed) {
				o.expectRefusal(t, 3)
				time.Sleep(time.Second)
				if n := o.packs(10); n != 1 || o.warnings() != 1 {
					t.Fatalf("%d tries after a second; want one, and one warning:\n%s", n, &o.log)
				}
				o.nic.Change(nic.CountsIDs, 0)
				if time.Sleep(2 * time.Second); o.packs(10) > 0 {
					t.Error("the second pause was no longer than the first")
				}
				if time.Sleep(2 * time.Second); o.packs(20) < 15 {
					t.Error("single frames after the NIC was mended")
				}
			})
		})
	}
}

func TestSuperFramesStopWhenThePathChanges(t *testing.T) {
	forEachLoad(t, nic.CountsIDs, func(t *testing.T, o *offloadBed) {
		if o.packs(20) < 15 {
			t.Fatal("single frames on a good NIC")
		}
		o.nic.Change(nic.RepeatsID, 0)
		o.expectRefusal(t, 30) // a responder first has to see its last good probe through 16 READs
	})
}

func TestSuperFramesGoOnUnderRandomLoss(t *testing.T) {
	forEachLoad(t, nic.CountsIDs, func(t *testing.T, o *offloadBed) {
		o.packs(20)
		o.nic.Change(nic.CountsIDs, 0.05)
		if o.packs(min(400, 4<<20/o.size)) == 0 || o.warnings() != 0 {
			t.Errorf("super-frames stopped:\n%s", &o.log)
		}
	})
}

func TestQPWithoutRetriesLeavesTheTrialToOthers(t *testing.T) {
	for _, adjust := range []func(*rxe.QPAttr){func(a *rxe.QPAttr) { a.RetryCount = 0 }, func(a *rxe.QPAttr) { a.Timeout = 0 }} {
		synctest.Test(t, func(t *testing.T) {
			o := newOffloadBed(t, rxe.OpWrite, nic.RepeatsID, false)
			o.size, o.chunks = 64<<10, 1
			patient := o.qp
			strict, _ := connect(o.a, o.b, rxe.RC, adjust)
			if o.qp = strict; o.packs(3) > 0 {
				t.Error("super-frames before any had arrived")
			}
			o.nic.Change(nic.CountsIDs, 0)
			o.qp = patient
			o.packs(1)
			if o.qp = strict; o.packs(3) < 3 {
				t.Error("single frames after a super-frame had arrived")
			}
		})
	}
}
