package rxe

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// Endpoint is what one end of a connection must learn of the other, when they
// are connected without a connection manager.
type Endpoint struct {
	GID netip.Addr
	QPN uint32
	// PSN is the first sequence number that the QP sends.
	PSN roce.PSN
	// MTU is the largest path MTU that its interface allows.
	MTU roce.MTU
}

// Endpoint describes the QP, as reached at one of the device's addresses.
func (qp *QP) Endpoint(gidIndex int) (Endpoint, error) {
	ref, err := qp.dev.HoldGID(gidIndex)
	if err != nil {
		return Endpoint{}, invalid(err)
	}
	defer ref.Release()
	return Endpoint{ref.GID(), qp.num, qp.firstPSN, ref.Interface().PathMTU()}, nil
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
	index, err := qp.dev.FindGID(local.GID)
	if err != nil {
		return invalid(err)
	}
	attr := QPAttr{
		Access: AccessRemote, AH: AHAttr{Dest: peer.GID, GIDIndex: index}, DestQP: peer.QPN,
		PathMTU: min(local.MTU, cmp.Or(peer.MTU, local.MTU)), SQPSN: local.PSN, RQPSN: peer.PSN,
		Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 12, MaxRdAtomic: 16, MaxDestRdAtomic: 16,
	}
	for _, f := range adjust {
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
