package check

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func must[T any](v T, err error) T {
	do(err)
	return v
}

func do(err error) {
	if err != nil {
		panic(err)
	}
}

// node is a host with the objects that every test needs.
type node struct {
	t      *testing.T
	addr   netip.Addr
	faults *fault.Link
	dev    *rxe.Device
	pd     *rxe.PD
	cq     *rxe.CQ
	mr     *rxe.MR
}

// checked runs a program on two hosts, once with a tracer each and once with a
// shared one. It wants exactly the rules given, and a report that matches pattern.
func checked(t *testing.T, program func(a, b *node), pattern string, want ...Rule) {
	for name, tracer := range map[string]*trace.Tracer{"own tracers": nil, "shared tracer": new(trace.Tracer)} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, network := new(Checker), link.NewNetwork()
				var nodes [2]*node
				for i := range nodes {
					n := &node{t: t, addr: netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)})}
					n.faults = fault.Wrap(network.AddHost("eth0", netip.PrefixFrom(n.addr, 24)))
					n.dev = must(rxe.New(n.faults, rxe.Config{Name: fmt.Sprint("rxe", i), Tracer: tracer, NoProbes: true}))
					if i == 0 || tracer == nil {
						n.dev.Tracer().Attach(c.NewRecorder())
					}
					n.pd, n.cq = must(n.dev.AllocPD()), must(n.dev.CreateCQ(0))
					n.mr = must(n.pd.RegisterMR(make([]byte, 4096), rxe.AccessLocalWrite))
					nodes[i] = n
				}
				program(nodes[0], nodes[1])
				for _, n := range nodes {
					_ = errors.Join(n.mr.Close(), n.cq.Close(), n.pd.Close()) // what is still in use counts as left open
					do(n.dev.Close())
				}
				wantRules(t, c, want...)
				if got := report(c); !regexp.MustCompile(pattern).MatchString(got) {
					t.Errorf("no match for %s in\n%s", pattern, got)
				}
			})
		})
	}
}

const here = `check/engine_test\.go:\d+`

func (n *node) newQP(srq *rxe.SRQ) *rxe.QP {
	return must(n.pd.CreateQP(rxe.QPConfig{SendCQ: n.cq, RecvCQ: n.cq, SRQ: srq}))
}

func connect(a, b *node, srq *rxe.SRQ) (qa, qb *rxe.QP) {
	qa, qb = a.newQP(nil), b.newQP(srq)
	ea, eb := must(qa.Endpoint(must(a.dev.FindGID(a.addr)))), must(qb.Endpoint(must(b.dev.FindGID(b.addr))))
	do(qa.Connect(a.t.Context(), ea, eb))
	do(qb.Connect(a.t.Context(), eb, ea))
	return qa, qb
}

func (n *node) recv() rxe.RecvWR { return rxe.RecvWR{ID: 5, SGL: []rxe.SGE{n.mr.SGE(0, 4096)}} }

// send posts three packets, and lets everything settle.
func (n *node) send(qp *rxe.QP) {
	do(qp.PostSend(rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{n.mr.SGE(0, 3000)}}))
	synctest.Wait()
}

func (n *node) poll() { must(n.cq.Poll(make([]rxe.WC, 16))) }

func (n *node) drainAndClose(qp *rxe.QP) {
	do(qp.Drain(n.t.Context()))
	n.poll()
	do(qp.Close())
}

func TestDrainedProgramIsClean(t *testing.T) {
	checked(t, func(a, b *node) {
		qa, qb := connect(a, b, nil)
		do(qb.PostRecv(b.recv(), b.recv()))
		a.send(qa)
		a.drainAndClose(qa)
		b.drainAndClose(qb)
	}, "^lifecycle check: 0 errors, 0 warnings\n$")
}

