package check

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

// steps says what each event does to a scope. Other events cost one look-up.
var steps = map[trace.Name]func(*scope, *trace.Event){
	trace.ObjectCreate:       (*scope).created,
	trace.ObjectLeak:         (*scope).leaked,
	trace.ObjectDestroy:      (*scope).destroyed,
	trace.QPState:            (*scope).moved,
	trace.WCAfterDestroy:     (*scope).lateCompletion,
	trace.ModifyAfterDestroy: (*scope).lateModify,
	trace.LocalKeyError:      (*scope).unknownKey,
	trace.StaleMemory:        (*scope).staleMemory,
	trace.BufferChanged:      (*scope).bufferChanged,
	trace.ReceiverNotReady:   (*scope).receiverNotReady,
	trace.SendQueueStuck:     (*scope).sendQueueStuck,
	trace.MemlockExceeded:    (*scope).memlockExceeded,
	trace.SRQShort:           (*scope).srqUsed,
	trace.CMQPCreate:         (*scope).qpAdopted,
	trace.CMSendREQ:          (*scope).offered,
	trace.CMSendREP:          (*scope).offered,
	trace.CMEventHandler:     (*scope).cmEvent,
}

// scope is what is known of the objects of one tracer.
type scope struct {
	add func(Finding)
	// event is the one in hand. Without this copy, every event would move to the heap.
	event trace.Event
	call  *callstack.Call // that caused it, or nil

	open      map[trace.Object]*object
	closedQPs recent.Map[trace.Object, *object]
	numbered  recent.Map[number, *object] // the latest QP with each number
	closedMRs recent.Map[number, *object] // by key
	// keyErrors has the QPs that named a key that no closed MR had. Such an MR
	// may be in the middle of closing.
	keyErrors recent.Map[number, *object]
	// unsettled has the IDs whose connection the peer may still hold.
	unsettled recent.Map[connection, *object]
}

// number is a key or a QP number of a device.
type number struct {
	device string
	value  uint32
}

// connection is a QP number as one peer knows it.
type connection struct {
	qpn  number
	peer netip.Addr
}

// object is a verbs object or an ID.
type object struct {
	id       trace.Object
	device   string
	site     string // of its making
	qpn      uint32 // of a QP, or the one that an ID offered
	key      uint32
	src, dst netip.AddrPort
	// made and destroyed are known for a program under gorxe exec.
	made, destroyed *callstack.Call

	leaked   bool
	managed  bool   // a QP that an ID moves
	endSite  string // of its destruction
	endState string
	loss     *loss // of an SRQ, until it is used again
}

// loss is the buffers that QPs have taken from an SRQ and will not give back.
type loss struct {
	first   string // the first such QP, and what ended it
	buffers int
}

// String names the object and where it was made.
func (o *object) String() string {
	name := o.id.String()
	switch {
	case o.id.Kind == trace.KindQP && o.qpn != 0:
		name = fmt.Sprintf("QP %d", o.qpn)
	case o.key != 0:
		name = fmt.Sprintf("%s %#x", o.id.Kind, o.key)
	case o.dst.IsValid():
		name += " to " + o.dst.String()
	case o.src.IsValid():
		name += " at " + o.src.String()
	}
	if o.device != "" {
		name += " on " + o.device
	}
	if o.site != "" {
		name += " (made at " + o.site + ")"
	}
	return name
}

// blameless reports whether the way in which the object ends is not the
// program's doing: it is the connection manager's QP, or its device closed it.
func (o *object) blameless() bool {
	return o.leaked || o.id.Kind == trace.KindQP && o.qpn == roce.GSIQPN
}

// subject returns the object that e is about, with what e adds to it.
func (s *scope) subject(e *trace.Event) *object {
	o := s.open[e.Object]
	if o == nil {
		o, _ = s.closedQPs.Get(e.Object)
	}
	if o == nil { // made before the checker was attached, or closed long ago
		o = &object{id: e.Object, qpn: e.QPN}
	}
	if e.Device != "" {
		o.device = e.Device
	}
	if e.Src.IsValid() {
		o.src, o.dst = e.Src, e.Dst
	}
	return o
}

// report adds a finding whose message starts with the name of o.
func (s *scope) report(rule Rule, o *object, e *trace.Event, happened string) {
	f := Finding{
		Severity: rules[rule].severity, Rule: rule, Time: e.Time, Device: o.device, Object: o.id, Site: o.site,
		Message: o.String() + " " + happened, Fix: rules[rule].fix, Made: o.made, Destroyed: o.destroyed,
	}
	if rule == CompletionAfterDestroy {
		f.Status, f.Opcode = e.Status, e.Detail
	}
	s.add(f)
}

func (s *scope) created(e *trace.Event) {
	o := &object{id: e.Object, device: e.Device, site: e.Site, qpn: e.QPN, key: e.Key, made: s.call}
	s.open[o.id] = o
	if o.id.Kind == trace.KindQP {
		s.numbered.Put(number{o.device, o.qpn}, o)
		s.runsShort(s.open[e.Other], e)
	}
}

func (s *scope) leaked(e *trace.Event) {
	o := s.subject(e)
	o.leaked, s.open[o.id] = true, o // until its ObjectDestroy, which follows
	s.report(LeftOpen, o, e, "was left open")
}

func (s *scope) destroyed(e *trace.Event) {
	o := s.subject(e)
	delete(s.open, o.id)
	o.endSite, o.endState, o.destroyed = e.Site, e.State, s.call
	switch o.id.Kind {
	case trace.KindQP:
		s.closedQPs.Put(o.id, o)
		s.discarded(o, e, "destroyed")
	case trace.KindMR:
		s.mrClosed(o, e)
	case trace.KindID:
		s.idDestroyed(o, e)
	}
}
