package rxe

import (
	"io"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// What gorxe's own packages need of a device and a QP, and users do not.
type (
	privateDevice Device
	privateQP     QP
	deviceMethods = private.Methods[*privateDevice]
	qpMethods     = private.Methods[*privateQP]
)

// Link returns the link that the device runs on, which stays the device's to use and to close.
func (d *privateDevice) Link() link.Link { return d.link }

// QP returns the open QP with that number, or nil.
func (d *privateDevice) QP(num uint32) *QP { return (*Device)(d).findQP(num) }

// InMemory reports whether all the device's peers are in this process.
func (d *privateDevice) InMemory() bool { return d.memoryLink != nil }

// SetSink gives a sink to a CQ that another package has made, before it has had a completion.
func (*privateDevice) SetSink(cq *CQ, sink CompletionSink) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.cfg.Sink = sink
}

// Await is [CQ.Wait] for the owner of a sink. It returns once it has taken a token from
// ready, or stop is closed.
func (d *privateDevice) Await(ready, stop <-chan struct{}) { (*Device)(d).await(ready, stop) }

// TraceStale records an access to pages of an MR that its program has given up. The
// MR's [Memory] may call it.
func (d *privateDevice) TraceStale(mr *MR, cause error) {
	(*Device)(d).trace(trace.Event{Name: trace.StaleMemory, Object: mr.region.obj.id, Detail: cause.Error()})
}

// Abandon closes objects of the device for an owner that has gone away, and traces them
// as leaked. It sorts them into the order of closing. One that others use stays open.
func (d *privateDevice) Abandon(objects ...io.Closer) {
	rank := func(c io.Closer) int { return slices.Index(closingOrder, objectOf(c).id.Kind) }
	slices.SortStableFunc(objects, func(a, b io.Closer) int { return rank(a) - rank(b) })
	for _, c := range objects {
		o := objectOf(c)
		d.mu.RLock()
		closable := !o.closed && o.users == 0
		d.mu.RUnlock()
		if closable {
			(*Device)(d).trace(trace.Event{Name: trace.ObjectLeak, Object: o.id})
		}
		_ = c.Close()
	}
}

// Describe returns the serial number of an object, as in the trace, that of its PD
// if it has one, and how many objects use it.
func (d *privateDevice) Describe(c io.Closer) (serial, pd uint64, users int) {
	o := objectOf(c)
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, u := range o.uses {
		if u.id.Kind == trace.KindPD {
			pd = u.id.Serial
		}
	}
	return o.id.Serial, pd, o.users
}

func objectOf(c io.Closer) *object {
	switch v := c.(type) {
	case *PD:
		return &v.obj
	case *MR:
		return &v.region.obj
	case *MW:
		return &v.region.obj
	case *CQ:
		return &v.obj
	case *SRQ:
		return &v.obj
	case *AH:
		return &v.obj
	}
	return &c.(*QP).obj
}

// NotifyStop has f called once, when the QP next fails, enters [StateSQE], or is
// moved to the error state, reset or closed. It replaces an earlier f. Verbs raise
// no event for most of these, since a completion reports them.
//
// The QP is locked meanwhile, so f must be quick and must not call this package.
func (qp *privateQP) NotifyStop(f func()) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	qp.onStop = f
}

// SetKeepAlive has an RC QP ask for its peer after a silence of idle, and fail if no
// answer comes. Zero ends that.
func (qp *privateQP) SetKeepAlive(idle time.Duration) {
	// While keep-alives go on, virtual time never stops, and synctest cannot report a deadlock.
	maxRounds := 0
	if qp.dev.memoryLink != nil && chans.InBubble() {
		maxRounds = 10_000
	}
	qp.mu.Lock()
	(*QP)(qp).beginBurstLocked()
	now := qp.dev.now()
	qp.proto.SetKeepAlive(now, idle, maxRounds)
	(*QP)(qp).finishBurst(now)
}
