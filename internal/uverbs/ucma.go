package uverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// write carries out a ucma command. Only the closing of an ID can wait, and it
// does so without the lock.
func (c *channel) write(r *Request) (Reply, error) {
	c.s.cm.mu.Lock()
	c.s.cm.caller = r.callerID()
	reply, err := c.commandLocked(r.CM, r)
	c.s.cm.mu.Unlock()
	reply.Data = reply.Data[:min(len(reply.Data), r.CM.Room)]
	return reply, err
}

// with passes the body of a command to f.
func with[T abi.Args](cmd abi.CMCommand, f func(T) (Reply, error)) (Reply, error) {
	return f(cmd.Args.(T))
}

// onID runs f on the ID that handle names, for a command without a reply.
func (c *channel) onID(handle uint32, f func(*cm.ID) error) (Reply, error) {
	e, err := c.endpointLocked(handle)
	if err != nil {
		return Reply{}, err
	}
	return Reply{}, f(e.id)
}

func (c *channel) commandLocked(cmd abi.CMCommand, request *Request) (Reply, error) {
	switch cmd.Op {
	case abi.CreateID:
		return with(cmd, c.createID)
	case abi.DestroyID:
		return with(cmd, c.destroyID)
	case abi.MigrateID:
		return with(cmd, func(r abi.IDQuery) (Reply, error) { return c.migrate(r, request.Ref) })
	case abi.GetEvent:
		return with(cmd, c.getEvent)
	case abi.BindIP:
		return with(cmd, func(r abi.BindIPRequest) (Reply, error) { return c.bind(r, request) })
	case abi.ResolveIP:
		return with(cmd, func(r abi.ResolveIPRequest) (Reply, error) { return c.resolve(r, request) })
	case abi.ResolveRoute:
		return with(cmd, c.resolveRoute)
	case abi.QueryRoute:
		return with(cmd, c.queryRoute)
	case abi.Listen:
		return with(cmd, func(r abi.IDRequest) (Reply, error) {
			return c.onID(r.ID, func(id *cm.ID) error { return id.Listen(int(int32(r.Arg))) })
		})
	case abi.Connect:
		return with(cmd, c.connect)
	case abi.Accept:
		return with(cmd, c.accept)
	case abi.Reject:
		return with(cmd, c.reject)
	case abi.Disconnect:
		return with(cmd, func(id abi.Handle) (Reply, error) { return c.onID(uint32(id), c.disconnect) })
	case abi.InitQPAttr:
		return with(cmd, c.initQPAttr)
	case abi.SetOption:
		return with(cmd, func(r abi.SetOptionRequest) (Reply, error) {
			return c.onID(r.ID, func(id *cm.ID) error { return setOption(id, r, request.Value) })
		})
	case abi.Notify:
		return with(cmd, c.notifyEstablished)
	case abi.JoinIPMcast:
		return with(cmd, func(r abi.JoinIPRequest) (Reply, error) {
			return c.join(abi.JoinRequest{Response: r.Response, User: r.User, ID: r.ID, Addr: r.Addr})
		})
	case abi.JoinMcast:
		return with(cmd, c.join)
	case abi.LeaveMcast:
		return with(cmd, c.leave)
	case abi.WriteEvent:
		return with(cmd, c.writeEvent)
	case abi.Bind: // librdmacm's probe for AF_IB, whose failure keeps it to the commands above
		return Reply{Errno: syscall.EAFNOSUPPORT}, nil
	}
	return Reply{}, failf(syscall.ENOSYS, "the connection manager does not have this command")
}

func (c *channel) createID(r abi.CreateIDRequest) (Reply, error) {
	space, qpType := mad.PortSpace(r.PortSpace), rxe.QPType(r.QPType)
	switch space { // as in the kernel, only the IB space lets the program choose
	case mad.PortSpaceTCP:
		qpType = rxe.RC
	case mad.PortSpaceUDP, mad.PortSpaceIPoIB:
		qpType = rxe.UD
	default:
	}
	id, err := c.s.server.manager.NewIDIn(c.queue, space, qpType)
	if err != nil {
		return Reply{}, err
	}
	private.Of(id).FollowLinux()
	e, err := c.adoptLocked(id, r.User, qpType == rxe.UD)
	if err != nil {
		_ = id.Close()
		return Reply{}, err
	}
	return Reply{Addr: r.Response, Data: abi.Encode(e.handle)}, nil
}

func (c *channel) destroyID(r abi.IDQuery) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	c.forgetLocked(e)
	c.s.cm.mu.Unlock()
	defer c.s.cm.mu.Lock()
	if err := e.id.Close(); err != nil {
		c.s.explain("rdma_destroy_id: %v", err)
	}
	return Reply{Addr: r.Response, Data: abi.Encode(e.reported)}, nil
}

