package uverbs_test

import (
	"bytes"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

func TestRequestsGoRoundTheRings(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		cq := p.newCQ(3)
		q := p.newQP(cq)
		for i := range uint64(20) {
			copy(p.buf, bytes.Repeat([]byte{byte(i + 1)}, 100))
			q.recv(100 + i)
			q.send(1, rxe.OpWrite, 0)
			q.send(200+i, rxe.OpSendImm, signaled, func(slot []byte) { copy(slot[20:], "\x01\x02\x03\x04") })
			if e := cq.expect(100+i, rxe.StatusSuccess); e.ByteLen != 100 || e.Extra != 0x04030201 || e.QPN != q.QPN {
				t.Fatalf("received %+v", e)
			}
			cq.expect(200+i, rxe.StatusSuccess)
			if !bytes.Equal(p.buf[4096:][:100], p.buf[:100]) || !bytes.Equal(p.buf[8192:][:100], p.buf[:100]) {
				t.Fatal("the data did not arrive")
			}
			if q.sends.Consumer() != q.sends.Producer() || q.recvs.Consumer() != q.recvs.Producer() {
				t.Fatal("a completion was shown before its slot was free")
			}
		}
	})
}

func TestArmingGivesOneEvent(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		cq := p.newCQ(15)
		q := p.newQP(cq)
		events := func(flags uint32) (n int) {
			q.recv(1)
			q.send(2, rxe.OpSend, signaled|flags)
			cq.expect(1, rxe.StatusSuccess)
			cq.expect(2, rxe.StatusSuccess)
			p.ok(p.verb(abi.QueryQP, words(q.Handle, 0))) // its answer follows the notices
			for p.notice(func(n uverbs.Notice) bool {
				return n.Kind == uverbs.Completion && n.File == channelFile && n.User == cqUser
			}) {
				n++
			}
			return n
		}
		const solicited = 4
		got := [5]int{0: events(0)}
		p.ok(p.verb(abi.ReqNotifyCQ, words(cq.handle, 0)))
		got[1], got[2] = events(0), events(0)
		p.ok(p.verb(abi.ReqNotifyCQ, words(cq.handle, 1)))
		got[3], got[4] = events(0), events(solicited)
		if got != [5]int{0, 1, 0, 0, 1} {
			t.Errorf("events: %v", got)
		}
	})
}

func TestBadRequestFailsInItsTurn(t *testing.T) {
	for name, edit := range map[string]func([]byte){
		"opcode":        func(slot []byte) { le.PutUint32(slot[12:], 0x102) },
		"SGE count":     func(slot []byte) { le.PutUint32(slot[196:], 1<<28+1) },
		"inline length": func(slot []byte) { slot[16], slot[185] = 8, 1 },
		"atomic length": func(slot []byte) { slot[12] = byte(rxe.OpFetchAdd) },
		"window":        func(slot []byte) { slot[12] = byte(rxe.OpBindMW) },
	} {
		t.Run(name, func(t *testing.T) {
			p := newProgram(t, newHost(t).server.Connect)
			cq := p.newCQ(15)
			q := p.newQP(cq)
			q.send(1, rxe.OpWrite, signaled)
			q.send(2, rxe.OpWrite, 0, edit)
			q.send(3, rxe.OpWrite, 0)
			cq.expect(1, rxe.StatusSuccess)
			cq.expect(2, rxe.StatusLocalQPOperation)
			cq.expect(3, rxe.StatusFlushed)
			q.recv(4)
			cq.expect(4, rxe.StatusFlushed)
			if !p.notice(func(n uverbs.Notice) bool { return strings.Contains(n.Text, "work request 2 failed") }) {
				t.Error("the failure was not explained")
			}

			q.move(rxe.StateReset, 0)
			q.connect()
			q.recv(5)
			q.send(6, rxe.OpSend, 0)
			cq.expect(5, rxe.StatusSuccess)
		})
	}
}

