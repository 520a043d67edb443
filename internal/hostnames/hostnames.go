// Package hostnames finds the hosts of a simulated network by name. The machine's
// resolver knows nothing of them, and is never asked.
package hostnames

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
)

// Resolver has the lookup of [net.Resolver]. Besides the hosts, it knows localhost.
type Resolver struct {
	// Find returns the addresses of a name, which is in lower case. If it is nil, hosts have no names.
	Find func(name string) []netip.Addr
	// Remedy ends the error for an unknown name.
	Remedy string
}

// LookupNetIP returns the addresses of a host. network is "ip", "ip4" or "ip6".
func (r Resolver) LookupNetIP(_ context.Context, network, host string) ([]netip.Addr, error) {
	var addrs []netip.Addr
	name := strings.ToLower(strings.TrimSuffix(host, "."))
	if r.Find != nil {
		addrs = r.Find(name)
	}
	if len(addrs) == 0 && name == "localhost" {
		addrs = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	addrs = slices.DeleteFunc(addrs, func(a netip.Addr) bool { return network == "ip4" && !a.Is4() || network == "ip6" && a.Is4() })
	if len(addrs) == 0 {
		return nil, &net.DNSError{Err: "no such host; " + r.Remedy, Name: host, IsNotFound: true}
	}
	return addrs, nil
}

// The environment of a lab's processes.
const (
	// LabEnv names the lab's control socket.
	LabEnv = "GORXE_LAB"
	// AddrPrefix starts the variables that hold addresses.
	AddrPrefix = "GORXE_ADDR_"
)

// AddrVariable returns the variable for the address of an interface, or with -1 of the host.
func AddrVariable(host string, iface int) string {
	name := AddrPrefix + strings.ToUpper(strings.ReplaceAll(host, "-", "_"))
	if iface >= 0 {
		name += fmt.Sprint("_ETH", iface)
	}
	return name
}

// Lab returns the resolver of the lab that this process is in, if there is one. A lab on
// an interface of the machine gives no addresses, and does not count.
func Lab() (Resolver, bool) {
	find := func(name string) []netip.Addr {
		if addr, err := netip.ParseAddr(os.Getenv(AddrVariable(name, -1))); err == nil {
			return []netip.Addr{addr}
		}
		return nil
	}
	isAddr := func(variable string) bool { return strings.HasPrefix(variable, AddrPrefix) }
	return Resolver{find, "`gorxe hosts` lists those of this lab"}, os.Getenv(LabEnv) != "" && slices.ContainsFunc(os.Environ(), isAddr)
}
