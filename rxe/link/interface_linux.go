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
)

// maxListed is how many interfaces an error message names.
const maxListed = 16

func carriesEthernet(l netlink.Link) bool { return l.Attrs().EncapType == "ether" }

// findInterface returns the named interface if a link can run on it.
func findInterface(name string, all []netlink.Link) (netlink.Link, error) {
	var usable []string
	for _, l := range all {
		if carriesEthernet(l) {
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
	case !carriesEthernet(all[i]):
		return nil, fmt.Errorf("%s is %w, which RoCE needs; %s", name, ErrNotEthernet, remedy)
	}
	return all[i], nil
}

func interfaceFor(dst netip.Addr, cfg Config) (name string, err error) {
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
		l, err := t.interfaceFor(dst.Unmap(), all)
		if err == nil {
			name = servingInterface(l, all).Attrs().Name
		}
		return err
	})
	return name, errors.Join(err, ns.close())
}

func (t *tables) interfaceFor(dst netip.Addr, all []netlink.Link) (netlink.Link, error) {
	if zone := dst.Zone(); zone != "" {
		if i := slices.IndexFunc(all, func(l netlink.Link) bool { return strconv.Itoa(l.Attrs().Index) == zone }); i >= 0 {
			zone = all[i].Attrs().Name
		}
		return findInterface(zone, all)
	}
	if !dst.IsValid() {
		return nil, errNoDestination
	}
	if dst.IsLoopback() || dst.IsUnspecified() {
		return findInterface(t.anyInterface(all).Attrs().Name, all)
	}
	l, err := t.holder(dst)
	if err != nil {
		return nil, err
	}
	if l == nil {
		if l, err = t.routedInterface(dst); err != nil {
			return nil, err
		}
	}
	return findInterface(l.Attrs().Name, all)
}

func (t *tables) routedInterface(dst netip.Addr) (netlink.Link, error) {
	if dst.Is6() && dst.IsLinkLocalUnicast() {
		return nil, fmt.Errorf("%w to %v: a link-local address needs its interface, as in %[2]v%%eth0", ErrNoRoute, dst)
	}
	r, found, err := t.route(dst, netlink.RouteGetOptions{})
	if err != nil {
		return nil, err
	}
	if !found {
		return nil, noRouteError("any interface", dst)
	}
	return t.link(r.LinkIndex)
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
			carriesEthernet(l), owned, attrs.Flags&net.FlagUp != 0, attrs.RawFlags&unix.IFF_LOWER_UP != 0, addressed,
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

// servingInterface returns the lower interface of l if a gorxe owns that, and so
// serves l too. Otherwise it returns l.
func servingInterface(l netlink.Link, all []netlink.Link) netlink.Link {
	for _, lower := range all {
		if !stackedOn(l, lower) {
			continue
		}
		if _, owned := owner(lower.Attrs().Index); owned {
			return lower
		}
	}
	return l
}
