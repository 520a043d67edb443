package cm_test

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The functions below bring an ID into a state against the scripted peer.

func reqSent(h *host, p *peer) (*cm.ID, *mad.REQ) {
	return h.connecting(p.at()), expect[*mad.REQ](p)
}

func repRcvd(h *host, p *peer) (*cm.ID, *mad.REQ) {
	id := h.route(h.id(), p.at())
	check(id.Connect(&cm.ConnParam{QPN: 99}))
	req := expect[*mad.REQ](p)
	p.send(p.rep(req))
	h.next(cm.EventConnectResponse)
	return id, req
}

func activeUp(h *host, p *peer) (*cm.ID, *mad.REQ) {
	id, req := reqSent(h, p)
	p.send(p.rep(req))
	expect[*mad.RTU](p)
	h.next(cm.EventEstablished)
	return id, req
}

func reqRcvd(h *host, p *peer) *cm.ID {
	h.listen(h.id())
	p.send(p.req())
	return h.own(h.next(cm.EventConnectRequest).ID)
}

func repSent(h *host, p *peer) (*cm.ID, *mad.REP) {
	id := h.withQP(reqRcvd(h, p))
	check(id.Accept(nil))
	return id, expect[*mad.REP](p)
}

func passiveUp(h *host, p *peer) (*cm.ID, *mad.REP) {
	id, rep := repSent(h, p)
	p.send(&mad.RTU{LocalID: peerID, RemoteID: rep.LocalID})
	h.next(cm.EventEstablished)
	return id, rep
}

func dreqFor(id *cm.ID) *mad.DREQ {
	return &mad.DREQ{LocalID: peerID, RemoteID: id.Info().LocalID, RemoteQPN: id.Info().QPN}
}

func TestActiveHandshake(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id := h.id()
		check(id.SetTOS(0x68))
		h.withQP(h.route(id, p.at()))
		check(id.Connect(&cm.ConnParam{
			PrivateData: []byte("hi"), ResponderResources: 8, InitiatorDepth: 9, RetryCount: 200, RNRRetryCount: 2,
		}))
		req := expect[*mad.REQ](p)
		want := mad.REQ{
			LocalID: req.LocalID, ServiceID: 0x0106<<16 | port, GUID: h.dev.GUID(), QPN: id.QP().Num(), StartingPSN: req.StartingPSN,
			ResponderResources: 8, InitiatorDepth: 9, RetryCount: 7, RNRRetryCount: 2, PKey: 0xffff, PathMTU: 1024,
			RemoteResponseTimeout: 20, LocalResponseTimeout: 20, MaxCMRetries: 15,
			Primary: mad.Path{
				LocalLID: 0xffff, RemoteLID: 0xffff, LocalGID: h.addr, RemoteGID: p.addr, TrafficClass: 0x68,
				FlowLabel: (uint32(id.LocalAddr().Port())*31 + port) & 0xfffff, HopLimit: 64, ACKTimeout: 17,
			},
		}
		copy(want.PrivateData[:], append(mad.IPHeader{Src: id.LocalAddr(), Dst: p.addr}.Append(nil), "hi"...))
		equal(h.t, "the REQ", *req, want)
		equal(h.t, "its traffic class", p.seen.TrafficClass, 0x68)
		equal(h.t, "the traced TOS", h.traced(trace.CMSendREQ)[0].TOS, 0x68)
		tid := p.last.TID

		rep := p.rep(req)
		copy(rep.PrivateData[:], "ho")
		p.send(rep)
		equal(h.t, "the RTU", *expect[*mad.RTU](p), mad.RTU{LocalID: req.LocalID, RemoteID: peerID})
		equal(h.t, "its transaction", p.last.TID, tid)
		e := h.after(0, cm.EventEstablished, 0)
		equal(h.t, "the private data", [2]any{text(e.Param.PrivateData), len(e.Param.PrivateData)}, [2]any{"ho", 196})
		equal(h.t, "the swapped depths", [2]uint8{e.Param.ResponderResources, e.Param.InitiatorDepth}, [2]uint8{5, 3})

		qp := must(id.QP().Query())
		equal(h.t, "the PSNs", [2]roce.PSN{qp.SQPSN, qp.RQPSN}, [2]roce.PSN{peerPSN, req.StartingPSN})
		equal(h.t, "the QP", [6]int{int(qp.DestQP), int(qp.Timeout), qp.RetryCount, qp.RNRRetry, qp.MaxRdAtomic, qp.MaxDestRdAtomic},
			[6]int{peerQPN, 17, 7, 4, 3, 5})
		p.quietFor(time.Hour)

		p.send(rep)
		expect[*mad.RTU](p)
		h.silent()
	})
}