// migrate moves an ID here from the channel that is file from.
func (c *channel) migrate(r abi.IDQuery, from File) (Reply, error) {
	e, ok := c.s.cm.ids.get(r.ID)
	if !ok || e.channel.file != from {
		return Reply{}, failf(syscall.ENOENT, "the old event channel has no ID %d", r.ID)
	}
	if err := e.id.Migrate(c.queue); err != nil {
		return Reply{}, err
	}
	delete(e.channel.endpoints, e)
	e.channel, c.endpoints[e] = c, true
	return Reply{Addr: r.Response, Data: abi.Encode(e.reported)}, nil
}

// decodeAddr returns the zero value for an address of no family, if that is allowed.
func decodeAddr(s abi.SockAddr, optional bool) (netip.AddrPort, error) {
	a, ok := s.AddrPort()
	if !ok || !a.IsValid() && !optional {
		return a, failf(syscall.EINVAL, "an address must be AF_INET or AF_INET6")
	}
	return a, nil
}

func encodeAddr(a netip.AddrPort, dev *rxe.Device) abi.SockAddr {
	if zone := a.Addr().Zone(); zone != "" && dev != nil {
		for _, e := range dev.GIDs() {
			if e.Interface.Name == zone {
				return abi.NewSockAddr(a, e.Interface.Index)
			}
		}
	}
	return abi.NewSockAddr(a, 0)
}

func (r *Request) mayBindLowPort() bool { return r.capable(CapNetBindService) }

func (c *channel) bind(r abi.BindIPRequest, request *Request) (Reply, error) {
	addr, err := decodeAddr(r.Addr, false)
	if err != nil {
		return Reply{}, err
	}
	return c.onID(r.ID, func(id *cm.ID) error { return private.Of(id).Bind(addr, request.mayBindLowPort) })
}

func (c *channel) resolve(r abi.ResolveIPRequest, request *Request) (Reply, error) {
	src, srcErr := decodeAddr(r.Src, true)
	dst, err := decodeAddr(r.Dst, false)
	if err = cmp.Or(srcErr, err); err != nil {
		return Reply{}, err
	}
	timeout := time.Duration(max(r.TimeoutMS, 1)) * time.Millisecond
	return c.onID(r.ID, func(id *cm.ID) error { return private.Of(id).ResolveAddr(src, dst, timeout, request.mayBindLowPort) })
}

func (c *channel) resolveRoute(r abi.IDRequest) (Reply, error) {
	return c.onID(r.ID, func(id *cm.ID) error {
		if r.Arg == 0 {
			return failf(syscall.EINVAL, "the timeout must not be 0")
		}
		return id.ResolveRoute()
	})
}

func (c *channel) queryRoute(r abi.IDQuery) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	info, route, dev := e.id.Info(), e.id.Route(), e.id.Device()
	out := abi.RouteReply{Src: encodeAddr(info.Local, dev), Dst: encodeAddr(info.Remote, dev), DeviceIndex: abi.NoHandle}
	if !info.Remote.IsValid() { // only its family is known
		out.Dst = abi.SockAddr{out.Src[0]}
	}
	if dev != nil {
		out.NodeGUID, out.Port = guidBytes(dev), portNumber
		for _, p := range c.s.ports {
			if p.dev.Load() == dev {
				out.DeviceIndex = p.index.Load()
			}
		}
		path := &out.Path[0]
		path.SGID, path.DGID, path.PKey = route.LocalGID.As16(), route.AH.Dest.As16(), [2]byte{0xff, 0xff}
		if route.MTU != 0 {
			const exactly, rate10G = 2, 3
			out.Paths, path.Paths, path.Reversible, path.MTU = 1, 1, 1, uint32(route.MTU.Code())
			path.MTUSelector, path.RateSelector, path.LifeSelector = exactly, exactly, exactly
			path.Rate, path.Lifetime = rate10G, private.Of(e.id).PacketLifetime()
			path.HopLimit, path.TrafficClass = route.AH.HopLimit, route.AH.TrafficClass
			binary.BigEndian.PutUint32(path.FlowLabel[:], route.AH.FlowLabel)
		}
	}
	return Reply{Addr: r.Response, Data: abi.Encode(out)}, nil
}

func decodeParam(r *abi.ConnectRequest, datagram bool) *cm.ConnParam {
	p := &r.Param
	if datagram { // they mean nothing, so any value is right
		p.ResponderResources, p.InitiatorDepth = 0, 0
	}
	return &cm.ConnParam{
		PrivateData: p.Private[:p.PrivateLen], ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		FlowControl: p.FlowControl != 0, RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetry, SRQ: p.SRQ != 0, QPN: p.QPN,
		ECE: mad.ECE{VendorID: r.ECE.VendorID & mad.MaxVendorID, Options: r.ECE.Options},
	}
}

// accept without parameters is the active side's confirmation. As in the kernel, if
// either fails while a handshake is under way, the peer is rejected.
func (c *channel) accept(r abi.AcceptRequest) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	if r.Param.Valid == 0 {
		err = e.id.Establish()
	} else if err = e.id.Accept(decodeParam(&r.ConnectRequest, e.datagram)); err == nil {
		e.user = r.User
	}
	if err != nil {
		_ = e.id.Reject(nil)
	}
	return Reply{}, err
}

