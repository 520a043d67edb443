package ping

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/listen"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

const serverAddr = "10.0.0.2:7174"

// world is a client's host and a server's.
type world struct {
	rxetest.T
	client, server *rxetest.Host
	events         chan ServerEvent
}

func newWorld(t rxetest.T, net *rxetest.Network) *world {
	return &world{t, net.AddHost("client"), net.AddHost("server"), make(chan ServerEvent, 4*maxClients)}
}

func inWorld(t *testing.T, f func(w *world)) {
	synctest.Test(t, func(t *testing.T) { f(newWorld(t, rxetest.NewNetwork(t))) })
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) serve() { w.serveWith(listen.Config{Port: DefaultPort}) }

func (w *world) serveWith(cfg listen.Config) {
	w.server.Go(func(ctx context.Context) {
		if _, err := Serve(ctx, w.server.CM(), cfg, func(e ServerEvent) { w.events <- e }); err != nil {
			w.Error(err)
		}
	})
	synctest.Wait()
}

// impersonate has f serve one connection in place of the real server.
func (w *world) impersonate(f func(*session)) {
	listener, err := w.server.CM().Listen(serverAddr, cm.ListenConfig{Conn: connConfig()})
	w.must(err)
	w.server.Go(func(ctx context.Context) {
		defer listener.Close()
		if conn, err := listener.Accept(ctx); err == nil {
			defer conn.Close()
			s := &session{channel: newChannel(conn)}
			defer s.dropData()
			f(s)
			<-ctx.Done()
		}
	})
}

func (w *world) ping(ctx context.Context, count, size int) (Summary, error) {
	return w.pingWithin(ctx, 5*time.Second, count, size)
}

func (w *world) pingWithin(ctx context.Context, timeout time.Duration, count, size int) (Summary, error) {
	o := Options{Host: netip.MustParseAddrPort(serverAddr), Count: count, Size: size, Interval: time.Second, Timeout: timeout}
	return Run(ctx, w.client.CM(), w.client.Device(), o, func(Event) {})
}

func (w *world) dial() channel {
	conn, err := w.client.CM().Dial(w.Context(), serverAddr, connConfig())
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	synctest.Wait()
	return newChannel(conn)
}

// nextEnd waits until the server is done with a client.
func (w *world) nextEnd() ServerEvent {
	for {
		if e := <-w.events; e.Type == "disconnected" {
			return e
		}
	}
}

func wantError(t rxetest.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestSizesUnderLoss(t *testing.T) {
	inWorld(t, func(w *world) {
		w.serve()
		w.client.AddFault("drop op=send,write,read,ack rate=2% seed=1")
		for _, size := range []int{1, 64, 1025, 60000, maxSize} {
			// Timeouts in a row double, and which packets are lost depends on the scheduler.
			if s, err := w.pingWithin(w.Context(), time.Hour, 20, size); err != nil || s.Sent != 20 || s.Verified != 20 {
				w.Errorf("size %d: %+v, %v", size, s, err)
			}
			if e := w.nextEnd(); e.Pings != 20 || e.Error != "" {
				w.Errorf("size %d: the server saw %+v", size, e)
			}
		}
	})
}

func TestEveryFault(t *testing.T) {
	rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
		w := newWorld(t, net)
		w.serve()
		if s, err := w.pingWithin(t.Context(), time.Minute, 1, 64); (err != nil || s.Verified != 1) && !net.Disrupted() {
			t.Errorf("%+v, %v", s, err)
		}
	})
}

func TestServerKeepsToItsDevice(t *testing.T) {
	for _, own := range []bool{true, false} {
		inWorld(t, func(w *world) {
			cfg := listen.Config{Port: DefaultPort, Device: "another"}
			if own {
				cfg.Device = w.server.Device().Name()
			}
			w.serveWith(cfg)
			if _, err := w.ping(w.Context(), 1, 64); own {
				w.must(err)
			} else {
				wantError(w.T, err, "nothing listens")
			}
		})
	}
}

func TestSilentHost(t *testing.T) {
	inWorld(t, func(w *world) {
		w.client.AddFault("drop")
		start := time.Now()
		_, err := w.ping(w.Context(), 1, 64)
		wantError(w.T, err, "UDP port 4791")
		if took := time.Since(start); took != 5*time.Second {
			w.Errorf("gave up after %v", took)
		}
	})
}

