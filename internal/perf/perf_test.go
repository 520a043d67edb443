package perf

import (
	"context"
	"math"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

const oneWay = 50 * time.Microsecond

var serverAddr = netip.MustParseAddrPort("192.0.2.2:7175")

// tamperer changes the payload of what it sends, and keeps the ICRC good.
type tamperer struct {
	link.Link
	on bool
}

func (l *tamperer) Send(packets []link.Packet) (int, error) {
	for _, p := range packets {
		if op := roce.Opcode(p.Data[0]); l.on && op.Service() == roce.ServiceRC && op != roce.Ack {
			p.Data[len(p.Data)-roce.ICRCLen-1] = 0x55
			roce.Seal(&p.Header, p.Data)
		}
	}
	return l.Link.Send(packets)
}

type rig struct {
	client, server *cm.Manager
	faults         *fault.Link // the client's
	tamper         *tamperer   // the server's
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func manager(t *testing.T, l link.Link) *cm.Manager {
	t.Helper()
	dev, err := rxe.New(l, rxe.Config{})
	check(t, err)
	t.Cleanup(func() { check(t, dev.Close()) })
	mgr, err := cm.New(cm.Config{}, dev)
	check(t, err)
	t.Cleanup(func() { check(t, mgr.Close()) })
	return mgr
}

// withServer runs body in virtual time on a network of 1 Gbit/s.
func withServer(t *testing.T, body func(t *testing.T, r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		network := link.NewNetwork()
		network.SetLatency(oneWay)
		network.SetBandwidth(1e9)
		r := &rig{
			faults: fault.Wrap(network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))),
			tamper: &tamperer{Link: network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24"))},
		}
		r.client, r.server = manager(t, r.faults), manager(t, r.tamper)
		listener, err := r.server.Listen(serverAddr.String(), cm.ListenConfig{})
		check(t, err)
		served := make(chan error)
		go func() { served <- Serve(t.Context(), listener, nil) }()
		t.Cleanup(func() { check(t, <-served) })
		body(t, r)
	})
}

func (r *rig) run(t *testing.T, opts Options) (Result, error) {
	if opts.Peer = serverAddr; opts.Duration == 0 {
		opts.Duration = 20 * time.Millisecond
	}
	return Run(t.Context(), r.client, r.client.Devices()[0], opts, nil)
}

func (r *rig) inject(t *testing.T, text string) {
	t.Helper()
	rule, err := fault.Parse(text)
	check(t, err)
	_, err = r.faults.Add(rule)
	check(t, err)
}

func (r *rig) expectServerIdle(t *testing.T) {
	t.Helper()
	if qps := r.server.Devices()[0].QPs(); len(qps) != 1 {
		t.Errorf("the server has %d QPs, want only QP1", len(qps))
	}
}

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("error is %v, want %q", err, words)
	}
}

func TestRateIsTheLinks(t *testing.T) {
	for _, op := range []Op{Write, Read, Send} {
		withServer(t, func(t *testing.T, r *rig) {
			got, err := r.run(t, Options{Op: op, QPs: 3})
			check(t, err)
			// Headers take about 6% of each packet.
			if got.GbitPerS < 0.88 || got.GbitPerS > 0.96 || got.QPMinMessages == 0 || got.PathMTU != 1024 || got.RTTP50us != 0 {
				t.Errorf("%+v", got)
			}
			time.Sleep(time.Second)
			r.expectServerIdle(t)
		})
	}
}

func TestLatencyIsTheRoundTrip(t *testing.T) {
	for _, op := range Ops {
		withServer(t, func(t *testing.T, r *rig) {
			got, err := r.run(t, Options{Op: op, Latency: true})
			if check(t, err); got.RTTP50us < 100 || got.RTTP99us > 105 {
				t.Errorf("%+v", got)
			}
		})
	}
}

