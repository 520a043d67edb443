package rsocket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxetest"
)

func TestNetConn(t *testing.T) {
	for _, buffer := range []int{0, 4099} {
		t.Run(fmt.Sprint(buffer), func(t *testing.T) {
			w := newWorld(t, rxetest.NewNetwork(t))
			cfg := Config{Buffer: buffer}
			l := w.listen(cfg)
			nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
				if a, err = cfg.Dial(t.Context(), w.client.CM(), w.address()); err == nil {
					b, err = l.Accept()
				}
				return a, b, func() { a.Close(); b.Close() }, err
			})
		})
	}
}

// chop calls f with pieces of b that have random sizes of every magnitude.
func chop(r *rand.Rand, b []byte, f func([]byte) (int, error)) error {
	for len(b) > 0 {
		n, err := f(b[:min(len(b), 1+r.IntN(1<<r.IntN(18)))])
		if b = b[n:]; err != nil {
			return err
		}
	}
	return nil
}

func TestStreamsInBothDirections(t *testing.T) {
	for i, c := range []struct {
		buffer, size int
		fault        string
		opt          rxetest.Option
	}{
		{buffer: 0, size: 4 << 20},
		{buffer: minBuffer, size: 100_000},
		{buffer: 7777, size: 300_000, fault: "drop rate=5% seed=1 op=write,ack,nak"},
		{buffer: 0, size: 2 << 20, fault: "drop rate=1% seed=2"},
		{buffer: 70_001, size: 1 << 20, fault: "duplicate rate=10% seed=3"},
		{buffer: 0, size: 1 << 20, opt: rxetest.StrictDevices()},
		{buffer: minBuffer, size: 150_000, opt: rxetest.StrictDevices()},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			inBubble(t, func(t *testing.T, w *world) {
				if c.fault != "" {
					w.AddFault(c.fault)
				}
				client, server := w.pair(Config{Buffer: c.buffer})
				data := noise(c.size)
				var all sync.WaitGroup
				for j, conn := range []*Conn{client, server} {
					all.Go(func() {
						if err := errors.Join(chop(rand.New(rand.NewPCG(1, uint64(j))), data, conn.Write), conn.CloseWrite()); err != nil {
							t.Error(err)
						}
					})
					all.Go(func() {
						got := make([]byte, len(data))
						if err := chop(rand.New(rand.NewPCG(2, uint64(j))), got, conn.Read); err != nil || !bytes.Equal(got, data) {
							t.Errorf("the data differs: %v", err)
						}
						w.reads(conn, nil)
					})
				}
				all.Wait()
				w.must(errors.Join(client.Close(), server.Close()))
			}, c.opt)
		})
	}
}

// The count of messages wraps around, and credit has to come without an offer.
func TestCreditRunsOut(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, server := w.pair(Config{})
		const sent, left = 1<<16 - 60, 50
		client.writer.messages, server.reader.granted = sent, sent+left-credits
		client.update(func(s *state) { s.credit = sent + left })
		server.update(func(s *state) { s.messages = sent })
		data := noise(200)
		done := later(func() error {
			for i := range data {
				if _, err := client.Write(data[i : i+1]); err != nil {
					return err
				}
			}
			return client.Close()
		})
		if time.Sleep(time.Second); server.snapshot().received != left {
			t.Errorf("%d messages came on a credit of %d", server.snapshot().received, left)
		}
		w.reads(server, data)
		w.must(<-done)
	})
}

// held returns the bytes of a connection's buffers.
func held(c *Conn) (total int) {
	for _, mr := range c.conn.MRs()[1:] {
		total += mr.Len()
	}
	return total
}