func TestPassiveHandshake(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		listener, req := h.listen(h.id()), p.req()
		copy(req.PrivateData[mad.IPHeaderLen:], "hi")
		p.send(req)
		e := h.next(cm.EventConnectRequest)
		id := h.withQP(h.own(e.ID))
		equal(h.t, "the listener", e.Listener, listener)
		equal(h.t, "the private data", [2]any{text(e.Param.PrivateData), len(e.Param.PrivateData)}, [2]any{"hi", 56})
		equal(h.t, "the swapped depths", [2]uint8{e.Param.ResponderResources, e.Param.InitiatorDepth}, [2]uint8{5, 3})
		equal(h.t, "the addresses", [2]netip.AddrPort{id.LocalAddr(), id.RemoteAddr()},
			[2]netip.AddrPort{h.at(port), netip.AddrPortFrom(p.addr, peerPort)})

		check(id.Accept(&cm.ConnParam{InitiatorDepth: 2, RNRRetryCount: 1, PrivateData: []byte("ho")}))
		rep := expect[*mad.REP](p)
		equal(h.t, "the REP", *rep, mad.REP{
			LocalID: rep.LocalID, RemoteID: peerID, GUID: h.dev.GUID(), QPN: id.QP().Num(), StartingPSN: rep.StartingPSN,
			InitiatorDepth: 2, TargetACKDelay: 15, RNRRetryCount: 1, PrivateData: [196]byte{'h', 'o'},
		})
		equal(h.t, "its transaction", p.last.TID, peerTID)
		qp := must(id.QP().Query())
		equal(h.t, "the state before the RTU", qp.State, rxe.StateRTS)
		equal(h.t, "the access without responder resources", qp.Access, rxe.AccessRemoteWrite)
		equal(h.t, "the PSNs", [2]roce.PSN{qp.SQPSN, qp.RQPSN}, [2]roce.PSN{peerPSN, rep.StartingPSN})
		equal(h.t, "the QP", [5]int{int(qp.Timeout), qp.RetryCount, qp.RNRRetry, int(qp.MinRNRTimer), int(qp.AH.FlowLabel)},
			[5]int{17, 6, 4, 0, 0x12345})

		p.send(req) // draws nothing: the REP has its own timer
		p.send(&mad.RTU{LocalID: peerID + 1, RemoteID: rep.LocalID})
		repeats[*mad.REP](p, 1, passiveRetry)
		p.send(&mad.RTU{LocalID: peerID, RemoteID: rep.LocalID})
		h.after(0, cm.EventEstablished, 0)
		p.quietFor(time.Hour)
	})
}

func TestUnansweredREQ(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id, _ := reqSent(h, p)
		repeats[*mad.REQ](p, tries-1, activeRetry)
		e := h.after(activeRetry, cm.EventUnreachable, -110)
		fails(h.t, e.Err, nil, "no answer from 192.0.2.2:7174 to the connection request: 16 tries in 1m13.728s")
		check(id.Close())
		p.quietFor(time.Hour)
	})
}

func TestUnansweredREP(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		repSent(h, p)
		repeats[*mad.REP](p, tries-1, passiveRetry)
		h.after(passiveRetry, cm.EventUnreachable, -110)
		p.quietFor(time.Hour)
	})
}

func TestREPIsRepeatedOnTheREQsTerms(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		h.listen(h.id())
		req := p.req()
		req.LocalResponseTimeout, req.MaxCMRetries = 19, 2
		p.send(req)
		id := h.withQP(h.own(h.next(cm.EventConnectRequest).ID))
		check(id.Accept(nil))
		expect[*mad.REP](p)
		repeats[*mad.REP](p, 2, passiveRetry/2)
		h.after(passiveRetry/2, cm.EventUnreachable, -110)
	})
}

