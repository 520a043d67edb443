package rxe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// Endpoint is what one end of a connection must learn of the other, when they
// are connected without a connection manager. [QP.Endpoint] makes one.
type Endpoint struct {
	GID netip.Addr
	QPN uint32
	// PSN is the first sequence number that the QP sends.
	PSN roce.PSN
	// MTU is the largest path MTU that its interface allows.
	MTU roce.MTU
	// GIDIndex says which of its entries for GID the QP's own device uses, as an
	// interface and its VLANs may share an address. The peer does not need it. If the
	// entry has another address, the first that has GID is used.
	GIDIndex int
}

// Endpoint describes the QP, as reached at one of the device's addresses. The PSN
// is random, and changes with each move to RESET, so that packets of an earlier
// connection do not pass for those of the next.
func (qp *QP) Endpoint(gidIndex int) (Endpoint, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.closed.Load() {
		return Endpoint{}, qp.closedError()
	}
	ref, err := qp.dev.HoldGID(gidIndex)
	if err != nil {
		return Endpoint{}, invalid(err)
	}
	defer ref.Release()
	return Endpoint{GID: ref.GID(), QPN: qp.num, PSN: qp.firstPSN, MTU: ref.Interface().PathMTU(), GIDIndex: gidIndex}, nil
}

// sourceIndex returns the entry of the GID table that a local endpoint names.
func (d *Device) sourceIndex(local Endpoint) (int, error) {
	ref, err := d.HoldGID(local.GIDIndex)
	defer ref.Release()
	if err == nil && ref.GID() == local.GID {
		return local.GIDIndex, nil
	}
	return d.FindGID(local.GID)
}

// Connect takes an RC or UC QP from RESET or INIT to RTS, connected to the
// peer's. local is the QP's own [QP.Endpoint], as the peer has it.
//
// The QP allows every remote operation, tries 8 times at intervals of 67 ms, and
// waits for the peer's receives for ever, 0.64 ms at a time. Functions in adjust
// may change those attributes, or any other, before they are applied.
func (qp *QP) Connect(ctx context.Context, local, peer Endpoint, adjust ...func(*QPAttr)) error {
	if t := qp.cfg.Type; t != RC && t != UC {
		return invalid(fmt.Errorf("a %v QP has no connection: use Activate", t))
	}
	if local.QPN != 0 && local.QPN != qp.num {
		return invalid(fmt.Errorf("local is the endpoint of QP %d, not of QP %d: the QP's own comes first, then the peer's", local.QPN, qp.num))
	}
	index, err := qp.dev.sourceIndex(local)
	if err != nil { // two devices' QPs often have one number, so this may be a swap too
		return invalid(fmt.Errorf("local must be the QP's own endpoint, but %w", err))
	}
	attr := QPAttr{
		Access: accessOfPeers, AH: AHAttr{Dest: peer.GID, GIDIndex: index}, DestQP: peer.QPN,
		PathMTU: min(local.MTU, cmp.Or(peer.MTU, local.MTU)), SQPSN: local.PSN, RQPSN: peer.PSN,
		Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 12, MaxRdAtomic: 16, MaxDestRdAtomic: 16,
	}
	for _, f := range adjust {
		if f == nil {
			return invalid(errors.New("a function in adjust is nil"))
		}
		f(&attr)
	}
	return qp.bringUp(ctx, attr)
}

// Activate takes a UD or GSI QP from RESET or INIT to RTS. It then receives the
// datagrams that carry qkey.
func (qp *QP) Activate(qkey uint32) error {
	if t := qp.cfg.Type; t != UD && t != GSI {
		return invalid(fmt.Errorf("a %v QP needs a peer: use Connect", t))
	}
	return qp.bringUp(context.Background(), QPAttr{QKey: qkey})
}

// bringUp makes the three moves to RTS, each with the attributes that it needs.
func (qp *QP) bringUp(ctx context.Context, attr QPAttr) error {
	// A value that only the last move refused would strand the QP in RTR.
	last, _, _ := transition(qp.cfg.Type, StateRTR, StateRTS)
	if err := attr.checkValues(last); err != nil {
		return invalid(err)
	}
	for attr.State = StateInit; attr.State <= StateRTS; attr.State++ {
		required, _, _ := transition(qp.cfg.Type, attr.State-1, attr.State)
		if err := qp.Modify(ctx, attr, required|AttrState); err != nil {
			return err
		}
	}
	return nil
}
