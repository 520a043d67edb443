package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
)

// maxListed is how many interfaces an error message names.
const maxListed = 16

// runsOn reports whether a link of this kind can.
func (k Kind) runsOn(l netlink.Link) bool {
	return netdev.Ethernet(l) || k != KindPacket && l.Attrs().Flags&net.FlagLoopback == 0
}

// findInterface returns the named interface if a link of that kind can run on it.
func findInterface(name string, all []netlink.Link, kind Kind) (netlink.Link, error) {
	var usable []string
	for _, l := range all {
		if netdev.Ethernet(l) || kind.runsOn(l) && l.Attrs().Flags&net.FlagUp != 0 { // not the unused tunnels that modules make
			usable = append(usable, l.Attrs().Name)
		}
	}
	if len(usable) > maxListed {
		usable = append(usable[:maxListed], "... (see `ip link`)")
	}
	remedy := "use one of: " + strings.Join(usable, ", ")
	if len(usable) == 0 {
		remedy = "there is no Ethernet interface here, so make one, such as with `ip link add type veth`"
	}
	i := slices.IndexFunc(all, func(l netlink.Link) bool {
		return l.Attrs().Name == name || slices.Contains(l.Attrs().AltNames, name)
	})
	switch {
	case i < 0:
		return nil, fmt.Errorf("%w %q; %s", ErrNoInterface, name, remedy)
	case !KindUDP.runsOn(all[i]):
		return nil, fmt.Errorf("%s is %w, and leads to no other host; %s", name, ErrNotEthernet, remedy)
	case !kind.runsOn(all[i]):
		return nil, fmt.Errorf("%s is %w, which the packet link needs; take the UDP link, or %s", name, ErrNotEthernet, remedy)
	}
	return all[i], nil
}

// InterfaceFor returns the name of the interface to open in order to reach dst: the
// one that its zone or its route names, or that has it as an address. Any interface
// reaches a loopback address, so for those it prefers one that a gorxe already owns.
func InterfaceFor(dst netip.Addr, cfg Config) (name string, err error) {
	ns, err := openNamespace(cfg.Namespace)
	if err != nil {
		return "", err
	}
	err = ns.do(func() error {
		var t tables
		if err := t.open(); err != nil {
			return err
		}
		defer t.close()
		all, err := t.links()
		if err != nil {
			return err
		}
		l, err := t.interfaceFor(dst.Unmap(), all, cfg.Kind)
		if err == nil {
			name = servingInterface(l, all).Attrs().Name
		}
		return err
	})
	return name, errors.Join(err, ns.close())
}

func (t *tables) interfaceFor(dst netip.Addr, all []netlink.Link, kind Kind) (netlink.Link, error) {
	if zone := dst.Zone(); zone != "" {
		if i := slices.IndexFunc(all, func(l netlink.Link) bool { return strconv.Itoa(l.Attrs().Index) == zone }); i >= 0 {
			zone = all[i].Attrs().Name
		}
		return findInterface(zone, all, kind)
	}
	if !dst.IsValid() {
		return nil, errNoDestination
	}
	if dst.IsLoopback() || dst.IsUnspecified() {
		return findInterface(t.anyInterface(all).Attrs().Name, all, kind)
	}
	l, err := t.holder(dst)
	if err != nil {
		return nil, err
	}
	if l == nil {
		if l, err = t.routedInterface(dst, all); err != nil {
			return nil, err
		}
	}
	return findInterface(l.Attrs().Name, all, kind)
}

func (t *tables) routedInterface(dst netip.Addr, all []netlink.Link) (netlink.Link, error) {
	if dst.Is6() && dst.IsLinkLocalUnicast() {
		return nil, fmt.Errorf("%w to %v: a link-local address needs its interface, as in %[2]v%%eth0", ErrNoRoute, dst)
	}
	links := netdev.Index(all)
	// The routes of a VRF count if this process runs in it, or a gorxe serves it.
	q := netdev.Query{Dst: dst, Through: []netdev.Exit{{VRF: ownVRF(links)}}}
	for _, l := range all {
		if vrf := links.VRF(l); vrf != 0 {
			if _, owned := owner(l.Attrs().Index); owned {
				q.Through = append(q.Through, netdev.Exit{Index: l.Attrs().Index, VRF: vrf})
			}
		}
	}
	r, err := t.route(q)
	if err != nil {
		return nil, err
	}
	if r.Found {
		return t.link(r.Interface)
	}
	err = noRouteError("any interface", dst)
	if slices.ContainsFunc(all, func(l netlink.Link) bool { return links.VRF(l) != 0 }) {
		err = fmt.Errorf("%w; for a host in a VRF, name the interface", err)
	}
	return nil, err
}

// ownVRF returns the index of the VRF that `ip vrf exec` has put this process in, or 0.
func ownVRF(links netdev.Links) (index int) {
	_ = withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) (err error) { // without a socket, there is none
		index, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX)
		return err
	})
	return links.VRF(links[index])
}

// anyInterface picks the first Ethernet interface that a gorxe owns, or else that is the most
// use: up, with carrier, and with an IPv4 address.
func (t *tables) anyInterface(all []netlink.Link) netlink.Link {
	// Without the list the choice is only less well informed.
	addrs, _ := ask(t, func(h *netlink.Handle) ([]netlink.Addr, error) { return h.AddrList(nil, unix.AF_INET) })
	best, bestScore := all[0], 0
	for _, l := range all {
		attrs, score := l.Attrs(), 0
		_, owned := owner(attrs.Index)
		addressed := slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return a.LinkIndex == attrs.Index })
		for _, merit := range []bool{
			netdev.Ethernet(l), owned, attrs.Flags&net.FlagUp != 0, attrs.RawFlags&unix.IFF_LOWER_UP != 0, addressed,
		} {
			if score *= 2; merit {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = l, score
		}
	}
	return best
}

// servingInterface returns the interface of the gorxe that serves l, or else l.
func servingInterface(l netlink.Link, all []netlink.Link) netlink.Link {
	// An owner has the uppers of its interface too, so the lowest is its own.
	for _, lower := range slices.Backward(netdev.Index(all).Servers(l)) {
		if _, owned := owner(lower.Attrs().Index); owned {
			return lower
		}
	}
	return l
}
