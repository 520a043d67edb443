package lab

import (
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// onWire reports whether the lab is one host, without ports, on an interface of the machine.
func (l *Lab) onWire() bool { return l.cfg.Interface != "" }

// startOnWire starts the daemon of such a host.
func (h *host) startOnWire(cfg daemon.Config) (*daemon.Daemon, error) {
	l, plan, capture := h.lab, h.lab.cfg.Plan, cfg.Tap
	links := make(chan *fault.Link, 1)
	var owner atomic.Pointer[daemon.Daemon]
	cfg.Interfaces = []string{l.cfg.Interface}
	cfg.Open = func(iface string) (link.Link, error) {
		wire, err := link.Open(iface, l.cfg.Link)
		if err != nil {
			return nil, err
		}
		return withoutStrays{wire, &owner}, nil
	}
	cfg.Intercept = func(faults *fault.Link) link.Link {
		select {
		case links <- faults:
		default: // the interface has come back
		}
		return faults
	}
	cfg.Tap = func(r link.Record) {
		if plan.Tap(r); capture != nil {
			capture(r)
		}
	}
	d, err := daemon.Start(cfg)
	if err != nil {
		return nil, err
	}
	owner.Store(d)
	err = plan.AddRules(<-links, func(s explore.Step) {
		if l.note(h.Name, timeline.KindFault, s.String()); s.Fault == explore.Crash {
			d.Crash()
			go l.Crash(h.Name) //nolint:errcheck // it fails only if the host or the lab has ended already
		}
	})
	if err != nil {
		_ = d.Close() // the first error is the one that matters
		return nil, err
	}
	return d, nil
}
