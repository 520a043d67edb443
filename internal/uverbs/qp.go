package uverbs

import (
	"cmp"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// queuePair is the rings of a QP. Every send goes to the engine signalled, and
// they complete in order, so each completion frees the oldest slot.
type queuePair struct {
	c         *verbsContext
	engine    *rxe.QP
	caps      abi.QPCaps
	signalAll bool
	given     givenAttrs
	groups    map[netip.Addr]bool // that it is attached to

	sendCQ, recvCQ *completionQueue

	sends    *shm.Ring     // nil once destroyed
	rung     bool          // it is in the context's list of those with doorbells
	nextSend uint32        // the first that the engine does not have
	oldest   atomic.Uint32 // the first that has not completed
	refusing atomic.Bool   // the ring is shown as full, since the QP may not send
	kept     *keptSlots
	recvs    *receiveQueue // nil with an SRQ
}

func checkQP(cmd command, r *abi.CreateQPRequest) error {
	const rawPacket = 8
	switch t := rxe.QPType(r.Type); {
	case t == rawPacket && !cmd.request.capable(CapNetRaw):
		return failf(syscall.EPERM, "a raw packet QP needs CAP_NET_RAW, and the device has none anyway")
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
	q := &queuePair{c: c, signalAll: r.SignalAll != 0, groups: map[netip.Addr]bool{}}
	cfg := rxe.QPConfig{Type: rxe.QPType(r.Type)}
	var errs [4]error
	var pd *rxe.PD
	pd, _, errs[0] = find[*rxe.PD](c, r.PD)
	cfg.SendCQ, q.sendCQ, errs[1] = c.findCQ(r.SendCQ)
	cfg.RecvCQ, q.recvCQ, errs[2] = c.findCQ(r.RecvCQ)
	if r.HasSRQ != 0 {
		cfg.SRQ, _, errs[3] = find[*rxe.SRQ](c, r.SRQ)
	}
	err := cmp.Or(cmp.Or(errs[:]...), checkQP(cmd, &r))
	if err == nil {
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
	caps := q.caps
	if q.recvs != nil {
		rings[0] = q.recvs.ring.Mapping
	} else {
		caps.RecvWR, caps.RecvSGE = r.Caps.RecvWR, r.Caps.RecvSGE // they are ignored, so they stay
	}
	return cmd.withProviderPart(abi.Encode(abi.CreateQPReply{Handle: o.handle, QPN: q.engine.Num(), Caps: caps}), abi.Encode(rings)), nil
}

// makeRings settles the capacities. A send slot has the same room for SGEs and for inline data.
func (q *queuePair) makeRings(want abi.QPCaps, cfg *rxe.QPConfig) (err error) {
	if cfg.SRQ == nil { // first, as the provider maps it first
		if q.recvs, err = q.c.newReceiveQueue(want.RecvWR, want.RecvSGE, false); err != nil {
			return err
		}
		q.caps.RecvWR, q.caps.RecvSGE = q.recvs.capacity, want.RecvSGE
		cfg.RecvDepth, cfg.RecvSource = int(q.recvs.ring.Mask), q.recvs
	}
	room := max(want.SendSGE*abi.SGESize, want.Inline)
	if q.sends, err = q.c.rings.NewRing(abi.NewGeometry(want.SendWR, abi.SendWQESize+room)); err != nil {
		return err
	}
	q.refuseSends()
	q.caps.SendWR, q.caps.SendSGE, q.caps.Inline = q.sends.Mask, room/abi.SGESize, room
	if q.c.strict {
		q.caps.SendWR, q.caps.SendSGE, q.caps.Inline, q.kept = want.SendWR, want.SendSGE, want.Inline, new(keptSlots)
	}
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

// moved follows the program's change of the QP's state.
func (q *queuePair) moved(to rxe.State) {
	switch to {
	case rxe.StateRTR:
		q.c.s.server.ledger.connected(q.engine)
	case rxe.StateRTS:
		q.acceptSends()
	case rxe.StateReset:
		q.discard()
	case rxe.StateError:
		q.c.s.failed.suspect(q)
		q.flushLate()
	default:
	}
}

// discard empties the rings of a QP that was reset.
func (q *queuePair) discard() {
	q.c.s.failed.clear(q)
	q.refuseSends()
	if q.recvs != nil {
		q.recvs.discard()
	}
}

func (c *verbsContext) multicast(cmd command, r abi.McastRequest) (Reply, error) {
	q, err := c.findQP(r.QP)
	if err != nil {
		return Reply{}, err
	}
	group := netip.AddrFrom16(r.GID).Unmap()
	if cmd.Op == abi.DetachMcast {
		delete(q.groups, group)
		return Reply{}, q.engine.DetachMulticast(group)
	}
	if err = q.engine.AttachMulticast(group, 0); err == nil {
		q.groups[group] = true
	}
	return Reply{}, err
}
