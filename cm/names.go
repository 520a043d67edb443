package cm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gorxe/gorxe/internal/hostnames"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// Resolver finds the addresses of a host by its name. A [*net.Resolver] is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

func (m *Manager) resolver(devices []*rxe.Device) Resolver {
	if m.cfg.Resolver != nil {
		return m.cfg.Resolver
	}
	if lab, inside := hostnames.Lab(); inside {
		return lab
	}
	if slices.ContainsFunc(devices, isReal) {
		return net.DefaultResolver
	}
	return hostnames.Resolver{Remedy: "without a device on a real network, give an address or set cm.Config.Resolver"}
}

func isReal(dev *rxe.Device) bool { return !private.Of(dev).InMemory() }

// lookup returns what host:port stands for, which is at least one address. An empty host
// is the IPv6 wildcard.
func (m *Manager) lookup(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(service, 10, 16)
	if err != nil || portErr != nil {
		return nil, invalid("%q is not a host and a port from 0 to 65535, such as 192.0.2.2:7174 or [2001:db8::2]:7174", address)
	}
	addrs := []netip.Addr{netip.IPv6Unspecified()}
	if addr, err := netip.ParseAddr(host); err == nil {
		addrs[0] = addr
	} else if host != "" {
		if addrs, err = m.lookupName(ctx, host); err != nil {
			return nil, err
		}
	}
	all := make([]netip.AddrPort, len(addrs))
	for i, addr := range addrs {
		all[i] = netip.AddrPortFrom(addr.Unmap(), uint16(port))
	}
	return all, nil
}

func (m *Manager) lookupName(ctx context.Context, host string) ([]netip.Addr, error) {
	devices := m.Devices()
	addrs, err := m.resolver(devices).LookupNetIP(ctx, "ip", host)
	if err == nil && len(addrs) == 0 {
		err = &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	if err == nil {
		return addrs, nil
	}
	if len(devices) == 0 { // which is the likelier cause
		m.mu.Lock()
		defer m.mu.Unlock()
		err = fmt.Errorf("%w: %w", cmp.Or(m.usable(), ErrNoDevice), err)
	}
	return nil, fmt.Errorf("cannot find the address of %s: %w", host, err)
}
