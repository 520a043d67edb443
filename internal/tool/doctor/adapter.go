package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/roce"
)

// maxDefaultGIDs is how many entries at the start of a GID table Linux may keep for the
// port's own interface: one for each type.
const maxDefaultGIDs = 3

// adapters reports the RDMA adapters that have RoCEv2 turned on for an interface, and so
// keep its packets from the host's stack. /sys may show another network namespace, so the
// interface must have the same MAC there.
func (m machine) adapters(name, mac string, trouble Verdict, report func(Finding)) {
	if m.read("sys/class/net/"+name+"/address") != mac {
		return
	}
	// The GIDs of a bond's ports name the bond.
	carriers := append(m.carriers(name), m.target("sys/class/net/"+name+"/master"))
	devices, _ := fs.Glob(m.root, "sys/class/infiniband/*") // the pattern is well formed
	for _, dir := range devices {
		// Only rxe and siw, which are software, have a parent file.
		if netdev := m.roceInterface(dir, carriers); netdev != "" && !m.has(dir+"/parent") {
			report(m.describeAdapter(dir, name, netdev, trouble))
		}
	}
}

// target returns the last element of a symbolic link, or "".
func (m machine) target(link string) string {
	to, err := fs.ReadLink(m.root, link)
	if err != nil {
		return ""
	}
	return path.Base(to)
}

// carriers returns an interface and those below it on which its packets still have their UDP port.
func (m machine) carriers(name string) []string {
	names := []string{name}
	for i := 0; i < len(names); i++ {
		dir := "sys/class/net/" + names[i]
		if m.isKind(names[i], "vxlan", "geneve", "macsec") {
			continue
		}
		entries, _ := fs.ReadDir(m.root, dir)
		for _, e := range entries {
			if lower, ok := strings.CutPrefix(e.Name(), "lower_"); ok && !slices.Contains(names, lower) {
				names = append(names, lower)
			}
		}
	}
	return names
}

func (m machine) isKind(name string, kinds ...string) bool {
	lines := strings.Fields(m.read("sys/class/net/" + name + "/uevent"))
	return slices.ContainsFunc(kinds, func(kind string) bool { return slices.Contains(lines, "DEVTYPE="+kind) })
}

// roceInterface returns the one of the interfaces for which a device has a default RoCEv2 GID,
// or "". An adapter in iWARP mode, or with RoCE off, is still an RDMA device but has none.
func (m machine) roceInterface(device string, interfaces []string) string {
	ports, _ := fs.ReadDir(m.root, device+"/ports")
	for _, port := range ports {
		for index := range maxDefaultGIDs {
			attr := func(name string) string {
				return m.read(fmt.Sprintf("%s/ports/%s/gid_attrs/%s/%d", device, port.Name(), name, index))
			}
			if netdev := attr("ndevs"); netdev != "" && slices.Contains(interfaces, netdev) && attr("types") == "RoCE v2" {
				return netdev
			}
		}
	}
	return ""
}

func (m machine) describeAdapter(dir, name, netdev string, trouble Verdict) Finding {
	device, driver := path.Base(dir), cmp.Or(m.target(dir+"/device/driver"), "unknown")
	handle := m.target(dir+"/device/subsystem") + "/" + m.target(dir+"/device")
	set := "`devlink dev param set " + handle + " name enable_roce value false cmode "
	verb := "keeps"
	var steps string
	switch driver {
	case "mlx5_core", "mlx5_core.sf":
		steps = "run " + set + "driverinit` and `devlink dev reload " + handle + "`, which takes the interface down"
		if m.isKind(netdev, "bond") {
			steps = "take its ports out of " + netdev + ", and for each, like this one, " + steps
		}
	case "ice":
		steps = "run " + set + "runtime`"
	case "bnxt_en":
		steps = "run " + set + "permanent` and reboot, or where Linux lacks that setting `modprobe -r bnxt_re`"
	default:
		verb, trouble = "may keep", Warn
		steps = "see whether `devlink dev param show " + handle + "` has enable_roce, or unload its RDMA module"
	}
	return checkPort.is(trouble, "the RoCE adapter %s (driver %s) %s UDP port %d on %s for itself, ahead of gorxe", device, driver, verb, roce.Port, name).
		remedy("use %s itself, or turn its RoCE off: %s", device, steps)
}
