package rxe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/spin"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/trace"
)

// CQConfig configures a [CQ]. At most one of Handler and Sink may be set, and a
// CQ that has either cannot be polled. The zero value is a good default.
type CQConfig struct {
	// Depth is how many completions the queue holds. The default is 256.
	Depth int
	// Timestamps sets [WC.Time].
	Timestamps bool
	// Handler is called with each completion, in order, by a goroutine of the CQ.
	// It may post requests and close objects. [QP.Drain] waits for it, so it must
	// not call that for a QP of this CQ.
	Handler func(WC)
	// Sink takes the completions in place of the CQ's own queue.
	Sink CompletionSink
}

// CompletionSink is a completion queue that is kept outside the device, such as
// in the memory of another process.
type CompletionSink interface {
	// Complete takes a completion, or reports false if it has no room, which is an
	// overflow. Calls for one CQ do not overlap. They are made under the device's
	// locks, so Complete must not block or call the device.
	Complete(wc WC) bool
}

// CQ is a completion queue. [Device.CreateCQ] and [Device.CreateCQEx] make one. It is
// safe for concurrent use, and each completion goes to one caller.
//
// A CQ that overflows raises [EventCQError] and takes no more completions. Each
// QP that loses one fails with [EventQPFatal]. Polling returns what the queue
// held, and then [ErrOverflow].
//
//	n, err := cq.Wait(ctx, wcs)
//	for _, wc := range wcs[:n] {
//		fmt.Println(wc.ID, wc.Op, wc.Err)
//	}
type CQ struct {
	obj      object
	cfg      CQConfig
	ready    signal
	notified signal

	mu      sync.Mutex
	entries ring.Ring[WC]
	depth   int
	armed   private.Arming
	err     error // set by an overflow or by Close
	closed  bool

	// For a CQ with a handler: the position before which it has returned, and what is
	// raised when that moves.
	handled  uint32
	progress chans.Broadcast
}

// CreateCQ makes a completion queue that holds depth completions.
func (d *Device) CreateCQ(depth int) (*CQ, error) { return d.CreateCQEx(CQConfig{Depth: depth}) }

// CreateCQEx makes a completion queue with options.
func (d *Device) CreateCQEx(cfg CQConfig) (*CQ, error) {
	if err := checkDepth("Depth", cfg.Depth); err != nil {
		return nil, err
	}
	if cfg.Handler != nil && cfg.Sink != nil {
		return nil, invalid(errors.New("a CQ takes a Handler or a Sink, not both"))
	}
	cq := &CQ{cfg: cfg, depth: cmp.Or(cfg.Depth, defaultDepth), ready: newSignal(), notified: newSignal()}
	if err := d.adopt(&cq.obj, trace.KindCQ, cq); err != nil {
		return nil, err
	}
	if cfg.Handler != nil {
		go cq.runHandler()
	}
	return cq, nil
}

func checkDepth(field string, depth int) error {
	if depth < 0 || depth > MaxDepth {
		return invalid(fmt.Errorf("%s is %d, and must be between 1 and %d", field, depth, MaxDepth))
	}
	return nil
}

// Poll moves completions into wcs and returns how many. It does not block, but
// in a busy loop it offers the processor to others between the calls.
func (cq *CQ) Poll(wcs []WC) (int, error) {
	d := cq.obj.dev
	n, err := cq.poll(wcs)
	if n == 0 && err == nil {
		if !d.help(false) {
			d.handoff.polling.Idle(d.source())
			return 0, nil
		}
		n, err = cq.take(wcs)
	}
	d.handoff.polling.Found()
	return n, err
}

// source says who delivers the device's packets.
func (d *Device) source() spin.Source {
	switch _, attached := d.member.(attach.Follower); {
	case d.spinner == nil:
		return spin.Goroutine
	case attached:
		return spin.Process
	}
	return spin.Wire
}

// poll is take for the program.
func (cq *CQ) poll(wcs []WC) (int, error) {
	if cq.cfg.Handler != nil || cq.cfg.Sink != nil {
		return 0, invalid(errors.New("a CQ with a Handler or a Sink cannot be polled"))
	}
	return cq.take(wcs)
}

