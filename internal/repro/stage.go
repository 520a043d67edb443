package repro

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/lab/cable"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// stage is what a scenario's program runs on.
type stage struct {
	ctx            context.Context
	fixed          bool
	affected, peer *host
	timeline       *timeline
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
func (s *stage) play(sc Scenario, lab cable.Lab) (out outcome, err error) {
	wire, err := cable.New(lab)
	if err != nil {
		return out, err
	}
	// Without probes a lost packet waits for the ACK timeout, as in the kernel.
	cfg := rxe.Config{NoProbes: true}
	s.peer = &host{stage: s, name: sc.peer, nic: wire.B, cfg: cfg}
	if cfg.LowestQPN = sc.lowestQPN; !s.fixed {
		cfg.Quirks = sc.quirk
	}
	s.affected = &host{stage: s, name: sc.affected, nic: wire.A, cfg: cfg}
	s.timeline.hosts = [2]lifeline{{sc.affected, wire.A.Addr}, {sc.peer, wire.B.Addr}}

	defer func() {
		s.timeline.stop()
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
		err = errors.Join(err, s.affected.shutDown(), s.peer.shutDown(), wire.Close())
	}()
	s.affected.boot()
	s.peer.boot()
	return sc.program(s), nil
}

// begin ends the preparations, which it sums up, and starts the record.
func (s *stage) begin(format string, args ...any) {
	s.timeline.start()
	s.timeline.add(entry{note: fmt.Sprintf(format, args...)})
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

// host is one machine. The fields from faults on are new with each boot.
type host struct {
	*stage
	name string
	nic  cable.End
	cfg  rxe.Config

	faults  *fault.Link
	dev     *rxe.Device
	cm      *cm.Manager
	pd      *rxe.PD
	buffer  *rxe.MR
	events  *trace.Buffer
	checker *check.Checker
}

func (h *host) boot() {
	cfg := h.cfg
	cfg.Tracer, h.events, h.checker = new(trace.Tracer), new(trace.Buffer), new(check.Checker)
	cfg.Tracer.Attach(h.events)
	cfg.Tracer.Attach(h.checker)
	cfg.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) { h.timeline.add(entry{host: h.name, event: &e}) }))

	// A packet that is seen above the faults and not below them was lost.
	below := link.NewCapture(must(h.nic.Open()))
	below.Attach(h.timeline.left)
	h.faults = fault.Wrap(below)
	above := link.NewCapture(h.faults)
	above.Attach(h.timeline.sent)

	h.dev = must(rxe.New(above, cfg))
	h.cm = must(cm.New(cm.Config{CloseTimeout: h.patience()}, h.dev))
	h.pd = must(h.dev.AllocPD())
	h.buffer = must(h.pd.RegisterMR(make([]byte, slots*slotSize), rxe.AccessLocalWrite))
}

// patience is how long the host waits for a message to come back from QP1, where
// the kernel waits for ever. It is short only where a quirk keeps messages there,
// so that a busy machine cannot give a sound device the symptom.
func (h *host) patience() time.Duration {
	if h.cfg.Quirks&(rxe.QuirkStuckCursor|rxe.QuirkFlushOnLinkDown) != 0 {
		return time.Second
	}
	return 20 * time.Second
}

func (h *host) shutDown() (err error) {
	if h.cm != nil {
		err = h.cm.Close()
	}
	if h.dev != nil {
		err = errors.Join(err, h.dev.Close())
	}
	h.cm, h.dev = nil, nil
	return err
}

// crashAndRestart makes the host forget everything without a word to its peer.
func (h *host) crashAndRestart() {
	h.fault("drop dir=out")
	do(h.shutDown())
	h.boot()
}

func (h *host) fault(rule string) { must(h.faults.Add(must(fault.Parse(rule)))) }

// note puts a step of the program on the ladder.
func (h *host) note(format string, args ...any) {
	h.timeline.add(entry{host: h.name, note: fmt.Sprintf(format, args...)})
}

// A host's buffer has a slot for each request ID.
const slots, slotSize = 8, 4096

func (h *host) recv(id uint64) rxe.RecvWR {
	return rxe.RecvWR{ID: id, SGL: []rxe.SGE{h.buffer.SGE(int(id)*slotSize, slotSize)}}
}

func (h *host) send(id uint64, size int) rxe.SendWR {
	return rxe.SendWR{ID: id, Op: rxe.OpSend, SGL: []rxe.SGE{h.buffer.SGE(int(id)*slotSize, size)}}
}

// pollAll empties a CQ.
func pollAll(cq *rxe.CQ) (all []rxe.WC) {
	for wc := make([]rxe.WC, 1); must(cq.Poll(wc)) > 0; {
		all = append(all, wc[0])
	}
	return all
}
