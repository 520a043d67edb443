package probe

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	pt "github.com/gorxe/gorxe/internal/probe/probetest"
	"github.com/gorxe/gorxe/internal/probe/ulp"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

var protocols = []Protocol{NVMeOF, ISER, SRP, RTRS, RDS}

// bench is a probe's host and a scripted target, in virtual time.
type bench struct {
	*script
	Options
	t              *testing.T
	link           *link.Memory
	client, server *cm.Manager
	pd             *rxe.PD
	running        sync.WaitGroup
	answering      sync.Mutex
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// onBench also fails the test if the probe leaks an object or closes one out of order.
func onBench(t *testing.T, name string, protocol Protocol, body func(*testing.T, *bench)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			network := link.NewNetwork()
			b := &bench{t: t, script: newScript(t, protocol), link: network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))}
			b.Options = Options{Protocol: protocol, Host: netip.MustParseAddrPort("192.0.2.2:0"), Target: b.target}
			near := must(rxe.New(b.link, rxe.Config{}))
			far := must(rxe.New(network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24")), rxe.Config{}))
			var checker check.Checker
			defer checker.Watch(near.Tracer())()
			b.client, b.server, b.pd = must(cm.New(cm.Config{}, near)), must(cm.New(cm.Config{}, far)), must(far.AllocPD())
			listener := must(b.server.Listen(fmt.Sprint(":", b.port), cm.ListenConfig{}))
			b.running.Go(func() { b.listen(listener) })
			defer func() {
				pt.Equal(t, errors.Join(b.client.Close(), near.Close(), b.server.Close(), far.Close()), nil)
				b.running.Wait()
				for _, finding := range checker.Findings() {
					if finding.Rule != check.StaleReject { // which is the target's doing
						t.Error(finding)
					}
				}
			}()
			body(t, b)
		})
	})
}

func eachProtocol(t *testing.T, body func(*testing.T, *bench)) {
	for _, protocol := range protocols {
		onBench(t, string(protocol), protocol, body)
	}
}

func (b *bench) listen(listener *cm.Listener) {
	ctx := context.Background()
	for req, err := listener.Next(ctx); err == nil; req, err = listener.Next(ctx) {
		if b.reject {
			req.Reject(b.accept)
		} else if conn, err := req.Accept(ctx, cm.ConnConfig{PD: b.pd, PrivateData: b.accept}); err == nil {
			b.running.Go(func() { b.serve(conn) })
		}
	}
}

func (b *bench) serve(conn *cm.Conn) {
	defer conn.Close()
	inbox := make([]byte, 2048)
	mr, err := conn.RegisterMR(inbox, rxe.AccessLocalWrite)
	for wc := make([]rxe.WC, 1); err == nil; {
		err = conn.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, len(inbox))}})
		for wc[0].Op = rxe.WCSend; err == nil && !wc[0].Op.IsRecv(); {
			_, err = conn.CQ().Wait(context.Background(), wc)
			err = cmp.Or(err, wc[0].Err)
		}
		// As in Linux's RDS, nothing else wakes the target.
		if err == nil && wc[0].Solicited {
			b.answering.Lock()
			b.answer(&peer{b.script, conn}, inbox, wc[0].Imm)
			b.answering.Unlock()
		}
	}
}

func (b *bench) runUntil(ctx context.Context) (r Result, steps string, err error) {
	r, err = Run(ctx, b.client, nil, b.Options, func(e Event) { steps += e.Step + ";" })
	return r, steps, err
}

func (b *bench) fails(words string) {
	b.t.Helper()
	_, _, err := b.runUntil(b.t.Context())
	pt.Fails(b.t, err, words)
}

func TestProbe(t *testing.T) {
	eachProtocol(t, func(t *testing.T, b *bench) {
		r, steps, err := b.runUntil(t.Context())
		pt.Equal(t, err, nil)
		pt.Equal(t, bytes.Equal(r.Data, disk), b.Protocol != RDS)
		pt.Equal(t, steps, map[Protocol]string{
			NVMeOF: "connect;login;enable;identify;I/O queue;read;shut down;disconnect;",
			ISER:   "connect;login;identify;read;logout;disconnect;",
			SRP:    "login;identify;read;disconnect;",
			RTRS:   "connect;login;open;read;close;disconnect;",
			RDS:    "connect;ping;acknowledge;disconnect;",
		}[b.Protocol])
	})
	onBench(t, "discovery", NVMeOF, func(t *testing.T, b *bench) {
		b.Target = ""
		r, _, err := b.runUntil(t.Context())
		names := ""
		for _, s := range r.Subsystems {
			names += s.NQN
		}
		pt.Equal(t, fmt.Sprintln(names, err), "bcdefg <nil>\n")
	})
}