func TestDeadPeer(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id, _ := activeUp(h, p)
		check(id.Disconnect())
		equal(h.t, "the DREQ's QPN", expect[*mad.DREQ](p).RemoteQPN, peerQPN)
		equal(h.t, "the QP's state", qpState(id.QP()), rxe.StateError)
		repeats[*mad.DREQ](p, tries-1, activeRetry)
		if e := h.after(activeRetry, cm.EventDisconnected, -110); !errors.As(e.Err, new(*cm.TimeoutError)) {
			h.t.Errorf("got %v, want a TimeoutError", e.Err)
		}
		h.after(timewait, cm.EventTimewaitExit, 0)
		h.silent()
	})
}

func TestReceivedMRAStretchesEachTry(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		_, req := reqSent(h, p)
		time.Sleep(time.Second)
		p.send(&mad.MRA{LocalID: peerID, RemoteID: req.LocalID, ServiceTimeout: 24})
		p.send(&mad.MRA{LocalID: peerID, RemoteID: req.LocalID, ServiceTimeout: 30}) // ignored
		repeats[*mad.REQ](p, 2, afterMRA)
		p.send(p.rep(req))
		h.after(0, cm.EventEstablished, 0)
	})
	withPeer(t, func(h *host, p *peer) {
		_, rep := repSent(h, p)
		p.send(&mad.MRA{LocalID: peerID, RemoteID: rep.LocalID, Subject: mad.SubjectREP, ServiceTimeout: 24})
		repeats[*mad.REP](p, tries-1, afterMRA)
		fails(h.t, h.after(afterMRA, cm.EventUnreachable, -110).Err, nil, "its program has not decided")
	})
}

func TestMRAGoesOutOnlyForARepeat(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id := reqRcvd(h, p)
		p.quietFor(activeRetry)
		p.send(p.req())
		equal(h.t, "the MRA", *expect[*mad.MRA](p), mad.MRA{LocalID: id.Info().LocalID, RemoteID: peerID, ServiceTimeout: 24})
		h.silent()
	})
	withPeer(t, func(h *host, p *peer) {
		id, req := repRcvd(h, p)
		p.quietFor(passiveRetry)
		p.send(p.rep(req))
		equal(h.t, "the MRA's subject", expect[*mad.MRA](p).Subject, mad.SubjectREP)
		check(id.Establish())
		expect[*mad.RTU](p)
		h.silent()
	})
}

func TestPeerDisconnects(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id, _ := passiveUp(h, p)
		dreq := dreqFor(id)
		wrongQP := *dreq
		wrongQP.RemoteQPN++
		p.send(&wrongQP)
		h.silent()

		p.send(dreq)
		h.after(0, cm.EventDisconnected, 0)
		equal(h.t, "the QP's state", qpState(id.QP()), rxe.StateRTS)
		p.send(dreq)
		p.quietFor(time.Hour) // no DREP without the program
		check(id.Disconnect())
		equal(h.t, "the DREP", *expect[*mad.DREP](p), mad.DREP{LocalID: dreq.RemoteID, RemoteID: peerID})
		equal(h.t, "its transaction", p.last.TID, peerTID)

		for _, step := range []func(){
			func() {},
			func() { h.after(timewait, cm.EventTimewaitExit, 0) },
			func() { check(id.Close()) },
		} {
			step()
			p.send(dreq)
			expect[*mad.DREP](p)
		}
		h.silent()
	})
}

