// Package daemon runs RDMA devices as a service, and is also its client.
//
// A [Daemon] owns a [host.Host] on some interfaces. Its control socket serves
// [Call] values, each of which is defined once for both ends.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// closeGrace is how long Close waits for clients and responders to finish.
const closeGrace = time.Second

var errStopping = errors.New("the daemon is stopping")

// Config configures a [Daemon]. It needs an interface or a link; the rest is optional.
type Config struct {
	// Interfaces become rxe0, rxe1 and so on. One that is deleted is opened
	// again when its name comes back.
	Interfaces []string
	// Share lets Interfaces be another daemon's, as [attach.Find] decides with SharedSocket.
	// Such a device keeps that daemon's name for it, and takes no clients.
	Share        bool
	SharedSocket string
	// Open, if set, opens Interfaces that are not of this network namespace, and Within runs
	// a function in theirs.
	Open   func(iface string) (link.Link, error)
	Within func(func() error) error
	// Tap and Intercept are those of [host.Config].
	Tap       link.Tap
	Intercept func(*fault.Link) link.Link
	// Links become further devices. The daemon owns them, even if Start fails.
	Links []link.Link
	// Device is the pattern for every device, which gets its own Name and the
	// daemon's Logger. They all share one Tracer.
	Device rxe.Config

	// Socket is where to serve the control socket, if anywhere: a path, or
	// [ctlsock.Default] or another abstract name.
	Socket string
	// Group, a name or a number, lets that group's members use the socket.
	Group string
	// Follow, if set, may return what takes all the events of a program that attaches, each
	// after the number that were lost before it.
	Follow func(attach.Owner) func(e trace.Event, lost uint64)
	// Handlers are served besides this package's own calls.
	Handlers []Handler

	Responders []Responder
	// Pcap is a file to write every packet to.
	Pcap string
	// KeepPcap renames an earlier capture of that name, with ".old" added.
	KeepPcap bool
	// DeferPcap leaves the file as it is until [Daemon.BeginPcap].
	DeferPcap bool
	Recording Recording
	// Metrics is a TCP address on which to serve /metrics.
	Metrics string
	// Version is shown by [StatusCall].
	Version string
	// Logger is silent by default. The daemon limits the rate of each message.
	Logger *slog.Logger
	// LogCalls logs each request on the control socket, at the debug level.
	LogCalls bool
}

// Daemon is a running service. Its methods may be called concurrently.
type Daemon struct {
	cfg          Config
	log          *slog.Logger
	logged       *logQueue
	started      time.Time
	host         *host.Host
	slots        []*slot
	users        vswitch.Users
	clientTraces traceReaders
	metrics      string // the address that is listened on

	ctx     context.Context // ends with Close
	stop    context.CancelCauseFunc
	workers sync.WaitGroup
	pcap    *pcapFile
	closing sync.Once
}

// Start opens the devices and starts the services. The control socket answers
// only once everything else is ready.
func Start(cfg Config) (*Daemon, error) { return StartContext(context.Background(), cfg) }

// StartContext is Start, where ctx limits the wait for another daemon.
func StartContext(ctx context.Context, cfg Config) (*Daemon, error) {
	queue := queueRecords(cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)).Handler())
	d := &Daemon{cfg: cfg, started: time.Now(), log: slog.New(limitRate(queue)), logged: queue.logQueue}
	d.cfg.Device.Logger = d.log
	d.cfg.Device.Link.Logger = d.log
	d.cfg.Device.Tracer = cmp.Or(cfg.Device.Tracer, new(trace.Tracer))
	d.ctx, d.stop = context.WithCancelCause(context.Background())
	err := d.start(ctx)
	if queue.start(err != nil); err != nil {
		_ = d.Close() // The first error is the one that matters.
		return nil, err
	}
	return d, nil
}

