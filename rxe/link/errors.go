package link

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/ifstate"
)

// neighbourTimeout is how long Linux asks for a neighbour: three times, a second apart.
const neighbourTimeout = 3 * time.Second

// ErrIPsec means that the host would encrypt or block the packets of a path, which a
// [Socket] therefore refuses. From Resolve it comes together with [ErrNoRoute].
var ErrIPsec = errors.New("an IPsec policy of this host")

// ErrAltered means that the host changes a field which the ICRC covers, as NAT does, in the
// packets that a link of [KindUDP] gives it. The link therefore refuses them.
var ErrAltered = errors.New("this host would spoil the ICRC")

// errNotYet is why a LookupRoute does not know a neighbour.
var errNotYet = errors.New("so far")

var errNoDestination = fmt.Errorf("%w: the destination address is empty; name a host", ErrNoRoute)

func removedError(name string) error { return fmt.Errorf("%s: %w", name, ErrRemoved) }

func noAddressError(n *netif, dst netip.Addr) error {
	kind := "global IPv6"
	if dst.Is4() {
		kind = "IPv4"
	}
	return fmt.Errorf("%w for %v: %s has no %s address; add one%s",
		ErrNoAddress, dst, n.Name, kind, ifstate.With("ip addr add ADDRESS/BITS dev "+n.Name, n.simulated))
}

func noRouteError(name string, dst netip.Addr) error {
	return fmt.Errorf("%w to %v through %s; check the address, or add a route with `ip route add`", ErrNoRoute, dst, name)
}

// noSubnetError is noRouteError for a simulated host, which has no router.
func noSubnetError(name string, dst netip.Addr) error {
	return fmt.Errorf("%w to %v through %s; check the address, or give the interface one in its subnet", ErrNoRoute, dst, name)
}

// noNeighbourError reports a silent next hop. cause is the context's error, if that ended the wait.
func noNeighbourError(n *netif, nextHop, dst netip.Addr, cause error) error {
	who, remedy := nextHop.String(), "check the address, and that the host is up and on this network"
	if nextHop != dst {
		who = fmt.Sprintf("%v, the gateway to %v,", nextHop, dst)
	}
	if trouble, fix := ifstate.Trouble(n.Interface, n.simulated); trouble != "" {
		remedy = trouble + ", so " + fix
	}
	if cause != nil {
		return fmt.Errorf("%w from %s on %s (%w); %s", ErrNoNeighbor, who, n.Name, cause, remedy)
	}
	return fmt.Errorf("%w from %s on %s in %v; %s", ErrNoNeighbor, who, n.Name, neighbourTimeout, remedy)
}