// As rdma-core's programs do.
func TestDestroyWithReceivesPostedIsOnlyAWarning(t *testing.T) {
	checked(t, func(a, b *node) {
		for range 3 {
			qa, qb := connect(a, b, nil)
			do(qb.PostRecv(b.recv(), b.recv()))
			do(errors.Join(qa.Close(), qb.Close()))
		}
	}, `warning: work-outstanding: QP 17 on rxe1 \(made at `+here+`\) was destroyed at `+here+
		` with 2 receives outstanding \(3 times\)\n    fix: .*Drain`, WorkOutstanding)
}

func TestCompletionAfterDestroy(t *testing.T) {
	checked(t, func(a, b *node) {
		qa, qb := connect(a, b, nil)
		do(qb.PostRecv(b.recv()))
		a.send(qa)
		a.drainAndClose(qa)
		do(qb.Close())
		b.poll()
	}, `error: .*QP 17 on rxe1 \(made at `+here+`\) was destroyed at `+here+`.*request 5, SUCCESS.*\n    fix: `, CompletionAfterDestroy)
}

func TestMRClosedInUse(t *testing.T) {
	for _, used := range []bool{true, false} {
		pattern, want := "0 errors", []Rule(nil)
		if used {
			pattern, want = `error: .*MR 0x\w+ on rxe1 \(made at `+here+`\) was closed at `+here+`, and then used by a request of QP 17`, []Rule{MRClosedInUse}
		}
		checked(t, func(a, b *node) {
			qa, qb := connect(a, b, nil)
			do(qb.PostRecv(b.recv()))
			do(b.mr.Close())
			if used {
				a.send(qa)
			}
			a.drainAndClose(qa)
			b.drainAndClose(qb)
		}, pattern, want...)
	}
}

// source is a receive queue that is kept outside the device.
type source struct{ wrs []rxe.RecvWR }

func (s *source) Len() int { return len(s.wrs) }

func (s *source) Take(wr *rxe.RecvWR) bool {
	if len(s.wrs) == 0 {
		return false
	}
	wr.SGL, s.wrs = append(wr.SGL, s.wrs[0].SGL...), s.wrs[1:]
	return true
}

func TestSRQBuffers(t *testing.T) {
	// holder has half a message, and other is a second connection on the SRQ.
	type scene struct {
		a, b          *node
		srq           *rxe.SRQ
		source        *source
		holder, other *rxe.QP
	}
	lost, risked := []Rule{SRQBuffersLost, WorkOutstanding}, []Rule{WorkOutstanding}
	for name, tc := range map[string]struct {
		then func(scene)
		want []Rule
	}{
		"drained":          {func(s scene) { s.b.drainAndClose(s.holder); do(s.srq.PostRecv(s.b.recv())) }, nil},
		"SRQ closed next":  {func(s scene) { do(s.holder.Close()) }, risked},
		"a last message":   {func(s scene) { do(s.holder.Close()); s.a.send(s.other) }, risked},
		"posted to again":  {func(s scene) { do(s.holder.Close()); do(s.srq.PostRecv(s.b.recv())) }, lost},
		"given another QP": {func(s scene) { do(s.holder.Close()); do(s.b.newQP(s.srq).Close()) }, lost},
		"source refilled": {func(s scene) {
			do(s.holder.Close())
			s.source.wrs = append(s.source.wrs, s.b.recv())
			s.a.send(s.other)
		}, lost},
		"reset": {func(s scene) {
			do(s.holder.Modify(s.b.t.Context(), rxe.QPAttr{State: rxe.StateReset}, rxe.AttrState))
			do(s.srq.PostRecv(s.b.recv()))
		}, lost},
	} {
		pattern := "0 errors"
		if len(tc.want) == len(lost) {
			pattern = `error: .*SRQ#\d+ on rxe1 \(made at ` + here + `\) goes on without 1 buffer, taken by QP 17`
		}
		t.Run(name, func(t *testing.T) {
			checked(t, func(a, b *node) {
				s := scene{a: a, b: b, source: &source{[]rxe.RecvWR{b.recv(), b.recv(), b.recv()}}}
				s.srq = must(b.pd.CreateSRQ(rxe.SRQConfig{RecvSource: s.source}))
				sender, holder := connect(a, b, s.srq)
				other, otherPeer := connect(a, b, s.srq)
				s.holder, s.other = holder, other
				must(a.faults.Add(must(fault.Parse("drop dir=out op=send_last count=1"))))
				a.send(sender)
				a.drainAndClose(sender)
				tc.then(s)
				a.drainAndClose(other)
				b.drainAndClose(otherPeer)
				do(errors.Join(holder.Close(), s.srq.Close()))
			}, pattern, tc.want...)
		})
	}
}

