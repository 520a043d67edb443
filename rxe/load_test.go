package rxe_test

import (
	"bytes"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

var loadSeeds = flag.Uint64("load-seeds", 24, "how many random loads TestRandomLoads runs")

// load is traffic between one host and its peers on a link that loses nothing. Each QP
// posts its messages at the same instant, and has the defaults of Connect.
type load struct {
	op            rxe.Op
	mbit          int64
	rtt           time.Duration
	mtu           roce.MTU
	peers, qps    int // QPs to each peer
	messages      int // on each QP
	size          int
	outwards      bool // the data flows from the one host to its peers
	remoteBacklog bool // the queue builds up where the senders cannot see it
	// mixed gives each QP an operation and a direction of its own, after each peer has
	// had the link to itself and so has learnt a window that is now too large.
	mixed bool
}

func (l load) String() string {
	return fmt.Sprintf("%v,%dMbit,%v,mtu%d,%dx%dx%dx%dB,out=%t,remote=%t,mixed=%t",
		l.op, l.mbit, l.rtt, l.mtu, l.peers, l.qps, l.messages, l.size, l.outwards, l.remoteBacklog, l.mixed)
}

// wireBytes returns what a message takes of the link, with Ethernet's overhead.
func (l load) wireBytes() int {
	const headers = 38 + 20 + 8 + 12 + 4
	if l.op == rxe.OpFetchAdd {
		return headers + 28
	}
	return l.size + headers*max((l.size+int(l.mtu)-1)/int(l.mtu), 1)
}

// unpaced hides that a link can hold its sender back.
type unpaced struct{ link.Link }

// inMemory returns a function that plugs the host with address n into a new network.
func (l load) inMemory() func(n byte) link.Link {
	network := link.NewNetwork()
	network.SetBandwidth(l.mbit * 1e6)
	network.SetLatency(l.rtt / 2)
	return func(n byte) link.Link {
		wire := plugIn(network, n)
		if wire.SetMTU(9000); l.remoteBacklog {
			return unpaced{wire}
		}
		return wire
	}
}

type loadHost struct {
	*host
	requesters int
}

// newLoadHost returns a host that counts the payload which it sends.
func newLoadHost(t *testing.T, wire link.Link, size int, payload *atomic.Int64) *loadHost {
	t.Helper()
	h := &loadHost{host: &host{t: t, buf: make([]byte, size+8)}}
	h.tap = link.NewCapture(wire)
	h.tap.Attach(func(r link.Record) {
		var p roce.Packet
		if r.Direction == link.Sent && p.Parse(r.Packet.Data) == nil {
			payload.Add(int64(len(p.Payload)))
		}
	})
	h.start(h.tap, rxe.Config{})
	h.cq = must(h.dev.CreateCQ(rxe.MaxDepth))
	t.Cleanup(func() { check(t, h.dev.Close()) })
	return h
}

// run returns the part of the link that was used, and a function for the payload
// that has been sent over that asked for.
func (l load) run(t *testing.T, plug func(n byte) link.Link) (used float64, sent func() float64) {
	t.Helper()
	var payload atomic.Int64
	hub := newLoadHost(t, plug(1), l.size, &payload)
	hosts := []*loadHost{hub}
	var posts []func()
	for p := range l.peers {
		other := newLoadHost(t, plug(byte(2+p)), l.size, &payload)
		hosts = append(hosts, other)
		for q := range l.qps {
			op, outwards := l.op, l.outwards
			if l.mixed {
				op, outwards = []rxe.Op{rxe.OpRead, rxe.OpWrite, rxe.OpSend}[(p+q)%3], (p+q)%4 == 0
			}
			from, to := other, hub
			if outwards != (op == rxe.OpRead) {
				from, to = hub, other
			}
			wr := rxe.SendWR{Op: op, SGL: from.sgl(0, l.size), Remote: to.mr.Remote(0)}
			cfg := rxe.QPConfig{SendDepth: l.messages, RecvDepth: l.messages}
			requester, responder := from.newQP(cfg), to.newQP(cfg)
			join(t, requester, responder, ipv4Index, func(a *rxe.QPAttr) { a.PathMTU = l.mtu })
			from.requesters++
			for i := 0; i < l.messages && op == rxe.OpSend; i++ {
				to.postRecv(responder, 0, 0, l.size)
			}
			posts = append(posts, func() {
				for range l.messages {
					from.post(requester, wr)
				}
			})
		}
	}
	for _, other := range hosts[1:] {
		if l.mixed {
			l.warmUp(other.host, hub.host)
		}
	}
	payload.Store(0)
	start := time.Now()
	for _, post := range posts {
		post()
	}
	wcs := make([]rxe.WC, 1)
	for _, h := range hosts {
		for left := h.requesters * l.messages; left > 0; {
			if must(h.cq.Wait(t.Context(), wcs)); wcs[0].Err != nil {
				t.Fatalf("after %v: %v", time.Since(start), wcs[0].Err)
			}
			if !wcs[0].Op.IsRecv() {
				left--
			}
		}
	}
	took, messages := time.Since(start), float64(len(posts)*l.messages)
	return messages * float64(l.wireBytes()) * 8 / took.Seconds() / float64(l.mbit*1e6),
		func() float64 { return float64(payload.Load()) / messages / float64(l.size) }
}

// warmUp has a host write to another until its window has grown.
func (l load) warmUp(from, to *host) {
	const size = 16 << 10
	src, dst := must(from.pd.RegisterMR(make([]byte, size), allAccess)), must(to.pd.RegisterMR(make([]byte, size), allAccess))
	qp, _ := connect(from, to, rxe.RC, func(a *rxe.QPAttr) { a.PathMTU = l.mtu })
	wrs := slices.Repeat([]rxe.SendWR{{Flags: rxe.SendUnsignaled, SGL: []rxe.SGE{src.SGE(0, size)}, Remote: dst.Remote(0)}}, int(min(l.mbit/4, 16)))
	from.post(qp, append(wrs, rxe.SendWR{})...)
	from.expect(0, rxe.StatusSuccess)
}

func (l load) test(t *testing.T) {
	t.Helper()
	t.Run(l.String(), func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			used, sent := l.run(t, l.inMemory())
			time.Sleep(10 * time.Second) // for the answers that were asked for in vain
			t.Logf("used %.2f of the link, and sent %.3f times the payload", used, sent())
			if l.rtt <= time.Millisecond && !l.mixed && (used < 0.8 || sent() > 1.1) {
				t.Error("want at least 0.8 and at most 1.1")
			}
		})
	})
}

