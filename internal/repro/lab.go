package repro

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/rxe/link"
)

// Lab is the network that the two hosts are on.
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
	_, _, remove, err := l.wire()
	if err != nil {
		return err
	}
	return remove()
}

// nic is a host's interface, as its administrator sees it.
type nic struct {
	addr       netip.Addr
	open       func() (link.Link, error)
	setDown    func() error
	flushAddrs func() error
}

// wire makes two connected interfaces, and a function that removes them.
func (l Lab) wire() (a, b nic, remove func() error, err error) {
	switch l {
	case Memory:
		network := link.NewNetwork()
		return memoryNIC(network, "192.0.2.1/24"), memoryNIC(network, "192.0.2.2/24"), func() error { return nil }, nil
	case Veth:
		pair, err := lab.NewPair(0)
		if err != nil {
			return a, b, nil, err
		}
		return vethNIC(pair.A), vethNIC(pair.B), pair.Close, nil
	}
	return a, b, nil, fmt.Errorf("there is no lab %q: choose %s or %s", l, Veth, Memory)
}

func memoryNIC(network *link.Network, addr string) nic {
	prefix := netip.MustParsePrefix(addr)
	m := network.AddHost("eth0", prefix)
	return nic{
		addr:       prefix.Addr(),
		open:       func() (link.Link, error) { return m.Reopen(), nil },
		setDown:    func() error { m.SetUp(false); return nil },
		flushAddrs: func() error { m.FlushAddrs(); return nil },
	}
}

func vethNIC(h *lab.Host) nic {
	return nic{
		addr:       h.IPv4.Addr(),
		open:       func() (link.Link, error) { return link.Open(h.Link, link.Config{Namespace: h.Path()}) },
		setDown:    func() error { return h.SetUp(h.Link, false) },
		flushAddrs: func() error { return h.Flush(h.Link) },
	}
}
