package rxe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

// QPType is the transport service of a [QP].
type QPType uint8

// The types of QP.
const (
	// GSI is the datagram QP with number 1, which carries connection management.
	// A device has at most one, and package cm makes it.
	GSI QPType = 1
	RC  QPType = 2 // reliable connection
	UC  QPType = 3 // unreliable connection
	UD  QPType = 4 // unreliable datagram
)

var qpTypeNames = map[QPType]string{GSI: "GSI", RC: "RC", UC: "UC", UD: "UD"}

// String returns the name of the constant.
func (t QPType) String() string { return nameOf(qpTypeNames, t) }

// QPConfig configures a [QP]. It needs SendCQ and RecvCQ; the rest have defaults.
type QPConfig struct {
	// Type is RC by default.
	Type QPType
	// SendCQ and RecvCQ get the completions, and may be the same.
	SendCQ, RecvCQ *CQ
	// SendDepth and RecvDepth are how many requests the queues hold. The default is 256.
	SendDepth, RecvDepth int
	// SRQ, if set, supplies the receives in place of a queue of the QP's own.
	SRQ *SRQ
	// RecvSource is asked for receives when the QP's own queue is empty.
	RecvSource RecvSource
	// LateAcks lets two RC QPs that both have it save frames in a quick exchange of unsignalled
	// messages: a reply carries the ACK of its request. A message may then be shown up to 0.5 ms
	// before its ACK leaves, and fails at its sender if the program ends without closing the QP.
	// An exchange is quick after 48 requests and replies, each within 0.5 ms. The option needs a
	// SendDepth of at least 4, and does nothing with [Config.NoProbes].
	LateAcks bool
}

// QP is a queue pair: one end of a connection, or a datagram socket. [PD.CreateQP]
// makes one. It is safe for concurrent use, and the requests of one call stay together
// in their queue.
//
//	if err := qp.Connect(ctx, local, remote); err != nil {
//		...
//	}
//	err := qp.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")})
type QP struct {
	qpMethods
	obj    object
	dev    *Device
	pd     *PD
	cfg    QPConfig
	num    uint32
	fixed  *fixedQP    // nil unless its number was chosen
	closed atomic.Bool // set under mu

	sched schedEntry

	mu     sync.Mutex
	proto  transport.QP
	attr   QPAttr
	recvs  recvQueue
	peer   *peer // of a connected RC QP
	groups []membership
	burst  *burst // set while packets are handled
	// firstPSN is what Endpoint offers.
	firstPSN roce.PSN
	// flushErr is the error of flushed requests, and holds why the QP stopped.
	flushErr *CompletionError
	// overflowed is set when a completion was lost, until the QP has failed for it.
	overflowed error
	deferred   *[]deferred // nil unless something waits for an ACK to leave
	onStop     func()
	strict     *strictQP // nil unless the device is strict

	// lastRegion is what the index part of a key, lastIndex, was last found to name.
	lastRegion *region
	lastIndex  uint32
	word       [8]byte // an atomic's operand, here so that it needs no allocation
}

// CreateQP makes a queue pair in the RESET state.
func (pd *PD) CreateQP(cfg QPConfig) (*QP, error) { return pd.createQP(cfg, 0, nil) }

// createQP takes qpn only for a fixed QP.
func (pd *PD) createQP(cfg QPConfig, qpn uint32, fixed *fixedQP) (*QP, error) {
	if err := cfg.prepare(); err != nil {
		return nil, err
	}
	d := pd.Device()
	qp := &QP{dev: d, pd: pd, cfg: cfg, num: qpn, fixed: fixed}
	private.Set(qp, (*privateQP)(qp))
	uses := []*object{&pd.obj, &cfg.SendCQ.obj, &cfg.RecvCQ.obj}
	if cfg.SRQ != nil {
		uses = append(uses, &cfg.SRQ.obj)
	}
	qp.mu.Lock() // a packet may find it as soon as it has a number
	defer qp.mu.Unlock()
	if err := d.addQP(qp, uses); err != nil {
		return nil, err
	}
	qp.proto.Config = transport.Config{
		Service: map[QPType]roce.Service{RC: roce.ServiceRC, UC: roce.ServiceUC, UD: roce.ServiceUD, GSI: roce.ServiceUD}[cfg.Type],
		QPN:     qp.num, SendDepth: cfg.SendDepth, Host: (*qpHost)(qp), Driver: (*qpHost)(qp), Memory: (*qpMemory)(qp), Counters: &d.counters.Counters,
		Wired: d.memoryLink == nil, Reorder: &d.reorder, Probes: !d.cfg.NoProbes, LateAcks: cfg.LateAcks, NICSegments: d.nicSegments,
		StuckCursor: d.cfg.Quirks&QuirkStuckCursor != 0,
	}
	if fixed != nil {
		qp.proto.Reorder, qp.proto.Probes, qp.proto.Forgiving = nil, false, true
	} else if d.cfg.Strict && cfg.Type != GSI {
		qp.makeStrict()
	}
	qp.resetLocked()
	qp.obj.traceCall(trace.Event{Name: trace.ObjectCreate, QPN: qp.num, Other: qp.srqID(), Detail: cfg.Type.String()})
	return qp, nil
}

