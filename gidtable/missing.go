package gidtable

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// Missing is an address that has no GID, although its interface is a device's own
// or lies on it.
type Missing struct {
	Addr netip.Addr `json:"address"`
	// Interface is the name of the interface that has the address.
	Interface string `json:"netdev"`
	// Reason gives the cause and the remedy.
	Reason string `json:"reason"`
}

// String returns a sentence such as "192.0.2.1 on eth0 has no GID: ...".
func (m Missing) String() string {
	return fmt.Sprintf("%v on %s has no GID: %s", m.Addr, m.Interface, m.Reason)
}

// Exclusion is an upper that a device on the interface below does not serve.
type Exclusion struct {
	Index int
	Name  string
	// Addrs are its addresses, except the link-local IPv6 ones.
	Addrs []netip.Addr
	// Reason gives the cause and the remedy.
	Reason string
}

// Missing returns the addresses that the table was told of and has no valid entry
// for, followed by those of the excluded uppers.
func (t *Table) Missing(excluded []Exclusion) (missing []Missing) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, index := range slices.Sorted(maps.Keys(t.members)) {
		m := t.members[index]
		name := m.state.Load().Name
		for _, a := range m.addrs {
			if _, ok := t.Lookup(a.prefix.Addr(), index); !ok {
				missing = append(missing, Missing{a.prefix.Addr(), name, a.whyMissing(name)})
			}
		}
	}
	for _, x := range excluded {
		for _, addr := range x.Addrs {
			missing = append(missing, Missing{addr, x.Name, x.Reason})
		}
	}
	return missing
}

func (a address) whyMissing(iface string) string {
	again := fmt.Sprintf("`ip addr del %v dev %s; ip addr add %[1]v dev %[2]s`", a.prefix, iface)
	switch {
	case a.peer.IsValid():
		return fmt.Sprintf("it is a point-to-point address, for which Linux enters the peer, %v; add it without a peer", a.peer)
	case a.deletedAs.IsValid():
		return fmt.Sprintf("its netmask was changed, and as in Linux the removal of %v deleted the GID that %v shared with it; restore it with %s",
			a.deletedAs, a.prefix, again)
	}
	return fmt.Sprintf("it came when all %d slots of the GID table were taken; remove another address, and then run %s", Size, again)
}
