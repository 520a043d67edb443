package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/internal/rundir"
	"github.com/gorxe/gorxe/roce"
)

// machine is what /proc and /sys say. A file that cannot be read counts as empty.
type machine struct {
	root fs.FS
	// served, if set, returns the index of an interface and those of the uppers that its device serves.
	served func(index int) []int
}

func (m machine) read(name string) string {
	text, _ := fs.ReadFile(m.root, name)
	return strings.TrimSpace(string(text))
}

func (m machine) has(name string) bool {
	_, err := fs.Stat(m.root, name)
	return err == nil
}

// sockets returns the inodes of the sockets in a table of /proc/net whose
// column matches.
func (m machine) sockets(table string, column, inodeColumn int, match func(string) bool) (inodes []string) {
	for line := range strings.Lines(m.read("proc/thread-self/net/" + table)) {
		if f := strings.Fields(line); len(f) > max(column, inodeColumn) && match(f[column]) {
			inodes = append(inodes, f[inodeColumn])
		}
	}
	return inodes
}

// claims returns the sockets that claim the interface with that index, or any interface
// if it is 0. Anyone can bind such a name. A gorxe also has a packet socket that only
// sends, there or on the interface below, or else the RoCE port. So opened tells its claims from the others.
func (m machine) claims(index int, opened bool) []string {
	sending := map[string]bool{}
	for _, s := range netdev.Senders(m.read("proc/thread-self/net/packet")) {
		sending[strconv.Itoa(s.Index)] = true
		if m.served != nil {
			for _, upper := range m.served(s.Index) {
				sending[strconv.Itoa(upper)] = true
			}
		}
	}
	// The packaged service's claim stands, whoever has the abstract name.
	reserved := map[string]bool{}
	m.sockets("unix", 7, 6, func(socket string) bool {
		reserved[rundir.Name(socket)] = true
		return false
	})
	var found []string
	for _, withPacketSocket := range []bool{true, false} {
		for _, inode := range m.sockets("unix", 7, 6, func(name string) bool {
			claimed, ok := strings.CutPrefix(cmp.Or(rundir.Name(name), name), "@gorxe/interface/")
			return ok && !reserved[name] && (index == 0 || claimed == strconv.Itoa(index)) && sending[claimed] == withPacketSocket
		}) {
			if opened == (withPacketSocket || m.isOnUDPLink(inode, len(sending) > 0)) {
				found = append(found, inode)
			}
		}
	}
	return found
}

// isOnUDPLink reports whether the holder of a claim has the RoCE port too. One that this user
// cannot see is taken to, unless the kernel or another gorxe may be who has it.
func (m machine) isOnUDPLink(claim string, otherGorxe bool) bool {
	ports := m.onRoCEPort()
	if len(ports) == 0 {
		return false
	}
	claimants, holders := m.holders([]string{claim}), m.holders(ports)
	if len(claimants)+len(holders) == 0 {
		return !otherGorxe && !m.has("sys/module/rdma_rxe")
	}
	return slices.ContainsFunc(claimants, func(c string) bool { return slices.Contains(holders, c) })
}

// owners returns the claims of gorxes.
func (m machine) owners(index int) []string { return m.claims(index, true) }

func (m machine) onRoCEPort() []string {
	suffix := fmt.Sprintf(":%04X", roce.Port)
	match := func(local string) bool { return strings.HasSuffix(local, suffix) }
	return append(m.sockets("udp", 1, 9, match), m.sockets("udp6", 1, 9, match)...)
}

// holders names the processes that have one of the sockets open, as far as this
// user may look.
func (m machine) holders(inodes []string) (names []string) {
	if len(inodes) == 0 {
		return nil
	}
	fds, _ := fs.Glob(m.root, "proc/[0-9]*/fd/*") // the pattern is well formed
	for _, fd := range fds {
		target, _ := fs.ReadLink(m.root, fd)
		if inode, ok := strings.CutPrefix(target, "socket:["); ok && slices.Contains(inodes, strings.TrimSuffix(inode, "]")) {
			process := path.Dir(path.Dir(fd))
			names = append(names, fmt.Sprintf("%s (pid %s)", m.read(process+"/comm"), path.Base(process)))
		}
	}
	return slices.Compact(names)
}