func (cfg *QPConfig) prepare() error {
	if err := cmp.Or(checkDepth("SendDepth", cfg.SendDepth), checkDepth("RecvDepth", cfg.RecvDepth)); err != nil {
		return err
	}
	cfg.Type, cfg.SendDepth, cfg.RecvDepth = cmp.Or(cfg.Type, RC), cmp.Or(cfg.SendDepth, defaultDepth), cmp.Or(cfg.RecvDepth, defaultDepth)
	switch {
	case cfg.Type > UD:
		return invalid(fmt.Errorf("the QP's Type is %d, and must be RC, UC, UD or GSI", uint8(cfg.Type)))
	case cfg.SendCQ == nil || cfg.RecvCQ == nil:
		return invalid(errors.New("a QP needs SendCQ and RecvCQ, which may be the same"))
	case cfg.SRQ != nil && cfg.RecvSource != nil:
		return invalid(errors.New("a QP takes an SRQ or a RecvSource, not both"))
	}
	return nil
}

func (d *Device) addQP(qp *QP, uses []*object) (err error) {
	if qp.fixed != nil {
		return d.addFixedQP(qp, uses)
	}
	if qp.cfg.Type == GSI {
		qp.num = roce.GSIQPN
	} else if qp.num, err = d.leaseQPN(); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if qp.cfg.Type == GSI && d.qps[roce.GSIQPN] != nil {
		return errorOf(ErrBusy, fmt.Errorf("%s already has its GSI QP: a device takes one connection manager", d.Name()))
	}
	if err := d.adoptLocked(&qp.obj, trace.KindQP, qp, uses...); err != nil {
		d.returnQPN(qp.num)
		return err
	}
	if qp.num == 0 {
		qp.num = d.nextQPNLocked()
	}
	d.qps[qp.num] = qp
	return nil
}

func (d *Device) findQP(num uint32) *QP {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.qps[num]
}

// QPs returns the device's open QPs, by number.
func (d *Device) QPs() []*QP {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.SortedFunc(maps.Values(d.qps), func(a, b *QP) int { return cmp.Compare(a.num, b.num) })
}

// Num returns the QP's number.
func (qp *QP) Num() uint32 { return qp.num }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns what the QP was made with, defaults filled in.
func (qp *QP) Config() QPConfig { return qp.cfg }

// TraceObject returns the QP's identity in trace events.
func (qp *QP) TraceObject() trace.Object { return qp.obj.id }

// QPInfo is a snapshot of a [QP].
type QPInfo struct {
	// QPAttr has the current state, and in SQPSN and RQPSN the next sequence
	// numbers to send and to expect.
	QPAttr
	// LocalGID is the address that a connected QP sends from.
	LocalGID netip.Addr
	// Sends and Recvs count the requests that have not completed.
	Sends, Recvs int
	// Draining says that a QP in SQD has yet to finish what it had started.
	Draining bool
	// PeerNotReady says that the oldest send is being repeated because the peer has no receive posted.
	PeerNotReady bool
	// Retransmits counts the packets that were sent again.
	Retransmits uint64
	// Err says why the QP is in SQE or the error state.
	Err error
}

// Query returns a snapshot of the QP.
func (qp *QP) Query() (QPInfo, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.closed.Load() {
		return QPInfo{}, qp.closedError()
	}
	p := qp.proto.Progress()
	info := QPInfo{
		QPAttr: qp.attr, LocalGID: qp.proto.Path.Header.Src,
		Sends: qp.proto.Sends(), Recvs: qp.pendingRecvsLocked(), Draining: p.Draining, Retransmits: p.Retransmits,
	}
	info.State, info.CurState, info.SQPSN, info.RQPSN = qp.stateLocked(), qp.stateLocked(), p.SendPSN, p.RecvPSN
	info.PeerNotReady = p.PeerNotReady && info.Sends > 0
	info.AH = info.AH.current(&qp.proto.Path)
	if qp.flushErr != nil {
		info.Err = qp.flushErr.Cause
	}
	return info, nil
}

func (qp *QP) stateLocked() State { return State(qp.proto.State()) }

func (qp *QP) pendingRecvsLocked() int {
	if qp.proto.Progress().HoldsRecv {
		return qp.recvs.len() + 1
	}
	return qp.recvs.len()
}

