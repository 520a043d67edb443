package uverbs_test

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce/mad"
)

func TestConnectionManager(t *testing.T) {
	bothWays(t, func(t *testing.T, h *host, p *program) {
		const listenerUser, activeUser, passiveUser = 1, 2, 3
		addr := abi.NewSockAddr(netip.AddrPortFrom(ownAddr, 7174), 0)
		listener, active := p.newID(listenerUser), p.newID(activeUser)
		p.ok(p.ucma(abi.BindIP, abi.Encode(abi.BindIPRequest{Addr: addr, ID: listener})))
		p.refused(p.ucma(abi.BindIP, abi.Encode(abi.BindIPRequest{Addr: addr, ID: active})), syscall.EADDRINUSE)
		p.ok(p.ucma(abi.Listen, words(listener, 0)))
		p.resolve(active)
		p.event(cm.EventAddrResolved, activeUser)
		p.ok(p.ucma(abi.ResolveRoute, words(active, 1000)))
		p.event(cm.EventRouteResolved, activeUser)

		param := abi.ConnParam{QPN: 77, Private: [256]byte{42}, PrivateLen: 1, InitiatorDepth: 4, Valid: 1}
		offer := abi.ECE{VendorID: 0x15b3, Options: 0x30000001}
		p.ok(p.ucma(abi.Connect, abi.Encode(abi.ConnectRequest{Param: param, ID: active, ECE: offer})))
		request := p.event(cm.EventConnectRequest, listenerUser)
		if request.ECE != offer {
			t.Errorf("the request offers %+v", request.ECE)
		}
		p.refused(p.ucma(abi.Reject, abi.Encode(abi.RejectRequest{ID: request.ID, Reason: uint8(mad.RejectStaleConnection)})), syscall.EINVAL)
		if got := must(abi.Decode[abi.ConnParam](request.Param[:])); got.Private[0] != 42 || got.ResponderResources != 4 || got.QPN != 77 {
			t.Errorf("the request has %+v", got)
		}
		param.QPN = 78
		accept := abi.Encode(abi.AcceptRequest{User: passiveUser, ConnectRequest: abi.ConnectRequest{Param: param, ID: request.ID}})
		p.ok(p.ucma(abi.Accept, accept[:len(accept)-8])) // as a library from before ECE sends it
		p.event(cm.EventConnectResponse, activeUser)
		p.ok(p.ucma(abi.Accept, abi.Encode(abi.AcceptRequest{ConnectRequest: abi.ConnectRequest{ID: active}})))
		p.event(cm.EventEstablished, passiveUser)

		if read := le.Uint32(p.ok(p.ucma(abi.DestroyID, abi.Encode(abi.IDQuery{ID: active})))); read != 3 {
			t.Errorf("%d events count as read, want 3", read)
		}
		p.event(cm.EventDisconnected, passiveUser)
		readable := 0
		for p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.EventQueued }) {
			readable++
		}
		for p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.EventLeft }) {
			readable--
		}
		p.ok(p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: cmFile}))
		if readable != 0 || len(h.manager.IDs()) != 0 {
			t.Errorf("the channel is readable %d times over, and leaves %v", readable, h.manager.IDs())
		}
	})
}

func TestMigrationTakesUnreadEventsAlong(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		const old uverbs.File = 9
		p.ok(p.backend.Do(uverbs.Request{Action: uverbs.OpenCM, File: old}))
		on := func(op abi.CMOp, body []byte) uverbs.Reply { return p.backend.Do(cmRequest(old, op, body)) }
		id := le.Uint32(p.ok(on(abi.CreateID, abi.Encode(abi.CreateIDRequest{User: 1, PortSpace: uint16(mad.PortSpaceTCP)}))))
		p.ok(on(abi.ResolveIP, abi.Encode(abi.ResolveIPRequest{Dst: abi.NewSockAddr(netip.AddrPortFrom(ownAddr, 1), 0), ID: id, TimeoutMS: 30000})))
		told := func(kind uverbs.NoticeKind) bool {
			return p.notice(func(n uverbs.Notice) bool { return n.Kind == kind && n.File == old })
		}
		eventually(t, "the event", func() bool { return told(uverbs.EventQueued) })

		migrate := cmRequest(cmFile, abi.MigrateID, abi.Encode(abi.IDQuery{ID: id}))
		p.refused(p.backend.Do(migrate), syscall.ENOENT)
		migrate.Ref = old
		p.ok(p.backend.Do(migrate))
		if !told(uverbs.EventLeft) {
			t.Error("the old channel stays readable")
		}
		p.refused(on(abi.ResolveRoute, words(id, 1000)), syscall.EINVAL)
		p.ok(p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: old}))
		p.event(cm.EventAddrResolved, 1)
	})
}

