package uverbs

import (
	"cmp"
	"context"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// queuePair is the rings of a QP. Every send goes to the engine signalled, and
// they complete in order, so each completion frees the oldest slot.
type queuePair struct {
	c         *verbsContext
	engine    *rxe.QP
	caps      abi.QPCaps
	signalAll bool

	sendCQ, recvCQ *completionQueue

	sends    *shm.Ring     // nil once destroyed
	nextSend uint32        // the first that the engine does not have
	oldest   atomic.Uint32 // the first that has not completed
	refusing atomic.Bool   // the ring is shown as full, since the QP may not send
	recvs    *receiveQueue // nil with an SRQ
}

func checkQP(r *abi.CreateQPRequest) error {
	switch t := rxe.QPType(r.Type); {
	case t != rxe.RC && t != rxe.UC && t != rxe.UD:
		return failf(syscall.EOPNOTSUPP, "the device has RC, UC and UD QPs, not type %d", r.Type)
	case r.Mask != 0 || r.Flags != 0:
		return failf(syscall.EOPNOTSUPP, "the device has no receive hashing, and none of the QP flags %#x", r.Flags)
	case r.Caps.Inline > rxe.MaxInline:
		return failf(syscall.EINVAL, "max_inline_data is %d, and must be at most %d", r.Caps.Inline, rxe.MaxInline)
	}
	return cmp.Or(checkEntries("max_send_wr", r.Caps.SendWR, 0), checkSGEs(r.Caps.SendSGE))
}

func (c *verbsContext) createQP(cmd command, r abi.CreateQPRequest) (Reply, error) {
	err := checkQP(&r)
	if err != nil {
		return Reply{}, err
	}
	q := &queuePair{c: c, signalAll: r.SignalAll != 0}
	cfg := rxe.QPConfig{Type: rxe.QPType(r.Type)}
	var errs [4]error
	var pd *rxe.PD
	pd, _, errs[0] = find[*rxe.PD](c, r.PD)
	cfg.SendCQ, q.sendCQ, errs[1] = c.findCQ(r.SendCQ)
	cfg.RecvCQ, q.recvCQ, errs[2] = c.findCQ(r.RecvCQ)
	if r.HasSRQ != 0 {
		cfg.SRQ, _, errs[3] = find[*rxe.SRQ](c, r.SRQ)
	}
	if err = cmp.Or(errs[:]...); err == nil {
		err = q.makeRings(r.Caps, &cfg)
	}
	if err == nil {
		q.engine, err = pd.CreateQP(cfg)
	}
	if err != nil {
		q.freeRings(true)
		return Reply{}, err
	}
	q.sendCQ.attach(q)
	q.recvCQ.attach(q)
	o := c.add(q.engine, q, r.User)
	rings := []abi.Mapping{1: q.sends.Mapping}
	if q.recvs != nil {
		rings[0] = q.recvs.ring.Mapping
	}
	return cmd.withProviderPart(abi.Encode(abi.CreateQPReply{Handle: o.handle, QPN: q.engine.Num(), Caps: q.caps}), abi.Encode(rings)), nil
}

// makeRings settles the capacities. A send slot has the same room for SGEs and for inline data.
func (q *queuePair) makeRings(want abi.QPCaps, cfg *rxe.QPConfig) (err error) {
	if cfg.SRQ == nil { // first, as the provider maps it first
		if q.recvs, err = q.c.newReceiveQueue(want.RecvWR, want.RecvSGE, false); err != nil {
			return err
		}
		q.caps.RecvWR, q.caps.RecvSGE = q.recvs.ring.Mask, want.RecvSGE
		cfg.RecvDepth, cfg.RecvSource = int(q.caps.RecvWR), q.recvs
	}
	room := max(want.SendSGE*abi.SGESize, want.Inline)
	if q.sends, err = q.c.rings.NewRing(abi.NewGeometry(want.SendWR, abi.SendWQESize+room)); err != nil {
		return err
	}
	q.refuseSends()
	q.caps.SendWR, q.caps.SendSGE, q.caps.Inline = q.sends.Mask, room/abi.SGESize, room
	cfg.SendDepth = int(q.sends.Mask)
	return nil
}

func (q *queuePair) free(erase bool) {
	q.c.s.failed.clear(q)
	q.sendCQ.detach(q.engine)
	if q.recvCQ != q.sendCQ {
		q.recvCQ.detach(q.engine)
	}
	q.freeRings(erase)
}

func (q *queuePair) freeRings(erase bool) {
	q.c.rings.Free(q.sends, erase)
	q.sends = nil
	if q.recvs != nil {
		q.recvs.free(erase)
	}
}

func (c *verbsContext) findQP(handle uint32) (*queuePair, error) {
	_, o, err := find[*rxe.QP](c, handle)
	if err != nil {
		return nil, err
	}
	q, _ := o.own.(*queuePair)
	return q, nil
}

// attrMigrationState is accepted and ignored, as there is no alternate path to migrate to.
const attrMigrationState = 1 << 18

// qpnBits are the bits of a peer's QP number that count. Linux ignores the others.
const qpnBits = 1<<24 - 1

func decodeQPAttr(r *abi.ModifyQPRequest, mask rxe.QPAttrMask) (attr rxe.QPAttr, err error) {
	attr = rxe.QPAttr{
		State: rxe.State(r.State), CurState: rxe.State(r.CurState), NotifyDrained: r.Drain != 0,
		Access: rxe.Access(r.Access &^ accessHints), PKeyIndex: int(r.PKeyIndex), Port: int(r.Port), QKey: r.QKey,
		PathMTU: roce.MTUFromCode(r.PathMTU), DestQP: r.DestQPN & qpnBits, SQPSN: roce.PSN(r.SQPSN), RQPSN: roce.PSN(r.RQPSN),
		Timeout: roce.Timeout(r.Timeout), RetryCount: int(r.RetryCount), RNRRetry: int(r.RNRRetry),
		MinRNRTimer: roce.RNRTimer(r.MinRNRTimer), MaxRdAtomic: int(r.MaxRdAtomic), MaxDestRdAtomic: int(r.MaxDestRdAtomic),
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

func (c *verbsContext) modifyQP(_ command, r abi.ModifyQPRequest) (Reply, error) {
	q, err := c.findQP(r.Handle)
	if err != nil {
		return Reply{}, err
	}
	const rateLimit = 1 << 25
	if r.Mask&rateLimit != 0 {
		return Reply{}, failf(syscall.EOPNOTSUPP, "the device has no rate limits")
	}
	mask := rxe.QPAttrMask(r.Mask &^ attrMigrationState)
	attr, err := decodeQPAttr(&r, mask)
	if err != nil {
		return Reply{}, err
	}
	if mask&rxe.AttrAH != 0 {
		err = c.resolving(func(ctx context.Context) error { return q.engine.Modify(ctx, attr, mask) })
	} else {
		err = q.engine.Modify(c.s.ctx, attr, mask)
	}
	if err != nil || mask&rxe.AttrState == 0 || q.sends == nil {
		return Reply{}, err
	}
	switch attr.State {
	case rxe.StateRTS:
		q.acceptSends()
	case rxe.StateReset:
		q.discard()
	case rxe.StateError:
		c.s.failed.suspect(q)
		q.flushLate()
	default:
	}
	return Reply{}, nil
}

// discard empties the rings of a QP that was reset.
func (q *queuePair) discard() {
	q.c.s.failed.clear(q)
	q.refuseSends()
	if q.recvs != nil {
		q.recvs.discard()
	}
}

func (c *verbsContext) queryQP(_ command, handle abi.Handle) (Reply, error) {
	q, err := c.findQP(uint32(handle))
	if err != nil {
		return Reply{}, err
	}
	a, err := q.engine.Query()
	if err != nil {
		return Reply{}, err
	}
	ah := encodeAH(a.AH)
	return Reply{Data: abi.Encode(abi.QueryQPReply{
		Dest: abi.Destination{
			DGID: ah.DGID, FlowLabel: ah.FlowLabel, SGIDIndex: ah.SGIDIndex, HopLimit: ah.HopLimit,
			TrafficClass: ah.TrafficClass, IsGlobal: ah.IsGlobal, Port: ah.Port,
		},
		Caps: q.caps, SignalAll: flag(q.signalAll),
		QPValues: abi.QPValues{
			QKey: a.QKey, RQPSN: uint32(a.RQPSN), SQPSN: uint32(a.SQPSN), DestQPN: a.DestQP, Access: uint32(a.Access),
			State: uint8(a.State), CurState: uint8(a.CurState), PathMTU: a.PathMTU.Code(), Drain: flag(a.Draining),
			MaxRdAtomic: uint8(a.MaxRdAtomic), MaxDestRdAtomic: uint8(a.MaxDestRdAtomic), MinRNRTimer: uint8(a.MinRNRTimer),
			Port: portNumber, Timeout: uint8(a.Timeout), RetryCount: uint8(a.RetryCount), RNRRetry: uint8(a.RNRRetry),
		},
	})}, nil
}

func (c *verbsContext) multicast(cmd command, r abi.McastRequest) (Reply, error) {
	q, err := c.findQP(r.QP)
	if err != nil {
		return Reply{}, err
	}
	group := netip.AddrFrom16(r.GID).Unmap()
	if cmd.Op == abi.DetachMcast {
		return Reply{}, q.engine.DetachMulticast(group)
	}
	return Reply{}, q.engine.AttachMulticast(group, 0)
}
