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

// rows returns the lines of a table of /proc/net that have at least that many columns.
func (m machine) rows(table string, columns int) (rows [][]string) {
	for line := range strings.Lines(m.read("proc/thread-self/net/" + table)) {
		if fields := strings.Fields(line); len(fields) >= columns {
			rows = append(rows, fields)
		}
	}
	return rows
}

// sendingInterfaces returns the indexes of the interfaces that have a packet socket which only
// sends, as a gorxe's does, and those of the uppers that its device serves.
func (m machine) sendingInterfaces() map[string]bool {
	sending := map[string]bool{}
	for _, s := range netdev.Senders(m.read("proc/thread-self/net/packet")) {
		sending[strconv.Itoa(s.Index)] = true
		if m.served != nil {
			for _, upper := range m.served(s.Index) {
				sending[strconv.Itoa(upper)] = true
			}
		}
	}
	return sending
}

// claims returns the inodes of the sockets that claim the interface with that index, or any
// interface if it is 0. Anyone can bind such a name, so an owner is only one that has also
// opened the interface, with a packet socket or the RoCE port.
func (m machine) claims(index int) (owners, impostors []string) {
	const inodeColumn, nameColumn = 6, 7
	sending, sockets := m.sendingInterfaces(), m.rows("unix", nameColumn+1)
	// The packaged service's claim stands, whoever has the abstract name.
	reserved := map[string]bool{}
	for _, s := range sockets {
		reserved[rundir.Name(s[nameColumn])] = true
	}
	for _, s := range sockets {
		inode, name := s[inodeColumn], s[nameColumn]
		switch claimed, ok := strings.CutPrefix(cmp.Or(rundir.Name(name), name), "@gorxe/interface/"); {
		case !ok || reserved[name] || index != 0 && claimed != strconv.Itoa(index):
		case sending[claimed] || m.isOnUDPLink(inode, len(sending) > 0):
			owners = append(owners, inode)
		default:
			impostors = append(impostors, inode)
		}
	}
	return owners, impostors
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

// allOwners returns the claims of the gorxes on any interface.
func (m machine) allOwners() []string {
	owners, _ := m.claims(0)
	return owners
}

// onRoCEPort returns the inodes of the UDP sockets that are bound to it.
func (m machine) onRoCEPort() (inodes []string) {
	const localColumn, inodeColumn = 1, 9
	for _, s := range append(m.rows("udp", inodeColumn+1), m.rows("udp6", inodeColumn+1)...) {
		if strings.HasSuffix(s[localColumn], fmt.Sprintf(":%04X", roce.Port)) {
			inodes = append(inodes, s[inodeColumn])
		}
	}
	return inodes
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
	case len(m.allOwners()) > 0:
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
	owners := m.allOwners()
	holders, gorxes := m.holders(sockets), m.holders(owners)
	strangers := slices.DeleteFunc(slices.Clone(holders), func(h string) bool { return slices.Contains(gorxes, h) })
	switch {
	case len(strangers) > 0:
		return checkPort.is(Warn, "UDP port %d is held by %s, which gets the same packets as gorxe and may answer them", roce.Port, strings.Join(strangers, ", ")).
			remedy("stop it, or keep it to another interface")
	case len(holders) > 0:
		return checkPort.is(OK, "UDP port %d is held by %s", roce.Port, strings.Join(holders, ", "))
	case len(owners) > 0:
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
	owners, impostors := m.claims(index)
	if len(owners) > 0 {
		who := cmp.Or(strings.Join(m.holders(owners), ", "), "another user's gorxe")
		report(checkInterface.is(OK, "%s is owned by %s, whose own GID indexes `gorxe gids` shows", name, who))
	}
	if len(impostors) > 0 {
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