func TestInterruptKeepsSummary(t *testing.T) {
	inWorld(t, func(w *world) {
		w.serve()
		ctx, cancel := context.WithCancel(w.Context())
		time.AfterFunc(2500*time.Millisecond, cancel)
		if s, err := w.ping(ctx, 0, 64); err != nil || s.Sent != 3 || s.Verified != 3 {
			w.Errorf("%+v, %v", s, err)
		}
		if e := w.nextEnd(); e.Error != "" {
			w.Errorf("the server saw %+v", e)
		}
	})
}

func TestClientCatchesBadServers(t *testing.T) {
	for want, serve := range map[string]func(context.Context, *session){
		"no reply from 10.0.0.2:7174 in 5s": func(context.Context, *session) {},
		"disconnected":                      func(ctx context.Context, s *session) { s.receive(ctx); s.conn.Close() },
		"byte 99 of 100": func(ctx context.Context, s *session) {
			source, _ := s.receive(ctx)
			s.reserve(source.size)
			s.move(ctx, rxe.OpRead, rxe.WCRead, source)
			sink, _ := s.receive(ctx)
			sink.size--
			s.move(ctx, rxe.OpWrite, rxe.WCWrite, sink)
		},
	} {
		inWorld(t, func(w *world) {
			w.impersonate(func(s *session) { serve(w.Context(), s) })
			s, err := w.ping(w.Context(), 1, 100)
			wantError(w.T, err, want)
			if s.Sent != 1 || s.Verified != 0 {
				w.Errorf("%+v", s)
			}
		})
	}
}

func TestServerSurvivesBadClients(t *testing.T) {
	inWorld(t, func(w *world) {
		w.serve()
		for want, message := range map[string][]byte{
			"offered 4294967295 bytes": advert{size: 1<<32 - 1}.marshal(),
			"offered 0 bytes":          advert{}.marshal(),
			"remote access":            advert{size: 8}.marshal(),
			"has 2 bytes":              []byte("hi"),
			"length":                   make([]byte, 100),
		} {
			w.must(w.dial().conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: message}))
			wantError(w.T, errors.New(w.nextEnd().Error), want)
		}
		_, err := w.ping(w.Context(), 1, 64)
		w.must(err)
	})
}

func TestQuietClients(t *testing.T) {
	inWorld(t, func(w *world) {
		w.serve()
		c := w.dial()
		time.Sleep(5 * time.Minute)
		w.must(c.conn.Err())
		w.client.AddFault("drop")
		wantError(w.T, errors.New(w.nextEnd().Error), "has been silent for 30s")
	})
}

func TestFullServerMakesRoom(t *testing.T) {
	inWorld(t, func(w *world) {
		w.serve()
		first, second := w.dial(), w.dial()
		for range maxClients - 2 {
			w.dial()
		}
		_, err := w.ping(w.Context(), 1, 64)
		w.must(err)
		synctest.Wait()
		if !errors.Is(first.conn.Err(), cm.ErrDisconnected) || second.conn.Err() != nil {
			w.Errorf("the quietest client has %v, and the next %v", first.conn.Err(), second.conn.Err())
		}
	})
}

// The message is the first that rping sends in roce/testdata/rping-ipv4.pcap.
func TestAdvertAsRping(t *testing.T) {
	want := advert{rxe.Remote{Addr: 0x5645c5ec05f0, RKey: 0x5c3}, 64}
	if got := hex.EncodeToString(want.marshal()); got != "00005645c5ec05f0000005c300000040" {
		t.Errorf("got %s", got)
	}
}

func TestDataIsOneString(t *testing.T) {
	for _, size := range []int{1, 5, 64, maxSize} {
		b := make([]byte, size)
		if fill(b, 7); bytes.IndexByte(b, 0) != size-1 {
			t.Errorf("size %d: the first NUL is at %d", size, bytes.IndexByte(b, 0))
		}
	}
}

func FuzzAdvert(f *testing.F) {
	f.Add(advert{size: 64}.marshal())
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := parseAdvert(b); err == nil && !bytes.Equal(a.marshal(), b) {
			t.Errorf("%x became %x", b, a.marshal())
		}
	})
}
