package rsocket

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxetest"
)

const port = ":7471"

// world is two hosts in memory.
type world struct {
	*rxetest.Network
	t              rxetest.T
	client, server *rxetest.Host
}

func newWorld(t rxetest.T, n *rxetest.Network) *world {
	return &world{n, t, n.AddHost("client"), n.AddHost("server")}
}

// inBubble runs f in virtual time.
func inBubble(t *testing.T, f func(t *testing.T, w *world), opts ...rxetest.Option) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, rxetest.NewNetwork(t, opts...))
		w.SetLatency(10 * time.Microsecond)
		f(t, w)
	})
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) address() string { return w.server.Addr().String() + port }

func (w *world) listen(cfg Config) net.Listener {
	w.t.Helper()
	l, err := cfg.Listen(w.server.CM(), port)
	w.must(err)
	w.t.Cleanup(func() { l.Close() })
	return l
}

// keep closes a connection when the test ends, and has it close as it would outside a bubble.
func (w *world) keep(c net.Conn, err error) *Conn {
	w.t.Helper()
	w.must(err)
	w.t.Cleanup(func() { c.Close() })
	conn := c.(*Conn)
	conn.inBubble = false
	return conn
}

func (w *world) dial(cfg Config) *Conn {
	w.t.Helper()
	return w.keep(cfg.Dial(w.t.Context(), w.client.CM(), w.address()))
}

func (w *world) pair(cfg Config) (client, server *Conn) {
	w.t.Helper()
	l := w.listen(cfg)
	defer l.Close()
	return w.dial(cfg), w.keep(l.Accept())
}

// fails checks an error of the operation op.
func (w *world) fails(err error, op string, want error) {
	w.t.Helper()
	if e, ok := err.(*net.OpError); !ok || e.Op != op || e.Net != "rsocket" || !errors.Is(err, want) { //nolint:errorlint // callers assert the type
		w.t.Errorf("got %v, want a *net.OpError of %s that is %q", err, op, want)
	}
}

// reads checks that the rest of a stream is want.
func (w *world) reads(r io.Reader, want []byte) {
	w.t.Helper()
	if got, err := io.ReadAll(r); err != nil || !bytes.Equal(got, want) {
		w.t.Errorf("read %d bytes and %v, want the %d that were written", len(got), err, len(want))
	}
}

func noise(size int) []byte {
	b := make([]byte, size)
	rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func second[T any](_ T, err error) error { return err }

// later runs f in a goroutine, and returns once that has finished or is blocked.
func later(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	synctest.Wait()
	return done
}
