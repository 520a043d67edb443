package demo

import (
	"errors"
	"net/netip"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// cable joins two hosts.
type cable struct {
	description string
	addrs       [2]netip.Addr
	open        func(end int) (link.Link, error)
	plug        func(in bool) error
	remove      func() error
}

func memoryCable() cable {
	c := cable{
		description: "two hosts on an Ethernet in this process's memory",
		addrs:       [2]netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")},
		remove:      func() error { return nil },
	}
	network := link.NewNetwork()
	a, b := network.AddHost("eth0", netip.PrefixFrom(c.addrs[0], 24)), network.AddHost("eth0", netip.PrefixFrom(c.addrs[1], 24))
	c.open = func(end int) (link.Link, error) { return []link.Link{a, b}[end], nil }
	c.plug = func(in bool) error {
		a.SetCarrier(in)
		b.SetCarrier(in)
		return nil
	}
	return c
}

func vethCable() (cable, error) {
	pair, err := lab.NewPair(0)
	if err != nil {
		return cable{}, err
	}
	a, b := pair.A, pair.B
	return cable{
		description: "two private network namespaces, joined by a veth pair",
		addrs:       [2]netip.Addr{a.IPv4.Addr(), b.IPv4.Addr()},
		open: func(end int) (link.Link, error) {
			h := []*lab.Host{a, b}[end]
			return link.Open(h.Link, link.Config{Namespace: h.Path()})
		},
		// A veth loses its carrier when its other end goes down.
		plug: func(in bool) error {
			if !in {
				return b.SetUp(b.Link, false)
			}
			return errors.Join(b.Restore(), a.WaitRunning(a.Link), b.WaitRunning(b.Link))
		},
		remove: pair.Close,
	}, nil
}

// host is one end of the cable.
type host struct {
	addr    netip.Addr
	faults  *fault.Link
	dev     *rxe.Device
	manager *cm.Manager
	conn    *cm.Conn
	memory  *rxe.MR // of conn
}

func newHost(c cable, end int, tracer *trace.Tracer) (*host, error) {
	l, err := c.open(end)
	if err != nil {
		return nil, err
	}
	h := &host{addr: c.addrs[end], faults: fault.Wrap(l)}
	if h.dev, err = rxe.New(h.faults, rxe.Config{Tracer: tracer}); err != nil {
		return nil, err
	}
	if h.manager, err = cm.New(cm.Config{}, h.dev); err != nil {
		return nil, errors.Join(err, h.dev.Close())
	}
	return h, nil
}

// hangUp closes the host's connection, if it has one.
func (h *host) hangUp() error {
	if h.conn == nil {
		return nil
	}
	return h.conn.Close()
}

// close may be called twice, and on nil.
func (h *host) close() error {
	if h == nil {
		return nil
	}
	return errors.Join(h.hangUp(), h.manager.Close(), h.dev.Close())
}
