package cm

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// CreateQP makes a QP on the ID's device, which the ID then moves from state to
// state. cfg.Type may be left out. The QP is in INIT, so receives can be posted;
// a UD QP is ready to send. Close it with [ID.DestroyQP], which cannot race with
// a move that the peer causes.
func (id *ID) CreateQP(pd *rxe.PD, cfg rxe.QPConfig) (*rxe.QP, error) {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	cfg.Type = cmp.Or(cfg.Type, id.qpType)
	switch err := id.expectDevice("CreateQP"); {
	case err != nil:
		return nil, err
	case id.liveQP() != nil:
		return nil, fmt.Errorf("%w: the ID already has QP %d", ErrState, id.qp.Num())
	case pd == nil || pd.Device() != id.dev.Device:
		return nil, invalid("the PD must be of the ID's device, %s", id.dev.Name())
	case cfg.Type != id.qpType:
		return nil, invalid("the ID is for a QP of type %v, not %v", id.qpType, cfg.Type)
	}
	qp, err := pd.CreateQP(cfg)
	if err != nil {
		return nil, err
	}
	if id.qp = qp; id.qpType == rxe.UD {
		err = id.readyQP()
	} else {
		err = id.moveQP(rxe.StateInit)
	}
	if err != nil {
		id.qp = nil
		_ = qp.Close()
		return nil, err
	}
	id.emit(trace.Event{Name: trace.CMQPCreate, QPN: qp.Num()})
	return qp, nil
}

func (id *ID) expectDevice(call string) error {
	if err := id.usable(); err != nil || id.dev != nil {
		return err
	}
	return fmt.Errorf("%w: %s needs an ID that is resolved, or bound to the address of a device", ErrState, call)
}

// QP returns the QP from CreateQP, or nil if there is none or it was destroyed.
func (id *ID) QP() *rxe.QP {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	return id.liveQP()
}

// DestroyQP closes the ID's QP, if it has one. Requests that have not completed
// are lost, so call [rxe.QP.Drain] first. The ID goes on without a QP.
func (id *ID) DestroyQP() error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	return id.destroyQP()
}

func (id *ID) destroyQP() error {
	qp := id.liveQP()
	if qp == nil {
		return nil
	}
	id.emit(trace.Event{Name: trace.CMQPDestroy, QPN: qp.Num()})
	return qp.Close()
}

// liveQP returns the ID's QP, and forgets one that has been destroyed.
func (id *ID) liveQP() *rxe.QP {
	if id.qp != nil && id.dev.Quirks()&rxe.QuirkKeepDestroyedQP == 0 {
		if _, err := id.qp.Query(); err != nil {
			id.qp = nil
		}
	}
	return id.qp
}

// failQP moves the ID's QP to the error state, which flushes its requests with that cause.
func (id *ID) failQP(cause error) {
	id.noteFailure()
	id.watched = nil
	if qp := id.liveQP(); qp != nil {
		// That fails only in RESET, where there is nothing to flush.
		_ = qp.Modify(context.Background(), rxe.QPAttr{State: rxe.StateError, Cause: cause}, rxe.AttrState)
	}
}

// readyQP takes the ID's QP to RTS. It repeats INIT, since the access rights
// depend on the handshake.
func (id *ID) readyQP() error {
	if id.liveQP() == nil {
		return nil
	}
	for state := rxe.StateInit; state <= rxe.StateRTS; state++ {
		if err := id.moveQP(state); err != nil {
			return err
		}
	}
	return nil
}

func (id *ID) moveQP(state rxe.State) error {
	attr, mask, err := id.qpAttr(state)
	if err != nil {
		return err
	}
	return id.qp.Modify(context.Background(), attr, mask)
}

// InitQPAttr returns the arguments for [rxe.QP.Modify] that move a QP of the
// caller's own to INIT, RTR or RTS. For a connection, the last two are known from
// [EventConnectRequest] or [EventConnectResponse] on. Move to INIT once more
// then, since the access rights depend on the handshake.
func (id *ID) InitQPAttr(state rxe.State) (rxe.QPAttr, rxe.QPAttrMask, error) {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expectDevice("InitQPAttr"); err != nil {
		return rxe.QPAttr{}, 0, err
	}
	attr, mask, err := id.qpAttr(state)
	attr.AH = exported(attr.AH)
	return attr, mask, err
}

func (id *ID) qpAttr(state rxe.State) (rxe.QPAttr, rxe.QPAttrMask, error) {
	attr, mask := rxe.QPAttr{State: state, Port: 1}, rxe.AttrState
	switch {
	case state < rxe.StateInit || state > rxe.StateRTS:
		return attr, 0, invalid("the connection manager knows the attributes of INIT, RTR and RTS, not of %v", state)
	case id.qpType == rxe.UD && state == rxe.StateInit:
		attr.QKey = DatagramQKey
		mask |= rxe.AttrPKeyIndex | rxe.AttrPort | rxe.AttrQKey
	case id.qpType == rxe.UD:
		if state == rxe.StateRTS {
			mask |= rxe.AttrSQPSN
		}
	case state == rxe.StateInit:
		attr.Access = id.access()
		mask |= rxe.AttrPKeyIndex | rxe.AttrPort | rxe.AttrAccess
	case !id.connected() || !id.conn.Negotiated():
		return attr, 0, id.expect(fmt.Sprintf("%v needs the peer's request or acceptance", state))
	case state == rxe.StateRTR:
		mask |= id.receiveAttr(&attr, &id.conn.Terms)
	default:
		mask |= id.sendAttr(&attr, &id.conn.Terms)
	}
	return attr, mask, nil
}

func (id *ID) access() rxe.Access {
	switch {
	case id.conn == nil:
		return 0
	case id.conn.Terms.ResponderResources == 0:
		return rxe.AccessRemoteWrite
	}
	return rxe.AccessRemote | rxe.AccessFlushGlobal | rxe.AccessFlushPersistent
}

func (id *ID) receiveAttr(attr *rxe.QPAttr, t *ibcm.Terms) rxe.QPAttrMask {
	attr.AH, attr.PathMTU, attr.DestQP, attr.RQPSN = id.path, t.MTU, t.RemoteQPN, t.RecvPSN
	mask := rxe.AttrAH | rxe.AttrPathMTU | rxe.AttrDestQP | rxe.AttrRQPSN
	if id.qpType != rxe.RC {
		return mask
	}
	attr.MaxDestRdAtomic, attr.MinRNRTimer = min(int(t.ResponderResources), rxe.MaxRdAtomic), id.options.minRNRTimer
	return mask | rxe.AttrMaxDestRdAtomic | rxe.AttrMinRNRTimer
}

func (id *ID) sendAttr(attr *rxe.QPAttr, t *ibcm.Terms) rxe.QPAttrMask {
	attr.SQPSN = t.SendPSN
	if id.qpType != rxe.RC {
		return rxe.AttrSQPSN
	}
	attr.Timeout, attr.RetryCount, attr.RNRRetry = t.ACKTimeout, int(t.RetryCount), int(t.RNRRetryCount)
	attr.MaxRdAtomic = min(int(t.InitiatorDepth), rxe.MaxRdAtomic)
	if id.options.hasACKTimeout {
		attr.Timeout = id.options.ackTimeout
	}
	return rxe.AttrSQPSN | rxe.AttrTimeout | rxe.AttrRetryCount | rxe.AttrRNRRetry | rxe.AttrMaxRdAtomic
}
