package rxe

import (
	"context"
	"fmt"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

const firstSourcePort = 0xc000

// Modify sets the attributes in mask, and with [AttrState] changes the QP's
// state, by the rules of ibv_modify_qp. If it fails, nothing has changed. It
// blocks only to resolve an AH that has no DestMAC.
//
// When a move to [StateError] returns, all requests have been flushed. A move to
// [StateReset] discards them.
func (qp *QP) Modify(ctx context.Context, attr QPAttr, mask QPAttrMask) error {
	qp.startHeld()
	var path transport.Path
	if mask&AttrAH != 0 {
		qp.mu.Lock()
		_, err := qp.checkModifyLocked(&attr, mask)
		qp.mu.Unlock()
		if err != nil {
			return err
		}
		if path, err = qp.dev.makePath(ctx, &attr.AH); err != nil {
			return err
		}
	}
	qp.mu.Lock()
	qp.beginBurstLocked()
	defer qp.finishBurst(qp.dev.now())
	to, err := qp.checkModifyLocked(&attr, mask)
	if err == nil && mask&AttrPathMTU != 0 {
		err = checkPathMTU(attr.PathMTU, &path)
	}
	if err != nil {
		qp.dev.releasePath(&path)
		return err
	}
	qp.applyLocked(&attr, mask, &path)
	if to == StateError && attr.Cause != nil {
		qp.setCauseLocked(attr.Cause)
	}
	qp.moveLocked(to)
	return nil
}

// checkModifyLocked returns the state that a legal change leads to.
func (qp *QP) checkModifyLocked(attr *QPAttr, mask QPAttrMask) (State, error) {
	if qp.closed.Load() {
		qp.obj.traceCall(trace.Event{Name: trace.ModifyAfterDestroy, QPN: qp.num})
		return 0, qp.closedError()
	}
	from := qp.stateLocked()
	to := from
	if mask&AttrState != 0 {
		to = attr.State
	}
	required, optional, legal := transition(qp.cfg.Type, from, to)
	var err error
	switch missing, extra := required&^mask, mask&^(required|optional|AttrState); {
	case !legal && from == StateError:
		err = fmt.Errorf("QP %d must be reset before it can go to %v, since it failed: %w", qp.num, to, qp.flushErr.Cause)
	case !legal:
		err = fmt.Errorf("QP %d cannot go from %v to %v", qp.num, from, to)
	case missing != 0:
		err = fmt.Errorf("%v needs %v", to, missing)
	case extra != 0:
		err = fmt.Errorf("the move of a %v QP from %v to %v does not take %v", qp.cfg.Type, from, to, extra)
	case mask&AttrCurState != 0 && attr.CurState != from:
		err = fmt.Errorf("CurState is %v, but QP %d is in %v", attr.CurState, qp.num, from)
	case qp.proto.Progress().Draining && to != StateError && to != StateReset:
		err = fmt.Errorf("QP %d is still draining: wait for EventSQDrained", qp.num)
	default:
		err = attr.checkValues(mask)
	}
	if err != nil {
		return 0, invalid(err)
	}
	return to, nil
}

func checkPathMTU(mtu roce.MTU, path *transport.Path) error {
	iface := sourceOf(path).Interface()
	if most := iface.PathMTU(); mtu > most {
		return invalid(fmt.Errorf("PathMTU %d does not fit %s, whose MTU of %d allows %d: use that, or raise the MTU to %d",
			mtu, iface.Name, iface.MTU, most, int(mtu)+gidtable.HeaderRoom))
	}
	return nil
}

func (qp *QP) applyLocked(attr *QPAttr, mask QPAttrMask, path *transport.Path) {
	a, p := &qp.attr, &qp.proto
	a.merge(attr, mask)
	p.Access, p.QKey, p.DestQP = transport.Access(a.Access), a.QKey, a.DestQP
	p.Timeout, p.RetryCount, p.RNRRetry, p.MinRNRTimer = a.Timeout, a.RetryCount, a.RNRRetry, a.MinRNRTimer
	p.MaxRdAtomic, p.MaxDestRdAtomic = a.MaxRdAtomic, a.MaxDestRdAtomic
	if qp.cfg.Type == GSI {
		p.QKey = roce.GSIQKey
	}
	if mask&AttrPathMTU != 0 {
		p.MTU = int(a.PathMTU)
	}
	// As in the kernel, bits above the 24 of a sequence number are ignored.
	if mask&AttrSQPSN != 0 {
		p.SetSendPSN(attr.SQPSN & roce.MaxPSN)
	}
	if mask&AttrRQPSN != 0 {
		p.SetRecvPSN(attr.RQPSN & roce.MaxPSN)
	}
	if mask&AttrAH == 0 {
		return
	}
	qp.leavePathLocked()
	p.Path = *path
	p.Path.Header.SrcPort = sourcePort(a.AH.FlowLabel, qp.num, a.DestQP)
	if qp.cfg.Type == RC {
		qp.joinPeerLocked()
	}
}

func (qp *QP) leavePathLocked() {
	qp.dev.releasePath(&qp.proto.Path)
	qp.proto.Path.Hop = nil
	qp.leavePeerLocked()
}

// sourcePort returns the UDP source port of a connection: the kernel's, which is
// the same at both ends, so that switches keep both directions on one path.
func sourcePort(flowLabel, local, remote uint32) uint16 {
	if flowLabel == 0 {
		v := uint64(local) * uint64(remote)
		v ^= v >> 20
		flowLabel = uint32(v^v>>40) & maxFlowLabel
	}
	return firstSourcePort | uint16(flowLabel&0x3fff^flowLabel>>14)
}

func (qp *QP) moveLocked(to State) {
	from := qp.stateLocked()
	switch {
	case to == StateReset:
		e := qp.discardEventLocked(trace.QPState)
		qp.resetLocked()
		if e.Previous, e.State = e.State, to.String(); from != to && e.Name != "" {
			qp.traceDiscard(e)
		}
		return
	case to == StateError:
		qp.sendLateAckLocked()
	case to == StateRTS && from != StateRTS:
		qp.flushErr, qp.attr.NotifyDrained = nil, false
	}
	qp.proto.SetState(transport.State(to))
	qp.stateChangedLocked(from)
}
