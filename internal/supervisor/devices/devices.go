// Package devices finds the devices for a supervised program: a private one, some
// on interfaces, or those of a daemon. The supervisor runs their engines in every case.
package devices

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// ownSocketPrefix starts the name of the control socket of a program's own device.
const ownSocketPrefix = "@gorxe/exec-"

// Options say which devices to use, and how to treat them.
type Options struct {
	// Interfaces is empty for a private device, or for all those of the daemon that Socket names.
	Interfaces []string
	Socket     string
	// Link is the kind that the interfaces must have, also if they are a daemon's.
	Link link.Kind

	Faults []fault.Rule
	Quirks rxe.Quirks
	// NoProbes is that of [rxe.Config].
	NoProbes bool
	Strict   bool
	// Pcap is a file for the packets, which is left as it is until [Set.BeginPcap].
	Pcap string
	// Checker and Trace, if set, get the device's events.
	Checker *check.Checker
	Trace   trace.Recorder
	// Timeline, if set, gets the packets, events and fault rules as those of Host, until Close.
	Timeline *timeline.Timeline
	Host     string
	// Events, if set, gets the events as a timeline would, until Close.
	Events trace.Recorder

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
	// Interface is the first device's, if that may not be the first behind Socket.
	Interface string

	host      *daemon.Daemon
	server    *uverbs.Server
	checker   *check.Checker
	rules     *verdict.Rules
	attached  *verdict.Attached
	stopTrace func()
	timeline  *timeline.Timeline
}

// Open uses the daemon that the options name or that owns an interface, and otherwise
// makes a device. ctx limits only the wait for a daemon.
func Open(ctx context.Context, o Options) (*Set, error) {
	// An enclosing gorxe exec's device is not for sharing with this one.
	if strings.HasPrefix(o.Socket, ownSocketPrefix) {
		o.Socket = ""
	}
	tracer := new(trace.Tracer)
	cfg := daemon.Config{
		Interfaces: o.Interfaces, Share: true, SharedSocket: o.Socket,
		Device: rxe.Config{Link: link.Config{Kind: o.Link}, Quirks: o.Quirks, NoProbes: o.NoProbes, Strict: o.Strict, Tracer: tracer}, Socket: ownSocketPrefix + rand.Text()[:12],
		Pcap: o.Pcap, DeferPcap: true, Handlers: o.Handlers, Version: o.Version, Logger: o.Logger,
		Recording: daemon.Recording{Timeline: o.Timeline, Host: o.Host},
	}
	attached := &verdict.Attached{Check: true, Timeline: o.Timeline}
	if o.Checker != nil {
		cfg.Recording.Rules, attached.Suppressions = new(verdict.Rules), o.Checker.Suppressions
		cfg.Follow = func(a attach.Owner) func(trace.Event, uint64) {
			return attached.Follow(verdict.Owner{Host: o.Host, Program: a.Process, PID: a.PID})
		}
	}
	switch {
	case len(o.Interfaces) > 0:
		for _, name := range o.Interfaces {
			if err := daemon.CheckLink(ctx, daemon.Target{Socket: o.Socket, Interface: name}, o.Link); err != nil {
				return nil, err
			}
		}
	case o.Socket == "":
		loop, addrs := privateLink()
		cfg.Links, cfg.Recording.Private, cfg.Recording.Addrs = []link.Link{loop}, true, addrs
	default:
		status, err := daemon.StatusCall().Ask(ctx, daemon.Target{Socket: o.Socket}, daemon.None{}, nil)
		if err != nil {
			return nil, err
		}
		for _, d := range status.Devices {
			if d.State != "removed" {
				cfg.Interfaces = append(cfg.Interfaces, d.Device)
			}
		}
		if len(cfg.Interfaces) == 0 && len(status.Devices) > 0 {
			return nil, fmt.Errorf("the daemon has no device now: %s", status.Devices[0].Problem)
		}
	}
	d, err := daemon.StartContext(ctx, cfg)
	if err != nil {
		return nil, err
	}
	var first string
	if d.OnlyShares() {
		first = cfg.Interfaces[0]
		o.Logger.Debug("sharing the daemon's devices")
		if cfg.Socket = o.Socket; o.Socket == "" && os.Geteuid() != 0 {
			// The program may get a user namespace, from which it cannot tell who the daemon is.
			// Naming the default socket vouches for the one that was just checked.
			cfg.Socket = ctlsock.Default
		}
	}
	server := uverbs.NewServer(d.Manager())
	if o.Checker != nil {
		server.KeepTally()
		tracer.Attach(server.NameCalls(o.Checker.RecordCall))
	}
	stopTrace := func() {}
	if o.Trace != nil {
		stopTrace = tracer.Attach(server.NameCallers(o.Trace))
	}
	if o.Timeline != nil {
		tracer.Attach(server.NameProcesses(trace.RecorderFunc(func(e trace.Event) { o.Timeline.Event(o.Host, e) })))
	}
	stopEvents := func() {}
	if o.Events != nil {
		stopEvents = tracer.Attach(server.NameProcesses(o.Events))
	}
	if o.Logger.Enabled(context.Background(), slog.LevelDebug) {
		tracer.Attach(&dropReporter{log: o.Logger, counts: map[string]int{}})
	}
	for _, rule := range o.Faults {
		if _, err := daemon.FaultAddCall().On(context.Background(), d, "", rule, nil); err != nil {
			return nil, errors.Join(err, d.Close())
		}
	}
	return &Set{
		Connect: server.Connect, Socket: cfg.Socket, Interface: first, host: d, server: server, checker: o.Checker, rules: cfg.Recording.Rules,
		stopTrace: func() { stopTrace(); stopEvents() }, timeline: o.Timeline, attached: attached,
	}, nil
}

// BeginPcap starts to write the capture file, once the program has started.
func (s *Set) BeginPcap() error { return s.host.BeginPcap() }

// Tally returns what the programs have done so far, and what they wait for. Without a
// checker it has only the first failed completion. It may follow Close.
func (s *Set) Tally() verdict.Tally {
	t := s.server.Tally()
	if s.checker != nil {
		t.Result, t.Rules = s.checker.Result(), s.rules.List()
	}
	if s.attached.AddTo(&t) {
		t.Sent, t.Received = s.host.Packets()
	}
	for i := range t.Rules {
		t.Rules[i].Host = "" // whoever adds up several hosts names them
	}
	return t
}

// Environ returns env with the variables that lead a program's own calls to these devices.
func (s *Set) Environ(env []string) []string {
	for _, v := range [][2]string{{ctlsock.Env, s.Socket}, {ctlsock.InterfaceEnv, s.Interface}} {
		if env = slices.DeleteFunc(env, func(e string) bool { return strings.HasPrefix(e, v[0]+"=") }); v[1] != "" {
			env = append(env, v[0]+"="+v[1])
		}
	}
	return env
}

// Close releases the devices. It may be called twice.
func (s *Set) Close() error {
	s.stopTrace() // closing the devices is no call of the program's
	if s.timeline != nil {
		s.timeline.Stop()
	}
	return s.host.Close()
}