func TestMemoryFollowsTraffic(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		const buffer = 1 << 20
		client, server := w.pair(Config{Buffer: buffer})
		transfer := func(size int) {
			done := later(func() error { return second(client.Write(make([]byte, size))) })
			w.must(errors.Join(second(io.CopyN(io.Discard, server, int64(size))), <-done))
		}
		if transfer(100); held(client) != firstSegment || held(server) != firstSegment {
			t.Errorf("after a short message the ends hold %d and %d bytes", held(client), held(server))
		}
		for range 100 {
			time.Sleep(time.Second)
			transfer(10_000)
		}
		if held(client) > 2*firstSegment || held(server) != segments*firstSegment {
			t.Errorf("after a trickle the ends hold %d and %d bytes", held(client), held(server))
		}
		if transfer(4 * buffer); held(client) != firstSegment+buffer || held(server) != buffer {
			t.Errorf("after a bulk transfer the ends hold %d and %d bytes", held(client), held(server))
		}
	})
}

func TestBackPressureAndWriteDeadline(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, server := w.pair(Config{})
		data, start := noise(1<<20), time.Now()
		client.SetWriteDeadline(start.Add(time.Hour))
		n, err := client.Write(data)
		if w.fails(err, "write", os.ErrDeadlineExceeded); n != firstSegment || time.Since(start) != time.Hour {
			t.Fatalf("wrote %d bytes in %v", n, time.Since(start))
		}
		client.SetWriteDeadline(time.Time{})
		done := later(func() error { return errors.Join(second(client.Write(data[n:])), client.Close()) })
		w.reads(server, data)
		w.must(<-done)
	})
}

func TestDeadlineReachesEveryReader(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, _ := w.pair(Config{})
		read := func() error { return second(client.Read(make([]byte, 1))) }
		client.SetReadDeadline(time.Now().Add(time.Second))
		a, b, start := later(read), later(read), time.Now()
		client.SetReadDeadline(start.Add(time.Minute))
		w.fails(<-a, "read", os.ErrDeadlineExceeded)
		if w.fails(<-b, "read", os.ErrDeadlineExceeded); time.Since(start) != time.Minute {
			t.Errorf("they returned after %v", time.Since(start))
		}
	})
}

func TestConcurrentWritesStayWhole(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, server := w.pair(Config{Buffer: minBuffer})
		const writers, size = 8, 3000
		for i := range writers {
			go client.Write(bytes.Repeat([]byte{byte(i)}, size))
		}
		for range writers {
			got := make([]byte, size)
			if w.must(second(io.ReadFull(server, got))); bytes.Count(got, got[:1]) != size {
				t.Fatal("two Writes were mixed")
			}
		}
	})
}

func TestHalfClose(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, server := w.pair(Config{})
		data := noise(300_000)
		blocked := later(func() error { return second(client.Write(data)) })
		w.must(errors.Join(client.CloseWrite(), client.CloseWrite()))
		w.fails(<-blocked, "write", syscall.EPIPE)
		w.reads(server, data[:firstSegment])
		done := later(func() error { return errors.Join(second(server.Write(data)), server.Close()) })
		w.reads(client, data)
		w.must(<-done)
	})
}

func TestKeepAliveOption(t *testing.T) {
	for keepAlive, want := range map[time.Duration]error{time.Second: syscall.ETIMEDOUT, -1: os.ErrDeadlineExceeded} {
		inBubble(t, func(_ *testing.T, w *world) {
			client, server := w.pair(Config{KeepAlive: keepAlive})
			time.Sleep(time.Minute)
			w.must(errors.Join(second(client.Write([]byte("x"))), second(server.Read(make([]byte, 1)))))
			time.Sleep(time.Millisecond)
			w.Partition(w.server)
			wait := 3 * keepAlive
			if keepAlive < 0 {
				wait = time.Hour
			}
			for _, c := range []*Conn{client, server} {
				c.SetDeadline(time.Now().Add(wait))
				w.fails(second(c.Read(make([]byte, 1))), "read", want)
			}
		})
	}
}

