package rxe_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// segmenter is what a NIC makes of packet n of a super-frame. It reports whether that leaves.
type segmenter func(p *link.Packet, n int) bool

func countsIDs(*link.Packet, int) bool   { return true }
func losesFrames(*link.Packet, int) bool { return false }

func repeatsID(p *link.Packet, n int) bool {
	p.Header.ID -= uint16(n)
	return true
}

// nic is a link that groups packets into frames as a socket does, and cuts those apart again.
type nic struct {
	link.Link

	mu      sync.Mutex
	segment segmenter
	loss    float64
	random  *rand.Rand
	packed  int // packets that have shared a frame
}

func frameLen(packets []link.Packet) int {
	size, n := len(packets[0].Data), 1
	for n < min(len(packets), 62) && !packets[0].Alone && !packets[n].Alone && len(packets[n].Data) <= size && len(packets[n-1].Data) == size {
		n++
	}
	return n
}

func (l *nic) Send(packets []link.Packet) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var wire []link.Packet
	for rest := packets; len(rest) > 0; {
		n := frameLen(rest)
		for i, p := range rest[:n] {
			if (n == 1 || l.segment(&p, i)) && l.random.Float64() >= l.loss {
				wire = append(wire, p)
			}
		}
		if rest = rest[n:]; n > 1 {
			l.packed += n
		}
	}
	_, err := l.Link.Send(wire)
	return len(packets), err
}

// offloadBed moves data between two hosts. The one that sends it has a [nic].
type offloadBed struct {
	a, b   *host
	qp     *rxe.QP
	nic    *nic
	log    bytes.Buffer
	op     rxe.Op
	size   int
	chunks int
}

// forEachLoad runs a test with every kind of traffic that shares frames.
func forEachLoad(t *testing.T, first segmenter, test func(*testing.T, *offloadBed)) {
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
					o := &offloadBed{op: load.op, size: load.size, chunks: load.chunks}
					network := link.NewNetwork()
					cfg := rxe.Config{NoProbes: noProbes, Logger: slog.New(slog.NewTextHandler(&o.log, &slog.HandlerOptions{Level: slog.LevelWarn}))}
					o.a, o.b = newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
					sender := map[rxe.Op]*host{rxe.OpWrite: o.a, rxe.OpRead: o.b}[o.op]
					check(t, sender.dev.Close())
					o.nic = &nic{Link: sender.wire.Reopen(), segment: first, random: rand.New(rand.NewPCG(1, 2))}
					sender.start(o.nic, cfg)
					o.qp, _ = connect(o.a, o.b, rxe.RC)
					test(t, o)
				})
			})
		}
	}
}

func (o *offloadBed) change(segment segmenter, loss float64) {
	o.nic.mu.Lock()
	defer o.nic.mu.Unlock()
	o.nic.segment, o.nic.loss = segment, loss
}

// packs repeats the load, and returns how many of those times super-frames were sent.
func (o *offloadBed) packs(times int) (packed int) {
	requests := make([]rxe.SendWR, o.chunks)
	for i := range requests {
		requests[i] = rxe.SendWR{Op: o.op, SGL: o.a.sgl(0, o.size), Remote: o.b.mr.Remote(0)}
	}
	for range times {
		o.nic.packed = 0
		o.a.post(o.qp, requests...)
		for range requests {
			o.a.expect(0, rxe.StatusSuccess)
		}
		if synctest.Wait(); o.nic.packed > 0 {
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

func TestSuperFramesStopWhereTheyAreSpoiled(t *testing.T) {
	for name, segment := range map[string]segmenter{"one ID": repeatsID, "lost whole": losesFrames} {
		t.Run(name, func(t *testing.T) {
			forEachLoad(t, segment, func(t *testing.T, o *offloadBed) {
				o.expectRefusal(t, 3)
				time.Sleep(time.Second)
				if n := o.packs(10); n != 1 || o.warnings() != 1 {
					t.Fatalf("%d tries after a second; want one, and one warning:\n%s", n, &o.log)
				}
				o.change(countsIDs, 0)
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
	forEachLoad(t, countsIDs, func(t *testing.T, o *offloadBed) {
		if o.packs(20) < 15 {
			t.Fatal("single frames on a good NIC")
		}
		o.change(repeatsID, 0)
		o.expectRefusal(t, 30) // a responder first has to see its last good probe through 16 READs
	})
}

func TestSuperFramesGoOnUnderRandomLoss(t *testing.T) {
	forEachLoad(t, countsIDs, func(t *testing.T, o *offloadBed) {
		o.packs(20)
		o.change(countsIDs, 0.05)
		if o.packs(min(400, 4<<20/o.size)) == 0 || o.warnings() != 0 {
			t.Errorf("super-frames stopped:\n%s", &o.log)
		}
	})
}