func TestSilence(t *testing.T) {
	eachProtocol(t, func(t *testing.T, b *bench) {
		b.tamper = func([]byte) []byte { return nil }
		start := time.Now()
		b.fails(fmt.Sprintf("no reply from 192.0.2.2:%d in 10s", b.port))
		pt.Equal(t, time.Since(start).Round(time.Second), DefaultTimeout)
	})
}

func TestClosedPort(t *testing.T) {
	eachProtocol(t, func(_ *testing.T, b *bench) {
		b.Host = netip.AddrPortFrom(b.Host.Addr(), 9)
		b.fails("nothing listens on RDMA port 9")
	})
}

func TestMalformedReplies(t *testing.T) {
	eachProtocol(t, func(_ *testing.T, b *bench) {
		b.tamper = func(m []byte) []byte { return m[:7] }
		b.fails(ulp.ErrMalformed.Error())
	})
	for _, protocol := range []Protocol{NVMeOF, ISER, SRP, RTRS} {
		onBench(t, string(protocol)+" without data", protocol, func(_ *testing.T, b *bench) {
			b.noData = true
			b.fails("only 0 of its 4096 bytes came")
		})
	}
	onBench(t, "too long", NVMeOF, func(_ *testing.T, b *bench) {
		b.tamper = func(m []byte) []byte { return append(m, 0) }
		b.fails("malformed reply: a message is longer than 16 bytes")
	})
}