func TestCloseTellsThePeerOnce(t *testing.T) {
	for name, c := range map[string]struct {
		enter   func(*host, *peer) *cm.ID
		message mad.Attribute
		reason  mad.RejectReason
		subject mad.Subject
	}{
		"REQ_SENT":     {idOf(reqSent), mad.AttrREJ, mad.RejectTimeout, mad.SubjectOther},
		"MRA_REQ_SENT": {reqRcvd, mad.AttrREJ, mad.RejectConsumer, mad.SubjectREQ},
		"REP_SENT":     {idOf(repSent), mad.AttrREJ, mad.RejectConsumer, mad.SubjectOther},
		"MRA_REP_SENT": {idOf(repRcvd), mad.AttrREJ, mad.RejectConsumer, mad.SubjectREP},
		"ESTABLISHED":  {enter: idOf(activeUp), message: mad.AttrDREQ},
		"DREQ_SENT":    {enter: dreqSent},
		"DREQ_RCVD":    {enter: dreqRcvd, message: mad.AttrDREP},
	} {
		t.Run(name, func(t *testing.T) {
			withPeer(t, func(h *host, p *peer) {
				id := c.enter(h, p)
				equal(h.t, "the state", id.Info().State, name)
				check(id.Close())
				if c.message != 0 {
					equal(h.t, "the teardown message", expect[mad.Message](p).Attribute(), c.message)
				}
				if rej, ok := p.last.Message.(*mad.REJ); ok {
					equal(h.t, "the reason", rej.Reason, c.reason)
					equal(h.t, "the subject", rej.Subject, c.subject)
					equal(h.t, "whether it has the GUID", binary.BigEndian.Uint64(rej.Info[:]) == h.dev.GUID(), c.reason == mad.RejectTimeout)
				}
				p.quietFor(time.Hour)
				h.silent()
			})
		})
	}
}

func idOf[M any](enter func(*host, *peer) (*cm.ID, M)) func(*host, *peer) *cm.ID {
	return func(h *host, p *peer) *cm.ID {
		id, _ := enter(h, p)
		return id
	}
}

func dreqSent(h *host, p *peer) *cm.ID {
	id, _ := activeUp(h, p)
	check(id.Disconnect())
	expect[*mad.DREQ](p)
	return id
}

func dreqRcvd(h *host, p *peer) *cm.ID {
	id, _ := activeUp(h, p)
	p.send(dreqFor(id))
	h.next(cm.EventDisconnected)
	return id
}

func TestRejectInEachState(t *testing.T) {
	for _, c := range []struct {
		name    string
		enter   func(*host, *peer) *cm.ID
		subject mad.Subject
		reason  mad.RejectReason
		then    string
	}{
		{"REQ_SENT", idOf(reqSent), mad.SubjectREQ, mad.RejectConsumer, "IDLE"},
		{"REQ_SENT stale", idOf(reqSent), mad.SubjectREQ, mad.RejectStaleConnection, "TIMEWAIT"},
		{"MRA_REQ_SENT", reqRcvd, mad.SubjectOther, mad.RejectTimeout, "IDLE"},
		{"REP_SENT", idOf(repSent), mad.SubjectREP, mad.RejectConsumer, "IDLE"},
		{"REP_SENT stale", idOf(repSent), mad.SubjectREP, mad.RejectStaleConnection, "TIMEWAIT"},
		{"MRA_REP_SENT", idOf(repRcvd), mad.SubjectOther, mad.RejectConsumer, "TIMEWAIT"},
		{"ESTABLISHED", idOf(activeUp), mad.SubjectOther, mad.RejectConsumer, "TIMEWAIT"},
		{"DREQ_SENT", dreqSent, mad.SubjectOther, mad.RejectConsumer, "TIMEWAIT"},
	} {
		t.Run(c.name, func(t *testing.T) {
			withPeer(t, func(h *host, p *peer) {
				id := c.enter(h, p)
				rej := &mad.REJ{LocalID: peerID, RemoteID: id.Info().LocalID, Subject: c.subject, Reason: c.reason, PrivateData: [148]byte{'n', 'o'}}
				if c.reason == mad.RejectTimeout {
					rej.RemoteID = 0
					binary.BigEndian.PutUint64(rej.Info[:], peerGUID)
				}
				p.send(rej)
				p.send(rej)
				e := h.after(0, cm.EventRejected, int(c.reason))
				if reject, ok := errors.AsType[*cm.RejectError](e.Err); !ok || reject.Reason != c.reason || text(reject.PrivateData) != "no" {
					h.t.Errorf("the error is %#v", e.Err)
				}
				equal(h.t, "the state", id.Info().State, c.then)
				if qp := id.QP(); qp != nil {
					equal(h.t, "the QP's state", qpState(qp), rxe.StateError)
				}
				p.quietFor(time.Hour)
				h.silent() // not even TIMEWAIT_EXIT
			})
		})
	}
}

