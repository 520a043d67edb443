package netns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
)

func (n *Namespace) wrap(verb, name string, err error) error {
	if err != nil {
		return fmt.Errorf("%s %s in namespace %s: %w", verb, name, n.name, err)
	}
	return nil
}

// change calls f with the interface of that name.
func (n *Namespace) change(verb, name string, f func(netlink.Link) error) error {
	// A closed handle would act on the caller's own namespace.
	if err := n.checkOpen(); err != nil {
		return err
	}
	l, err := n.handle.LinkByName(name)
	if err == nil {
		err = f(l)
	}
	return n.wrap(verb, name, err)
}

func (n *Namespace) add(l netlink.Link) error {
	if err := n.checkOpen(); err != nil {
		return err
	}
	return n.wrap("add "+l.Type(), l.Attrs().Name, n.handle.LinkAdd(l))
}

func attrs(name string) netlink.LinkAttrs {
	a := netlink.NewLinkAttrs()
	a.Name = name
	return a
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// AddVeth makes a veth pair, down, with its other end in peer, which may be n.
func (n *Namespace) AddVeth(name string, peer *Namespace, peerName string) error {
	return n.add(&netlink.Veth{LinkAttrs: attrs(name), PeerName: peerName, PeerNamespace: netlink.NsFd(peer.fd), PeerTxQLen: -1})
}

// AddBridge makes a bridge with those ports, and sets it and them up.
func (n *Namespace) AddBridge(name string, ports ...string) error {
	if err := n.add(&netlink.Bridge{LinkAttrs: attrs(name)}); err != nil {
		return err
	}
	for _, port := range ports {
		if err := n.SetMaster(port, name); err != nil {
			return err
		}
		if err := n.SetUp(port, true); err != nil {
			return err
		}
	}
	return n.SetUp(name, true)
}

// AddMacvlan stacks a macvlan in bridge mode, down, on parent. The error wraps
// [errors.ErrUnsupported] if the kernel has no such type, as with every Add method.
func (n *Namespace) AddMacvlan(name, parent string) error {
	return n.change("stack on", parent, func(p netlink.Link) error {
		a := attrs(name)
		a.ParentIndex = p.Attrs().Index
		return n.add(&netlink.Macvlan{LinkAttrs: a, Mode: netlink.MACVLAN_MODE_BRIDGE})
	})
}

// SetMaster makes an interface a port of a bridge, or of none if master is "".
func (n *Namespace) SetMaster(name, master string) error {
	return n.change("set the master of", name, func(l netlink.Link) error {
		if master == "" {
			return n.handle.LinkSetNoMaster(l)
		}
		return n.change("add a port to", master, func(m netlink.Link) error { return n.handle.LinkSetMaster(l, m) })
	})
}

// Remove deletes an interface. A veth takes its peer with it.
func (n *Namespace) Remove(name string) error { return n.change("remove", name, n.handle.LinkDel) }

// SetUp sets an interface up or down. A veth's peer gains or loses its carrier.
func (n *Namespace) SetUp(name string, up bool) error {
	if up {
		return n.change("set up", name, n.handle.LinkSetUp)
	}
	return n.change("set down", name, n.handle.LinkSetDown)
}

// WaitRunning waits up to 10 s until the kernel has noticed an interface's carrier,
// and has taken its IPv6 addresses into use. Until then it drops packets.
func (n *Namespace) WaitRunning(name string) error {
	return n.await(name, "no carrier, or an IPv6 address still not in use,", func(iface net.Interface) bool {
		return iface.Flags&net.FlagRunning != 0 && n.receivesIPv6(iface.Index)
	})
}

// WaitStopped waits up to 10 s until the kernel has noticed that an interface has no carrier.
func (n *Namespace) WaitStopped(name string) error {
	return n.await(name, "still a carrier", func(iface net.Interface) bool { return iface.Flags&net.FlagRunning == 0 })
}

func (n *Namespace) await(name, otherwise string, reached func(net.Interface) bool) error {
	const limit = 10 * time.Second
	for start := time.Now(); time.Since(start) < limit; time.Sleep(time.Millisecond) {
		if iface, err := n.Interface(name); err != nil || reached(iface) {
			return err
		}
	}
	return n.wrap("wait for", name, fmt.Errorf("%s after %v", otherwise, limit))
}

// SetMTU sets an interface's MTU.
func (n *Namespace) SetMTU(name string, mtu int) error {
	return n.change("set the MTU of", name, func(l netlink.Link) error { return n.handle.LinkSetMTU(l, mtu) })
}

// SetMAC sets an interface's Ethernet address.
func (n *Namespace) SetMAC(name string, mac [6]byte) error {
	return n.change("set the MAC of", name, func(l netlink.Link) error { return n.handle.LinkSetHardwareAddr(l, mac[:]) })
}

// Rename renames an interface.
func (n *Namespace) Rename(name, newName string) error {
	return n.change("rename", name, func(l netlink.Link) error { return n.handle.LinkSetName(l, newName) })
}

// AddAddr adds addresses, which can be bound at once. An IPv6 address receives a
// moment later; see [Namespace.WaitRunning].
func (n *Namespace) AddAddr(name string, addrs ...netip.Prefix) error {
	return n.change("add an address to", name, func(l netlink.Link) error {
		for _, p := range addrs {
			a := &netlink.Addr{IPNet: ipNet(p)}
			if p.Addr().Is6() {
				a.Flags = noDAD
			}
			if err := n.handle.AddrAdd(l, a); err != nil {
				return fmt.Errorf("%v: %w", p, err)
			}
		}
		return nil
	})
}

// RestoreAddr adds an address, unless the interface has it, or it is of IPv6 and the
// kernel has none.
func (n *Namespace) RestoreAddr(name string, addr netip.Prefix) error {
	err := n.AddAddr(name, addr)
	if errors.Is(err, os.ErrExist) || addr.Addr().Is6() && errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// RemoveAddr removes an address.
func (n *Namespace) RemoveAddr(name string, addr netip.Prefix) error {
	return n.change("remove "+addr.String()+" from", name, func(l netlink.Link) error {
		return n.handle.AddrDel(l, &netlink.Addr{IPNet: ipNet(addr)})
	})
}

// AddRoute adds a route to dst through an interface, and through a gateway unless
// that is the zero Addr.
func (n *Namespace) AddRoute(name string, dst netip.Prefix, gateway netip.Addr) error {
	return n.change("add a route to "+dst.String()+" through", name, func(l netlink.Link) error {
		return n.handle.RouteAdd(&netlink.Route{LinkIndex: l.Attrs().Index, Dst: ipNet(dst.Masked()), Gw: gateway.AsSlice()})
	})
}

// Interface returns an interface's present state. Its methods that ask the system
// work only within [Namespace.Do].
func (n *Namespace) Interface(name string) (net.Interface, error) {
	const iffRunning = 0x40
	var iface net.Interface
	err := n.change("look up", name, func(l netlink.Link) error {
		a := l.Attrs()
		iface = net.Interface{Index: a.Index, MTU: a.MTU, Name: a.Name, HardwareAddr: a.HardwareAddr, Flags: a.Flags &^ net.FlagRunning}
		if a.RawFlags&iffRunning != 0 {
			iface.Flags |= net.FlagRunning
		}
		return nil
	})
	return iface, err
}