func (m machine) privileges(netRaw bool) Finding {
	const grant = "use sudo, run `setcap cap_net_raw+ep` on gorxe, or start a daemon with --group"
	switch {
	case netRaw:
		return checkPrivileges.is(OK, "this process has CAP_NET_RAW, so it can open interfaces")
	case len(m.owners(0)) > 0:
		return checkPrivileges.is(Warn, "no CAP_NET_RAW, so interfaces are used through the gorxe that runs here, or else the UDP link").
			remedy("be the daemon's user or in its --group")
	case len(m.onRoCEPort()) > 0 && m.has("sys/module/rdma_rxe"):
		return checkPrivileges.is(Fail, "no CAP_NET_RAW and no daemon, and the kernel's rdma_rxe has the UDP link's port, so no interface can be opened").
			remedy("run `sudo modprobe -r rdma_rxe`, or %s", grant)
	}
	return checkPrivileges.is(Warn, "no CAP_NET_RAW, so interfaces are opened with the UDP link").remedy("for the packet link, %s", grant)
}

func (m machine) kernel() Finding {
	release := m.read("proc/sys/kernel/osrelease")
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return checkKernel.is(Unknown, "the kernel's release cannot be read").remedy("mount /proc")
	}
	switch {
	case !m.has("proc/thread-self/net/packet"):
		return checkKernel.is(Warn, "Linux %s has no packet sockets loaded, and interfaces need them", release).
			remedy("run `modprobe af_packet`, or use a kernel with CONFIG_PACKET")
	case major < 6 || major == 6 && minor < 2:
		return checkKernel.is(Warn, "Linux %s has packet sockets but takes no super-frames, so bulk transfers are several times slower", release).
			remedy("use Linux 6.2 or later")
	}
	return checkKernel.is(OK, "Linux %s has packet sockets and super-frames", release)
}

func (m machine) port() Finding {
	sockets := m.onRoCEPort()
	if len(sockets) == 0 {
		return checkPort.is(OK, "UDP port %d is free", roce.Port)
	}
	holders, gorxes := m.holders(sockets), m.holders(m.owners(0))
	strangers := slices.DeleteFunc(slices.Clone(holders), func(h string) bool { return slices.Contains(gorxes, h) })
	switch {
	case len(strangers) > 0:
		return checkPort.is(Warn, "UDP port %d is held by %s, which gets the same packets as gorxe and may answer them", roce.Port, strings.Join(strangers, ", ")).
			remedy("stop it, or keep it to another interface")
	case len(holders) > 0:
		return checkPort.is(OK, "UDP port %d is held by %s", roce.Port, strings.Join(holders, ", "))
	case len(m.owners(0)) > 0:
		return checkPort.is(OK, "UDP port %d is held, and another user's gorxe runs here", roce.Port)
	case m.has("sys/module/rdma_rxe"):
		return checkPort.is(OK, "UDP port %d is held by the kernel's rdma_rxe, which matters only on interfaces that have an rxe device", roce.Port)
	}
	return checkPort.is(Unknown, "UDP port %d is held by a process that this user cannot see", roce.Port).
		remedy("run `sudo ss -ulpn sport = %d`", roce.Port)
}

// rivals reports who else answers RoCE on an interface. /sys may show another
// network namespace, so the interface must have the same MAC there.
func (m machine) rivals(index int, name, mac string, trouble Verdict, report func(Finding)) {
	if owners := m.owners(index); len(owners) > 0 {
		who := cmp.Or(strings.Join(m.holders(owners), ", "), "another user's gorxe")
		report(checkInterface.is(OK, "%s is owned by %s, whose own GID indexes `gorxe gids` shows", name, who))
	}
	if impostors := m.claims(index, false); len(impostors) > 0 {
		who := cmp.Or(strings.Join(m.holders(impostors), ", "), "another user's process")
		report(checkInterface.is(trouble, "%s is claimed by %s, which has not opened it, and keeps gorxe from doing so", name, who).
			remedy("end the process that `sudo ss -xlp src @gorxe/interface/%d` shows", index))
	}
	if m.read("sys/class/net/"+name+"/address") != mac {
		return
	}
	var parsed roce.MAC
	_ = parsed.UnmarshalText([]byte(mac)) // It is the kernel's own text.
	sys, _ := fs.Sub(m.root, "sys")       // The path is valid.
	if device := netdev.KernelRxe(sys, name, mac, gidtable.DefaultGID(parsed)); device != "" {
		report(checkInterface.is(trouble, "%s belongs to the kernel's device %s", name, device).
			remedy("run `rdma link delete %s`, or use another interface", device))
	}
	m.adapters(name, mac, trouble, report)
}
