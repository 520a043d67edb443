package probe

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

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

func TestLogoutAfterARefusal(t *testing.T) {
	failNth := func(n, offset int, data ...byte) func(*bench) {
		return func(b *bench) {
			b.tamper = func(m []byte) []byte {
				if n--; n == 0 {
					copy(m[offset:], data)
				}
				return m
			}
		}
	}
	noUnit := func(b *bench) { b.Unit = new(uint32(5)) }
	lunZero := func(b *bench) { b.Unit = new(uint32) }
	refuseIOQueue := func(b *bench) {
		answer := b.answer
		b.answer = func(p *peer, m []byte, imm uint32) {
			b.reject = true
			answer(p, m, imm)
		}
	}
	emptyDevice := func(b *bench) { b.Target = emptyPath }
	for _, c := range []struct {
		protocol     Protocol
		prepare      func(*bench)
		words, steps string
	}{
		{NVMeOF, noUnit, "no namespace 5", "connect;login;enable;shut down;disconnect;"},
		{NVMeOF, refuseIOQueue, "queue rejected", "connect;login;enable;identify;shut down;disconnect;"},
		{NVMeOF, failNth(10, 14, 0x02, 0x05), "unrecovered read error", "connect;login;enable;identify;I/O queue;shut down;disconnect;"},
		{ISER, lunZero, "LUN 0 is not a disk", "connect;login;logout;disconnect;"},
		{SRP, lunZero, "LUN 0 is not a disk", "login;disconnect;"},
		{RTRS, emptyDevice, "is empty", "connect;login;close;disconnect;"},

		// With no login, or with replies that cannot be trusted, there is no logout.
		{NVMeOF, failNth(1, 14, 0x08, 0x83), "login rejected", "connect;"},
		{NVMeOF, failNth(5, 12, 0xee), "is for command", "connect;login;enable;"},
		{ISER, failNth(1, 28+36, 2, 1), "login rejected", "connect;"},
		{RTRS, func(b *bench) { b.Target = "/dev/sdz" }, "open rejected", "connect;login;"},
	} {
		onBench(t, c.words, c.protocol, func(t *testing.T, b *bench) {
			c.prepare(b)
			_, steps, err := b.runUntil(t.Context())
			pt.Fails(t, err, c.words)
			pt.Equal(t, steps, c.steps)
		})
	}
}

func TestISERKeepsToTheCommandWindow(t *testing.T) {
	// Each response closes the window. reopen gets the number of the command that is due.
	closing := func(b *bench, reopen func(p *peer, cmdSN uint32)) {
		answer := b.answer
		b.tamper = func(m []byte) []byte {
			if next := be.Uint32(m[56:]); m[28] != 0x20 {
				setWindow(m, next, next-1)
			} else if m[51] != 0 { // the script's own ping
				return nil
			}
			return m
		}
		b.answer = func(p *peer, m []byte, imm uint32) {
			answer(p, m, imm)
			if cmdSN := be.Uint32(m[52:]); m[28] == 1 {
				reopen(p, cmdSN+1)
			} else {
				reopen(p, cmdSN)
			}
		}
	}
	announce := func(p *peer, first, last uint32) {
		nop := []byte{0x10, 28: 0x20, 0x80, 44: 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 75: 0}
		setWindow(nop, first, last)
		p.post(rxe.SendWR{Op: rxe.OpSend}, nop)
	}
	onBench(t, "opened late", ISER, func(t *testing.T, b *bench) {
		const delay, commands = 100 * time.Millisecond, 7
		closing(b, func(p *peer, cmdSN uint32) { time.AfterFunc(delay, func() { announce(p, cmdSN, cmdSN) }) })
		start := time.Now()
		_, _, err := b.runUntil(t.Context())
		pt.Equal(t, err, nil)
		pt.Equal(t, time.Since(start).Round(delay), commands*delay)
	})
	onBench(t, "never opened", ISER, func(_ *testing.T, b *bench) {
		closing(b, func(p *peer, cmdSN uint32) { announce(p, cmdSN+9, cmdSN+5) }) // which is void
		b.fails("identify: the iSCSI target keeps its command window closed")
	})
}

