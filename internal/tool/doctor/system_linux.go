package doctor

import (
	"errors"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/roce"
)

func thisMachine() machine { return machine{root: os.DirFS("/"), served: listLinks().Served} }

// listLinks returns the interfaces, or none if they cannot be listed.
func listLinks() netdev.Links {
	links, _ := netlink.LinkList()
	return netdev.Index(links)
}

// System reports on privileges, the kernel, the RoCE port and gorxe exec.
func System(report func(Finding)) {
	m := thisMachine()
	report(m.privileges(hasNetRaw()))
	report(m.kernel())
	report(m.port())
	mode, err := supervisor.Probe()
	report(describeExec(mode, err))
	if missing := supervisor.CheckProvider(); missing != nil && err == nil {
		cause, remedy, _ := strings.Cut(missing.Error(), "; ")
		report(checkExec.is(Warn, "%s, so only a program that brings its own will find a device", cause).remedy("%s", remedy))
	}
}

// hasNetRaw reports whether the process has CAP_NET_RAW over its network namespace.
func hasNetRaw() bool {
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) != nil ||
		caps[0].Effective&(1<<unix.CAP_NET_RAW) == 0 {
		return false
	}
	ns, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return true
	}
	defer ns.Close()
	// The kernel hides an owner that is above this process's user namespace.
	owner, err := unix.IoctlRetInt(int(ns.Fd()), unix.NS_GET_USERNS)
	if err == nil {
		unix.Close(owner)
	}
	return !errors.Is(err, unix.EPERM)
}

func describeExec(mode supervisor.Mode, err error) Finding {
	switch {
	case err != nil:
		return checkExec.is(Fail, "gorxe exec cannot run programs: %v", err)
	case mode == supervisor.Trap:
		return checkExec.is(Warn, "gorxe exec works in %s mode, where a signal can make a program's stat fail with EINTR", mode).
			remedy("allow user namespaces")
	}
	return checkExec.is(OK, "gorxe exec works, in %s mode", mode)
}

// Survey reports on every interface that is no port of a bridge or bond,
// without opening any. It fails only if none is usable.
func Survey(report func(Finding)) {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		report(checkInterface.is(Unknown, "cannot list the interfaces: %v", err))
		return
	}
	found, all := false, netdev.Index(links)
	for _, l := range links {
		attrs, vrf := l.Attrs(), all.VRF(l)
		if netdev.Ethernet(l) && attrs.Index != vrf && (attrs.MasterIndex == 0 || attrs.MasterIndex == vrf) {
			_, usable := surveyInterface(attrs.Name, Warn, report)
			found = found || usable
		} else if !netdev.Ethernet(l) && attrs.RawFlags&(unix.IFF_LOWER_UP|unix.IFF_LOOPBACK) == unix.IFF_LOWER_UP {
			report(checkInterface.is(OK, "%s is up, and takes the UDP link since it is not Ethernet", attrs.Name))
			found = true
		}
	}
	if !found {
		report(checkInterface.is(Fail, "no Ethernet interface is ready; demo, repro, decode and exec without -i need none").
			remedy("set one up, or make a pair with `ip link add type veth`"))
	}
}

// surveyOne reports on an interface, and on the route to host if that is valid.
func surveyOne(name string, host netip.Addr, report func(Finding)) {
	if gids, usable := surveyInterface(name, Fail, report); usable && host.IsValid() {
		surveyRoute(gids, host, report)
	}
}

func surveyInterface(name string, trouble Verdict, report func(Finding)) (gids []gidtable.Entry, usable bool) {
	table := gidtable.New()
	watcher, err := gidtable.Watch(gidtable.WatchConfig{Interface: name}, func(events []gidtable.Event) {
		for _, e := range events {
			table.Apply(e)
		}
	})
	if err != nil { // It is gone, or is why the interface could not be opened.
		return nil, false
	}
	_ = watcher.Close() // The table is complete either way.
	port, gids := table.Port(), table.Entries()
	usable = describePort(port, gids, table.Missing(watcher.Excluded()), trouble, report)
	thisMachine().rivals(port.Interface.Index, name, port.Interface.MAC.String(), trouble, report)
	return gids, usable
}

func surveyRoute(gids []gidtable.Entry, host netip.Addr, report func(Finding)) {
	r, ok := describeRoute(gids, host, report)
	if !ok {
		return
	}
	neighbours, _ := netlink.NeighList(r.source.Interface.Index, netlink.FAMILY_ALL) // none is as good as unknown
	known := checkNeighbour.is(Unknown, "the kernel has no MAC for %v yet", r.nextHop)
	for _, n := range neighbours {
		if addr, _ := netip.AddrFromSlice(n.IP); addr.Unmap() == r.nextHop && len(n.HardwareAddr) > 0 {
			known = checkNeighbour.is(OK, "%v was last seen at %v", r.nextHop, n.HardwareAddr)
		}
	}
	report(known)
	report(checkCM.is(Unknown, "the peer and the path cannot be tried without the interface"))
}

// lookUpRoute returns the source address and the gateway, if any, of the kernel's
// route to dst through one of the interfaces. src is zero if there is none.
func lookUpRoute(dst netip.Addr, ifaces []gidtable.Interface) (src, gateway netip.Addr) {
	if len(ifaces) == 0 {
		return src, gateway
	}
	q := netdev.Query{Dst: dst}
	for _, u := range listLinks().Above(ifaces[0].Index) {
		if u.Barrier != nil {
			q.Shielded = append(q.Shielded, u.Attrs().Index)
		}
	}
	for _, iface := range ifaces {
		q.Through = append(q.Through, netdev.Exit{Index: iface.Index, VRF: iface.VRF})
	}
	r, _ := netdev.FindRoute(new(netlink.Handle), q) // an error means none
	if r.NextHop != dst {
		gateway = r.NextHop
	}
	return r.Src, gateway
}

// routeMTU returns the MTU of the host's route, or 0.
func routeMTU(src, dst netip.Addr, iface int) int {
	mtu, _ := netdev.PathMTU(netdev.Flow{Src: src, Dst: dst.WithZone(""), Port: roce.Port, Interface: iface}) // 0 with an error
	return mtu
}
