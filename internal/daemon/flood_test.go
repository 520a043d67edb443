package daemon

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func startOnMemory(t *testing.T) (*Daemon, Env) {
	d, err := Start(Config{Links: []link.Link{link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24"))}})
	must(t, err)
	t.Cleanup(func() { d.Close() })
	return d, Env{daemon: d, slots: d.slots}
}

func TestRefusedFramesLeaveRoomInACapture(t *testing.T) {
	r, addr := newRecorder(nil, 1<<20), netip.MustParseAddr("192.0.2.1")
	for range 2000 {
		r.record(link.Record{Frame: make([]byte, 1000)})
	}
	lost := r.lost
	r.record(link.Record{Packet: link.Packet{Header: roce.Header{Src: addr, Dst: addr}, Data: make([]byte, 1000)}})
	if lost == 0 || r.lost != lost {
		t.Errorf("%d frames of the flood are lost, and %d packets after it", lost, r.lost-lost)
	}
}

func TestDropsLeaveRoomInATrace(t *testing.T) {
	d, env := startOnMemory(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var events []trace.Event
	var lost uint64
	_, err := streamTrace(ctx, env, None{}, func(b TraceBatch) {
		if events, lost = append(events, b.Events...), lost+b.Lost; ctx.Err() == nil {
			for range 2 * traceBacklog {
				d.cfg.Device.Tracer.Emit(trace.Event{Name: trace.PacketDrop, Device: "rxe0"})
			}
			d.cfg.Device.Tracer.Emit(trace.Event{Name: trace.QPRetry, Device: "rxe0"})
			stop()
		}
	})
	must(t, err)
	if !slices.ContainsFunc(events, func(e trace.Event) bool { return e.Name == trace.QPRetry }) || len(events)+int(lost) <= 2*traceBacklog {
		t.Errorf("of %d events, with %d lost, none is the one after the flood", len(events), lost)
	}
}

// The last four bytes of a packet that lacks its ICRC are data.
func TestOnlyTheOwnerSeesABadICRC(t *testing.T) {
	d, env := startOnMemory(t)
	dev, addr := d.slots[0].current(), netip.MustParseAddr("192.0.2.1")
	p := link.Packet{Header: roce.Header{Src: addr, Dst: addr}, Interface: dev.Port().Interface.Index}
	p.Data = (&roce.Packet{Opcode: roce.SendOnly, PKey: roce.DefaultPKey}).Append(nil, &p.Header)
	copy(p.Data[len(p.Data)-roce.ICRCLen:], "pass")
	_, err := dev.Capture.Send([]link.Packet{p})
	must(t, err)
	for deadline := time.Now().Add(time.Minute); dev.Counters().Dropped("bad_icrc") == 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	for uid, shown := range map[int]bool{os.Geteuid(): true, 70001: false} {
		env.Client = ctlsock.Peer{UID: uid}
		stats, err := StatsCall().Serve(t.Context(), env, None{}, nil)
		must(t, err)
		if text := fmt.Sprint(stats); strings.Contains(text, "70 61 73 73") != shown || !strings.Contains(text, "and should be") {
			t.Errorf("uid %d is shown %s", uid, text)
		}
	}
}