func TestISERLogsOutWhenAsked(t *testing.T) {
	onBench(t, "iser", ISER, func(t *testing.T, b *bench) {
		answer := b.answer
		b.answer = func(p *peer, m []byte, imm uint32) {
			if m[28] == 1 {
				p.send([]byte{0x10, 28: 0x32, 0x80, 28 + 36: 1, 75: 0})
			}
			answer(p, m, imm)
		}
		_, steps, err := b.runUntil(t.Context())
		pt.Fails(t, err, "asks this initiator to log out")
		pt.Equal(t, steps, "connect;login;logout;disconnect;")
	})
}

func TestStallsAreNamed(t *testing.T) {
	onBench(t, "no credit", SRP, func(_ *testing.T, b *bench) {
		clear(b.accept[4:8])
		b.fails("the SRP target grants no credit")
	})
	onBench(t, "never ready", NVMeOF, func(t *testing.T, b *bench) {
		b.Timeout = 105 * time.Millisecond
		b.tamper = func(m []byte) []byte { m[0] = 0; return m }
		_, _, err := b.runUntil(t.Context())
		pt.Equal(t, fmt.Sprint(err), "enable: the NVMe controller's status stays at 0x0")
	})
	onBench(t, "restless log", NVMeOF, func(_ *testing.T, b *bench) {
		b.Target, b.restless = "", true
		b.fails("the discovery log changed during each of 8 readings")
	})
}

func TestStaleConnectionIsRetried(t *testing.T) {
	onBench(t, "srp", SRP, func(t *testing.T, b *bench) {
		queue := b.server.NewQueue()
		id := must(b.server.NewID(queue))
		b.Host = netip.AddrPortFrom(b.Host.Addr(), 9)
		pt.Equal(t, errors.Join(id.Bind(b.Host), id.Listen(0)), nil)
		b.running.Go(func() {
			request := must(queue.Get(t.Context())).ID
			// The manager gives up on one QP sooner than this.
			for start := time.Now(); time.Since(start) < 7*time.Second; request = must(queue.Get(t.Context())).ID {
				request.RejectWithReason(mad.RejectStaleConnection, nil)
			}
			request.Reject(pt.Captured(t, "srp-login-rej", 2))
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

func TestSRPEndsOtherChannelsOnlyAfterAnUnconfirmedDisconnect(t *testing.T) {
	for _, tt := range []struct {
		name string
		// The target is silent for these many channels, once the first has been read from.
		silent   int
		linkDown bool
		want     []bool
	}{
		{"confirmed", 1, false, []bool{false, false}},
		{"unconfirmed", 0, true, []bool{false, true}},
		{"unconfirmed, then confirmed", 2, true, []bool{false, true, false}},
	} {
		onBench(t, tt.name, SRP, func(t *testing.T, b *bench) {
			var channels []*cm.Conn
			var endsOthers []bool
			start, answer := time.Now(), b.answer
			b.answer = func(p *peer, m []byte, imm uint32) {
				if !slices.Contains(channels, p.conn) {
					channels, endsOthers = append(channels, p.conn), append(endsOthers, p.conn.PrivateData()[10] == 0)
				}
				if time.Since(start) < interval || len(channels) > tt.silent {
					answer(p, m, imm)
				}
			}
			if tt.linkDown {
				time.AfterFunc(interval/2, func() { b.link.SetUp(false) })
				time.AfterFunc(20*time.Second, func() { b.link.SetUp(true) })
			}
			b.Hold = time.Minute
			_, steps, err := b.runUntil(t.Context())
			b.answering.Lock()
			defer b.answering.Unlock()
			if err != nil || !slices.Equal(endsOthers, tt.want) {
				t.Errorf("the logins end others: %v, want %v; %v after %s", endsOthers, tt.want, err, steps)
			}
		})
	}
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

func TestRDSPortFollowsTheFamily(t *testing.T) {
	for host, want := range map[string]string{"[::ffff:192.0.2.2]:0": "192.0.2.2:18634", "[2001:db8::2]:0": "[2001:db8::2]:16385"} {
		o := Options{Protocol: RDS, Host: netip.MustParseAddrPort(host)}
		pt.Equal(t, o.Complete(), nil)
		pt.Equal(t, o.Host.String(), want)
	}
}