// Whatever the outcome, the probe must end in time, leak nothing and never ask to write.
func TestDamagedReplies(t *testing.T) {
	for seed := range uint64(8) {
		eachProtocol(t, func(t *testing.T, b *bench) {
			random := rand.New(rand.NewPCG(seed, 0))
			b.Hold = 5 * time.Second
			b.tamper = func(m []byte) []byte {
				if random.IntN(6) == 0 {
					m[random.IntN(min(len(m), 80))] = byte(random.Uint32())
				}
				return m
			}
			start := time.Now()
			if _, steps, err := b.runUntil(t.Context()); time.Since(start) > b.Hold+2*DefaultTimeout+2*grace {
				t.Errorf("seed %d took %v: %s %v", seed, time.Since(start), steps, err)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	reject := func(data ...byte) func(*bench) { return func(b *bench) { b.reject, b.accept = true, data } }
	patch := func(offset int, data ...byte) func(*bench) {
		return func(b *bench) { b.tamper = func(m []byte) []byte { copy(m[offset:], data); return m } }
	}
	for _, c := range []struct {
		protocol Protocol
		prepare  func(*bench)
		words    string
	}{
		{NVMeOF, reject(0, 0, 6, 0), "NVMe-oF queue rejected: no resources"},
		{NVMeOF, patch(14, 0x08, 0x83), "is not allowed on this subsystem"},
		{ISER, reject(), "iSER connection rejected: the portal is not enabled"},
		{ISER, patch(28+36, 2, 1), "iSCSI login rejected: the target demands authentication"},
		{ISER, func(b *bench) { b.answer = func(p *peer, _ []byte, _ uint32) { p.conn.Close() } }, "iSCSI login rejected: no target"},
		{SRP, reject(0xc2, 0, 0, 0, 0, 1, 0, 6), "SRP login rejected: no access list entry for this initiator"},
		{RTRS, reject(0xbd, 0x1b, 0, 2, 0x98, 0xff), "RTRS connection rejected: the server refuses the session"},
		{RTRS, func(b *bench) { b.Target = "/dev/sdz" }, "no such device on the server"},
		{RDS, reject(1), "RDS connection rejected"},
	} {
		onBench(t, c.words, c.protocol, func(_ *testing.T, b *bench) {
			c.prepare(b)
			b.fails(c.words)
		})
	}
}

func TestStaleConnectionIsRetried(t *testing.T) {
	onBench(t, "srp", SRP, func(t *testing.T, b *bench) {
		queue := b.server.NewQueue()
		id := must(b.server.NewID(queue))
		b.Host = netip.AddrPortFrom(b.Host.Addr(), 9)
		pt.Equal(t, errors.Join(id.Bind(b.Host), id.Listen(0)), nil)
		b.running.Go(func() {
			must(queue.Get(t.Context())).ID.RejectWithReason(mad.RejectStaleConnection, nil)
			must(queue.Get(t.Context())).ID.Reject(pt.Captured(t, "srp-login-rej", 2))
		})
		b.fails("no access list entry")
	})
}

func TestRDSAnswersThePeersCall(t *testing.T) {
	onBench(t, "rds", RDS, func(t *testing.T, b *bench) {
		b.reject = true
		b.accept = b.accept[:32]
		b.running.Go(func() {
			time.Sleep(4 * time.Second)
			b.serve(must(b.server.Dial(t.Context(), "192.0.2.1:18634", cm.ConnConfig{PrivateData: b.accept})))
		})
		r, _, err := b.runUntil(t.Context())
		pt.Equal(t, fmt.Sprint(r.Reads, err), "1 <nil>")
	})
}

func TestHold(t *testing.T) {
	eachProtocol(t, func(t *testing.T, b *bench) {
		b.Hold = time.Hour
		time.AfterFunc(3500*time.Millisecond, func() { b.link.SetUp(false) })
		time.AfterFunc(8500*time.Millisecond, func() { b.link.SetUp(true) })
		ctx, cancel := context.WithTimeout(t.Context(), 20500*time.Millisecond)
		defer cancel()
		r, steps, err := b.runUntil(ctx)
		if err != nil || r.Outages != 1 || r.Logins != 2 || r.Reads < 10 || len(b.pongs) < 10 {
			t.Errorf("%v, %d outages, %d logins, %d keep-alives: %s", err, r.Outages, r.Logins, len(b.pongs), steps)
		}

		b.Hold = 5 * time.Second
		time.AfterFunc(1500*time.Millisecond, func() { b.link.SetUp(false) })
		b.fails("the session was lost and has not come back")
	})
}

// interruptRead holds the session, and ends the probe's context once the target has
// the hold's first request.
func (b *bench) interruptRead(answered bool) (Result, string, error) {
	ctx, cancel := context.WithCancel(b.t.Context())
	defer cancel()
	start, answer := time.Now(), b.answer
	b.Hold = time.Hour
	b.answer = func(p *peer, m []byte, imm uint32) {
		if time.Since(start) >= interval {
			if cancel(); !answered {
				return
			}
		}
		answer(p, m, imm)
	}
	return b.runUntil(ctx)
}

func TestInterruptedReadIsFollowedByLogout(t *testing.T) {
	eachProtocol(t, func(t *testing.T, b *bench) {
		if _, steps, err := b.interruptRead(true); err != nil || !strings.HasSuffix(steps, "disconnect;") {
			t.Errorf("%v: %s", err, steps)
		}
	})
}

func TestInterruptedSilenceIsAnOutage(t *testing.T) {
	eachProtocol(t, func(t *testing.T, b *bench) {
		start := time.Now()
		r, _, err := b.interruptRead(false)
		pt.Fails(t, err, "the session was lost")
		pt.Equal(t, r.Outages, 1)
		pt.Equal(t, time.Since(start).Round(time.Second), interval+interruptedGrace)
	})
}

// Two probes from one host have the same port ID, and must not take turns at ending
// each other's channel.
func TestSRPProbesSettleAfterAnOutage(t *testing.T) {
	onBench(t, "srp", SRP, func(t *testing.T, b *bench) {
		var channels []*cm.Conn
		answer := b.answer
		b.answer = func(p *peer, m []byte, imm uint32) {
			if !slices.Contains(channels, p.conn) {
				if multichannel := p.conn.PrivateData()[10] == 1; !multichannel {
					for _, old := range channels {
						b.running.Go(func() { old.Disconnect(t.Context()) })
					}
					channels = nil
				}
				channels = append(channels, p.conn)
			}
			answer(p, m, imm)
		}
		b.Hold = time.Minute
		time.AfterFunc(3200*time.Millisecond, func() { b.link.SetUp(false) })
		time.AfterFunc(8200*time.Millisecond, func() { b.link.SetUp(true) })
		var probes sync.WaitGroup
		for range 2 {
			probes.Go(func() {
				if r, _, err := b.runUntil(t.Context()); err != nil || r.Outages > 2 {
					t.Errorf("%v, %d outages", err, r.Outages)
				}
			})
			time.Sleep(interval / 2)
		}
		probes.Wait()
		b.answering.Lock()
		defer b.answering.Unlock()
		pt.Equal(t, len(channels), 2) // and none from before the outage
	})
}

func TestBadOptions(t *testing.T) {
	for words, o := range map[string]Options{
		"unknown protocol":    {Protocol: "nfs"},
		"IQN":                 {Protocol: ISER},
		"service GUID":        {Protocol: SRP},
		"control characters":  {Protocol: ISER, Target: "a\x00SessionType=Discovery"},
		"neither '/' nor '.'": {Protocol: RTRS, Target: "/dev/ram0", Initiator: "a.b"},
		"from 1 to":           {Protocol: NVMeOF, Target: "a", Unit: new(uint32)},
		"negative":            {Protocol: RDS, Hold: -1},
	} {
		o.Host = netip.MustParseAddrPort("192.0.2.2:0")
		pt.Fails(t, o.Complete(), words)
	}
}