func TestOverflowAndResize(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(3)
	q := p.newQP(cq)
	fill := func(from, to uint64) {
		for id := from; id <= to; id++ {
			q.send(id, rxe.OpWrite, signaled)
		}
		eventually(t, "the completions", func() bool { return q.sends.Consumer() == q.sends.Producer() && cq.waiting() == cq.ring.Mask })
	}
	fill(1, 3)
	p.refused(p.verb(abi.ResizeCQ, words(cq.handle, 2)), syscall.EINVAL)
	cq.ring = p.mapRing(p.verb(abi.ResizeCQ, words(cq.handle, 4)).Made.Ring)
	fill(4, 8)
	p.awaitAsync(rxe.EventCQError, cqUser)
	p.awaitAsync(rxe.EventQPFatal, qpUser)
	for id := range uint64(7) {
		cq.expect(id+1, rxe.StatusSuccess)
	}
}

func TestRegistration(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		p.refused(p.register(abi.RegMR, abi.Encode(p.region(0, 1)), false), syscall.EFAULT)
		readOnly := p.region(0, 1)
		readOnly.Access = 0
		handle := le.Uint32(p.ok(p.register(abi.RegMR, abi.Encode(readOnly), false)))
		p.refused(p.verb(abi.ReregMR, abi.Encode(abi.ReregMRRequest{Handle: handle, Flags: abi.ReregAccess, RegMRRequest: p.region(0, 1)})), syscall.EFAULT)

		p.refused(p.backend.Do(uverbs.Request{
			Action: uverbs.Write, File: verbsFile, Command: plainCommand(abi.RegMR, abi.Encode(readOnly)), Descriptor: must(os.Open("/proc/self/status")),
		}), syscall.EINVAL)
		p.refused(p.backend.Do(uverbs.Request{Action: uverbs.OpenVerbs, File: 9, Descriptor: ringFile(unix.F_SEAL_GROW)}), syscall.EINVAL)
		p.refused(p.verb(abi.DeallocPD, words(p.pd)), syscall.EBUSY)
		p.refused(p.verb(abi.DeregMR, words(p.pd)), syscall.EINVAL)

		cq := p.newCQ(3)
		q := p.newQP(cq)
		p.ok(p.register(abi.ReregMR, abi.Encode(abi.ReregMRRequest{Handle: p.mr.Handle, Flags: abi.ReregRange, RegMRRequest: p.region(0, 4096)}), true))
		q.send(1, rxe.OpWrite, 0)
		cq.expect(1, rxe.StatusFlushed) // the QP is its own responder, which fails first
		p.awaitAsync(rxe.EventQPAccessError, qpUser)
	})
}

func TestCheckerSeesWhatTheProgramPolls(t *testing.T) {
	for polled, want := range []int{0, 1} {
		h := newHost(t)
		var checker check.Checker
		h.dev.Tracer().Attach(h.server.NameCallers(&checker))
		p := newProgram(t, h.server.Connect)
		cq := p.newCQ(3)
		q := p.newQP(cq)
		q.recv(1)
		q.recv(2)
		q.move(rxe.StateError, 0)
		cq.expect(1, rxe.StatusFlushed)
		p.ok(p.verb(abi.DestroyQP, words(q.Handle, 0)))
		if polled == 1 {
			cq.expect(2, rxe.StatusFlushed)
		}
		p.backend.Close()
		if checker.Count(check.Error) != want || checker.Count(check.Warning) != 3 { // the PD, the MR and the CQ are left
			t.Errorf("with %d late polls: %v", polled, checker.Findings())
		}
	}
}

func TestAddressChangeReachesSysfsBeforeItsEvent(t *testing.T) {
	bothWays(t, func(t *testing.T, h *host, p *program) {
		added := netip.MustParseAddr("192.0.2.9")
		h.link.AddAddr(netip.PrefixFrom(added, 24))
		p.awaitAsync(rxe.EventGIDChange, 1)
		if !p.notice(func(n uverbs.Notice) bool { return n.Devices != nil && n.Devices[0].GIDs[2].Value == added.As16() }) {
			t.Errorf("notices: %+v", p.notices)
		}
	})
}

