package uverbs

import (
	"cmp"
	"context"
	"math/bits"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// attrMigrationState has no effect, as there is no alternate path to migrate to.
	attrMigrationState rxe.QPAttrMask = 1 << 18
	// attrsKnown leaves out the rate limit and the reserved bits.
	attrsKnown = 1<<21 - 1

	// qpnBits are the bits of a peer's QP number that count. Linux ignores the others.
	qpnBits = 1<<24 - 1
	// controlledQKey marks the Q_Keys that only a privileged program may give a QP.
	controlledQKey = 1 << 31
)

// givenAttrs are a QP's attributes as the program gave them. A query returns these, as in
// Linux, although the engine has narrowed some and forgets all in RESET.
type givenAttrs struct {
	dest abi.Destination
	abi.QPValues
}

// decodeQPAttr narrows the values that Linux takes although they exceed their fields.
func decodeQPAttr(r *abi.ModifyQPRequest, mask rxe.QPAttrMask) (attr rxe.QPAttr, err error) {
	const mostRetries, forEver, timerBits = 7, 7, 31
	attr = rxe.QPAttr{
		State: rxe.State(r.State), CurState: rxe.State(r.CurState), NotifyDrained: r.Drain != 0,
		Access: rxe.Access(r.Access &^ accessHints), Port: int(r.Port), QKey: r.QKey,
		PathMTU: roce.MTUFromCode(r.PathMTU), DestQP: r.DestQPN & qpnBits, SQPSN: roce.PSN(r.SQPSN), RQPSN: roce.PSN(r.RQPSN),
		Timeout: roce.Timeout(r.Timeout), RetryCount: int(min(r.RetryCount, mostRetries)), RNRRetry: int(r.RNRRetry),
		MinRNRTimer: roce.RNRTimer(r.MinRNRTimer & timerBits),
		MaxRdAtomic: int(r.MaxRdAtomic), MaxDestRdAtomic: int(min(r.MaxDestRdAtomic, rxe.MaxRdAtomic)),
	}
	if attr.RNRRetry > forEver {
		attr.RNRRetry = forEver - 1
	}
	if d := r.Dest; mask&rxe.AttrAH != 0 {
		attr.AH, err = decodeAH(abi.AHAttr{IsGlobal: d.IsGlobal, Port: d.Port, GlobalRoute: abi.GlobalRoute{
			DGID: d.DGID, FlowLabel: d.FlowLabel, SGIDIndex: d.SGIDIndex, HopLimit: d.HopLimit, TrafficClass: d.TrafficClass,
		}})
	}
	if mask&rxe.AttrPort != 0 {
		err = cmp.Or(err, checkPort(r.Port))
	}
	return attr, err
}

// checkMask refuses the attributes that the engine does not see or does not restrict.
func (q *queuePair) checkMask(cmd command, r *abi.ModifyQPRequest) error {
	mask := rxe.QPAttrMask(r.Mask)
	switch {
	case mask&^attrsKnown != 0:
		return failf(syscall.EOPNOTSUPP, "the device has no rate limits, nor any other of the attributes %#x", r.Mask&^attrsKnown)
	case mask&rxe.AttrQKey != 0 && r.QKey&controlledQKey != 0 && !cmd.request.capable(CapNetRaw):
		return failf(syscall.EPERM, "the Q_Key %#x has its top bit set, which needs CAP_NET_RAW", r.QKey)
	case mask&attrMigrationState == 0 || mask&rxe.AttrState == 0:
		return nil
	}
	now, err := q.engine.Query()
	if to := rxe.State(r.State); err == nil &&
		(q.engine.Config().Type == rxe.UD || now.State == rxe.StateSQE || to != rxe.StateRTS && (to != rxe.StateSQD || now.State != to)) {
		return failf(syscall.EINVAL, "the move of a %v QP from %v to %v takes no path migration state", q.engine.Config().Type, now.State, to)
	}
	return err
}

func (c *verbsContext) modifyQP(cmd command, r abi.ModifyQPRequest) (Reply, error) {
	q, err := c.findQP(r.Handle)
	if err != nil {
		return Reply{}, err
	}
	mask := rxe.QPAttrMask(r.Mask) &^ attrMigrationState
	attr, err := decodeQPAttr(&r, mask)
	if err = cmp.Or(q.checkMask(cmd, &r), err); err != nil {
		return Reply{}, err
	}
	if mask&rxe.AttrAH != 0 {
		err = c.resolving(attr.AH, func(ctx context.Context) error { return q.engine.Modify(ctx, attr, mask) })
	} else {
		err = q.engine.Modify(c.s.ctx, attr, mask)
	}
	if err != nil {
		return Reply{}, err
	}
	q.given.merge(&r, mask)
	if mask&rxe.AttrState != 0 && q.sends != nil {
		q.moved(attr.State)
	}
	return Reply{}, nil
}

func (g *givenAttrs) merge(r *abi.ModifyQPRequest, mask rxe.QPAttrMask) {
	setIf(mask&rxe.AttrAH, &g.dest, r.Dest)
	setIf(mask&rxe.AttrAccess, &g.Access, r.Access)
	setIf(mask&rxe.AttrPKeyIndex, &g.PKeyIndex, r.PKeyIndex)
	setIf(mask&rxe.AttrPort, &g.Port, r.Port)
	setIf(mask&rxe.AttrQKey, &g.QKey, r.QKey)
	setIf(mask&rxe.AttrPathMTU, &g.PathMTU, r.PathMTU)
	setIf(mask&rxe.AttrDestQP, &g.DestQPN, r.DestQPN)
	setIf(mask&rxe.AttrRQPSN, &g.RQPSN, r.RQPSN&uint32(roce.MaxPSN))
	setIf(mask&rxe.AttrTimeout, &g.Timeout, r.Timeout)
	setIf(mask&rxe.AttrRetryCount, &g.RetryCount, r.RetryCount)
	setIf(mask&rxe.AttrRNRRetry, &g.RNRRetry, r.RNRRetry)
	setIf(mask&rxe.AttrMinRNRTimer, &g.MinRNRTimer, r.MinRNRTimer)
	setIf(mask&rxe.AttrMaxRdAtomic, &g.MaxRdAtomic, roundDepth(r.MaxRdAtomic))
	setIf(mask&rxe.AttrMaxDestRdAtomic, &g.MaxDestRdAtomic, roundDepth(r.MaxDestRdAtomic))
}

func setIf[T comparable](field rxe.QPAttrMask, dst *T, value T) {
	if field != 0 {
		*dst = value
	}
}

// roundDepth rounds a number of READs up to a power of two, and like Linux keeps 8 bits of that.
func roundDepth(n uint8) uint8 { return 1 << bits.Len8(n-1) }

func (c *verbsContext) queryQP(_ command, handle abi.Handle) (Reply, error) {
	q, err := c.findQP(uint32(handle))
	if err != nil {
		return Reply{}, err
	}
	now, err := q.engine.Query()
	if err != nil {
		return Reply{}, err
	}
	reply := abi.QueryQPReply{Dest: q.given.dest, Caps: q.caps, QPValues: q.given.QPValues, SignalAll: flag(q.signalAll)}
	reply.State, reply.CurState, reply.Drain, reply.SQPSN = uint8(now.State), uint8(now.CurState), flag(now.Draining), uint32(now.SQPSN)
	if now.PathMTU != 0 { // the QP has been ready to receive since its last reset
		reply.RQPSN = uint32(now.RQPSN)
	}
	reply.PathMTU = cmp.Or(reply.PathMTU, roce.MTU(256).Code())
	return Reply{Data: abi.Encode(reply)}, nil
}
