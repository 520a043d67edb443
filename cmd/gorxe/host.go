package main

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/hostnames"
)

// splitHost splits HOST or HOST:PORT, where an IPv6 address needs brackets
// only if a port follows. Without a port it returns defaultPort.
func splitHost(arg string, defaultPort uint16) (host string, port uint16, err error) {
	host, port = arg, defaultPort
	if strings.HasPrefix(arg, "[") && strings.HasSuffix(arg, "]") {
		host = arg[1 : len(arg)-1]
	} else if _, err := netip.ParseAddr(arg); err != nil && strings.Contains(arg, ":") {
		var portText string
		if host, portText, err = net.SplitHostPort(arg); err != nil {
			return "", 0, usageError(fmt.Sprintf("%q is not a host: write a name, 192.0.2.1, 2001:db8::1 or [2001:db8::1]:7174", arg))
		}
		n, err := strconv.ParseUint(portText, 10, 16)
		if err != nil || n == 0 {
			return "", 0, usageError(fmt.Sprintf("%q is not a port: write a number from 1 to 65535", portText))
		}
		port = uint16(n)
	}
	if host == "" {
		return "", 0, usageError("HOST is empty")
	}
	return host, port, nil
}

// resolveHost turns a HOST argument into an address. It takes a name, an IPv4
// or IPv6 address with an optional %zone, and an optional port.
func resolveHost(ctx context.Context, arg string, defaultPort uint16) (netip.AddrPort, error) {
	host, port, err := splitHost(arg, defaultPort)
	if err != nil {
		return netip.AddrPort{}, err
	}
	addr, err := netip.ParseAddr(host)
	if err != nil {
		var resolver cm.Resolver = net.DefaultResolver
		if lab, inside := hostnames.Lab(); inside {
			resolver = lab
		} else if strings.Trim(host, "0123456789.") == "" || strings.ContainsAny(host, ":%/") {
			return netip.AddrPort{}, usageError(fmt.Sprintf("%q is neither a host name nor an IP address", host))
		}
		addrs, err := resolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return netip.AddrPort{}, fmt.Errorf("%w; check the name, or give an IP address", err)
		}
		addr = addrs[0]
	}
	if addr = addr.Unmap(); addr.IsUnspecified() || addr.IsMulticast() {
		return netip.AddrPort{}, usageError(fmt.Sprintf("%s is not the address of one host", addr))
	}
	return netip.AddrPortFrom(addr, port), nil
}
