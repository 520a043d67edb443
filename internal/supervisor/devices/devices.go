// Package devices finds the devices for a supervised program: a private one, one
// on an interface, or those of a daemon. It is also the daemon's side of that.
package devices

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/remote"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// handoverName is the daemon's call that gives a supervisor a back end.
	handoverName = "exec"
	// ownSocketPrefix starts the name of the control socket of a program's own device.
	ownSocketPrefix = "@gorxe/exec-"
)

// userLimits are what each user's programs may hold in a daemon.
var userLimits = uverbs.Limits{Files: 1 << 10, Objects: 1 << 18, Rings: 1 << 14, RingBytes: 4 << 30, Attachments: 1 << 10}

// Handler returns the handler by which one daemon shares its devices with programs.
func Handler() daemon.Handler {
	var once sync.Once
	var server *uverbs.Server
	return daemon.Handover(handoverName, func(ctx context.Context, env daemon.Env, conn *net.UnixConn) error {
		once.Do(func() { server = uverbs.NewServer(env.Manager) })
		return remote.Serve(ctx, conn, server.ForUser(env.Client.UID, userLimits, env.Device))
	})
}

// Options say which devices to use, and how to treat one that is the program's own.
type Options struct {
	// Interface is empty for a private device. Socket names a daemon.
	Interface, Socket string

	Faults []fault.Rule
	Quirks rxe.Quirks
	Pcap   string
	// Checker and Trace, if set, get the device's events.
	Checker *check.Checker
	Trace   trace.Recorder

	// Handlers and Version are for the control socket of a device of the program's own.
	Handlers []daemon.Handler
	Version  string
	// Logger must be set. At the debug level it learns why packets are dropped.
	Logger *slog.Logger
}

// Set is the devices of one supervisor.
type Set struct {
	// Connect can be called once.
	Connect uverbs.Connector
	// Socket is the devices' control socket, or empty for the default one.
	Socket string

	own       *daemon.Daemon
	stopTrace func()
	shared    *net.UnixConn
}

// Open uses the daemon that the options name or that owns their interface, and
// otherwise makes a device. ctx limits only the wait for a daemon.
func Open(ctx context.Context, o Options) (*Set, error) {
	// The socket of an enclosing gorxe exec leads to no daemon that could be shared.
	if o.Socket != "" && !strings.HasPrefix(o.Socket, ownSocketPrefix) {
		return share(ctx, o)
	}
	o.Socket = ""
	set, err := makeOwn(o)
	// A name that is no interface's may be that of a daemon's device.
	if !errors.Is(err, link.ErrInUse) && !errors.Is(err, link.ErrNoInterface) {
		return set, err
	}
	set, shareErr := share(ctx, o)
	if errors.Is(shareErr, daemon.ErrNoDaemon) || errors.Is(shareErr, daemon.ErrNotOwned) {
		return nil, err
	}
	return set, shareErr
}

func share(ctx context.Context, o Options) (*Set, error) {
	conn, err := daemon.DialHandover(ctx, daemon.Target{Socket: o.Socket, Interface: o.Interface}, handoverName)
	if err != nil {
		return nil, err
	}
	if len(o.Faults) > 0 || o.Quirks != 0 || o.Pcap != "" || o.Checker != nil || o.Trace != nil {
		_ = conn.Close()
		return nil, errors.New("--check, --fault, --pcap, --quirk and --trace need a device of the program's own, " +
			"and this one is a daemon's; use gorxe fault, capture or trace on the daemon")
	}
	o.Logger.Debug("sharing the daemon's devices; gorxe stats says why they drop packets")
	if o.Socket == "" && os.Geteuid() != 0 {
		// The program may get a user namespace, from which it cannot tell who the daemon is.
		// Naming the default socket vouches for the one that was just checked.
		o.Socket = daemon.DefaultSocket
	}
	return &Set{Connect: remote.Connect(conn), Socket: o.Socket, shared: conn}, nil
}

func makeOwn(o Options) (*Set, error) {
	tracer := new(trace.Tracer)
	cfg := daemon.Config{
		Device: rxe.Config{Quirks: o.Quirks, Tracer: tracer}, Socket: ownSocketPrefix + rand.Text()[:12],
		Pcap: o.Pcap, Handlers: o.Handlers, Version: o.Version, Logger: o.Logger,
	}
	if o.Interface == "" {
		cfg.Links = []link.Link{privateLink()}
	} else {
		cfg.Interfaces = []string{o.Interface}
	}
	d, err := daemon.Start(cfg)
	if err != nil {
		return nil, err
	}
	server := uverbs.NewServer(d.Manager())
	if o.Checker != nil {
		tracer.Attach(server.NameCallers(o.Checker))
	}
	stopTrace := func() {}
	if o.Trace != nil {
		stopTrace = tracer.Attach(server.NameCallers(o.Trace))
	}
	if o.Logger.Enabled(context.Background(), slog.LevelDebug) {
		tracer.Attach(&dropReporter{log: o.Logger, counts: map[string]int{}})
	}
	for _, rule := range o.Faults {
		if _, err := daemon.FaultAddCall().On(context.Background(), d, "", rule, nil); err != nil {
			return nil, errors.Join(err, d.Close())
		}
	}
	return &Set{Connect: server.Connect, Socket: cfg.Socket, own: d, stopTrace: stopTrace}, nil
}

// Close releases a device of the program's own, or hangs up on the daemon. It may be
// called twice.
func (s *Set) Close() error {
	if s.own == nil {
		_ = s.shared.Close() // a back end has closed it already, if there was one
		return nil
	}
	s.stopTrace() // the rest is not the program's doing
	return s.own.Close()
}

// dropReporter explains the first drops of each kind, and then ever fewer.
type dropReporter struct {
	log *slog.Logger

	mu     sync.Mutex
	counts map[string]int
}

func (r *dropReporter) Record(e trace.Event) {
	if e.Name != trace.PacketDrop {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[e.Status]++
	if n := r.counts[e.Status]; n&(n-1) == 0 {
		r.log.Debug(fmt.Sprintf("dropped a packet from %v to %v, QP %d: %s (%s)", e.Src.Addr(), e.Dst.Addr(), e.QPN, e.Detail, e.Status))
	}
}
