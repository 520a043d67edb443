package uverbs

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// ledger is what a server's programs have done. Without KeepTally it has only the first failure.
type ledger struct {
	on    atomic.Bool
	first atomic.Pointer[verdict.Completion]

	mu      sync.Mutex // taken last
	tally   verdict.Tally
	devices map[*rxe.Device]bool
	open    []deviceFile
	// told has the last event that was read of each QP's ID, which the QP may outlive.
	told recent.Map[qpName, string]
}

type qpName struct {
	device string
	number uint32
}

// fileOwner is the process that sent a file's first command.
type fileOwner struct {
	once   sync.Once
	known  atomic.Bool
	name   verdict.Owner
	leader Locator
}

func (o *fileOwner) owner() *fileOwner { return o }

// KeepTally has the server count devices and connections, and note what each process was
// waiting for when it closed a device. Call it before Connect.
func (s *Server) KeepTally() {
	s.ledger.devices = map[*rxe.Device]bool{}
	s.ledger.on.Store(true)
}

// used notes the owner of a file.
func (l *ledger) used(f deviceFile, caller Caller) {
	o := f.owner()
	o.once.Do(func() {
		if thread, ok := caller.(Locator); ok {
			o.leader = thread.Leader()
			o.name.Program, o.name.PID = o.leader.Process()
		}
		if o.known.Store(true); !l.on.Load() {
			return
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.open = append(l.open, f)
		if c, ok := f.(*verbsContext); ok {
			l.devices[c.dev] = true
		}
	})
}

// closing notes what a file's owner leaves behind.
func (l *ledger) closing(f deviceFile) {
	if !l.on.Load() || !f.owner().known.Load() {
		return
	}
	var left verdict.Process
	f.describe(&left)
	// A thread that reads an empty channel was only left behind.
	left.Waits = slices.DeleteFunc(left.Waits, func(w verdict.Wait) bool { return w.Kind == "" })
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = slices.DeleteFunc(l.open, func(open deviceFile) bool { return open == f })
	if len(left.Waits)+len(left.Holds) == 0 {
		return
	}
	p := l.tally.Process(f.owner().name)
	p.Time, p.MoreWaits, p.MoreHolds = time.Now(), p.MoreWaits+left.MoreWaits, p.MoreHolds+left.MoreHolds
	for _, w := range left.Waits {
		p.Wait(w)
	}
	for _, o := range left.Holds {
		p.Hold(o)
	}
}

// connected counts a QP that has reached RTR.
func (l *ledger) connected(qp *rxe.QP) {
	if !l.on.Load() || qp.Config().Type == rxe.UD {
		return
	}
	if info, err := qp.Query(); err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.tally.Connect(verdict.End{qp.Num(), info.DestQP})
	}
}

// tell notes that a program has read an event of an ID.
func (l *ledger) tell(id *cm.ID, event cm.EventType) {
	if !l.on.Load() {
		return
	}
	if info := id.Info(); info.QPN != 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.told.Put(qpName{info.Device, info.QPN}, event.String())
	}
}

func (l *ledger) toldOf(qp qpName) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	event, _ := l.told.Get(qp)
	return event
}

// failed keeps a completion if it is the first to fail, or the first that is no flush.
func (l *ledger) failed(c *verbsContext, wc *rxe.WC) {
	flushed := wc.Status == rxe.StatusFlushed
	for {
		old := l.first.Load()
		if old != nil && (flushed || !old.Flushed) {
			return
		}
		first := &verdict.Completion{
			Owner: c.name, Time: time.Now(), Device: c.dev.Name(), QPN: wc.QP.Num(), WRID: wc.ID,
			Status: wc.Status.String(), Cause: "the device was removed", Flushed: flushed,
		}
		if failure, ok := errors.AsType[*rxe.CompletionError](wc.Err); ok && failure.Cause != nil {
			first.Cause = failure.Cause.Error()
		} else if wc.Err != nil {
			first.Cause = wc.Err.Error()
		}
		if l.first.CompareAndSwap(old, first) {
			return
		}
	}
}