func TestVerify(t *testing.T) {
	for _, op := range Ops {
		t.Run(string(op), func(t *testing.T) {
			opts := Options{Op: op, Verify: true, QPs: 2, Size: map[bool]int{false: 5000}[op == Atomic], Duration: 100 * time.Millisecond}
			withServer(t, func(t *testing.T, r *rig) {
				r.inject(t, "drop dir=out op=write,read,send,atomic rate=3% seed=1")
				got, err := r.run(t, opts)
				if check(t, err); !got.Verified || got.Messages < 20 {
					t.Errorf("%+v", got)
				}
			})
			withServer(t, func(t *testing.T, r *rig) {
				r.tamper.on = true
				_, err := r.run(t, opts)
				wantError(t, err, "verification failed")
			})
		})
	}
}

func TestInterruptedRunHasAResult(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		got, err := Run(ctx, r.client, r.client.Devices()[0], Options{Op: Send, Peer: serverAddr, Latency: true}, func(p Progress) {
			if p.MsgsPerS > 9000 {
				cancel()
			}
		})
		if check(t, err); math.Abs(got.Seconds-reportInterval.Seconds()) > 0.01 || got.Messages == 0 {
			t.Errorf("%+v", got)
		}
	})
}

func TestServerOutlivesAClientThatVanishes(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		r.inject(t, "carrier-loss after=10ms")
		_, err := r.run(t, Options{Op: Send, Size: 4096, Duration: time.Hour})
		wantError(t, err, "has no carrier")
		time.Sleep(3 * keepAlive)
		r.expectServerIdle(t)
	})
}

func TestRefusals(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		_, err := Run(t.Context(), r.client, r.client.Devices()[0], Options{Op: Write, Peer: netip.AddrPortFrom(serverAddr.Addr(), 9)}, nil)
		wantError(t, err, "gorxe perf --listen")
		_, err = r.client.Dial(t.Context(), serverAddr.String(), cm.ConnConfig{})
		wantError(t, explain(err), "this port serves gorxe perf")
		_, err = r.client.Dial(t.Context(), serverAddr.String(), cm.ConnConfig{PrivateData: request{Op: Send, Size: 1 << 30, QPs: 1}.encode()})
		wantError(t, explain(err), "the size is 1073741824")
	})
	for words, opts := range map[string]Options{
		"choose write":   {Op: "flush"},
		"always 8 bytes": {Op: Atomic, Size: 64},
		"QPs is -1":      {Op: Read, QPs: -1},
		"fewer or small": {Op: Read, QPs: 1000, Verify: true},
		"positive":       {Op: Read, Duration: -1},
	} {
		wantError(t, opts.Complete(), words)
	}
}

func TestQuantiles(t *testing.T) {
	var h histogram
	for i := range 1000 {
		h.add(time.Duration(i+1) * time.Microsecond)
	}
	for q, want := range map[float64]float64{0.5: 500, 0.99: 990, 1: 1000} {
		if got := h.quantile(q).Seconds() * 1e6; got > want || got < 0.99*want {
			t.Errorf("quantile %v is %v µs, want %v", q, got, want)
		}
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(request{Session: 1, Op: Atomic, Size: 8, QPs: 3, RoundTrips: true}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := parseRequest(b)
		if err != nil {
			return
		}
		if again, err := parseRequest(r.encode()); again != r || err != nil || r.memory() < 1 || r.memory() > maxMemory {
			t.Errorf("%+v became %+v (%v), and needs %d bytes", r, again, err, r.memory())
		}
	})
}

func TestInterruptDoesNotBlameThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mgr := manager(t, link.NewNetwork().AddHost("a", netip.MustParsePrefix("192.0.2.1/24")))
		ctx, interrupt := context.WithCancel(t.Context())
		interrupt()
		_, err := Run(ctx, mgr, mgr.Devices()[0], Options{Op: Write, Peer: serverAddr}, nil)
		if want := "interrupted before 192.0.2.2:7175 answered"; err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	})
}
