package repro

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// lastArrival is how long the last packets get to arrive, so as not to be drawn as lost.
const lastArrival = 100 * time.Millisecond

// stage is what a scenario's program runs on.
type stage struct {
	ctx            context.Context
	fixed          bool
	affected, peer *node
	timeline       *timeline.Timeline
	labels         map[netip.AddrPort]string // of the affected host's connections, by the peer's address
	findings       []check.Finding
}

// abort is the panic by which a program stops at a step that failed, so that the
// programs read as their steps alone. play recovers it.
type abort struct{ err error }

func do(err error) {
	if err != nil {
		panic(abort{err})
	}
}

func must[T any](v T, err error) T {
	do(err)
	return v
}

// play builds the hosts, runs the program and removes them again.
func (s *stage) play(sc Scenario, lab fabric.Kind) (out outcome, err error) {
	network, a, b, err := fabric.NewPair(lab)
	if err != nil {
		return out, err
	}
	// Without probes a lost packet waits for the ACK timeout, as in the kernel.
	cfg := rxe.Config{NoProbes: true}
	s.peer = &node{stage: s, name: sc.peer, port: b, cfg: cfg}
	if cfg.LowestQPN = sc.lowestQPN; !s.fixed {
		cfg.Quirks = sc.quirk
	}
	s.affected = &node{stage: s, name: sc.affected, port: a, cfg: cfg}

	defer func() {
		s.timeline.Stop()
		if s.affected.checker != nil {
			s.findings = s.affected.checker.Findings()
		}
		switch r := recover().(type) {
		case nil:
		case abort:
			err = r.err
		default:
			panic(r)
		}
		time.Sleep(lastArrival)
		err = errors.Join(err, s.affected.Close(), s.peer.Close(), network.Close())
	}()
	s.affected.boot()
	s.peer.boot()
	return sc.program(s), nil
}

// begin ends the preparations, which it sums up, and starts the record.
func (s *stage) begin(format string, args ...any) {
	s.timeline.Restart()
	s.timeline.Note("", fmt.Sprintf(format, args...))
}

// await blocks until c is ready.
func (s *stage) await(what string, c <-chan struct{}) {
	select {
	case <-c:
	case <-s.ctx.Done():
		s.giveUp(what)
	}
}

// giveUp ends the program, whose context has ended.
func (s *stage) giveUp(awaited string) {
	do(fmt.Errorf("waiting for %s: %w", awaited, context.Cause(s.ctx)))
}

// node is one machine. The fields from Host on are new with each boot.
type node struct {
	*stage
	name string
	port *fabric.Port
	cfg  rxe.Config

	*host.Host
	dev     *host.Device
	pd      *rxe.PD
	buffer  *rxe.MR
	events  *trace.Buffer
	checker *check.Checker
}

func (h *node) boot() {
	cfg := host.Config{Device: h.cfg, CM: cm.Config{CloseTimeout: h.patience()}, Tap: h.timeline.Tap(h.name, h.port.MAC)}
	cfg.Device.Tracer, h.events, h.checker = new(trace.Tracer), new(trace.Buffer), new(check.Checker)
	var err error
	h.Host, h.dev, err = host.Start(must(h.port.Open(link.Config{})), cfg)
	do(err)
	h.Watch(h.events)
	h.Watch(h.checker)
	h.Watch(trace.RecorderFunc(func(e trace.Event) { h.timeline.Event(h.name, e) }))
	h.pd = must(h.dev.AllocPD())
	h.buffer = must(h.pd.RegisterMR(make([]byte, slots*slotSize), rxe.AccessLocalWrite))
}

// patience is how long the host waits for a message to come back from QP1, where
// the kernel waits for ever. It is short only where a quirk keeps messages there,
// so that a busy machine cannot give a sound device the symptom.
func (h *node) patience() time.Duration {
	if h.cfg.Quirks&(rxe.QuirkStuckCursor|rxe.QuirkFlushOnLinkDown) != 0 {
		return time.Second
	}
	return 20 * time.Second
}

// crashAndRestart makes the host forget everything without a word to its peer.
func (h *node) crashAndRestart() {
	h.Crash()
	do(h.Close())
	h.boot()
}

func (h *node) fault(rule string) { must(h.dev.Faults.Add(must(fault.Parse(rule)))) }

// note puts a step of the program on the ladder.
func (h *node) note(format string, args ...any) {
	h.timeline.Note(h.name, fmt.Sprintf(format, args...))
}

// A host's buffer has a slot for each request ID.
const slots, slotSize = 8, 4096

func (h *node) recv(id uint64) rxe.RecvWR {
	return rxe.RecvWR{ID: id, SGL: []rxe.SGE{h.buffer.SGE(int(id)*slotSize, slotSize)}}
}

func (h *node) send(id uint64, size int) rxe.SendWR {
	return rxe.SendWR{ID: id, Op: rxe.OpSend, SGL: []rxe.SGE{h.buffer.SGE(int(id)*slotSize, size)}}
}

// pollAll empties a CQ.
func pollAll(cq *rxe.CQ) (all []rxe.WC) {
	for wc := make([]rxe.WC, 1); must(cq.Poll(wc)) > 0; {
		all = append(all, wc[0])
	}
	return all
}