func (d *Daemon) start(ctx context.Context) (err error) {
	if err := d.openDevices(ctx); err != nil {
		return err
	}
	var ctl *control
	if d.cfg.Socket != "" && !d.OnlyShares() {
		if ctl, err = d.listenControl(); err != nil {
			return err
		}
	}
	if d.cfg.Metrics != "" {
		if err := d.serveMetrics(); err != nil {
			return err
		}
	}
	if d.cfg.Pcap != "" {
		if d.pcap, err = d.preparePcap(); err != nil {
			return err
		}
	}
	for _, r := range d.cfg.Responders {
		if err := d.startResponder(r); err != nil {
			return err
		}
	}
	// Only a daemon that is sure to run may overwrite a file.
	if !d.cfg.DeferPcap {
		if err := d.BeginPcap(); err != nil {
			return err
		}
	}
	if ctl != nil {
		ctl.serve()
	}
	return nil
}

func (d *Daemon) openDevices(ctx context.Context) (err error) {
	if len(d.cfg.Interfaces)+len(d.cfg.Links) == 0 {
		return errors.New("a daemon needs an interface")
	}
	if d.host, err = host.New(host.Config{Device: d.cfg.Device, Users: &d.users, Tap: d.cfg.Tap, Intercept: d.cfg.Intercept}); err != nil {
		return err
	}
	for i, name := range d.cfg.Interfaces {
		if slices.Contains(d.cfg.Interfaces[:i], name) {
			return fmt.Errorf("%s is named twice; name each interface once", name)
		}
		l, err := d.open(ctx, name)
		if err != nil {
			return err
		}
		if err := d.addSlot(name, l); err != nil {
			return err
		}
	}
	for _, l := range d.cfg.Links {
		if err := d.addSlot("", l); err != nil {
			return err
		}
	}
	return nil
}

func (d *Daemon) open(ctx context.Context, iface string) (link.Link, error) {
	if d.cfg.Share {
		return attach.Find(ctx, iface, d.cfg.SharedSocket, d.cfg.Device.Link)
	}
	return d.openOwn(iface)
}

func (d *Daemon) openOwn(iface string) (link.Link, error) {
	if d.cfg.Open != nil {
		return d.cfg.Open(iface)
	}
	return link.Open(iface, d.cfg.Device.Link)
}

// OnlyShares reports whether every device is another daemon's. There is then no control socket.
func (d *Daemon) OnlyShares() bool {
	return !slices.ContainsFunc(d.slots, func(s *slot) bool { return !s.shared })
}

// Manager returns the connection manager, which knows the present devices.
func (d *Daemon) Manager() *cm.Manager { return d.host.CM }

// Crash cuts the daemon off from its links, as [host.Host.Crash] does. Close must follow.
func (d *Daemon) Crash() { d.host.Crash() }

// Logger returns the daemon's log, which never waits for its reader.
func (d *Daemon) Logger() *slog.Logger { return d.log }

// Close disconnects every peer and client, and releases the interfaces and the
// socket. It waits about a second at most for each of the clients, the peers and
// the capture file, and may be called twice.
func (d *Daemon) Close() error { return d.CloseCause(errStopping) }

// CloseCause is Close, with the error that the calls in progress get.
func (d *Daemon) CloseCause(cause error) (err error) {
	d.closing.Do(func() {
		defer d.logged.close()
		d.stop(cause)
		if !finishes(d.workers.Wait, closeGrace) {
			d.log.Warn("stopping without waiting any longer for clients")
		}
		err = d.host.Close()
		d.users.Close()
		for _, l := range d.cfg.Links {
			_ = l.Close() // Closed already, unless Start failed before its turn.
		}
		if d.pcap != nil {
			err = errors.Join(err, d.pcap.close())
		}
	})
	return err
}

// finishes reports whether wait returns within limit.
func finishes(wait func(), limit time.Duration) bool {
	done := make(chan struct{})
	go func() {
		wait()
		close(done)
	}()
	return chans.Within(done, limit)
}
