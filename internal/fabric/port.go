package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// nic is an interface of one kind of fabric. A change that has been made already is no error.
type nic interface {
	open(link.Config) (link.Link, error)
	within(f func() error) error
	namespace() string
	detach() error
	setUp(bool) error
	setCarrier(bool) error
	setMTU(int) error
	addAddr(netip.Prefix) error
	removeAddr(netip.Prefix) error
	flush() error
	remove() error
}

// Port is a host's interface, and the configuration that a network manager keeps for
// it. From Remove until the next Open, changes do nothing.
type Port struct {
	Name string
	MAC  roce.MAC
	Addr netip.Addr // the first that it was given

	fabric  *Fabric
	machine []*Port // all of its machine, if it has one
	nic     nic
	plugged bool
	addrs   []netip.Prefix
	mtu     int
	side    int
}

func (p *Port) plugLocked() error {
	var beside nic
	for _, other := range p.machine {
		if other.plugged {
			beside = other.nic
		}
	}
	n, err := p.fabric.medium.plug(p, beside)
	if err != nil {
		return err
	}
	p.nic, p.plugged = n, true
	if err = errors.Join(n.setMTU(p.mtu), p.raise(n)); err != nil || p.fabric.sides == 0 {
		return err
	}
	return p.fabric.isolateLocked(p.side)
}

// Open returns a link to the interface, which it makes again if it was removed.
// The link before it must have been closed.
func (p *Port) Open(cfg link.Config) (link.Link, error) {
	n, err := p.replug()
	if err != nil {
		return nil, err
	}
	return n.open(cfg) // without the lock, since the kernel takes tens of milliseconds
}

func (p *Port) replug() (_ nic, err error) {
	p.fabric.mu.Lock()
	defer p.fabric.mu.Unlock()
	if !p.plugged {
		err = p.plugLocked()
	}
	return p.nic, err
}

// Plugged reports whether the interface exists.
func (p *Port) Plugged() bool {
	p.fabric.mu.Lock()
	defer p.fabric.mu.Unlock()
	return p.plugged
}

// Namespace returns the path of the interface's network namespace, or "" in memory.
func (p *Port) Namespace() string { return p.latest().namespace() }

// Detach keeps what the kernel sends by the interface from everyone else, and leaves
// its carrier. Remove must follow, before any change of partitions.
func (p *Port) Detach() error { return p.change(nic.detach) }

func (p *Port) change(f func(nic) error) error {
	p.fabric.mu.Lock()
	defer p.fabric.mu.Unlock()
	if !p.plugged {
		return nil
	}
	return f(p.nic)
}

// Within runs f where the processes that it starts have the interface, if they can.
func (p *Port) Within(f func() error) error { return p.latest().within(f) }

func (p *Port) latest() nic {
	p.fabric.mu.Lock()
	defer p.fabric.mu.Unlock()
	return p.nic
}

// LinkDown sets the interface down.
func (p *Port) LinkDown() error { return p.change(func(n nic) error { return n.setUp(false) }) }

// IfDown removes every address and then sets the interface down.
func (p *Port) IfDown() error {
	return p.change(func(n nic) error { return errors.Join(n.flush(), n.setUp(false)) })
}

// LinkUp sets the interface up, with the addresses that LinkDown or IfDown took.
func (p *Port) LinkUp() error { return p.change(p.raise) }

func (p *Port) raise(n nic) error {
	err := n.setUp(true)
	for _, addr := range p.addrs {
		err = errors.Join(err, n.addAddr(addr))
	}
	return err
}

// SetCarrier pulls the cable, or plugs it in again.
func (p *Port) SetCarrier(on bool) error {
	return p.change(func(n nic) error { return n.setCarrier(on) })
}

// AddAddr gives the interface another address.
func (p *Port) AddAddr(addr netip.Prefix) error {
	return p.change(func(n nic) error {
		if ip := addr.Addr(); !addr.IsValid() || ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() {
			return errors.New("it must be a unicast address with the length of its prefix, such as 10.1.0.1/24")
		}
		if p.find(addr.Addr()) >= 0 {
			return errors.New("the host has that address already")
		}
		p.addrs = append(p.addrs, addr)
		return n.addAddr(addr)
	})
}

// RemoveAddr takes an address from the interface.
func (p *Port) RemoveAddr(addr netip.Addr) error {
	return p.change(func(n nic) error {
		i := p.find(addr)
		if i < 0 {
			return fmt.Errorf("the host has only %v", p.addrs)
		}
		prefix := p.addrs[i]
		p.addrs = slices.Delete(p.addrs, i, i+1)
		return n.removeAddr(prefix)
	})
}

func (p *Port) find(addr netip.Addr) int {
	return slices.IndexFunc(p.addrs, func(p netip.Prefix) bool { return p.Addr() == addr })
}

// SetMTU sets the MTU of this interface alone.
func (p *Port) SetMTU(mtu int) error {
	return p.change(func(n nic) error {
		if err := CheckMTU(mtu); err != nil {
			return err
		}
		p.mtu = mtu
		return n.setMTU(mtu)
	})
}

// Remove deletes the interface.
func (p *Port) Remove() error {
	return p.change(func(n nic) error {
		p.plugged = false
		return n.remove()
	})
}
