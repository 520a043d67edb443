package link

import (
	"fmt"
	"net/netip"
	"time"
)

// neighbourTimeout is how long Linux asks for a neighbour: three times, a second apart.
const neighbourTimeout = 3 * time.Second

var errNoDestination = fmt.Errorf("%w: the destination address is empty; name a host", ErrNoRoute)

func downError(name string) error {
	return fmt.Errorf("%s: %w; bring it up with `ip link set %[1]s up`", name, ErrDown)
}

func removedError(name string) error { return fmt.Errorf("%s: %w", name, ErrRemoved) }

func tooBigError(n *netif, size int) error {
	return fmt.Errorf("%s: %w (%d > %d bytes); lower the path MTU or raise the interface's", n.Name, ErrTooBig, size, n.MTU)
}

func noAddressError(name string, dst netip.Addr) error {
	kind := "global IPv6"
	if dst.Is4() {
		kind = "IPv4"
	}
	return fmt.Errorf("%w for %v: %s has no %s address; add one with `ip addr add ADDRESS/BITS dev %[3]s`",
		ErrNoAddress, dst, name, kind)
}

func noRouteError(name string, dst netip.Addr) error {
	return fmt.Errorf("%w to %v through %s; check the address, or add a route with `ip route add`", ErrNoRoute, dst, name)
}

// noNeighbourError reports a silent next hop. cause is the context's error, if that ended the wait.
func noNeighbourError(n *netif, nextHop, dst netip.Addr, cause error) error {
	who, remedy := nextHop.String(), "check the address, and that the host is up and on this network"
	if nextHop != dst {
		who = fmt.Sprintf("%v, the gateway to %v,", nextHop, dst)
	}
	if !n.Carrier {
		remedy = n.Name + " has no carrier, so check the cable and the other end"
	}
	if cause != nil {
		return fmt.Errorf("%w from %s on %s (%w); %s", ErrNoNeighbor, who, n.Name, cause, remedy)
	}
	return fmt.Errorf("%w from %s on %s in %v; %s", ErrNoNeighbor, who, n.Name, neighbourTimeout, remedy)
}