func TestRefusedRequests(t *testing.T) {
	other := netip.MustParseAddr("192.0.2.77")
	header := func(src, dst string) func(*mad.REQ) {
		return func(m *mad.REQ) {
			mad.IPHeader{Src: netip.AddrPortFrom(netip.MustParseAddr(src), 1), Dst: netip.MustParseAddr(dst)}.Append(m.PrivateData[:0])
		}
	}
	for name, c := range map[string]struct {
		change func(*mad.REQ)
		want   mad.RejectReason
	}{
		"another port":       {func(m *mad.REQ) { m.ServiceID++ }, mad.RejectInvalidServiceID},
		"another port space": {func(m *mad.REQ) { m.ServiceID = mad.NewServiceID(mad.PortSpaceIB, port) }, mad.RejectInvalidServiceID},
		"UC for RC":          {func(m *mad.REQ) { m.Transport = mad.TransportUC }, mad.RejectConsumer},
		"RD":                 {func(m *mad.REQ) { m.Transport = mad.TransportRD }, mad.RejectInvalidTransport},
		"no MTU":             {func(m *mad.REQ) { m.PathMTU = 0 }, mad.RejectInvalidMTU},
		"too large an MTU":   {func(m *mad.REQ) { m.PathMTU = 2048 }, mad.RejectInvalidMTU},
		"a third host's GID": {func(m *mad.REQ) { m.Primary.LocalGID = other }, mad.RejectInvalidGID},
		"not our GID":        {func(m *mad.REQ) { m.Primary.RemoteGID = other }, mad.RejectInvalidGID},
		"no IP header":       {func(m *mad.REQ) { m.PrivateData[0] = 1 }, mad.RejectConsumer},
		"a false source":     {header("192.0.2.77", "192.0.2.1"), mad.RejectConsumer},
		"loopback from afar": {header("127.0.0.1", "127.0.0.1"), mad.RejectConsumer},
	} {
		t.Run(name, func(t *testing.T) {
			withPeer(t, func(h *host, p *peer) {
				h.listen(h.id())
				req := p.req()
				c.change(req)
				p.send(req)
				equal(h.t, "the answer", *expect[*mad.REJ](p), mad.REJ{RemoteID: peerID, Reason: c.want})
				h.silent()
			})
		})
	}
}

func TestStaleREQEndsTheOldConnection(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		_, rep := passiveUp(h, p)
		again := p.req()
		again.LocalID++
		p.send(again)
		equal(h.t, "the answer", *expect[*mad.REJ](p), mad.REJ{RemoteID: again.LocalID, Reason: mad.RejectStaleConnection})
		equal(h.t, "the DREQ's connection", expect[*mad.DREQ](p).RemoteID, peerID)
		p.send(&mad.DREP{LocalID: peerID, RemoteID: rep.LocalID})
		h.after(0, cm.EventDisconnected, 0)
		p.send(again) // as in Linux, timewait is no obstacle
		h.own(h.after(0, cm.EventConnectRequest, 0).ID)
	})
}

func TestStaleREPEndsTheOldConnection(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		_, old := activeUp(h, p)
		id, req := reqSent(h, p)
		rep := p.rep(req)
		rep.LocalID++
		p.send(rep)
		equal(h.t, "the answer", *expect[*mad.REJ](p), mad.REJ{
			LocalID: req.LocalID, RemoteID: rep.LocalID, Subject: mad.SubjectREP, Reason: mad.RejectStaleConnection,
		})
		equal(h.t, "the DREQ's connection", expect[*mad.DREQ](p).LocalID, old.LocalID)
		equal(h.t, "the new ID's state", id.Info().State, "REQ_SENT")
	})
}

