//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/nldev"
)

// files are entries of the tree, by path.
type files map[string]content

// content has the line in a file, or the target of a link.
type content struct {
	kind contentKind
	text string
}

type contentKind uint8

const (
	plainFile contentKind = iota
	counterFile
	symlink
	directory
)

// unreadable is an attribute of an empty GID slot: it opens, and a read fails with EINVAL.
var unreadable = content{symlink, "/proc/self/ns/mnt"}

func (f files) add(dir string, lines map[string]string) {
	for name, line := range lines {
		f[dir+name] = content{plainFile, line}
	}
}

var rdmaClasses = []string{"infiniband", "infiniband_verbs"}

// isRDMA reports whether an entry of the host's /dev or /sys/class belongs to its own RDMA devices.
func isRDMA(name string) bool { return strings.HasPrefix(name, "infiniband") || name == cmNode }

const cmClassDir = "class/misc/" + cmNode + "/"

func classDir(device string) string   { return "class/infiniband/" + device + "/" }
func portDir(device string) string    { return classDir(device) + "ports/1/" }
func nodeClassDir(node string) string { return "class/infiniband_verbs/" + node + "/" }

// nodeFile is a link to the null device, since libraries insist on a character device. Opening it is intercepted.
func nodeFile(name string) files { return files{deviceDir[1:] + "/" + name: {symlink, os.DevNull}} }

func commonFiles() files {
	f := nodeFile(cmNode)
	f[stageDir], f["class/infiniband"] = content{kind: directory}, content{kind: directory}
	f.add("class/infiniband_verbs/", map[string]string{"abi_version": strconv.Itoa(abi.VerbsVersion)})
	f.addNode(cmClassDir, nldev.Node{Name: cmNode, Number: cmRdev}, abi.CMVersion)
	return f
}

// cmRdev is a number among the miscellaneous devices that the kernel could have given rdma_cm.
var cmRdev = unix.Mkdev(10, 260)

func (f files) addNode(dir string, node nldev.Node, version int) {
	major, minor := unix.Major(node.Number), unix.Minor(node.Number)
	f[dir+"subsystem"] = content{symlink, ".."}
	f.add(dir, map[string]string{
		"abi_version": strconv.Itoa(version), "dev": fmt.Sprintf("%d:%d", major, minor),
		"uevent": fmt.Sprintf("MAJOR=%d\nMINOR=%d\nDEVNAME=infiniband/%s\nDEVMODE=0666", major, minor, node.Name),
	})
}

func deviceFiles(d *nldev.Device, visible func(string) net.Interface) files {
	dev, port, node := classDir(d.Name), portDir(d.Name), nodeClassDir(d.Node.Name)
	guid := fmt.Sprintf("%04x:%04x:%04x:%04x", d.GUID>>48, uint16(d.GUID>>32), uint16(d.GUID>>16), uint16(d.GUID))
	// The directories named device are those of an adapter, which kernel rxe lacks. By them,
	// libibverbs finds the provider whatever the name, and programs find the interface.
	const modalias = "rdma_device:Nrxe"
	f := files{dev + "subsystem": {symlink, ".."}}
	f.addNode(node, d.Node, abi.ProviderVersion)
	f.add(node, map[string]string{"ibdev": d.Name, "device/modalias": modalias})
	f.add(dev, map[string]string{
		"node_type": "1: CA", "node_desc": "gorxe", "fw_ver": "", "node_guid": guid, "sys_image_guid": guid,
		"parent": d.Netdev, "uevent": "NAME=" + d.Name,
		"device/modalias": modalias, "device/net/" + d.Netdev + "/dev_port": "0",
	})
	state := "1: DOWN"
	if d.Active {
		state = "4: ACTIVE"
	}
	f.add(port, map[string]string{
		"state":      state,
		"phys_state": fmt.Sprintf("%d: %v", d.Physical, d.Physical),
		"cap_mask":   fmt.Sprintf("0x%08x", uverbs.PortCaps), "rate": uverbs.PortRate, "link_layer": "Ethernet",
		"lid": "0x0", "sm_lid": "0x0", "sm_sl": "0", "lid_mask_count": "0", "pkeys/0": "0xffff",
		uverbs.DriverCounters + "/lifespan": strconv.FormatInt(uverbs.CounterLifespan.Milliseconds(), 10),
	})
	for slot, g := range d.GIDs {
		n := strconv.Itoa(slot)
		kind, netdev := unreadable, unreadable
		if g != (uverbs.GID{}) {
			kind, netdev = content{plainFile, "RoCE v2"}, content{plainFile, visible(g.Interface).Name}
		}
		f[port+"gid_attrs/types/"+n], f[port+"gid_attrs/ndevs/"+n] = kind, netdev
		f[port+"gids/"+n] = content{plainFile, netip.AddrFrom16(g.Value).StringExpanded()}
	}
	return f
}

func counterFiles(device string, counters []uverbs.Counter) files {
	f, port := make(files, len(counters)), portDir(device)
	for _, c := range counters {
		f[port+c.Group+"/"+c.Name] = content{counterFile, strconv.FormatUint(c.Value, 10)}
	}
	return f
}

// visibleInterfaces returns a function that finds an interface by name. In place of
// one that the program cannot see, which libibverbs would reject, it gives the loopback.
func visibleInterfaces() func(string) net.Interface {
	all, _ := net.Interfaces()
	return func(name string) net.Interface {
		if i := slices.IndexFunc(all, func(i net.Interface) bool { return i.Name == name }); i >= 0 {
			return all[i]
		}
		return net.Interface{Index: 1, Name: "lo"}
	}
}
