// Package cable joins two hosts for the commands that bring their own network, on a
// veth pair or in memory. It is apart from package lab so that the tests of package
// link can use that.
package cable

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/rxe/link"
)

// Lab is what a cable is made of.
type Lab string

// The labs.
const (
	// Veth is two network namespaces on a veth pair. The process must be in the
	// sandbox of package lab, or be root.
	Veth Lab = "veth"
	// Memory is a network in memory.
	Memory Lab = "memory"
)

// Check reports why the lab cannot be built here, or nil if it can.
func (l Lab) Check() error {
	c, err := New(l)
	if err != nil {
		return err
	}
	return c.Close()
}

// Cable is two hosts, at 192.0.2.1/24 and 192.0.2.2/24, each with an interface eth0.
type Cable struct {
	A, B End
	// SetPlugged pulls the cable, so that what A sends vanishes, or puts it back.
	SetPlugged func(in bool) error
	// Close removes the hosts.
	Close func() error
}

// End is a host's interface, as its administrator sees it.
type End struct {
	Addr netip.Addr
	// Open returns a link to the interface. The one before it must have been closed.
	Open       func() (link.Link, error)
	SetDown    func() error
	FlushAddrs func() error
}

// New returns a cable that is plugged in.
func New(l Lab) (*Cable, error) {
	switch l {
	case Memory:
		return inMemory(), nil
	case Veth:
		return onVeth()
	}
	return nil, fmt.Errorf("there is no lab %q: choose %s or %s", l, Veth, Memory)
}

func inMemory() *Cable {
	network := link.NewNetwork()
	a := network.AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24"))
	b := network.AddHost("eth0", netip.MustParsePrefix("192.0.2.2/24"))
	return &Cable{
		A: memoryEnd(a), B: memoryEnd(b),
		SetPlugged: func(in bool) error {
			a.SetCarrier(in)
			b.SetCarrier(in)
			return nil
		},
		Close: func() error { return nil },
	}
}

func memoryEnd(m *link.Memory) End {
	return End{
		Addr:       m.Addrs()[0].Addr(),
		Open:       func() (link.Link, error) { return m.Reopen(), nil },
		SetDown:    func() error { m.SetUp(false); return nil },
		FlushAddrs: func() error { m.FlushAddrs(); return nil },
	}
}

func onVeth() (*Cable, error) {
	pair, err := lab.NewPair(0)
	if err != nil {
		return nil, err
	}
	a, b := pair.A, pair.B
	return &Cable{
		A: vethEnd(a), B: vethEnd(b),
		// A veth loses its carrier when its other end goes down.
		SetPlugged: func(in bool) error {
			if !in {
				return b.SetUp(b.Link, false)
			}
			return errors.Join(b.Restore(), a.WaitRunning(a.Link), b.WaitRunning(b.Link))
		},
		Close: pair.Close,
	}, nil
}

func vethEnd(h *lab.Host) End {
	return End{
		Addr:       h.IPv4.Addr(),
		Open:       func() (link.Link, error) { return link.Open(h.Link, link.Config{Namespace: h.Path()}) },
		SetDown:    func() error { return h.SetUp(h.Link, false) },
		FlushAddrs: func() error { return h.Flush(h.Link) },
	}
}
