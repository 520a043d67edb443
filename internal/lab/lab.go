// Package lab runs a command beside named hosts on a fabric, and follows the programs
// that it starts on them.
//
//	lab ── keeper ── command ── gorxe exec --host x ── program
//	 ├─ control socket ◄──────────┤ joins, and sends its entries
//	 └─ daemon of x ◄─────────────┘ attaches, as to any daemon
//
// A process may run many labs at once. Their commands find them through a [Client].
package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// Config describes a lab. It needs Kind and Hosts, or else Interface and Plan.
type Config struct {
	// Interface is one of the machine's. The lab then has no network of its own, and one
	// host, [NoHost], which is the daemon for its command.
	Interface string
	// Link is for opening Interface.
	Link link.Config
	// Kind may be Veth only in a sandbox of package netns.
	Kind    fabric.Kind
	Hosts   Hosts
	Network Network
	Quirks  rxe.Quirks
	// Check is passed on to every gorxe exec in the lab.
	Check Check

	// Timeline gets the packets, events, faults and exits.
	Timeline *timeline.Timeline
	// Pcap gets every packet that a host sends. Senders wait for it. It gets nothing if
	// the command does not start.
	Pcap io.Writer
	// Plan puts its faults on the packets that the hosts send.
	Plan *explore.Plan

	// Handlers and Version are for the hosts' daemons.
	Handlers []daemon.Handler
	Version  string
}

func (c *Config) tallies() bool { return c.Check.On || c.Check.Waits || c.Timeline != nil }

// Lab is a running lab. Its methods may be called concurrently.
type Lab struct {
	cfg      Config
	dir      string // has the sockets
	fabric   *fabric.Fabric
	outside  *fabric.Port // the command's interface, on veth
	subnet   netip.Prefix
	claim    io.Closer // of a subnet in memory
	hosts    []*host
	listener *net.UnixListener
	keepers  chan *net.UnixConn
	programs programs
	rules    verdict.Rules

	started bool // the command

	pcap *link.PcapWriter

	ctx     context.Context // ends with Close
	stop    context.CancelFunc
	workers sync.WaitGroup
	closing sync.Once

	// mu is held while hosts crash or restart, and while the network changes.
	mu sync.Mutex
}

// Start builds the network and starts the hosts.
func Start(cfg Config) (*Lab, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("a lab needs Linux: %w", errors.ErrUnsupported)
	}
	l := &Lab{cfg: cfg, keepers: make(chan *net.UnixConn)}
	l.programs.attached = verdict.Attached{Check: cfg.Check.On, Suppressions: cfg.Check.Suppressions, Timeline: cfg.Timeline}
	l.ctx, l.stop = context.WithCancel(context.Background())
	if cfg.Pcap != nil {
		l.pcap = link.NewPcapWriter(cfg.Pcap)
	}
	for _, step := range []func() error{l.listen, l.plug, l.startHosts} {
		if err := step(); err != nil {
			_ = l.Close() // the first error is the one that matters
			return nil, err
		}
	}
	l.workers.Go(l.serve)
	return l, nil
}

func (l *Lab) listen() (err error) {
	parent := os.TempDir()
	if !filepath.IsAbs(parent) || ctlsock.CheckName(parent+"/gorxe-lab-4294967296/the-longest-name.sock") != nil {
		parent = "/tmp"
	}
	if l.dir, err = os.MkdirTemp(parent, "gorxe-lab-"); err != nil {
		return fmt.Errorf("%w; set TMPDIR to a directory that you may write to", err)
	}
	l.listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: filepath.Join(l.dir, "control")})
	return err
}