func TestConnectionManager(t *testing.T) {
	bothWays(t, func(t *testing.T, h *host, p *program) {
		const listenerUser, activeUser, passiveUser = 1, 2, 3
		addr := abi.NewSockAddr(netip.AddrPortFrom(ownAddr, 7174), 0)
		listener, active := p.newID(listenerUser), p.newID(activeUser)
		p.ok(p.ucma(abi.BindIP, abi.Encode(abi.BindIPRequest{Addr: addr, ID: listener})))
		p.refused(p.ucma(abi.BindIP, abi.Encode(abi.BindIPRequest{Addr: addr, ID: active})), syscall.EADDRINUSE)
		p.ok(p.ucma(abi.Listen, words(listener, 0)))
		p.ok(p.ucma(abi.ResolveIP, abi.Encode(abi.ResolveIPRequest{Dst: addr, ID: active, TimeoutMS: 30000})))
		p.event(cm.EventAddrResolved, activeUser)
		p.ok(p.ucma(abi.ResolveRoute, words(active, 0)))
		p.event(cm.EventRouteResolved, activeUser)

		param := abi.ConnParam{QPN: 77, Private: [256]byte{42}, PrivateLen: 1, InitiatorDepth: 4, Valid: 1}
		p.ok(p.ucma(abi.Connect, abi.Encode(abi.ConnectRequest{Param: param, ID: active})))
		request := p.event(cm.EventConnectRequest, listenerUser)
		if got := must(abi.Decode[abi.ConnParam](request.Param[:])); got.Private[0] != 42 || got.ResponderResources != 4 || got.QPN != 77 {
			t.Errorf("the request has %+v", got)
		}
		param.QPN = 78
		p.ok(p.ucma(abi.Accept, abi.Encode(abi.AcceptRequest{User: passiveUser, ConnectRequest: abi.ConnectRequest{Param: param, ID: request.ID}})))
		p.event(cm.EventConnectResponse, activeUser)
		p.ok(p.ucma(abi.Accept, abi.Encode(abi.AcceptRequest{ConnectRequest: abi.ConnectRequest{ID: active}})))
		p.event(cm.EventEstablished, passiveUser)

		if read := le.Uint32(p.ok(p.ucma(abi.DestroyID, abi.Encode(abi.IDQuery{ID: active})))); read != 3 {
			t.Errorf("%d events count as read, want 3", read)
		}
		p.event(cm.EventDisconnected, passiveUser)
		readable := 0
		for p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.Readable }) {
			readable++
		}
		for p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.Drained }) {
			readable--
		}
		p.ok(p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: cmFile}))
		if readable != 0 || len(h.manager.IDs()) != 0 {
			t.Errorf("the channel is readable %d times over, and leaves %v", readable, h.manager.IDs())
		}
	})
}

func TestUsersAreApartAndLimited(t *testing.T) {
	h := newHost(t)
	limits := uverbs.Limits{Rings: 3}
	first, second := newProgram(t, h.server.ForUser(1, limits, nil)), newProgram(t, h.server.ForUser(1, limits, nil))
	stranger := newProgram(t, h.server.ForUser(2, limits, nil))
	q, id := first.newQP(first.newCQ(1)), first.newID(1)

	stranger.refused(stranger.verb(abi.DestroyQP, words(q.Handle, 0)), syscall.EINVAL)
	stranger.refused(stranger.ucma(abi.Listen, words(id, 0)), syscall.ENOENT)
	cq := stranger.newCQ(3)
	stranger.newQP(cq).send(1, rxe.OpWrite, 0, func(slot []byte) {
		copy(slot[abi.SendWQESize:], abi.Encode(abi.SGE{Addr: first.addr(0), Length: 1, LKey: first.mr.LKey}))
	})
	cq.expect(1, rxe.StatusLocalProtection)

	second.refused(second.verb(abi.CreateCQ, abi.Encode(abi.CreateCQRequest{Entries: 1})), syscall.ENOMEM)
	first.backend.Close()
	second.newQP(second.newCQ(1))
	if n := len(h.dev.QPs()); n != 3 {
		t.Errorf("the device has %d QPs, want QP1 and two", n)
	}
}

