package netdev

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A process that may not read the IPsec policies can still see what they do to a UDP
// socket that it connects, which sends nothing:
//
//	a policy blocks               connect fails with EPERM
//	it has its SA                 the path MTU is the route's, less the room for ESP or AH
//	it waits for its SA           the route is a black hole on the loopback interface
//
// The last holds only while net.core.xfrm_larval_drop is 1, which is the default.

// maxPathMTU is the most that the kernel reports for IPv4.
const maxPathMTU = 65535

// Probe returns what the outgoing policies of the current thread's namespace demand of
// a flow. mtu is that of its interface. As a packet would, it has the key manager ask for a missing SA.
func Probe(f Flow, mtu int) (Demand, error) {
	seen, err := connect(f, mtu)
	if errors.Is(err, errUnrouted) && f.Interface != 0 { // The route may leave by another interface.
		f.Interface = 0
		seen, err = connect(f, mtu)
	}
	if err == nil && seen.demand == Bare && seen.mtu != min(mtu, maxPathMTU) {
		return explainMTU(f, mtu, seen)
	}
	if errors.Is(err, errUnrouted) {
		err = nil
	}
	return seen.demand, err
}

// PathMTU returns the MTU of a flow's route in the current thread's namespace, with what
// the host has learnt from routers, and less what IPsec adds.
func PathMTU(f Flow) (int, error) {
	seen, err := connect(f, maxPathMTU)
	return seen.mtu, err
}

// errUnrouted means that the look-up failed before it came to the policies.
var errUnrouted = errors.New("no route")

// socketPath is what a connected socket shows.
type socketPath struct {
	demand Demand
	mtu    int
}

func connect(f Flow, mtu int) (socketPath, error) {
	family, level, option := unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_MTU
	var src, dst unix.Sockaddr = &unix.SockaddrInet6{Addr: f.Src.As16()}, &unix.SockaddrInet6{Addr: f.Dst.As16(), Port: int(f.Port)}
	if f.Dst.Is4() {
		family, level, option = unix.AF_INET, unix.IPPROTO_IP, unix.IP_MTU
		src, dst = &unix.SockaddrInet4{Addr: f.Src.As4()}, &unix.SockaddrInet4{Addr: f.Dst.As4(), Port: int(f.Port)}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return socketPath{}, errUnrouted
	} else if err != nil {
		return socketPath{}, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	// The source may be a GID that the interface has no address for.
	if errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, f.Interface),
		unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1), unix.Bind(fd, src)) != nil {
		return socketPath{}, errUnrouted
	}
	if err := unix.Connect(fd, dst); errors.Is(err, unix.EPERM) {
		return socketPath{demand: Block}, nil
	} else if err != nil {
		return socketPath{}, errUnrouted
	}
	pathMTU, err := unix.GetsockoptInt(fd, level, option)
	if err != nil {
		return socketPath{}, errUnrouted
	}
	if f.Dst.Is6() && exceedsInterface(fd, mtu) && routeFits(f, mtu) {
		return socketPath{demand: Protect}, nil
	}
	return socketPath{mtu: min(pathMTU, maxPathMTU)}, nil
}

var filler [maxPathMTU]byte

// exceedsInterface reports whether an IPv6 socket's route leads to an interface with
// more than that MTU. An IPv6 black hole keeps the MTU of the route that it stands for,
// so only this shows it. The datagram is never finished, and so never sent.
func exceedsInterface(fd, mtu int) bool {
	return mtu < len(filler) && errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_DONTFRAG, 1)) == nil && unix.Send(fd, filler[:mtu], unix.MSG_MORE) == nil
}

// routeFits reports whether the flow's route, without policies, leads out of an interface with at most that MTU.
func routeFits(f Flow, mtu int) bool {
	route, err := routeOf(f)
	if err != nil || route.Type == unix.RTN_LOCAL {
		return false
	}
	l, err := netlink.LinkByIndex(route.LinkIndex)
	return err == nil && l.Attrs().MTU <= mtu
}

func routeOf(f Flow) (netlink.Route, error) {
	routes, err := netlink.RouteGetWithOptions(f.Dst.AsSlice(), &netlink.RouteGetOptions{SrcAddr: f.Src.AsSlice(), OifIndex: f.Interface})
	if err != nil || len(routes) == 0 {
		return netlink.Route{}, errors.Join(errUnrouted, err)
	}
	return routes[0], nil
}

// explainMTU finds out whether a policy is why a socket's path MTU is not its interface's.
func explainMTU(f Flow, mtu int, seen socketPath) (Demand, error) {
	route, err := routeOf(f)
	if err != nil || route.Type == unix.RTN_LOCAL || route.Encap != nil {
		return Bare, nil //nolint:nilerr // the socket's route is gone, or has an MTU of its own
	}
	bare := route.MTU
	if bare == 0 {
		l, err := netlink.LinkByIndex(route.LinkIndex)
		if err != nil {
			return Bare, fmt.Errorf("look up interface %d: %w", route.LinkIndex, err)
		}
		if bare = l.Attrs().MTU; f.Dst.Is6() {
			if bare, err = Sysctl("ipv6/conf/" + l.Attrs().Name + "/mtu"); err != nil {
				return Bare, err
			}
		}
	}
	if seen.mtu == min(bare, maxPathMTU) {
		return Bare, nil
	}
	if again, err := connect(f, mtu); err != nil || again != seen { // An MTU has changed meanwhile.
		return again.demand, nil //nolint:nilerr // the next probe tells
	}
	return Protect, nil
}

// Sysctl returns a number under /proc/sys/net, for the current thread's namespace.
func Sysctl(name string) (int, error) {
	text, err := os.ReadFile("/proc/sys/net/" + name)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}