func TestOptionReachesTheRoute(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		id := p.newID(1)
		set := func(name uint32, value ...byte) uverbs.Reply {
			r := cmRequest(cmFile, abi.SetOption, abi.Encode(abi.SetOptionRequest{ID: id, Name: name, Length: uint32(len(value))}))
			r.Value = value
			return p.backend.Do(r)
		}
		p.refused(set(abi.OptionTOS, 1, 0, 0, 0), syscall.EINVAL)
		p.refused(set(abi.OptionAFOnly, 1), syscall.EINVAL)
		p.refused(set(abi.OptionAckTimeout+1, 1), syscall.ENOSYS)
		p.ok(set(abi.OptionTOS, 0x68))
		p.resolve(id)
		p.event(cm.EventAddrResolved, 1)
		p.ok(p.ucma(abi.ResolveRoute, words(id, 1000)))
		p.event(cm.EventRouteResolved, 1)
		route := must(abi.Decode[abi.RouteReply](p.ok(p.ucma(abi.QueryRoute, abi.Encode(abi.IDQuery{ID: id})))))
		dst, _ := route.Dst.AddrPort()
		if path := route.Path[0]; route.Paths != 1 || path.TrafficClass != 0x68 || path.DGID != ownAddr.As16() || dst.Port() != 7174 {
			t.Errorf("the route is %+v", route)
		}
	})
}

func TestMembershipsHaveTheirOwnEvents(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	const idUser, memberUser = 1, 2
	id := p.newIDIn(mad.PortSpaceUDP, idUser)
	p.resolve(id)
	p.event(cm.EventAddrResolved, idUser)
	join := func(group string) uverbs.Reply {
		addr := abi.NewSockAddr(netip.AddrPortFrom(netip.MustParseAddr(group), 0), 0)
		return p.ucma(abi.JoinIPMcast, abi.Encode(abi.JoinIPRequest{User: memberUser, ID: id, Addr: addr}))
	}
	p.refused(join("192.0.2.7"), syscall.EINVAL)
	member := le.Uint32(p.ok(join("239.0.0.1")))
	e := p.event(cm.EventMulticastJoin, memberUser)
	if to := must(abi.Decode[abi.UDParam](e.Param[:])); e.ID != member || to.QPN != 0xffffff || to.AH.DGID[12] != 239 {
		t.Errorf("membership %d is reached by %+v", e.ID, to)
	}
	leave := abi.Encode(abi.IDQuery{ID: member})
	if read := le.Uint32(p.ok(p.ucma(abi.LeaveMcast, leave))); read != 1 {
		t.Errorf("%d events count as read, want 1", read)
	}
	p.refused(p.ucma(abi.LeaveMcast, leave), syscall.ENOENT)
	p.ok(join("239.0.0.2"))
	p.ok(p.ucma(abi.DestroyID, abi.Encode(abi.IDQuery{ID: id})))
}

func TestWrittenEventsComeBackInOrder(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	const user = 5
	id := p.newIDIn(mad.PortSpaceUDP, user)
	write := func(id, event uint32) uverbs.Reply {
		return p.ucma(abi.WriteEvent, abi.Encode(abi.WriteEventRequest{ID: id, Type: event, Status: -7, Arg: [8]byte{1, 7: byte(event)}}))
	}
	p.refused(write(id, uint32(cm.EventEstablished)), syscall.EINVAL)
	p.refused(write(id+1, abi.UserEvent), syscall.ENOENT)
	events := []uint32{abi.UserEvent, abi.InternalEvent}
	for _, event := range events {
		p.ok(write(id, event))
	}
	for _, event := range events {
		if e := p.event(cm.EventType(event), user); e.ID != id || e.Status != -7 || e.Param != [len(e.Param)]byte{1, 7: byte(event)} {
			t.Errorf("event %d comes back as %+v", event, e)
		}
	}
	for range 1 << 16 {
		p.ok(write(id, abi.UserEvent))
	}
	p.refused(write(id, abi.UserEvent), syscall.ENOMEM)
	if read := le.Uint32(p.ok(p.ucma(abi.DestroyID, abi.Encode(abi.IDQuery{ID: id})))); read != 2 {
		t.Errorf("%d events count as read, want 2", read)
	}
}