func TestNothingWaitsForALostDevice(t *testing.T) {
	for _, name := range []string{"daemon", "device"} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			connect, lose := overSocket(t, h.server.Connect)
			if name == "device" {
				lose = func() { h.dev.Close() }
			}
			p := newProgram(t, connect)
			sendCQ, recvCQ := p.newCQ(7), p.newCQ(7)
			sender, receiver := p.newQP(sendCQ), p.newQP(recvCQ)
			id := p.newID(5)
			p.ok(p.ucma(abi.BindIP, abi.Encode(abi.BindIPRequest{Addr: abi.NewSockAddr(netip.AddrPortFrom(ownAddr, 0), 0), ID: id})))
			sender.send(1, rxe.OpSend, 0)
			receiver.recv(2)

			lose()
			p.awaitAsync(rxe.EventDeviceFatal, 0)
			p.event(cm.EventDeviceRemoval, 5)
			sender.send(3, rxe.OpSend, 0)
			receiver.recv(4)
			sendCQ.expect(1, rxe.StatusFlushed)
			sendCQ.expect(3, rxe.StatusFlushed)
			recvCQ.expect(2, rxe.StatusFlushed)
			recvCQ.expect(4, rxe.StatusFlushed)
			p.refused(p.verb(abi.AllocPD, nil), syscall.EIO)
			if r := p.verb(abi.DestroyQP, words(sender.Handle, 0)); r.Gone == nil || sendCQ.waiting()+recvCQ.waiting() != 0 {
				t.Errorf("destroying the QP: %+v, with %d completions left", r, sendCQ.waiting()+recvCQ.waiting())
			}
		})
	}
}

// FuzzCommands writes a command, and noise into the rings, of a program that has
// one of everything. Another program on the device must not notice.
func FuzzCommands(f *testing.F) {
	for op := range byte(41) {
		f.Add(op, bytes.Repeat([]byte{4, 0, 0, 0}, 40), []byte{op, 1})
		f.Add(op, bytes.Repeat([]byte{1, 0, 0, 0, 3, 0, 0, 0}, 40), []byte{0xff})
	}
	h := newHost(f)
	f.Fuzz(func(t *testing.T, op byte, body, noise []byte) {
		p, bystander := newProgram(t, h.server.ForUser(1, uverbs.Limits{RingBytes: 1 << 24}, nil)), newProgram(t, h.server.Connect)
		cq, otherCQ := p.newCQ(3), bystander.newCQ(3)
		q, other := p.newQP(cq), bystander.newQP(otherCQ)
		p.newID(1)
		if len(noise) > 0 {
			for _, ring := range []uverbs.Placement{{Offset: q.sends.Offset}, {Offset: q.recvs.Offset}, {Offset: cq.ring.Offset}} {
				must(p.rings.WriteAt(bytes.Repeat(noise[:min(len(noise), 512)], 4096)[:4096], int64(ring.Offset)))
			}
		}
		body = body[:min(len(body), 1024)&^7]
		p.verb(abi.PostSend, words(q.Handle, 0, 0, 0))
		p.verb(abi.Op(op), body)
		p.backend.Do(uverbs.Request{Action: uverbs.Write, File: verbsFile, Command: append(words(1<<31|uint32(op), uint32(len(body)/8)|8<<16, 0, 0, 8<<16, 0), body...)})
		p.ucma(abi.CMOp(op), body)
		other.send(1, rxe.OpWrite, signaled)
		otherCQ.expect(1, rxe.StatusSuccess)
	})
}