func (l *Lab) plug() (err error) {
	if l.onWire() {
		l.hosts = []*host{{Machine: &fabric.Machine{Name: NoHost}, lab: l}}
		return nil
	}
	if l.fabric, err = fabric.New(l.cfg.Kind); err != nil {
		return err
	}
	if err := l.apply(l.cfg.Network); err != nil {
		return err
	}
	if l.subnet = netip.MustParsePrefix("10.0.0.0/16"); l.cfg.Kind == fabric.Memory {
		l.claimSubnet()
	}
	for _, spec := range l.cfg.Hosts {
		var names []string
		for i := range spec.Interfaces {
			names = append(names, fmt.Sprint("eth", i))
		}
		m, err := l.fabric.AddMachine(spec.Name, fabric.Subnets{IPv4: l.subnet}, names...)
		if err != nil {
			return err
		}
		if l.hosts = append(l.hosts, &host{Machine: m, lab: l}); l.cfg.Timeline != nil {
			for _, p := range m.Ports {
				l.cfg.Timeline.Tap(m.Name, p.MAC) // so that the hosts are shown in this order
			}
		}
	}
	if l.cfg.Kind == fabric.Memory {
		return nil
	}
	if l.outside, err = l.fabric.Plug("eth0", netip.MustParsePrefix("10.0.255.254/16")); err != nil {
		return err
	}
	return l.writeNames()
}

// claimSubnet picks addresses that no other lab on the machine has, so that their TCP
// listeners do not meet. If none are left, it shares some.
func (l *Lab) claimSubnet() {
	for n := range loopback.Labs {
		l.subnet = loopback.Lab(n)
		if claim, err := net.Listen("unix", "@gorxe/lab/"+l.subnet.String()); err == nil {
			l.claim = claim
			return
		}
	}
}

const namesFile = "/etc/hosts"

// writeNames makes the /etc/hosts of the lab's processes.
func (l *Lab) writeNames() error {
	var text strings.Builder
	for _, h := range l.hosts {
		fmt.Fprintln(&text, h.Ports[0].Addr, h.Name)
	}
	machines, _ := os.ReadFile(namesFile) // there may be none
	text.Write(machines)
	return os.WriteFile(filepath.Join(l.dir, filepath.Base(namesFile)), []byte(text.String()), 0o600)
}

func (l *Lab) startHosts() error { return l.eachHost((*host).start) }

// eachHost calls f for all hosts at once, since it mostly waits for the kernel, and returns the first error.
func (l *Lab) eachHost(f func(*host) error) (first error) {
	errs := make(chan error)
	for _, h := range l.hosts {
		go func() { errs <- f(h) }()
	}
	for range l.hosts {
		if err := <-errs; first == nil {
			first = err
		}
	}
	return first
}

func (l *Lab) find(name string) (*host, error) {
	return byName(name, l.hosts, func(h *host) string { return h.Name })
}

// change notes a step on a host, or on the network if host is "", and takes it.
func (l *Lab) change(host, what string, f func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return errEnded
	}
	l.note(host, timeline.KindFault, what)
	if err := f(); err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

var errEnded = errors.New("the lab has ended")

func (l *Lab) note(host string, kind timeline.Kind, text string) {
	if l.cfg.Timeline != nil {
		l.cfg.Timeline.Add(timeline.Entry{Time: time.Now(), Host: host, Kind: kind, Note: text})
	}
}

func (l *Lab) capture(r link.Record) {
	if r.Direction == link.Sent || l.onWire() {
		l.pcap.Record(r)
	}
}

// Close stops the hosts and removes the network. Run must have returned. It may be called twice.
func (l *Lab) Close() (err error) {
	l.closing.Do(func() {
		l.mu.Lock()
		l.stop()
		l.mu.Unlock()
		if l.listener != nil {
			l.listener.Close()
		}
		if l.claim != nil {
			defer l.claim.Close()
		}
		if l.cfg.Timeline != nil {
			l.cfg.Timeline.Stop()
		}
		l.workers.Wait()
		err = l.eachHost((*host).stop)
		if l.fabric != nil {
			err = errors.Join(err, l.fabric.Close())
		}
		if l.pcap != nil && l.started {
			err = errors.Join(err, l.pcap.Flush())
		}
		err = errors.Join(err, os.RemoveAll(l.dir))
	})
	return err
}