// Drain is the safe way to stop a QP before Close. It moves the QP to the error
// state, and returns once every request has completed, including a receive that
// the QP had taken from an SRQ, which [EventLastWQEReached] confirms.
//
// On a CQ with a Handler, Drain also waits until that has returned for them all.
// On a CQ that the program polls, they are in the queue when Drain returns: poll
// it until it is empty, and then close the QP. [ErrOverflow] means that some did
// not fit.
func (qp *QP) Drain(ctx context.Context) error {
	if qp.closed.Load() {
		return qp.closedError()
	}
	qp.startHeld()
	qp.fail(errors.New("the QP was drained"))
	return cmp.Or(qp.cfg.SendCQ.awaitHandler(ctx), qp.cfg.RecvCQ.awaitHandler(ctx))
}

// Close destroys the QP and detaches it from its multicast groups. As in verbs,
// requests that have not completed are discarded, and completions that are in a
// CQ stay there. See [QP.Drain].
func (qp *QP) Close() error {
	qp.startHeld()
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.closed.Swap(true) {
		return nil
	}
	e := qp.discardEventLocked(trace.ObjectDestroy)
	var err error
	for len(qp.groups) > 0 {
		err = errors.Join(err, qp.detachLocked(0))
	}
	qp.resetLocked()
	qp.dev.schedule.forget(qp)
	qp.dev.removeQP(qp.num)
	if qp.fixed != nil {
		qp.dev.removeFixed(qp.fixed)
	} else {
		qp.dev.returnQPN(qp.num)
	}
	_, _ = qp.obj.release() // nothing uses a QP
	qp.traceDiscard(e)
	return err
}

// traceDiscard emits an event from discardEventLocked.
func (qp *QP) traceDiscard(e trace.Event) {
	qp.obj.traceCall(e)
	if e.Recvs > 0 && qp.cfg.SRQ != nil {
		qp.cfg.SRQ.lose()
	}
}

// discardEventLocked describes the QP just before its requests are discarded.
func (qp *QP) discardEventLocked(name trace.Name) trace.Event {
	if !qp.dev.tracing() {
		return trace.Event{}
	}
	return trace.Event{
		Name: name, QPN: qp.num, State: qp.stateLocked().String(), Other: qp.srqID(),
		Sends: qp.proto.Sends(), Recvs: qp.pendingRecvsLocked(),
	}
}

// resetLocked returns the QP to how it was made.
func (qp *QP) resetLocked() {
	qp.sendLateAckLocked()
	qp.showDeferredLocked()
	qp.notifyStopLocked()
	if qp.strict != nil {
		qp.strict.reset()
	}
	qp.leavePathLocked()
	qp.proto.SetState(transport.Reset)
	if qp.proto.StuckCursor {
		qp.proto.Reserve(qp.cfg.SendDepth) // a slot keeps its request until the ring wraps around
	}
	qp.proto.MTU = roce.MaxPayload // until the path or the port says otherwise
	// The kernel's choice for datagrams: a multiplicative hash of the QP number.
	qp.proto.Path.Header.SrcPort = firstSourcePort + uint16(qp.num*0x61c88647>>18)
	qp.attr, qp.flushErr, qp.overflowed, qp.lastRegion = QPAttr{}, nil, nil, nil
	qp.recvs = recvQueue{depth: qp.cfg.RecvDepth, source: qp.cfg.RecvSource}
	qp.firstPSN = qp.firstPSN.Add(1 + int(random()%uint64(roce.MaxPSN))) // any but the last
}

// stateChangedLocked finishes a transition that the protocol has made.
func (qp *QP) stateChangedLocked(from State) {
	to := qp.stateLocked()
	if to == from {
		return
	}
	e := trace.Event{Name: trace.QPState, State: to.String(), Previous: from.String()}
	if to == StateRTR && qp.cfg.Type != UD {
		e.RemoteQPN = qp.proto.DestQP
	}
	if to >= StateSQE {
		qp.setCauseLocked(errMovedToError)
		e.Detail = qp.flushErr.Cause.Error()
		qp.notifyStopLocked()
	}
	qp.trace(e)
	switch {
	case to != StateError:
	case qp.cfg.SRQ != nil:
		qp.raiseLocked(EventLastWQEReached, nil)
	default:
		qp.flushRecvsLocked()
	}
}

func (qp *QP) flushRecvsLocked() {
	var r transport.Recv
	// The bound is for a source that is refilled as fast as it is emptied.
	for n := qp.recvs.len(); n > 0 && qp.recvs.take(&r); n-- {
		(*qpHost)(qp).Complete(&transport.Completion{ID: r.ID, Status: transport.Flushed, IsRecv: true})
	}
}

func (qp *QP) srqID() trace.Object {
	if qp.cfg.SRQ == nil {
		return trace.Object{}
	}
	return qp.cfg.SRQ.obj.id
}

func (qp *QP) closedError() error { return closedError(fmt.Sprintf("QP %d", qp.num)) }

func (qp *QP) trace(e trace.Event) {
	if qp.dev.tracing() {
		e.Object, e.QPN = qp.obj.id, qp.num
		qp.dev.trace(e)
	}
}