func (c *channel) connect(r abi.ConnectRequest) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	return Reply{}, e.id.Connect(decodeParam(&r, e.datagram))
}

func (c *channel) reject(r abi.RejectRequest) (Reply, error) {
	reason := cmp.Or(mad.RejectReason(r.Reason), mad.RejectConsumer)
	if reason != mad.RejectConsumer && reason != mad.RejectVendorOption {
		return Reply{}, failf(syscall.EINVAL, "a program rejects with reason %d or %d, not %d", mad.RejectConsumer, mad.RejectVendorOption, r.Reason)
	}
	return c.onID(r.ID, func(id *cm.ID) error { return id.RejectWithReason(reason, r.Private[:r.PrivateLen]) })
}

// disconnect succeeds, as in the kernel, even if the peer cannot be told.
func (c *channel) disconnect(id *cm.ID) error {
	err := private.Of(id).Disconnect()
	if err != nil && !errors.Is(err, cm.ErrState) {
		c.s.explain("rdma_disconnect: %v", err)
		return nil
	}
	return err
}

func (c *channel) notifyEstablished(r abi.IDRequest) (Reply, error) {
	if r.Arg != uint32(rxe.EventCommEstablished) {
		return Reply{}, failf(syscall.EINVAL, "only IBV_EVENT_COMM_EST can be reported, not event %d", r.Arg)
	}
	return c.onID(r.ID, func(id *cm.ID) error { return private.Of(id).Notify() })
}

func (c *channel) initQPAttr(r abi.IDQuery) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	a, mask, err := private.Of(e.id).InitQPAttr(rxe.State(min(r.Arg, 255)))
	if err != nil {
		return Reply{}, err
	}
	return Reply{Addr: r.Response, Data: abi.Encode(abi.QPAttrReply{
		Mask: uint32(mask), State: r.Arg, PathMTU: uint32(a.PathMTU.Code()), QKey: a.QKey,
		RQPSN: uint32(a.RQPSN), SQPSN: uint32(a.SQPSN), DestQPN: a.DestQP, Access: uint32(a.Access), AH: encodeAH(a.AH),
		MaxRdAtomic: uint8(a.MaxRdAtomic), MaxDestRdAtomic: uint8(a.MaxDestRdAtomic), MinRNRTimer: uint8(a.MinRNRTimer),
		Port: portNumber, Timeout: uint8(a.Timeout), RetryCount: uint8(a.RetryCount), RNRRetry: uint8(a.RNRRetry),
	})}, nil
}

func setOption(id *cm.ID, r abi.SetOptionRequest, value []byte) error {
	isByte := r.Name == abi.OptionTOS || r.Name == abi.OptionAckTimeout
	switch {
	case r.Level == abi.LevelIB && r.Name == abi.OptionIBPath:
		return failf(syscall.EINVAL, "a path record is for InfiniBand; on RoCE call rdma_resolve_route")
	case r.Level != 0 || r.Name > abi.OptionAckTimeout:
		return failf(syscall.ENOSYS, "there is no option %d at level %d", r.Name, r.Level)
	case isByte && len(value) != 1 || !isByte && len(value) != 4:
		return failf(syscall.EINVAL, "option %d does not take %d bytes", r.Name, r.Length)
	case r.Name == abi.OptionTOS:
		return id.SetTOS(value[0])
	case r.Name == abi.OptionAckTimeout:
		return id.SetACKTimeout(roce.Timeout(value[0]))
	case r.Name == abi.OptionReuseAddr:
		return private.Of(id).SetReuseAddr([4]byte(value) != [4]byte{})
	}
	return private.Of(id).SetV6Only([4]byte(value) != [4]byte{})
}

func (c *channel) join(r abi.JoinRequest) (Reply, error) {
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	addr, err := decodeAddr(r.Addr, false)
	if err != nil {
		return Reply{}, err
	}
	if c.s.cm.memberships.len() >= maxHandle {
		return Reply{}, failf(syscall.ENOMEM, "the programs have already joined %d groups", maxHandle)
	}
	m := &membership{endpoint: e, group: addr.Addr().Unmap().WithZone(""), user: r.User}
	if err := e.id.JoinMulticast(m.group, cm.JoinMode(min(r.SendOnly, 1))); err != nil {
		return Reply{}, err
	}
	m.handle, e.groups[m.group] = c.s.cm.memberships.add(m), m
	return Reply{Addr: r.Response, Data: abi.Encode(m.handle)}, nil
}

func (c *channel) leave(r abi.IDQuery) (Reply, error) {
	m, ok := c.s.cm.memberships.get(r.ID)
	if !ok || m.endpoint.channel != c {
		return Reply{}, failf(syscall.ENOENT, "this event channel has no multicast membership %d", r.ID)
	}
	_ = m.endpoint.id.LeaveMulticast(m.group) // its device may be gone, and the membership with it
	c.leaveLocked(m)
	return Reply{Addr: r.Response, Data: abi.Encode(m.reported)}, nil
}
