package perf

import (
	"cmp"
	"context"
	"math"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/listen"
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
	network        *link.Network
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
		r.network = network
		r.serve(t, listen.Config{Port: DefaultPort})
		body(t, r)
	})
}

// serve starts a server. stop ends it, and returns what it reported.
func (r *rig) serve(t *testing.T, cfg listen.Config) (stop func() ([]ServerEvent, ServerSummary)) {
	ctx, cancel := context.WithCancel(t.Context())
	var (
		serving sync.WaitGroup
		mu      sync.Mutex
		events  []ServerEvent
		summary ServerSummary
	)
	serving.Go(func() {
		var err error
		if summary, err = Serve(ctx, r.server, cfg, func(e ServerEvent) {
			mu.Lock()
			defer mu.Unlock()
			events = append(events, e)
		}); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(serving.Wait)
	synctest.Wait()
	return func() ([]ServerEvent, ServerSummary) {
		cancel()
		serving.Wait()
		return events, summary
	}
}

func (r *rig) run(t *testing.T, opts Options) (Result, error) {
	opts.Host, opts.Duration = cmp.Or(opts.Host, serverAddr), cmp.Or(opts.Duration, 20*time.Millisecond)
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
		got, err := Run(ctx, r.client, r.client.Devices()[0], Options{Op: Send, Host: serverAddr, Latency: true}, func(p Progress) {
			if p.MsgsPerS > 9000 {
				cancel()
			}
		})
		if check(t, err); math.Abs(got.Seconds-reportInterval.Seconds()) > 0.01 || got.Messages == 0 {
			t.Errorf("%+v", got)
		}
	})
}

func TestRunWithoutAMessageHasVerifiedNothing(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond) // a message takes 17 ms
		defer cancel()
		got, err := Run(ctx, r.client, r.client.Devices()[0], Options{Op: Write, Host: serverAddr, Verify: true}, nil)
		if check(t, err); got.Messages != 0 || got.Verified {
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

func TestServerReportsRunsOfItsDevice(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		opts := Options{Op: Read, Host: netip.AddrPortFrom(serverAddr.Addr(), 9), Size: 64, QPs: 3, Duration: time.Millisecond}
		stop := r.serve(t, listen.Config{Port: 9, Device: r.server.Devices()[0].Name()})
		_, err := r.run(t, opts)
		check(t, err)
		events, summary := stop()
		if len(events) != 3 || summary.Clients != 1 {
			t.Fatalf("%+v, %+v", events, summary)
		}
		for i, kind := range []string{"connected", "disconnected"} {
			if e := events[i+1]; e != (ServerEvent{kind, 9, e.Client, Read, 64, 3, ""}) || !e.Client.IsValid() {
				t.Errorf("got %+v, want %s", e, kind)
			}
		}

		stop = r.serve(t, listen.Config{Port: 9, Device: "another"})
		_, err = r.run(t, opts)
		wantError(t, err, "nothing listens")
		if events, summary = stop(); len(events) != 1 || summary.Clients != 0 {
			t.Errorf("%+v, %+v", events, summary)
		}
	})
}

func TestOnlySilenceEndsARun(t *testing.T) {
	t.Run("a round that outlasts it", func(t *testing.T) {
		withServer(t, func(t *testing.T, r *rig) {
			r.network.SetBandwidth(9e6)
			got, err := r.run(t, Options{Op: Write, Latency: true, QPs: 1, Size: 12 << 20})
			if check(t, err); got.Seconds < silence.Seconds() {
				t.Errorf("the round took only %v s", got.Seconds)
			}
		})
	})
	t.Run("a reader that stalls", func(t *testing.T) {
		withServer(t, func(t *testing.T, r *rig) {
			r.network.SetLatency(5 * time.Millisecond)
			opts := Options{Op: Write, Host: serverAddr, Latency: true, Duration: time.Minute}
			_, err := Run(t.Context(), r.client, r.client.Devices()[0], opts, func(Progress) { time.Sleep(2 * silence) })
			check(t, err)
		})
	})
	t.Run("a server that never echoes", func(t *testing.T) {
		withServer(t, func(t *testing.T, r *rig) {
			listener, err := r.server.Listen(":9", cm.ListenConfig{Conn: cm.ConnConfig{
				PrivateData: encodeAcceptance(rxe.Remote{}),
				Setup: func(c *cm.Conn) error {
					mr, err := c.RegisterMR(make([]byte, 64), rxe.AccessLocalWrite)
					if err != nil {
						return err
					}
					return c.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, 64)}})
				},
			}})
			check(t, err)
			go listener.Accept(t.Context())
			_, err = r.run(t, Options{Op: Send, Host: netip.AddrPortFrom(serverAddr.Addr(), 9), Latency: true})
			wantError(t, err, "has not answered for 10s")
		})
	})
}

func TestMemoryFollowsTheOptions(t *testing.T) {
	most := Options{Op: Write, Host: serverAddr, Size: maxSize, Verify: true}
	if got := most.Memory(); got < 2*maxSize || got > 2*maxSize+1<<20 {
		t.Errorf("two messages and their pattern take %d bytes", got)
	}
	if most.Size = -1; most.Memory() != 0 {
		t.Errorf("a run that is refused takes %d bytes", most.Memory())
	}
}

func TestRefusals(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		_, err := Run(t.Context(), r.client, r.client.Devices()[0], Options{Op: Write, Host: netip.AddrPortFrom(serverAddr.Addr(), 9)}, nil)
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
		_, err := Run(ctx, mgr, mgr.Devices()[0], Options{Op: Write, Host: serverAddr}, nil)
		if want := "interrupted before 192.0.2.2:7175 answered"; err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	})
}