// Wait is like Poll, but waits until there is at least one completion.
// On a real interface it receives packets itself for a moment before it sleeps.
func (cq *CQ) Wait(ctx context.Context, wcs []WC) (int, error) {
	if len(wcs) == 0 {
		return 0, invalid(errors.New("Wait needs room for at least one completion"))
	}
	for {
		if n, err := cq.poll(wcs); n > 0 || err != nil {
			return n, err
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		cq.obj.dev.await(cq.ready, ctx.Done())
	}
}

// Ready returns a channel for select. A receive from it succeeds when there may
// be a completion or an error to poll, and must be followed by Poll or Wait.
func (cq *CQ) Ready() <-chan struct{} { return cq.ready }

func (cq *CQ) take(wcs []WC) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	n := min(len(wcs), cq.entries.Len())
	for i := range n {
		wc := cq.entries.Pop()
		if qp := wc.QP; qp.closed.Load() {
			qp.obj.traceCall(trace.Event{Name: trace.WCAfterDestroy, QPN: qp.num, WRID: wc.ID, Status: wc.Status.String()})
		}
		wcs[i], *wc = *wc, WC{}
	}
	if !cq.closed {
		cq.ready.set(cq.entries.Len() > 0 || cq.err != nil)
	}
	if n == 0 {
		return 0, cq.err
	}
	return n, nil
}

// add queues a completion, or returns why it was lost.
func (cq *CQ) add(wc WC) error {
	if cq.cfg.Timestamps {
		wc.Time = time.Now()
	}
	cq.mu.Lock()
	if err := cq.err; err != nil {
		cq.mu.Unlock()
		return err
	}
	switch {
	case cq.cfg.Sink != nil && cq.cfg.Sink.Complete(wc):
	case cq.cfg.Sink == nil && cq.entries.Len() < cq.depth:
		if *cq.entries.Push() = wc; cq.entries.Len() == 1 {
			cq.ready.set(true)
		}
	default:
		err := fmt.Errorf("%w at %d completions: poll it sooner or make it deeper", ErrOverflow, cq.depth)
		cq.err = err
		cq.mu.Unlock()
		cq.obj.dev.raise(Event{Type: EventCQError, CQ: cq, Err: err})
		return err
	}
	if cq.armed.Fire(wc.Solicited || wc.Err != nil) {
		cq.notified.set(true)
	}
	cq.mu.Unlock()
	return nil
}

// Arm asks for one notification on [CQ.Notified], when a completion is added
// from now on. With solicitedOnly, only a failure or a receive whose sender set
// [SendSolicited] counts. Most programs want Wait or Ready instead.
func (cq *CQ) Arm(solicitedOnly bool) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.armed.Arm(solicitedOnly)
	return cq.err
}

// Notified returns the channel that gets the notifications that Arm asks for.
// It is closed with the CQ.
func (cq *CQ) Notified() <-chan struct{} { return cq.notified }

// Depth returns how many completions the queue holds.
func (cq *CQ) Depth() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.depth
}

// Resize changes the depth, to no less than the completions that are waiting.
func (cq *CQ) Resize(depth int) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if least := max(cq.entries.Len(), 1); cq.err == nil && (depth < least || depth > MaxDepth) {
		return invalid(fmt.Errorf("depth is %d, and must be between %d and %d", depth, least, MaxDepth))
	}
	if cq.err == nil {
		cq.depth = depth
	}
	return cq.err
}

// Close frees the queue and the completions in it, and ends every Wait. It fails
// with [ErrBusy] while a QP uses it. It does not wait for a running Handler.
func (cq *CQ) Close() error {
	first, err := cq.obj.release()
	if !first {
		return err
	}
	cq.mu.Lock()
	cq.closed, cq.err, cq.entries = true, closedError("the CQ"), ring.Ring[WC]{}
	close(cq.ready)
	close(cq.notified)
	cq.progress.Raise()
	cq.mu.Unlock()
	cq.obj.traceCall(trace.Event{Name: trace.ObjectDestroy})
	return nil
}

func (cq *CQ) runHandler() {
	var wc [1]WC
	for range cq.ready {
		n, err := cq.take(wc[:])
		if err != nil {
			return
		}
		if n == 1 {
			cq.cfg.Handler(wc[0])
			cq.mu.Lock()
			cq.handled++
			cq.progress.Raise()
			cq.mu.Unlock()
		}
	}
}

// awaitHandler returns once the handler, if there is one, is done with every
// completion that was added before the call.
func (cq *CQ) awaitHandler(ctx context.Context) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for goal := cq.entries.Tail(); cq.cfg.Handler != nil && !cq.closed && int32(goal-cq.handled) > 0; {
		progress, left := cq.progress.Next(), goal-cq.handled
		cq.mu.Unlock()
		select {
		case <-progress:
			cq.mu.Lock()
		case <-ctx.Done():
			cq.mu.Lock()
			return fmt.Errorf("the CQ's Handler has yet to finish %d completions: %w", left, ctx.Err())
		}
	}
	return cq.err
}