func TestLoadsThatOnceFailed(t *testing.T) {
	const near = 100 * time.Microsecond
	for _, op := range []rxe.Op{rxe.OpRead, rxe.OpWrite} {
		for _, l := range []load{
			{mbit: 100, rtt: near, peers: 1, qps: 8, size: 1 << 20},
			{mbit: 100, rtt: near, peers: 1, qps: 256, size: 32 << 10},
			{mbit: 1000, rtt: near, peers: 1, qps: 10000, size: 2 << 10},
			{mbit: 1000, rtt: near, peers: 8, qps: 16, size: 128 << 10},
			{mbit: 10, rtt: near, peers: 64, qps: 4, size: 32 << 10},
			{mbit: 10, rtt: near, peers: 64, qps: 2, size: 16 << 10, mixed: true},
			{mbit: 1000, rtt: 50 * time.Millisecond, peers: 1, qps: 1, size: 16 << 20},
		} {
			l.op, l.mtu, l.messages = op, 1024, 1
			for _, l.remoteBacklog = range []bool{false, true} {
				l.test(t)
			}
		}
	}
}

// One packet from each of 64 peers fills 10 Mbit/s for about as long as an ACK timeout.
func TestCrowdOnASlowLink(t *testing.T) {
	for _, l := range []load{
		{op: rxe.OpSend, mtu: 1024, qps: 1, messages: 66, size: 900, remoteBacklog: true},
		{mtu: 1024, qps: 2, messages: 33, size: 900, mixed: true},
	} {
		l.mbit, l.rtt, l.peers = 10, 20*time.Microsecond, 64
		synctest.Test(t, func(t *testing.T) {
			if used, sent := l.run(t, l.inMemory()); used < 0.8 || sent() > 1.4 {
				t.Errorf("%v used %.2f of the link, and sent %.3f times the payload", l, used, sent())
			}
		})
	}
}

// The fastest and longest pipe needs the largest window, and the largest pieces of a READ.
func TestLongFatPipe(t *testing.T) {
	for _, op := range []rxe.Op{rxe.OpRead, rxe.OpWrite} {
		load{op: op, mbit: 25000, rtt: time.Millisecond, mtu: 4096, peers: 1, qps: 1, messages: 8, size: 32 << 20}.test(t)
	}
}

