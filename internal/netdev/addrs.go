package netdev

import "net/netip"

// WithoutIPv6LinkLocal returns the addresses of the prefixes, except the link-local IPv6 ones,
// which an upper has without anybody's asking.
func WithoutIPv6LinkLocal(prefixes []netip.Prefix) (addrs []netip.Addr) {
	for _, p := range prefixes {
		if a := p.Addr(); a.Is4() || !a.IsLinkLocalUnicast() {
			addrs = append(addrs, a)
		}
	}
	return addrs
}
