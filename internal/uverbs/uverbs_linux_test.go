package uverbs_test

import (
	"bytes"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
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

func TestArmingReportsACompletionThatCameAfterThePoll(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(15)
	q := p.newQP(cq)
	complete := func(flags uint32) {
		q.recv(1)
		q.send(2, rxe.OpSend, signaled|flags)
		eventually(t, "both completions", func() bool { return cq.waiting() == 2 })
	}
	poll := func() {
		cq.expect(1, rxe.StatusSuccess)
		cq.expect(2, rxe.StatusSuccess)
	}
	arm := func(when string, solicitedOnly uint32, want bool) {
		t.Helper()
		p.ok(p.verb(abi.ReqNotifyCQ, words(cq.handle, solicitedOnly)))
		if got := p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.Completion }); got != want {
			t.Errorf("%s, an event: %v", when, got)
		}
	}
	const solicited = 4
	complete(solicited)
	arm("after a solicited completion", 1, true)
	poll()
	complete(0)
	arm("for solicited ones, after others", 1, false)
	arm("for any", 0, true)
	arm("again before the poll", 0, false)
	poll()
	arm("after the poll", 0, false)
}

func TestBadRequestFailsInItsTurn(t *testing.T) {
	for name, c := range map[string]struct {
		edit   func([]byte)
		status rxe.Status
	}{
		"opcode":        {func(slot []byte) { le.PutUint32(slot[12:], 0x102) }, rxe.StatusLocalQPOperation},
		"SGE count":     {func(slot []byte) { le.PutUint32(slot[196:], 1<<28+1) }, rxe.StatusLocalQPOperation},
		"inline length": {func(slot []byte) { slot[16], slot[185] = 8, 1 }, rxe.StatusLocalQPOperation},
		"atomic length": {func(slot []byte) { slot[12] = byte(rxe.OpFetchAdd) }, rxe.StatusLocalLength},
		"window":        {func(slot []byte) { slot[12] = byte(rxe.OpBindMW) }, rxe.StatusBindFailed},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProgram(t, newHost(t).server.Connect)
			cq := p.newCQ(15)
			q := p.newQP(cq)
			q.send(1, rxe.OpWrite, signaled)
			q.send(2, rxe.OpWrite, 0, c.edit)
			q.send(3, rxe.OpWrite, 0)
			cq.expect(1, rxe.StatusSuccess)
			cq.expect(2, c.status)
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
	cq.ring = p.ringIn(p.verb(abi.ResizeCQ, words(cq.handle, 4)), 1)
	fill(4, 8)
	p.awaitAsync(rxe.EventCQError, cqUser)
	p.awaitAsync(rxe.EventQPFatal, qpUser)
	for id := range uint64(7) {
		cq.expect(id+1, rxe.StatusSuccess)
	}
}

func TestResizedSRQKeepsItsReceivesAndLimit(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(15)
	q, srq := p.newSharingQP(cq, 3)
	deliver := func(id uint64) {
		q.send(0, rxe.OpSend, 0)
		cq.expect(id, rxe.StatusSuccess)
	}
	q.recv(1)
	q.recv(2)
	deliver(1)
	deliver(2)
	for id := range uint64(3) { // these wrap around
		q.recv(3 + id)
	}
	modify := func(mask, maxWR, limit uint32) uverbs.Reply {
		return p.verb(abi.ModifySRQ, abi.Encode(abi.ModifySRQRequest{Handle: srq, Mask: mask, MaxWR: maxWR, Limit: limit, MappingAddr: 0x2000}))
	}
	p.ok(modify(abi.SRQLimit, 0, 2))
	p.refused(modify(abi.SRQMaxWR, 2, 0), syscall.EINVAL)
	q.recvs = p.mapRing(must(abi.Decode[abi.Mapping](p.ok(modify(abi.SRQMaxWR, 7, 0)))))
	if attr := must(abi.Decode[abi.SRQAttr](p.ok(p.verb(abi.QuerySRQ, words(srq, 0))))); attr != (abi.SRQAttr{MaxWR: 7, MaxSGE: 1, Limit: 2}) {
		t.Errorf("the SRQ has %+v", attr)
	}
	q.recv(6)
	for id := range uint64(4) {
		deliver(3 + id)
	}
	p.awaitAsync(rxe.EventSRQLimitReached, srqUser)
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
		if checker.Result().Errors != want || checker.Result().Warnings != 3 { // the PD, the MR and the CQ are left
			t.Errorf("with %d late polls: %v", polled, checker.Findings())
		}
	}
}

func TestTracesNameTheProgramsCall(t *testing.T) {
	h := newHost(t)
	sites := make(chan string, 1)
	p := newProgram(t, h.server.Connect)
	h.dev.Tracer().Attach(h.server.NameCallers(trace.RecorderFunc(func(e trace.Event) {
		if e.Name == trace.ObjectCreate {
			sites <- e.Site
		}
	})))
	p.ok(p.backend.Do(uverbs.Request{Action: uverbs.Write, File: verbsFile, Verbs: plainCommand(abi.AllocPD, nil), Caller: namedCaller("rping[7]")}))
	if site := <-sites; site != "rping[7] ibv_alloc_pd" {
		t.Errorf("the PD was made at %q", site)
	}
}

func TestNewContextsGetAReplacedDevice(t *testing.T) {
	h := newHost(t)
	p := newProgram(t, h.server.Connect)
	h.dev.Close()
	p.awaitAsync(rxe.EventDeviceFatal, 0)
	added := netip.MustParseAddr("192.0.2.9")
	dev := must(rxe.New(link.NewLoopback(gidtable.Interface{}, netip.PrefixFrom(added, 24)), rxe.Config{Name: h.dev.Name()}))
	defer dev.Close()
	h.manager.RemoveDevice(h.dev)
	if err := h.manager.AddDevice(dev); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the new device", func() bool {
		return p.notice(func(n uverbs.Notice) bool { return n.Devices != nil && n.Devices[0].GIDs[1].Value == added.As16() })
	})
	p.refused(p.verb(abi.AllocPD, nil), syscall.EIO)
	p.ok(p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: verbsFile}))
	p.ok(p.backend.Do(uverbs.Request{Action: uverbs.OpenVerbs, File: verbsFile, Descriptor: ringFile()}))
	p.ok(p.verb(abi.GetContext, nil))
	p.ok(p.verb(abi.AllocPD, nil))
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

func TestSupervisorsAreApartAndRingsLimited(t *testing.T) {
	h := newHost(t)
	h.server.LimitMappings(2)
	first, second := newProgram(t, h.server.Connect), newProgram(t, h.server.Connect)
	stranger := newProgram(t, h.server.Connect)
	q, id := first.newQP(first.newCQ(1)), first.newID(1)

	stranger.refused(stranger.verb(abi.DestroyQP, words(q.Handle, 0)), syscall.ENOENT)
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
			h, lose := newSharedHost(t)
			if name == "device" {
				lose = func() { h.dev.Close() }
			}
			p := newProgram(t, h.server.Connect)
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
			sendCQ.expect(1, rxe.StatusFlushed, rxe.StatusLocalQPOperation) // the latter if it was being repeated just then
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

type namedCaller string

func (c namedCaller) String() string               { return string(c) }
func (namedCaller) ID() uint32                     { return 1 }
func (namedCaller) Capable(uverbs.Capability) bool { return false }