// Tally returns what the programs have done so far, and what those that still run wait for.
func (s *Server) Tally() verdict.Tally {
	l := &s.ledger
	var t verdict.Tally
	l.mu.Lock()
	t.Add("", l.tally)
	devices, open := slices.Collect(maps.Keys(l.devices)), slices.Clone(l.open)
	l.mu.Unlock()

	t.FirstFailure = l.first.Load()
	names := map[string]bool{} // a device that comes back is the same to its user
	for _, dev := range devices {
		counters := dev.Counters()
		names[dev.Name()] = true
		t.Devices, t.Sent, t.Received = len(names), t.Sent+counters.PacketsSent, t.Received+counters.PacketsReceived
	}
	for _, f := range open {
		o := f.owner()
		p := t.Process(o.name)
		if !p.Running { // it no longer waits for what it has closed
			*p = verdict.Process{Owner: o.name, Time: time.Now(), Running: true}
			if o.leader != nil {
				p.Blocked = o.leader.Blocked()
			}
		}
		f.describe(p)
	}
	return t
}

func (c *verbsContext) describe(p *verdict.Process) {
	c.mu.Lock()
	defer c.mu.Unlock()
	device := c.dev.Name()
	for _, o := range c.objects.all() {
		switch q := o.own.(type) {
		case *queuePair:
			q.describe(p)
		case *receiveQueue:
			if n := q.Len(); n > 0 {
				p.Wait(verdict.Wait{For: verdict.Requests, Object: verdict.Object{Kind: trace.KindSRQ, Device: device}, Recvs: n})
			}
		case *completionQueue:
			q.mu.Lock()
			if q.channel != 0 && q.armed != (private.Arming{}) {
				p.Wait(verdict.Wait{For: verdict.CompletionEvent, Object: verdict.Object{Kind: trace.KindCQ, Device: device}})
			}
			q.mu.Unlock()
		}
	}
}

func (q *queuePair) describe(p *verdict.Process) {
	o := verdict.Object{Kind: trace.KindQP, Device: q.c.dev.Name(), QPN: q.engine.Num(), State: rxe.StateError.String()}
	o.Told = q.c.s.server.ledger.toldOf(qpName{o.Device, o.QPN})
	info, err := q.engine.Query()
	if err == nil {
		o.State = info.State.String()
	}
	if info.AH.Dest.IsValid() {
		o.Local, o.Remote = netip.AddrPortFrom(info.LocalGID.Unmap(), 0), netip.AddrPortFrom(info.AH.Dest.Unmap(), 0)
	}
	if p.Hold(o); info.Sends+info.Recvs > 0 {
		p.Wait(verdict.Wait{For: verdict.Requests, Object: o, Sends: info.Sends, Recvs: info.Recvs, PeerNotReady: info.PeerNotReady})
	}
}

func (c *channel) describe(p *verdict.Process) {
	c.s.cm.mu.Lock()
	defer c.s.cm.mu.Unlock()
	if c.asked && len(c.endpoints) == 0 {
		p.Wait(verdict.Wait{For: verdict.CMEvent})
	}
	for _, e := range slices.SortedFunc(maps.Keys(c.endpoints), func(a, b *endpoint) int { return int(a.handle) - int(b.handle) }) {
		info := e.id.Info()
		o := verdict.Object{Kind: trace.KindID, Device: info.Device, QPN: info.QPN, State: info.State, Local: info.Local, Remote: info.Remote}
		if e.reported > 0 {
			o.Told = e.told.String()
		}
		switch {
		case info.State == "LISTEN":
			p.Wait(verdict.Wait{For: verdict.Listener, Object: o})
		case c.asked || verdict.AwaitsAnswer(info.State):
			p.Wait(verdict.Wait{For: verdict.CMEvent, Object: o})
		}
		if info.Remote.IsValid() {
			p.Hold(o)
		}
	}
}
