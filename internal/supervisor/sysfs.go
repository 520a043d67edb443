//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

const (
	deviceDir = "/dev/infiniband"
	cmNode    = "rdma_cm"
	stageDir  = "stage"

	verbsMajor     = 231
	firstVerbMinor = 192
)

// tree is a temporary directory that stands in for both /sys and /dev/infiniband.
// Everyone may read it, because a program may switch users.
type tree struct {
	tempDir
	// first is the number of the first uverbs node. It is above the host's own, so
	// that an open that cannot be intercepted never reaches a real device.
	first int

	mu      sync.Mutex
	devices int
	written map[string]string // nil once the tree is removed
}

// newTree makes an empty tree, and removes those that dead supervisors have left.
func newTree() (*tree, error) {
	sweep(tempPrefixes())
	dir, err := newTempDir(tempPrefixes())
	if err != nil {
		return nil, err
	}
	t := &tree{tempDir: dir, written: map[string]string{}}
	hosts, _ := filepath.Glob(deviceDir + "/uverbs*")
	for _, node := range hosts {
		if n, err := strconv.Atoi(strings.TrimPrefix(filepath.Base(node), "uverbs")); err == nil {
			t.first = max(t.first, n+1)
		}
	}
	return t, nil
}

func (t *tree) remove() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.written = nil
	t.tempDir.remove()
}

func (t *tree) nodeName(device int) string { return "uverbs" + strconv.Itoa(t.first+device) }

// isCM is what lookup returns for rdma_cm.
const isCM = -1

// lookup returns the device whose node is at path.
func (t *tree) lookup(path string) (device int, ok bool) {
	dir, name := filepath.Split(path)
	if dir != deviceDir+"/" && dir != t.dir+"/" {
		return 0, false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.devices {
		if name == t.nodeName(i) {
			return i, true
		}
	}
	return isCM, name == cmNode
}

// update makes the tree show devices. Files are replaced whole, as the library
// reads them on every query.
func (t *tree) update(devices []uverbs.Device) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.written == nil {
		return nil
	}
	t.devices = len(devices)
	errs := []error{
		mkdirAll(filepath.Join(t.dir, stageDir)), t.link(cmNode),
		mkdirAll(filepath.Join(t.dir, "class/infiniband")), // namespace mode mounts it even if it is empty
		t.put("class/infiniband_verbs/abi_version", strconv.Itoa(abi.VerbsVersion)),
		t.put("class/misc/rdma_cm/abi_version", strconv.Itoa(abi.CMVersion)),
	}
	for i, d := range devices {
		errs = append(errs, t.link(t.nodeName(i)))
		for _, f := range t.describe(i, d) {
			errs = append(errs, t.put(f[0], f[1]))
		}
	}
	return cmp.Or(errs...) // they have one cause
}

// describe returns the names and contents of a device's files.
func (t *tree) describe(i int, d uverbs.Device) [][2]string {
	node, dev := "class/infiniband_verbs/"+t.nodeName(i)+"/", "class/infiniband/"+d.Name+"/"
	port := dev + "ports/1/"
	guid := fmt.Sprintf("%04x:%04x:%04x:%04x", d.GUID>>48, uint16(d.GUID>>32), uint16(d.GUID>>16), uint16(d.GUID))
	state, physical := "1: DOWN", "3: Disabled"
	if d.Active {
		state, physical = "4: ACTIVE", "5: LinkUp"
	}
	visible := visibleInterfaces()
	files := [][2]string{
		{node + "ibdev", d.Name},
		{node + "dev", fmt.Sprintf("%d:%d", verbsMajor, firstVerbMinor+t.first+i)},
		{node + "abi_version", strconv.Itoa(abi.ProviderVersion)},
		{node + "device/modalias", "rdma_device:Nrxe"},
		{dev + "node_type", "1: CA"}, {dev + "node_desc", "gorxe"}, {dev + "fw_ver", "0.0.0"},
		{dev + "node_guid", guid}, {dev + "sys_image_guid", guid},
		{dev + "parent", d.Interface},
		{dev + "device/modalias", "rdma_device:Nrxe"},
		{dev + "device/net/" + visible(d.Interface) + "/dev_port", "0"},
		{port + "pkeys/0", "0xffff"}, {port + "link_layer", "Ethernet"},
		{port + "state", state}, {port + "phys_state", physical},
	}
	for slot, g := range d.GIDs {
		n := strconv.Itoa(slot)
		files = append(files,
			[2]string{port + "gid_attrs/types/" + n, "RoCE v2"},
			[2]string{port + "gid_attrs/ndevs/" + n, visible(g.Interface)},
			[2]string{port + "gids/" + n, netip.AddrFrom16(g.Value).StringExpanded()})
	}
	return files
}

// visibleInterfaces returns a function that replaces the name of an interface
// that the program cannot see, which libibverbs would reject, by the loopback's.
func visibleInterfaces() func(string) string {
	known := map[string]bool{}
	interfaces, _ := net.Interfaces()
	for _, i := range interfaces {
		known[i.Name] = true
	}
	return func(name string) string {
		if known[name] {
			return name
		}
		return "lo"
	}
}

func (t *tree) link(name string) error {
	if err := os.Symlink(os.DevNull, filepath.Join(t.dir, name)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func (t *tree) put(name, content string) error {
	if old, ok := t.written[name]; ok && old == content {
		return nil
	}
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%q is no name for a sysfs file", name)
	}
	path, fresh := filepath.Join(t.dir, name), filepath.Join(t.dir, ".new")
	err := cmp.Or(mkdirAll(filepath.Dir(path)), os.WriteFile(fresh, []byte(content+"\n"), 0o600), os.Chmod(fresh, 0o644))
	if err == nil {
		err = os.Rename(fresh, path)
	}
	if err == nil {
		t.written[name] = content
	}
	return err
}
