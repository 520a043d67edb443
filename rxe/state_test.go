package rxe_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

type move struct{ from, to rxe.State }

// rules lists, for each legal move, the attributes that it needs and those that
// it takes besides, as in the specification's table.
func rules(kind rxe.QPType) map[move][2]rxe.QPAttrMask {
	const (
		place   = rxe.AttrPKeyIndex | rxe.AttrPort
		path    = rxe.AttrAH | rxe.AttrPathMTU | rxe.AttrDestQP | rxe.AttrRQPSN
		resp    = rxe.AttrMaxDestRdAtomic | rxe.AttrMinRNRTimer
		retries = rxe.AttrTimeout | rxe.AttrRetryCount | rxe.AttrRNRRetry | rxe.AttrMaxRdAtomic
	)
	c := map[rxe.QPType]struct{ own, rtr, rts, live, sqd rxe.QPAttrMask }{
		rxe.RC: {rxe.AttrAccess, path | resp, retries, rxe.AttrMinRNRTimer, rxe.AttrAH | rxe.AttrPort | retries | resp},
		rxe.UC: {own: rxe.AttrAccess, rtr: path, sqd: rxe.AttrAH},
		rxe.UD: {own: rxe.AttrQKey},
	}[kind]
	live := rxe.AttrCurState | c.own | c.live
	return map[move][2]rxe.QPAttrMask{
		{rxe.StateReset, rxe.StateInit}: {place | c.own, 0},
		{rxe.StateInit, rxe.StateInit}:  {0, place | c.own},
		{rxe.StateInit, rxe.StateRTR}:   {c.rtr, rxe.AttrPKeyIndex | c.own},
		{rxe.StateRTR, rxe.StateRTS}:    {rxe.AttrSQPSN | c.rts, live},
		{rxe.StateRTS, rxe.StateRTS}:    {0, live},
		{rxe.StateRTS, rxe.StateSQD}:    {0, rxe.AttrNotifyDrained},
		{rxe.StateSQD, rxe.StateSQD}:    {0, rxe.AttrPKeyIndex | c.own | c.sqd},
		{rxe.StateSQD, rxe.StateRTS}:    {0, live},
		{rxe.StateSQE, rxe.StateRTS}:    {0, live},
	}
}

func goodAttr(m move) rxe.QPAttr {
	return rxe.QPAttr{State: m.to, CurState: m.from, AH: rxe.AHAttr{Dest: addr4(2), GIDIndex: ipv4Index}, PathMTU: 1024}
}

// qpIn returns a new QP in a state.
func (h *host) qpIn(kind rxe.QPType, state rxe.State) *rxe.QP {
	qp := h.newQP(rxe.QPConfig{Type: kind})
	last := state
	if state > rxe.StateSQD {
		last = rxe.StateRTS
	}
	for s := rxe.StateInit; s <= last; s++ {
		m := move{s - 1, s}
		check(h.t, qp.Modify(h.t.Context(), goodAttr(m), rules(kind)[m][0]|rxe.AttrState))
	}
	if state == rxe.StateSQE {
		wr := h.datagramTo(0, addr4(2), 9, 1)
		wr.SGL[0].LKey = 0
		h.post(qp, wr)
		h.expect(0, rxe.StatusLocalProtection)
	}
	if state == rxe.StateError {
		moveTo(h.t, qp, state)
	}
	return qp
}

func TestEveryTransition(t *testing.T) {
	for _, kind := range []rxe.QPType{rxe.RC, rxe.UC, rxe.UD} {
		for from := range rxe.StateError + 1 {
			if kind == rxe.RC && from == rxe.StateSQE {
				continue // RC has no such state
			}
			t.Run(fmt.Sprint(kind, " from ", from), func(t *testing.T) {
				twoHosts(t, func(_ *testing.T, a, _ *host) {
					for to := range rxe.StateError + 2 {
						a.checkTransition(kind, move{from, to})
					}
				})
			})
		}
	}
}

// checkTransition tries a move with what it needs, and with each attribute added or taken away.
func (h *host) checkTransition(kind rxe.QPType, m move) {
	rule, legal := rules(kind)[m]
	legal = legal || m.to == rxe.StateReset || m.to == rxe.StateError && m.from != rxe.StateReset
	for bit := range 22 {
		flip := rxe.QPAttrMask(1) << bit &^ rxe.AttrState
		qp, want := h.qpIn(kind, m.from), m.from
		err := qp.Modify(h.t.Context(), goodAttr(m), rule[0]^flip|rxe.AttrState)
		switch {
		case legal && flip&^rule[1] == 0:
			check(h.t, err)
			want = m.to
		case legal:
			wantError(h.t, err, rxe.ErrInvalid, flip.String())
		default:
			wantError(h.t, err, rxe.ErrInvalid, m.to.String())
		}
		expectState(h.t, qp, want)
		check(h.t, qp.Close())
	}
}

