package netdev

import (
	"io/fs"
	"net/netip"
	"path"
	"strings"
)

// KernelRxe returns the name of the kernel's rxe device on an interface, or "". sys is
// /sys, which may show the interfaces of another network namespace, and shows the RDMA
// devices of all. So the name is not enough: the MAC and the default GID must fit too.
func KernelRxe(sys fs.FS, name, mac string, defaultGID netip.Addr) string {
	read := func(name string) string {
		text, _ := fs.ReadFile(sys, name) // a missing file matches nothing
		return strings.TrimSpace(string(text))
	}
	if read("class/net/"+name+"/address") != mac {
		return ""
	}
	parents, _ := fs.Glob(sys, "class/infiniband/*/parent") // the pattern is well formed
	for _, parent := range parents {
		device := path.Dir(parent)
		gid, err := netip.ParseAddr(read(device + "/ports/1/gids/0"))
		if read(parent) == name && (err != nil || gid.IsUnspecified() || gid == defaultGID) {
			return path.Base(device)
		}
	}
	return ""
}