func TestHardwareHabits(t *testing.T) {
	for _, sourcePort := range []uint16{0, 69} {
		withPeer(t, func(h *host, p *peer) {
			h.listen(h.id())
			p.header.SrcPort, p.packet.MigReq, p.packet.Solicited = sourcePort, true, true
			req := p.req()
			req.VendorID, req.InitiatorDepth, req.Primary.PacketRate = 0x0002c9, 255, 63
			req.Primary.LocalLID, req.Primary.RemoteLID, req.Primary.SubnetLocal, req.Primary.HopLimit = 0, 0, true, 1
			p.inject(mad.MAD{TID: peerTID, Modifier: 0x30000000, Message: req}.Append(nil))
			h.accepting()
			rep := expect[*mad.REP](p)
			equal(h.t, "the responder resources", rep.ResponderResources, rxe.MaxRdAtomic)
			p.send(&mad.LAP{LocalID: peerID, RemoteID: rep.LocalID})
			p.send(&mad.RTU{LocalID: peerID, RemoteID: rep.LocalID})
			h.after(0, cm.EventEstablished, 0)
			p.quietFor(time.Hour)
		})
	}
}

func TestNotifyStandsInForTheRTU(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id, rep := repSent(h, p)
		check(id.Notify())
		h.after(0, cm.EventEstablished, 0)
		check(id.Notify())
		p.send(&mad.RTU{LocalID: peerID, RemoteID: rep.LocalID})
		p.quietFor(time.Hour)
		h.silent()
	})
}

func TestConnectErrorRejects(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id, req := reqSent(h, p)
		check(id.Disconnect()) // too early: it only breaks the QP
		p.send(p.rep(req))
		fails(h.t, h.after(0, cm.EventConnectError, -22).Err, nil, "cannot confirm the connection")
		equal(h.t, "the reason", expect[*mad.REJ](p).Reason, mad.RejectConsumer)
	})
}

func TestWithdrawnRequestLeavesTheQueue(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		h.listen(h.id())
		p.send(p.req())
		equal(h.t, "the queue's length", h.queue.Len(), 1)
		rej := &mad.REJ{LocalID: peerID, Subject: mad.SubjectOther, Reason: mad.RejectTimeout, InfoLen: 8}
		binary.BigEndian.PutUint64(rej.Info[:], peerGUID)
		p.send(rej)
		p.quietFor(time.Hour)
		h.silent()
	})
}

func TestUnansweredLookup(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		check(h.route(h.udID(), p.at()).Connect(nil))
		equal(h.t, "the service", expect[*mad.SIDRREQ](p).ServiceID, 0x0111<<16|port)
		repeats[*mad.SIDRREQ](p, tries-1, passiveRetry)
		h.after(passiveRetry, cm.EventUnreachable, -110)
	})
}

func TestRepeatedLookup(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		req := &mad.SIDRREQ{RequestID: peerID, PKey: roce.DefaultPKey, ServiceID: mad.NewServiceID(mad.PortSpaceUDP, port)}
		p.ipHeader().Append(req.PrivateData[:0])
		p.send(req)
		equal(h.t, "the status without a listener", expect[*mad.SIDRREP](p).Status, mad.SIDRUnsupported)

		h.listen(h.udID())
		p.send(req)
		p.send(req)
		check(h.own(h.next(cm.EventConnectRequest).ID).Accept(&cm.ConnParam{QPN: 9}))
		equal(h.t, "the answer", *expect[*mad.SIDRREP](p), mad.SIDRREP{RequestID: peerID, QPN: 9, QKey: 0x01234567, ServiceID: req.ServiceID})
		h.silent()

		p.send(req) // once answered, it is a new request
		check(h.next(cm.EventConnectRequest).ID.Close())
		equal(h.t, "the status after Close", expect[*mad.SIDRREP](p).Status, mad.SIDRRejected)
	})
}

func (h *host) udID() *cm.ID { return h.own(must(h.NewIDIn(h.queue, mad.PortSpaceUDP, rxe.UD))) }

func TestMalformedDatagramsAreCounted(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		h.listen(h.id())
		good := mad.MAD{Message: p.req()}.Append(nil)
		p.inject(nil)
		p.inject(good[:255])
		p.inject(append([]byte{2}, good[1:]...))
		p.inject(make([]byte, 1024)) // the device drops this one
		mac := p.header.SrcMAC
		p.header.SrcMAC = roce.MAC{}
		p.inject(good)
		p.header.SrcMAC = mac
		p.quietFor(time.Second)
		equal(h.t, "the counters", h.Counters(), cm.Counters{Malformed: 4})
		p.inject(good)
		h.accepting()
	})
}
