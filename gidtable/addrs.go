package gidtable

import (
	"net/netip"
	"slices"
)

// address is one address of an interface.
type address struct {
	prefix netip.Prefix
	peer   netip.Addr
	// secondary marks an IPv4 address whose subnet already had one.
	secondary bool
	// deletedAs is, in a table, the same address under another prefix length, whose removal took the GID.
	deletedAs netip.Prefix
}

func addressOf(e Event) address { return address{prefix: e.Addr, peer: e.Peer} }

func (a address) event(kind EventKind, iface Interface) Event {
	return Event{Kind: kind, Interface: iface, Addr: a.prefix, Peer: a.peer}
}

func (a address) is4() bool { return a.prefix.Addr().Is4() }

func (a address) gid() netip.Addr {
	if a.peer.IsValid() {
		return a.peer
	}
	return a.prefix.Addr().Unmap()
}

// same reports whether the kernel takes a and b for one address. Only IPv4 can
// have an address twice, under different prefix lengths.
func (a address) same(b address) bool {
	if a.is4() {
		return a.prefix == b.prefix && a.peer == b.peer
	}
	return a.prefix.Addr() == b.prefix.Addr()
}

func (a address) sameSubnet(b address) bool {
	bits := a.prefix.Bits()
	return a.is4() && b.is4() && bits == b.prefix.Bits() && netip.PrefixFrom(a.gid(), bits).Contains(b.gid())
}

// rank orders the sections of an address list.
func (a address) rank() int {
	ip := a.prefix.Addr()
	switch {
	case a.secondary:
		return 2
	case ip.Is4() && ip.IsLoopback():
		return 0
	case ip.Is4():
		return 1
	case ip.IsLinkLocalUnicast() || ip.IsLoopback():
		return 5
	case siteLocal.Contains(ip):
		return 4
	}
	return 3
}

var siteLocal = netip.MustParsePrefix("fec0::/10")

// addrList is an interface's addresses in the kernel's order, which decides the
// slots when all are added at once: primary IPv4 addresses and then secondary
// ones, oldest first, and then IPv6 addresses by falling scope, newest first.
type addrList []address

func (l addrList) has(a address) bool { return slices.ContainsFunc(l, a.same) }

func (l addrList) prefixes() (all []netip.Prefix) {
	for _, a := range l {
		all = append(all, a.prefix)
	}
	return all
}

// add reports whether a is new. A listed address goes last in its section.
func (l *addrList) add(a address, listed bool) bool {
	if !a.prefix.IsValid() || l.has(a) {
		return false
	}
	a.secondary = slices.ContainsFunc(*l, a.sameSubnet)
	l.insert(a, listed || a.is4())
	return true
}

func (l *addrList) insert(a address, last bool) {
	rank := a.rank()
	if last {
		rank++
	}
	i, _ := slices.BinarySearchFunc(*l, rank, func(b address, rank int) int { return b.rank() - rank })
	*l = slices.Insert(*l, i, a)
}

// remove reports whether a was there. If a was a primary address and its subnet
// has another, that one is promoted and returned.
func (l *addrList) remove(a address) (promoted address, found bool) {
	i := slices.IndexFunc(*l, a.same)
	if i < 0 {
		return address{}, false
	}
	a = (*l)[i]
	*l = slices.Delete(*l, i, i+1)
	if i = slices.IndexFunc(*l, a.sameSubnet); i >= 0 && !a.secondary {
		promoted = (*l)[i]
		promoted.secondary = false
		*l = slices.Delete(*l, i, i+1)
		l.insert(promoted, true)
	}
	return promoted, true
}
