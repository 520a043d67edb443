package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"github.com/gorxe/gorxe/rxe/link"
)

// Run runs c as a job: in this process on the target's interface, or in the
// daemon that owns that. A daemon whose socket the target names is asked first.
// Otherwise it is like Ask.
func (c Call[Args, Event, Result]) Run(ctx context.Context, t Target, args Args, report func(Event)) (result Result, err error) {
	if t.Socket != "" {
		result, err = c.Ask(ctx, t, args, report)
		if !errors.Is(err, ErrNoDaemon) && !errors.Is(err, ErrNotOwned) {
			return result, err
		}
	}
	iface := t.Interface
	if iface == "" {
		// Every interface reaches a loopback address, so that finds the best of them.
		if iface, err = link.InterfaceFor(cmp.Or(t.Host, netip.IPv6Loopback()), link.Config{}); err != nil {
			return result, err
		}
	}
	d, openErr := Start(Config{Interfaces: []string{iface}})
	if openErr == nil {
		defer d.Close()
		return c.On(ctx, d, iface, args, report)
	}
	// A name that is no interface's may be that of a daemon's device.
	if !errors.Is(openErr, link.ErrInUse) && !errors.Is(openErr, link.ErrNoInterface) {
		return result, openErr
	}
	result, err = c.Ask(ctx, t, args, report)
	if errors.Is(err, ErrNoDaemon) || errors.Is(err, ErrNotOwned) {
		if err = openErr; errors.Is(err, link.ErrInUse) {
			err = fmt.Errorf("%w (--socket PATH)", err)
		}
	}
	return result, err
}

// On runs c on a daemon of this process, for the interface or device named, or
// for all. Otherwise it is like Ask.
func (c Call[Args, Event, Result]) On(ctx context.Context, d *Daemon, iface string, args Args, report func(Event)) (result Result, err error) {
	env, err := d.env(iface, netip.Addr{}, Peer{PID: os.Getpid(), UID: os.Geteuid()})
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
