package rxe

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/rxe/trace"
)

// MWType is the type of a memory window.
type MWType uint8

// The types of window.
const (
	// MWType1 serves every QP of its PD. A new bind replaces the old, and one of
	// length 0 unbinds it.
	MWType1 MWType = 1
	// MWType2 serves only the QP that bound it, and must be invalidated, by that QP
	// or its peer, before it is bound again.
	MWType2 MWType = 2
)

// MW is a memory window: remote access to part of an MR under a key of its own,
// which an [OpBindMW] request grants. [PD.AllocMW] makes one. It is safe for
// concurrent use.
type MW struct {
	region region
}

// AllocMW makes a window that is not bound.
func (pd *PD) AllocMW(t MWType) (*MW, error) {
	if t != MWType1 && t != MWType2 {
		return nil, invalid(fmt.Errorf("window type is %d, and must be 1 or 2", t))
	}
	mw := &MW{region{isWindow: true, revocable: t == MWType2}}
	if err := pd.addRegion(&mw.region, trace.KindMW, mw); err != nil {
		return nil, err
	}
	return mw, nil
}

// Key returns the remote key from the last bind that has run.
func (mw *MW) Key() uint32 { return mw.region.currentKey() }

// Close unbinds and frees the window.
func (mw *MW) Close() error { return mw.region.close() }

// Binding is what an [OpBindMW] request does.
type Binding struct {
	MW *MW
	// MR needs AccessBindMW, and AccessLocalWrite if the window allows changes.
	// It cannot be zero-based, and may be nil if Length is 0.
	MR *MR
	// Addr and Length are the window's range within the MR. Peers use the same
	// addresses, unless a window of type 2 has AccessZeroBased.
	Addr, Length uint64
	Access       Access
	// Key gives the window's key its new low byte. The other bits are ignored.
	// See [NextKey].
	Key uint32
}

// checkBinding checks what cannot change between the post and the request's turn.
func (d *Device) checkBinding(b *Binding) error {
	var err error
	switch {
	case b == nil || b.MW == nil:
		err = errors.New("OpBindMW needs Bind with an MW")
	case b.MR != nil:
		err = cmp.Or(d.checkOwn(&b.MW.region.obj), d.checkOwn(&b.MR.region.obj))
	case b.Length > 0:
		err = errors.New("a bind of more than 0 bytes needs an MR")
	default:
		err = d.checkOwn(&b.MW.region.obj)
	}
	if err != nil {
		return &statusError{StatusBindFailed, err}
	}
	return nil
}

// bindOp is a Binding in a send queue.
type bindOp struct {
	Binding
	qp *QP
}

func (op *bindOp) Run() error {
	w := &op.MW.region
	w.mu.Lock()
	defer w.mu.Unlock()
	key := w.key&^0xff | op.Key&0xff
	if err := w.checkRekeyLocked(op.qp.pd, key); err != nil {
		return err
	}
	switch {
	case op.Access&^accessKnown != 0:
		return fmt.Errorf("unknown access flags %v", op.Access&^accessKnown)
	case !w.revocable && op.Access&AccessZeroBased != 0:
		return errors.New("a window of type 1 cannot be zero-based")
	case op.Length == 0 && w.revocable:
		return errors.New("a window of type 2 cannot be empty")
	case op.Length == 0:
		w.revokeLocked()
		w.key = key
		return nil
	}
	offset, err := op.attach()
	if err != nil {
		return err
	}
	w.revokeLocked()
	w.key, w.target, w.offset = key, &op.MR.region, offset
	w.extent = extent{valid: true, addr: op.Addr, length: op.Length, access: op.Access & accessOfPeers}
	if op.Access&AccessZeroBased != 0 {
		w.addr = 0
	}
	if w.revocable {
		w.qp = op.qp
	}
	return nil
}

// attach counts the window as bound to the MR, and returns where in that it starts.
func (op *bindOp) attach() (offset uint64, err error) {
	r := &op.MR.region
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.gone:
		return 0, closedError("the MR")
	case r.pd != op.qp.pd:
		return 0, errors.New("the MR and the QP are in different PDs")
	case r.access&AccessBindMW == 0:
		return 0, errors.New("the MR lacks AccessBindMW")
	case r.access&AccessZeroBased != 0:
		return 0, errors.New("no window can be bound to a zero-based MR")
	case op.Access&accessChanges != 0 && r.access&AccessLocalWrite == 0:
		return 0, fmt.Errorf("a window with %v needs an MR with AccessLocalWrite", op.Access&accessChanges)
	case !r.contains(op.Addr, op.Length):
		return 0, fmt.Errorf("%d bytes at %#x are outside the MR's %d at %#x", op.Length, op.Addr, r.length, r.addr)
	}
	if err := r.checkPersistent(op.Access); err != nil {
		return 0, err
	}
	r.windows++
	return op.Addr - r.addr, nil
}
