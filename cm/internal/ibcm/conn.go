package ibcm

import (
	"container/list"
	"fmt"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Owner hears what happens to a connection, after its state has changed. It may
// call the connection. Once the connection is destroyed, only Released is called.
type Owner interface {
	// Received reports a REP, RTU, REJ, DREQ, DREP or SIDR_REP.
	Received(mad.Message)
	// Failed reports a message that could not leave, or that was never answered.
	Failed(*gsi.Send, gsi.Result)
	// TimewaitOver reports the step from Timewait to Idle.
	TimewaitOver()
	// Released reports that a destroyed connection got its last message back.
	Released()
}

// Offer is one side's half of a connection.
type Offer struct {
	QPN                uint32
	ResponderResources uint8
	InitiatorDepth     uint8
	RetryCount         uint8 // the active side's counts for both
	RNRRetryCount      uint8 // for the peer's QP
	FlowControl        bool
	SRQ                bool
	PrivateData        []byte
	ECE                mad.ECE
}

// Terms is what the handshake has settled for the local QP so far.
type Terms struct {
	QPN, RemoteQPN     uint32
	SendPSN, RecvPSN   roce.PSN
	MTU                roce.MTU
	ACKTimeout         roce.Timeout
	ResponderResources uint8
	InitiatorDepth     uint8
	RetryCount         uint8
	RNRRetryCount      uint8
}

// Conn is one connection, or one SIDR exchange.
type Conn struct {
	// Owner may be nil only while a request is being decided, or after Destroy.
	Owner Owner
	// Object names the owner in the trace.
	Object trace.Object
	// Path leads to the peer.
	Path  gsi.Path
	Terms Terms
	// PeerECE came with the peer's request or acceptance, and ece goes with this side's.
	PeerECE, ece mad.ECE

	engine            *Engine
	state             State
	localID, remoteID uint32
	remoteGUID        uint64
	tid               uint64

	timeout time.Duration // for an answer to a message of ours
	retries int

	pending  *gsi.Send   // the message that awaits an answer
	inFlight []*gsi.Send // every message that the MAD layer has not handed back
	timewait timer.Timer
	linger   *list.Element
}

// State returns the connection's state.
func (c *Conn) State() State { return c.state }

// IDs returns the communication IDs. The remote one is 0 until it is known.
func (c *Conn) IDs() (local, remote uint32) { return c.localID, c.remoteID }

// Pending returns the message that awaits an answer, or nil.
func (c *Conn) Pending() *gsi.Send { return c.pending }

// InFlight returns the messages that hold the connection.
func (c *Conn) InFlight() []*gsi.Send { return c.inFlight }

// newTID starts a transaction.
func (c *Conn) newTID(a mad.Attribute) { c.tid = uint64(a)<<32 | uint64(c.localID) }

// post sends a message that holds the connection until it is handed back.
// A message that cannot be built is not traced.
func (c *Conn) post(name trace.Name, m mad.Message, answered bool) error {
	wire, datagram := c.engine.cfg.Wire, mad.MAD{TID: c.tid, Message: m}
	datagram.SetECE(c.ece)
	s, err := wire.Prepare(c.Path, datagram)
	if err != nil {
		return err
	}
	s.Owner = c
	if answered {
		s.Timeout, s.Retries = c.timeout, c.retries
	}
	if rej, ok := m.(*mad.REJ); ok {
		c.emit(trace.Event{Name: name, Status: rej.Reason.Name(), Code: int(rej.Reason)})
	} else {
		c.trace(name)
	}
	if err := wire.Post(s); err != nil {
		return err
	}
	c.inFlight = append(c.inFlight, s)
	if answered {
		c.pending = s
	}
	return nil
}

// cancel stops waiting for an answer. A message that is still in the send
// queue stays in flight.
func (c *Conn) cancel() {
	if s := c.pending; s != nil {
		c.pending = nil
		c.engine.cfg.Wire.Cancel(s)
	}
}

// SendDone takes a message back from the MAD layer.
func (c *Conn) SendDone(s *gsi.Send, r gsi.Result) {
	if c.inFlight = slices.DeleteFunc(c.inFlight, func(x *gsi.Send) bool { return x == s }); len(c.inFlight) == 0 {
		c.inFlight = nil
	}
	if s == c.pending {
		c.pending = nil
		c.unanswered(s, r)
	} else if c.inFlight == nil && c.destroyed() && c.Owner != nil {
		c.Owner.Released()
	}
}

func (c *Conn) unanswered(s *gsi.Send, r gsi.Result) {
	if c.linger != nil {
		c.Forget()
		return
	}
	if !r.Failed() {
		return // flushed: as in Linux, no event and no more tries
	}
	failure := trace.Event{Name: trace.ICMMADSendErr, Status: r.Status}
	if r.Err != nil {
		failure.Detail = r.Err.Error()
	}
	c.emit(failure)
	if c.state == DREQSent {
		c.enterTimewait()
	} else {
		c.enterIdle()
	}
	c.Owner.Failed(s, r)
}

// register enters the peer's half into the tables of duplicates and stale connections.
func (c *Conn) register(guid uint64, remoteID, qpn uint32) {
	c.remoteGUID, c.remoteID, c.Terms.RemoteQPN = guid, remoteID, qpn
	c.engine.byID[remote{guid, remoteID}] = c
	c.engine.byQPN[remote{guid, qpn}] = c
}

func (c *Conn) unregister() {
	e := c.engine
	if key := (remote{c.remoteGUID, c.remoteID}); e.byID[key] == c {
		delete(e.byID, key)
		delete(e.byQPN, remote{c.remoteGUID, c.Terms.RemoteQPN})
		if e.cfg.Ended != nil {
			e.cfg.Ended(c.Path.Dest, c.remoteID)
		}
	}
	if key := (query{c.Path.Dest, c.remoteID}); e.queries[key] == c {
		delete(e.queries, key)
	}
}

func (c *Conn) enterIdle() {
	c.cancel()
	c.unregister()
	c.state = Idle
}

func (c *Conn) enterTimewait() {
	c.enterIdle()
	c.state = Timewait
	c.engine.cfg.Timers.Start(&c.timewait, time.Now().Add(wait(c.Terms.ACKTimeout)), c)
}

// Expire ends timewait.
func (c *Conn) Expire() {
	c.state = Idle
	c.Owner.TimewaitOver()
}

func (c *Conn) destroyed() bool { return c.engine.conns[c.localID] != c }

// wrongState traces and returns the error for a call that does not fit.
func (c *Conn) wrongState(name trace.Name, action string) error {
	c.trace(name)
	return fmt.Errorf("%w: cannot %s in %v", ErrState, action, c.state)
}

func (c *Conn) trace(name trace.Name) {
	if c.engine.cfg.Tracer.On() {
		c.emit(trace.Event{Name: name})
	}
}

func (c *Conn) emit(e trace.Event) {
	cfg := &c.engine.cfg
	e.Device, e.Object, e.State = cfg.Device, c.Object, c.state.String()
	e.LocalID, e.RemoteID = c.localID, c.remoteID
	cfg.Tracer.Emit(e)
}

// Negotiated reports whether Terms has the peer's half, and the connection has not ended.
func (c *Conn) Negotiated() bool {
	return c.state.owesREP() || c.state.awaitsRTU() || c.state.owesRTU() || c.state == Established
}