func TestBadAttributesChangeNothing(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		m := move{rxe.StateInit, rxe.StateRTR}
		qp := a.qpIn(rxe.RC, m.from)
		before := must(qp.Query())
		for words, spoil := range map[string]func(*rxe.QPAttr){
			"PathMTU is 1500":           func(attr *rxe.QPAttr) { attr.PathMTU = 1500 },
			"MTU of 1500 allows 1024":   func(attr *rxe.QPAttr) { attr.PathMTU = 4096 },
			"GID index 5 is empty":      func(attr *rxe.QPAttr) { attr.AH.GIDIndex = 5 },
			"try index 1 (192.0.2.1)":   func(attr *rxe.QPAttr) { attr.AH.GIDIndex = 0 },
			"needs Dest":                func(attr *rxe.QPAttr) { attr.AH = rxe.AHAttr{} },
			"FlowLabel":                 func(attr *rxe.QPAttr) { attr.AH.FlowLabel = 1 << 20 },
			"DestQP is 16777216":        func(attr *rxe.QPAttr) { attr.DestQP = 1 << 24 },
			"MinRNRTimer is 32":         func(attr *rxe.QPAttr) { attr.MinRNRTimer = 32 },
			"MaxDestRdAtomic is 129":    func(attr *rxe.QPAttr) { attr.MaxDestRdAtomic = 129 },
			"no answer to ARP or neigh": func(attr *rxe.QPAttr) { attr.AH.Dest = addr4(99) },
		} {
			attr := goodAttr(m)
			spoil(&attr)
			wantError(t, qp.Modify(t.Context(), attr, rules(rxe.RC)[m][0]|rxe.AttrState), nil, words)
			if after := must(qp.Query()); after != before {
				t.Errorf("%s: the QP changed to %+v", words, after)
			}
		}
		for _, e := range a.dev.GIDs() {
			if e.Refs != 0 {
				t.Errorf("GID %d has %d references", e.Index, e.Refs)
			}
		}
		rts := a.qpIn(rxe.RC, rxe.StateRTS)
		wantError(t, rts.Modify(t.Context(), rxe.QPAttr{CurState: rxe.StateSQE}, rxe.AttrCurState), rxe.ErrInvalid, "CurState is SQE")
	})
}

func TestBadRequestsAreRefused(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qp, _ := connect(a, b, rxe.RC)
		for words, wr := range map[string]rxe.SendWR{
			"unknown Op 12":       {Op: 12},
			"unknown Flags":       {Flags: 0x80},
			"33 entries":          {SGL: make([]rxe.SGE, 33)},
			"not both":            {SGL: a.sgl(0, 1), Inline: []byte{1}},
			"513 bytes":           {Inline: make([]byte, 513)},
			"cannot be Inline":    {Op: rxe.OpRead, Inline: []byte{1}},
			"2147483649 bytes":    {SGL: []rxe.SGE{{Length: 1 << 31}, {Length: 1}}},
			"8 bytes of local":    {Op: rxe.OpFetchAdd, SGL: a.sgl(0, 4)},
			"multiple of 8":       {Op: rxe.OpCompareSwap, SGL: a.sgl(0, 8), Remote: b.mr.Remote(4)},
			"OpBindMW needs":      {Op: rxe.OpBindMW},
			"OpRegisterMR needs ": {Op: rxe.OpRegisterMR},
		} {
			err := qp.PostSend(rxe.SendWR{ID: 1}, wr, rxe.SendWR{ID: 3})
			wantError(t, err, rxe.ErrInvalid, words, "request 1 of the list")
			if refused, ok := errors.AsType[*rxe.PostError](err); !ok || refused.Posted != 1 {
				t.Errorf("%s: the error does not say that one request was posted", words)
			}
			a.expect(1, rxe.StatusSuccess)
			a.expectNothing()
		}
		shallow, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.MaxRdAtomic = 0 })
		wantError(t, shallow.PostSend(rxe.SendWR{Op: rxe.OpRead}), rxe.ErrInvalid, "MaxRdAtomic")
		wantError(t, a.qpIn(rxe.RC, rxe.StateRTR).PostSend(rxe.SendWR{}), rxe.ErrInvalid, "in RTR, and sending needs RTS")
		wantError(t, a.qpIn(rxe.RC, rxe.StateReset).PostRecv(rxe.RecvWR{}), rxe.ErrInvalid, "needs INIT")
		wantError(t, a.qpIn(rxe.UD, rxe.StateRTS).PostSend(rxe.SendWR{Op: rxe.OpSend}), rxe.ErrInvalid, "needs AH")
	})
}

