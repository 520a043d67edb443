package vswitch_test

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// timeout is how long a test waits for what should come at once.
const timeout = time.Minute

var (
	ownAddr    = netip.MustParseAddr("192.0.2.1")
	remoteAddr = netip.MustParseAddr("192.0.2.2")
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > timeout {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// world is a daemon and a remote host on an in-memory network.
type world struct {
	testing.TB
	ctx    context.Context
	wire   *link.Memory
	far    *link.Memory
	daemon *daemon.Daemon
	target daemon.Target
	remote *engine
}

func newWorld(t testing.TB) *world {
	network := link.NewNetwork()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	w := &world{TB: t, ctx: ctx, target: daemon.Target{Socket: "@gorxe/test-" + rand.Text()}}
	w.wire, w.far = network.AddHost("eth0", netip.PrefixFrom(ownAddr, 24)), network.AddHost("far", netip.PrefixFrom(remoteAddr, 24))
	w.daemon = must(daemon.Start(daemon.Config{Links: []link.Link{w.wire}, Socket: w.target.Socket}))
	t.Cleanup(func() { check(t, w.daemon.Close()) })
	w.remote = w.start(w.far, rxe.Config{})
	return w
}

// engine is a device with a manager, a CQ and a region.
type engine struct {
	*cm.Manager
	w    *world
	dev  *rxe.Device
	pd   *rxe.PD
	cq   *rxe.CQ
	conn *net.UnixConn // to the daemon
	port *attach.Port
}

func (w *world) start(l link.Link, cfg rxe.Config) *engine {
	e := &engine{w: w, dev: must(rxe.New(l, cfg))}
	e.Manager, e.pd, e.cq = must(cm.New(cm.Config{}, e.dev)), must(e.dev.AllocPD()), must(e.dev.CreateCQ(1<<16))
	w.Cleanup(e.close)
	return e
}

func (e *engine) close() { check(e.w, errors.Join(e.Close(), e.dev.Close())) }

// attach returns a client of the daemon, whose port the functions may wrap.
func (w *world) attach(wrap ...func(link.Link) link.Link) *engine {
	conn := must(w.target.Dial(w.ctx, attach.Call, nil))
	port := must(attach.Open(w.ctx, conn))
	var l link.Link = port
	for _, f := range wrap {
		l = f(l)
	}
	e := w.start(l, rxe.Config{})
	e.conn, e.port = conn, port
	return e
}

// kill ends a client as the death of its process would.
func (e *engine) kill() { e.conn.Close() }

func (e *engine) addr() netip.Addr {
	if e.port == nil {
		return remoteAddr
	}
	return ownAddr
}

// dial connects to a new listener of the server's, and returns both ends.
func (e *engine) dial(server *engine, port uint16) (own, other *cm.Conn) {
	addr := netip.AddrPortFrom(server.addr(), port).String()
	l := must(server.Listen(addr, cm.ListenConfig{}))
	defer l.Close()
	accepted := make(chan *cm.Conn)
	go func() { accepted <- must(l.Accept(e.w.ctx)) }()
	own = must(e.Dial(e.w.ctx, addr, cm.ConnConfig{}))
	return own, <-accepted
}

func (e *engine) newQP(kind rxe.QPType) *rxe.QP {
	return must(e.pd.CreateQP(rxe.QPConfig{Type: kind, SendCQ: e.cq, RecvCQ: e.cq, SendDepth: 1 << 14}))
}

// pair connects two QPs by hand.
func (e *engine) pair(other *engine, kind rxe.QPType) (own, theirs *rxe.QP) {
	own, theirs = e.newQP(kind), other.newQP(kind)
	a, b := must(own.Endpoint(must(e.dev.FindGID(e.addr())))), must(theirs.Endpoint(must(other.dev.FindGID(other.addr()))))
	check(e.w, errors.Join(own.Connect(e.w.ctx, a, b), theirs.Connect(e.w.ctx, b, a)))
	return own, theirs
}

func (e *engine) register(b []byte) *rxe.MR {
	return must(e.pd.RegisterMR(b, rxe.AccessLocalWrite|rxe.AccessRemote))
}

// next returns the next completion, which must be a success.
func (w *world) next(cq *rxe.CQ) rxe.WC {
	w.Helper()
	wcs := make([]rxe.WC, 1)
	_, err := cq.Wait(w.ctx, wcs)
	check(w, errors.Join(err, wcs[0].Err))
	return wcs[0]
}

func (w *world) counters() rxe.Counters {
	return must(daemon.StatsCall().Ask(w.ctx, w.target, daemon.None{}, nil)).Devices[0].Counters
}

func (w *world) awaitEnd(c *cm.Conn) {
	w.Helper()
	select {
	case <-c.Done():
	case <-w.ctx.Done():
		w.Fatal("the connection goes on")
	}
}

// deaf is the link of a program that is stopped, as far as packets go.
type deaf struct {
	link.Link
	closed chan struct{}
}

func stopped(l link.Link) link.Link { return &deaf{l, make(chan struct{})} }

func (d *deaf) Unwrap() link.Link      { return d.Link }
func (d *deaf) Receive() []link.Packet { return nil }
func (d *deaf) Wait() error            { <-d.closed; return net.ErrClosed }
func (d *deaf) Close() error           { close(d.closed); return d.Link.Close() }

// rawClient attaches without an engine. It returns the control connection, and the
// descriptors of the memory file, the doorbell and the locks.
func (w *world) rawClient() (conn *net.UnixConn, fds []int) {
	conn = must(w.target.Dial(w.ctx, attach.Call, nil))
	rights := make([]byte, unix.CmsgSpace(3*4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), rights)
	check(w, err)
	fds = must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(rights[:n]))[0]))
	w.Cleanup(func() {
		conn.Close()
		for _, fd := range fds {
			unix.Close(fd)
		}
	})
	return conn, fds
}