// The QP has a receive posted, and draws no second warning for it.
func TestLeftOpen(t *testing.T) {
	checked(t, func(a, b *node) {
		qa, qb := connect(a, b, nil)
		do(qb.PostRecv(b.recv()))
		do(qa.Close())
	}, `QP 17 on rxe1 \(made at `+here+`\) was left open`, LeftOpen, LeftOpen, LeftOpen)
}

func TestModifyByTheProgramIsOnlyAWarning(t *testing.T) {
	checked(t, func(a, _ *node) {
		qp := a.newQP(nil)
		do(qp.Close())
		_ = qp.Modify(a.t.Context(), rxe.QPAttr{State: rxe.StateError}, rxe.AttrState)
	}, "and then modified at "+here, ModifyAfterDestroy)
}

func TestDialAndListenAreClean(t *testing.T) {
	checked(t, func(a, b *node) {
		ma, mb := must(cm.New(cm.Config{}, a.dev)), must(cm.New(cm.Config{}, b.dev))
		listener := must(mb.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(c *cm.Conn) error {
			return c.QP().PostRecv(rxe.RecvWR{})
		}}}))
		accepted := make(chan *cm.Conn)
		for i := range 3 {
			go func() { accepted <- must(listener.Accept(a.t.Context())) }()
			client, server := must(ma.Dial(a.t.Context(), "192.0.2.2:7174", cm.ConnConfig{})), <-accepted
			if i == 0 {
				do(client.Disconnect(a.t.Context()))
			}
			do(errors.Join(client.Close(), server.Close()))
		}
		do(errors.Join(listener.Close(), ma.Close(), mb.Close()))
	}, "0 errors, 0 warnings")
}

func TestWhenAnIDIsDestroyed(t *testing.T) {
	for _, tc := range []struct {
		name   string
		events []cm.EventType // that it waits for after Disconnect
		want   []Rule
	}{
		{"in DREQ_SENT", nil, []Rule{DestroyConnected}},
		{"in timewait", []cm.EventType{cm.EventDisconnected}, []Rule{DestroyInTimewait}},
		{"0 warnings", []cm.EventType{cm.EventDisconnected, cm.EventTimewaitExit}, nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			checked(t, func(a, b *node) {
				ma, mb := must(cm.New(cm.Config{}, a.dev)), must(cm.New(cm.Config{}, b.dev))
				listener, queue := must(mb.Listen(":7174", cm.ListenConfig{})), ma.NewQueue()
				accepted := make(chan *cm.Conn)
				go func() { accepted <- must(listener.Accept(a.t.Context())) }()
				expect := func(want ...cm.EventType) {
					for _, w := range want {
						if e := must(queue.Get(a.t.Context())); e.Type != w {
							a.t.Fatalf("got %v, want %v", e, w)
						}
					}
				}
				id := must(ma.NewID(queue))
				do(id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(b.addr, 7174), 0))
				expect(cm.EventAddrResolved)
				do(id.ResolveRoute())
				must(id.CreateQP(a.pd, rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq}))
				do(id.Connect(nil))
				expect(cm.EventRouteResolved, cm.EventEstablished)
				server := <-accepted
				must(a.faults.Add(must(fault.Parse("drop dir=out op=dreq count=1"))))
				do(id.Disconnect())
				expect(tc.events...)
				do(errors.Join(id.DestroyQP(), id.Close(), server.Close(), listener.Close(), ma.Close(), mb.Close()))
			}, tc.name, tc.want...)
		})
	}
}