func TestQueuesFillUp(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.open(rxe.QPConfig{SendDepth: 2, RecvDepth: 3})
		wantError(s.t, s.qp.PostSend(make([]rxe.SendWR, 3)...), rxe.ErrQueueFull, "request 2 of")
		wantError(s.t, s.qp.PostRecv(make([]rxe.RecvWR, 4)...), rxe.ErrQueueFull, "request 3 of")
		s.send(ack(0))
		s.post(s.qp, rxe.SendWR{})
		if info := must(s.qp.Query()); info.Sends != 2 || info.Recvs != 3 || info.SQPSN != outPSN.Add(3) || info.RQPSN != inPSN {
			s.t.Errorf("the QP is %+v", info)
		}
	})
}

func TestErrorStateFlushesEverythingInOrder(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, rxe.SendWR{ID: 1}, rxe.SendWR{ID: 2, Flags: rxe.SendUnsignaled})
		s.postRecv(s.qp, 3, 0, 512)
		s.postRecv(s.qp, 4, 0, 512)
		s.send(data(roce.SendFirst, 0, 256))
		moveTo(s.t, s.qp, rxe.StateError)
		s.post(s.qp, rxe.SendWR{ID: 5})
		s.postRecv(s.qp, 6, 0, 0)
		for id := range uint64(6) {
			s.expect(id+1, rxe.StatusFlushed, "moved to the error state")
		}
		s.drain()
		time.Sleep(time.Hour)
		s.expectWire()
		s.expectNothing()
	})
}

func TestResetDiscardsAndAllowsReuse(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, qb := connect(a, b, rxe.RC)
		a.post(qa, rxe.SendWR{ID: 1, Op: rxe.OpSend})
		a.postRecv(qa, 2, 0, 8)
		time.Sleep(time.Millisecond)
		old := must(qa.Endpoint(ipv4Index))
		if moveTo(t, qa, rxe.StateReset); must(qa.Endpoint(ipv4Index)).PSN == old.PSN {
			t.Error("the next connection would start at the last one's PSN")
		}
		moveTo(t, qb, rxe.StateError)
		moveTo(t, qb, rxe.StateReset)
		a.expectNothing()
		join(t, qa, qb, ipv6Index)
		b.postRecv(qb, 3, 0, 8)
		a.post(qa, rxe.SendWR{ID: 4, Op: rxe.OpSend})
		a.expect(4, rxe.StatusSuccess)
		b.expect(3, rxe.StatusSuccess)
		if refs := a.dev.GIDs()[ipv4Index].Refs; refs != 0 {
			t.Errorf("the old GID has %d references", refs)
		}
	})
}

func TestSendQueueDrain(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, rxe.SendWR{ID: 1})
		check(s.t, s.qp.Modify(s.t.Context(), rxe.QPAttr{State: rxe.StateSQD, NotifyDrained: true}, rxe.AttrState|rxe.AttrNotifyDrained))
		s.post(s.qp, rxe.SendWR{ID: 2})
		time.Sleep(ackTimeout)
		s.expectWire("WRITE_ONLY 0!", "WRITE_ONLY 0!")
		s.expectEvents()
		wantError(s.t, s.qp.Modify(s.t.Context(), rxe.QPAttr{State: rxe.StateRTS}, rxe.AttrState), rxe.ErrInvalid, "still draining")
		s.send(ack(0))
		s.expect(1, rxe.StatusSuccess)
		s.expectEvents(rxe.EventSQDrained)
		s.expectWire()
		moveTo(s.t, s.qp, rxe.StateRTS)
		s.expectWire("WRITE_ONLY 1!")
		s.send(ack(1))
		moveTo(s.t, s.qp, rxe.StateSQD) // without asking for the event
		s.expectEvents()
	})
}

func TestFirstPacketInRTRRaisesCommEstablished(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.qp = s.qpIn(rxe.RC, rxe.StateInit)
		s.postRecv(s.qp, 1, 0, 0)
		s.postRecv(s.qp, 2, 0, 0)
		s.send(data(roce.SendOnly, 0, 0))
		s.expectDrops("wrong_state", 1)
		m := move{rxe.StateInit, rxe.StateRTR}
		attr := goodAttr(m)
		attr.RQPSN = inPSN
		check(s.t, s.qp.Modify(s.t.Context(), attr, rules(rxe.RC)[m][0]|rxe.AttrState))
		s.send(data(roce.SendOnly, 0, 0), data(roce.SendOnly, 1, 0))
		s.expectWire("ACK 0", "ACK 1")
		if e := s.expectEvents(rxe.EventCommEstablished); e[0].QP != s.qp {
			s.t.Error("the event names another QP")
		}
	})
}

func TestRefusedConnectCanBeRepeated(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
		err := qa.Connect(t.Context(), must(qa.Endpoint(ipv4Index)), must(qb.Endpoint(ipv4Index)), func(attr *rxe.QPAttr) { attr.RetryCount = 8 })
		wantError(t, err, rxe.ErrInvalid, "RetryCount is 8")
		expectState(t, qa, rxe.StateReset)
		join(t, qa, qb, ipv4Index)
	})
}