// TestRandomLoads draws each dimension from a logarithmic scale: 10 Mbit/s to 25 Gbit/s, up to
// 50 ms, 64 peers and 10,000 QPs. No request may fail, and a long run on a short path must use
// 0.8 of the link and send at most 1.1 times the payload. -load-seeds runs more loads.
func TestRandomLoads(t *testing.T) {
	for seed := range *loadSeeds {
		randomLoad(rand.New(rand.NewPCG(seed, 14))).test(t)
	}
}

func randomLoad(rng *rand.Rand) load {
	between := func(low, high float64) int { // a tenth of the draws fall on each end
		return int(math.Round(low * math.Pow(high/low, min(max(rng.Float64()*1.25-0.125, 0), 1))))
	}
	for {
		l := load{
			op:   []rxe.Op{rxe.OpRead, rxe.OpRead, rxe.OpWrite, rxe.OpSend, rxe.OpFetchAdd}[rng.IntN(5)],
			mbit: int64(between(10, 25000)), rtt: time.Duration(between(10, 1000)) * time.Microsecond,
			mtu: []roce.MTU{256, 1024, 1024, 4096}[rng.IntN(4)], peers: between(1, 64), size: between(64, 16<<20),
			outwards: rng.IntN(3) == 0, remoteBacklog: rng.IntN(3) == 0,
		}
		if l.qps = between(1, float64(10000/l.peers)); rng.IntN(4) == 0 {
			l.rtt = time.Duration(between(2, 50)) * time.Millisecond
		}
		if l.mixed = rng.IntN(4) == 0; l.op == rxe.OpFetchAdd {
			l.size, l.mixed = 8, false
		}
		l.remoteBacklog = l.remoteBacklog && l.mbit <= 10000 // or the switch's queue would overflow
		// A run is long enough for the start not to count: 100 round trips of the link, and 100 packets of each peer.
		pipe := int(float64(l.mbit) * 1e6 / 8 * min(l.rtt, time.Millisecond).Seconds())
		wanted := max(100*pipe, 100*l.peers*int(l.mtu), 1<<20)
		l.messages = max(wanted/(l.peers*l.qps*l.wireBytes()), 1) + rng.IntN(2)
		total := l.peers * l.qps * l.messages * l.wireBytes()
		// MaxRdAtomic must allow small READs and atomics to fill the link, and the test must be quick.
		if fills := l.op != rxe.OpRead && l.op != rxe.OpFetchAdd || l.peers*l.qps*min(l.messages, 16)*l.wireBytes() > 2*pipe; fills &&
			total/min(l.wireBytes(), int(l.mtu)) < 120_000 && l.peers*l.size < 64<<20 {
			return l
		}
	}
}

func TestPrivateDeviceLosesNothing(t *testing.T) {
	for _, c := range []struct {
		kind       rxe.QPType
		op         rxe.Op
		qps, bytes int
	}{{rxe.UC, rxe.OpSend, 1, 32 << 20}, {rxe.UC, rxe.OpSend, 200, 256 << 10}, {rxe.RC, rxe.OpRead, 1000, 128 << 10}} {
		for _, private := range []bool{true, false} {
			t.Run(fmt.Sprint(c, private), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					network := link.NewNetwork()
					a, b := newHost(t, network, 1, rxe.Config{}), newHost(t, network, 2, rxe.Config{})
					if private {
						check(t, a.dev.Close())
						a.start(link.NewLoopback(gidtable.Interface{}, netip.PrefixFrom(addr4(1), 24)), rxe.Config{})
						b = a
					}
					src, dst := bytes.Repeat(a.buf, 32)[:c.bytes], make([]byte, c.bytes)
					from, to := must(a.pd.RegisterMR(src, allAccess)), must(b.pd.RegisterMR(dst, allAccess))
					for range c.qps {
						qa, qb := connect(a, b, c.kind)
						if c.op == rxe.OpRead {
							b.post(qb, rxe.SendWR{Op: c.op, SGL: []rxe.SGE{to.SGE(0, c.bytes)}, Remote: from.Remote(0)})
							continue
						}
						check(t, qb.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{to.SGE(0, c.bytes)}}))
						a.post(qa, rxe.SendWR{Op: c.op, Flags: rxe.SendUnsignaled, SGL: []rxe.SGE{from.SGE(0, c.bytes)}})
					}
					for range c.qps {
						b.expect(0, rxe.StatusSuccess)
					}
					if b.expectDrops("receive_queue_full", 0); !bytes.Equal(src, dst) {
						t.Error("the data differs")
					}
				})
			})
		}
	}
}