func TestFailures(t *testing.T) {
	for name, c := range map[string]struct {
		cause   func(w *world, client, server *Conn)
		want    error
		within  time.Duration
		explain string
	}{
		"the peer exits": {func(_ *world, _, server *Conn) { server.conn.Close() }, syscall.ECONNRESET, time.Second, "without closing"},
		"the peer crashes under a Write": {func(w *world, c, _ *Conn) {
			w.server.Crash()
			c.Write([]byte("x"))
		}, syscall.ETIMEDOUT, 5 * time.Second, "no reply from 10.0.0.2"},
		"the peer crashes in silence": {func(w *world, _, _ *Conn) { w.server.Crash() }, syscall.ETIMEDOUT, 31 * time.Second, "keep-alive"},
		"the device goes":             {func(w *world, _, _ *Conn) { w.client.RemoveDevice() }, syscall.ECONNABORTED, time.Second, "no device"},
		"the manager closes":          {func(w *world, _, _ *Conn) { w.client.Crash() }, net.ErrClosed, time.Second, "closed"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, w *world) {
				client, server := w.pair(Config{})
				w.must(second(server.Write([]byte("last words"))))
				time.Sleep(time.Millisecond)
				start := time.Now()
				c.cause(w, client, server)
				got, err := io.ReadAll(client)
				w.fails(err, "read", c.want)
				if string(got) != "last words" || time.Since(start) > c.within || !strings.Contains(err.Error(), c.explain) {
					t.Errorf("after %v: %q and %v", time.Since(start), got, err)
				}
				if timeout := err.(net.Error).Timeout(); timeout != errors.Is(c.want, syscall.ETIMEDOUT) { //nolint:errorlint // callers assert the type
					t.Errorf("Timeout reports %v", timeout)
				}
				w.fails(second(client.Write(got)), "write", c.want)
				client.Close()
				server.Close()
			})
		})
	}
}

func TestAddresses(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		l, err := Listen(w.server.CM(), ":0")
		w.must(err)
		defer l.Close()
		for _, host := range []string{"10.0.0.2", "[fd00::2]", "server"} {
			name := fmt.Sprintf("%s:%d", host, l.Addr().(*net.TCPAddr).Port)
			address := strings.Replace(name, "server", "10.0.0.2", 1)
			client, server := w.keep(Dial(t.Context(), w.client.CM(), name)), w.keep(l.Accept())
			if got := fmt.Sprintln(client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()); got != fmt.Sprintln(address, address, client.LocalAddr()) {
				t.Errorf("dialled %s from %v, and the addresses are %s", address, client.LocalAddr(), got)
			}
		}
	})
}

// addresses is a resolver for which every name has them.
type addresses []netip.Addr

func (a addresses) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) { return a, nil }

func TestDialTriesANamesNextAddress(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		l, err := Listen(w.server.CM(), "[fd00::2]"+port)
		w.must(err)
		defer l.Close()
		from := w.AddHost("other", rxetest.CMConfig(func(cfg *cm.Config) { cfg.Resolver = addresses{w.server.Addr(), w.server.Addr6()} }))
		client, server := w.keep(Dial(t.Context(), from.CM(), "server"+port)), w.keep(l.Accept())
		w.must(errors.Join(second(server.Write([]byte("hello"))), server.Close()))
		w.reads(client, []byte("hello"))
	})
}

func TestDialFailures(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		dial := func(cfg Config) error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			c, err := cfg.Dial(ctx, w.client.CM(), w.address())
			if c != nil {
				t.Error("there is a connection")
			}
			return err
		}
		w.fails(dial(Config{Buffer: minBuffer - 1}), "dial", cm.ErrInvalid)
		w.fails(dial(Config{Buffer: maxBuffer + 1}), "dial", cm.ErrInvalid)

		w.fails(dial(Config{}), "dial", syscall.ECONNREFUSED)

		other, err := w.server.CM().Listen(port, cm.ListenConfig{})
		w.must(err)
		defer other.Close()
		w.server.Go(func(ctx context.Context) {
			if c, err := other.Accept(ctx); err == nil {
				<-c.Done()
				c.Close()
			}
		})
		w.fails(dial(Config{}), "dial", syscall.EPROTO)

		w.Partition(w.server)
		err = dial(Config{})
		if w.fails(err, "dial", context.DeadlineExceeded); !os.IsTimeout(err) || !strings.HasPrefix(err.Error(), "dial rsocket 10.0.0.2:7471: ") {
			t.Errorf("%v is no timeout, or lacks the address", err)
		}
	})
}
