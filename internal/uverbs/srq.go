package uverbs

import (
	"cmp"
	"math"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

func (c *verbsContext) createXSRQ(cmd command, r abi.CreateXSRQRequest) (Reply, error) {
	if r.Type != 0 {
		return Reply{}, failf(syscall.EOPNOTSUPP, "the device has only basic SRQs, not those for XRC or tag matching")
	}
	return c.createSRQ(cmd, abi.CreateSRQRequest{User: r.User, PD: r.PD, SRQAttr: r.SRQAttr})
}

func (c *verbsContext) createSRQ(_ command, r abi.CreateSRQRequest) (Reply, error) {
	pd, _, err := find[*rxe.PD](c, r.PD)
	if err != nil {
		return Reply{}, err
	}
	q, err := c.newReceiveQueue(r.MaxWR, max(r.MaxSGE, 1), true)
	if err != nil {
		return Reply{}, err
	}
	srq, err := pd.CreateSRQ(rxe.SRQConfig{Depth: int(q.capacity), RecvSource: q})
	if err != nil {
		q.free(true)
		return Reply{}, err
	}
	o := c.add(srq, q, r.User)
	return Reply{Data: abi.Encode(abi.CreateSRQReply{
		Handle: o.handle, MaxWR: q.capacity, MaxSGE: q.maxSGE, Ring: q.ring.Mapping, Number: o.handle,
	})}, nil
}

func (c *verbsContext) findSRQ(handle uint32) (*rxe.SRQ, *receiveQueue, rxe.SRQInfo, error) {
	srq, o, err := find[*rxe.SRQ](c, handle)
	if err != nil {
		return nil, nil, rxe.SRQInfo{}, err
	}
	q, _ := o.own.(*receiveQueue)
	attr, err := srq.Query()
	return srq, q, attr, err
}

func (c *verbsContext) modifySRQ(_ command, r abi.ModifySRQRequest) (reply Reply, err error) {
	srq, q, attr, err := c.findSRQ(r.Handle)
	if err != nil {
		return reply, err
	}
	if r.Mask&abi.SRQLimit != 0 {
		attr.Limit = int(min(r.Limit, math.MaxInt32))
	}
	if r.Mask&abi.SRQMaxWR != 0 {
		if err := q.resize(r.MaxWR, attr.Limit); err != nil {
			return reply, err
		}
		// From here on the command must succeed, or the provider keeps the old ring.
		_ = cmp.Or(srq.Arm(0), srq.Resize(int(q.capacity)), srq.Arm(attr.Limit))
		return Reply{Data: abi.Encode(q.ring.Mapping)}, nil
	}
	if r.Mask&abi.SRQLimit != 0 {
		err = srq.Arm(attr.Limit)
	}
	return reply, err
}

func (c *verbsContext) querySRQ(_ command, handle abi.Handle) (Reply, error) {
	_, q, attr, err := c.findSRQ(uint32(handle))
	if err != nil {
		return Reply{}, err
	}
	return Reply{Data: abi.Encode([]uint32{q.capacity, q.maxSGE, uint32(attr.Limit), 0})}, nil
}
