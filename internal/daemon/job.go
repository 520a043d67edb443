package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/rxe/link"
)

// Over returns c for a Run that opens its interface with cfg.
func (c Call[Args, Event, Result]) Over(cfg link.Config) Call[Args, Event, Result] {
	c.link = cfg
	return c
}

// CheckLink fails if a daemon has the target with another kind of link than one that was asked for.
func CheckLink(ctx context.Context, t Target, want link.Kind) error {
	if want == link.KindAuto {
		return nil
	}
	status, _ := StatusCall().Ask(ctx, t, None{}, nil) // The call that follows reports an error.
	for _, d := range status.Devices {
		if d.Link != link.KindAuto && d.Link != want {
			return fmt.Errorf("the daemon that owns %s uses the %v link; leave out --link, or start the daemon with --link %v", d.Netdev, d.Link, want)
		}
	}
	return nil
}

// Run runs c as a job: in this process on the target's interface, or in the
// daemon that owns that. A daemon whose socket the target names is asked first.
// Otherwise it is like Ask.
func (c Call[Args, Event, Result]) Run(ctx context.Context, t Target, args Args, report func(Event)) (result Result, err error) {
	ask := func() (Result, error) {
		if err := CheckLink(ctx, t, c.link.Kind); err != nil {
			return result, err
		}
		return c.Ask(ctx, t, args, report)
	}
	if t.Socket != "" {
		if result, err = ask(); !ctlsock.NotServed(err) {
			return result, err
		}
	}
	iface := t.Interface
	if iface == "" {
		// Every interface reaches a loopback address, so that finds the best of them.
		if iface, err = link.InterfaceFor(cmp.Or(t.Host, netip.IPv6Loopback()), c.link); err != nil {
			return result, err
		}
	}
	return attach.OwnOrShared(func() (Result, error) {
		// Config.Device.Link would get the daemon's logger in place of c.link's.
		d, err := Start(Config{Interfaces: []string{iface}, Open: func(iface string) (link.Link, error) { return link.Open(iface, c.link) }})
		if err != nil {
			return result, explainInUse(iface, err)
		}
		defer d.Close()
		if marker, err := net.ListenUnix("unix", jobMarker(iface)); err == nil { // It only improves a message.
			defer marker.Close()
		}
		return c.On(ctx, d, iface, args, report)
	}, ask)
}

// jobMarker is an abstract socket that a job listens on while it has an interface
// to itself, which tells it from a daemon.
func jobMarker(iface string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@gorxe/job/" + iface}
}

// explainInUse gives the remedy for an interface whose owner is not the daemon that was asked.
func explainInUse(iface string, inUse error) error {
	if !errors.Is(inUse, link.ErrInUse) {
		return inUse
	}
	conn, err := ctlsock.Dial(jobMarker(iface).Name)
	if err != nil {
		return fmt.Errorf("%w (a daemon on another control socket is reached with --socket)", inUse)
	}
	defer conn.Close()
	job, _ := ctlsock.PeerOf(conn) // The message does without.
	return fmt.Errorf("%s: %w by a gorxe ping, perf, probe or doctor (pid %d), which shares it with nothing; "+
		"end that, and to run several at once start `gorxe daemon -i %[1]s` first", iface, link.ErrInUse, job.PID)
}

// On runs c on a daemon of this process, for the interface or device named, or
// for all. Otherwise it is like Ask.
func (c Call[Args, Event, Result]) On(ctx context.Context, d *Daemon, iface string, args Args, report func(Event)) (result Result, err error) {
	env, err := d.env(iface, netip.Addr{}, ctlsock.Peer{PID: os.Getpid(), UID: os.Geteuid()})
	if err != nil {
		return result, err
	}
	var mu sync.Mutex
	return c.Serve(ctx, env, args, func(e Event) {
		mu.Lock()
		defer mu.Unlock()
		if report != nil {
			report(e)
		}
	})
}
