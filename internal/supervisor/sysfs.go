//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/redirect"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/nldev"
)

const (
	deviceDir = redirect.NodeDir
	cmNode    = "rdma_cm"
	stageDir  = "stage"

	verbsMajor     = 231
	firstVerbMinor = 192
)

// tree is a temporary directory that stands in for /sys, and also has dev/infiniband.
// Everyone may read it, because a program may switch users.
type tree struct {
	tempDir
	// first is the number of the first uverbs node. It is above the host's own, so
	// that an open that cannot be intercepted never reaches a real device.
	first int
	// alias is where redirector leads. Both are set before a program runs in redirect mode.
	alias      tempDir
	redirector *redirect.Redirector

	mu      sync.Mutex
	devices []nldev.Device
	written map[string]content // nil once the tree is removed
}

// newTree makes an empty tree, and removes those that dead supervisors have left.
func newTree() (*tree, error) {
	sweep(tempPatterns())
	dir, err := newTempDir(treePatterns())
	if err != nil {
		return nil, err
	}
	t := &tree{tempDir: dir, written: map[string]content{}}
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
	t.alias.remove()
	t.tempDir.remove()
}

// makeAlias makes the short directory in which redirected paths lead into the tree.
func (t *tree) makeAlias() (err error) {
	if t.alias, err = newTempDir(aliasPatterns); err != nil {
		return errors.New("none of /tmp, /var/tmp and /dev/shm is writable")
	}
	t.redirector = redirect.New(t.alias.dir)
	links := map[string]string{deviceDir: t.dir + deviceDir}
	if len(t.alias.dir+"/") == redirect.ShortestDir {
		// Compiled code may share the piece that is replaced with the path of another class.
		classes, _ := filepath.Glob("/sys/class/*")
		for _, class := range classes {
			if !isRDMA(filepath.Base(class)) {
				links[class] = class
			}
		}
	}
	for _, class := range rdmaClasses {
		links["/sys/class/"+class] = t.dir + "/class/" + class
	}
	err = mkdirAll(filepath.Dir(t.redirector.Path(redirect.ClassDir)))
	for from, to := range links {
		err = cmp.Or(err, os.Symlink(to, t.redirector.Path(from)))
	}
	return err
}

// nodeDir returns how a program's constants spell deviceDir.
func (t *tree) nodeDir() string {
	if t.redirector == nil {
		return deviceDir
	}
	return t.redirector.Path(deviceDir)
}

func (t *tree) nodeName(device int) string { return "uverbs" + strconv.Itoa(t.first+device) }

// cmDevice stands for rdma_cm where a device is named by its position.
const cmDevice = -1

// rdev returns the major and minor number of a device's node.
func (t *tree) rdev(device int) uint64 {
	if device == cmDevice {
		return cmRdev
	}
	return unix.Mkdev(verbsMajor, uint32(firstVerbMinor+t.first+device))
}

// lookup returns the device whose node is at path.
func (t *tree) lookup(path string) (device int, ok bool) {
	dir, name := filepath.Split(path)
	if dir = strings.TrimRight(dir, "/"); dir != deviceDir && dir != t.nodeDir() && dir != t.dir+deviceDir {
		return 0, false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.devices, func(d nldev.Device) bool { return d.Node.Name == name }); i >= 0 {
		return i, true
	}
	return cmDevice, name == cmNode
}

// netlinkDevices returns the devices that are present.
func (t *tree) netlinkDevices() []nldev.Device {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.devices), func(d nldev.Device) bool { return d.Removed })
}

// update makes the tree show devices.
func (t *tree) update(devices []uverbs.Device) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.written == nil {
		return nil
	}
	visible := visibleInterfaces()
	errs := []error{t.putAll(commonFiles())}
	t.devices = nil
	for i, given := range devices {
		own := visible(given.Interface)
		d := nldev.Device{Device: given, Netdev: own.Name, NetdevIndex: own.Index, Node: nldev.Node{Name: t.nodeName(i), Number: t.rdev(i)}}
		t.devices = append(t.devices, d)
		errs = append(errs, t.putAll(nodeFile(d.Node.Name)))
		if d.Removed {
			errs = append(errs, t.drop(classDir(d.Name)), t.drop(nodeClassDir(d.Node.Name)))
		} else {
			errs = append(errs, t.putAll(deviceFiles(&d, visible)))
		}
	}
	return cmp.Or(errs...) // they have one cause
}

// count makes the tree show a device's counters.
func (t *tree) count(device string, counters []uverbs.Counter) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.written == nil || !slices.ContainsFunc(t.devices, func(d nldev.Device) bool { return d.Name == device && !d.Removed }) {
		return nil
	}
	return t.putAll(counterFiles(device, counters))
}

func (t *tree) drop(dir string) error {
	maps.DeleteFunc(t.written, func(name string, _ content) bool { return strings.HasPrefix(name, dir) })
	if !filepath.IsLocal(dir) {
		return nil
	}
	return os.RemoveAll(filepath.Join(t.dir, dir))
}

func (t *tree) putAll(all files) error {
	for name, c := range all {
		if err := t.put(name, c); err != nil {
			return err
		}
	}
	return nil
}

// put replaces a file whole, since programs may read it at any time. A counter is
// overwritten, which is cheaper, and which a program that keeps it open then sees.
func (t *tree) put(name string, c content) error {
	old, exists := t.written[name]
	if exists && old == c {
		return nil
	}
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%q is no name for a sysfs file", name)
	}
	path, fresh := filepath.Join(t.dir, name), filepath.Join(t.dir, ".new")
	var err error
	switch {
	case !exists:
		if err = c.create(path); errors.Is(err, fs.ErrNotExist) {
			err = cmp.Or(mkdirAll(filepath.Dir(path)), c.create(path))
		}
	case c.kind == counterFile && len(c.text) >= len(old.text):
		err = c.write(path, 0)
	default:
		_ = os.Remove(fresh)
		if err = c.create(fresh); err == nil {
			err = os.Rename(fresh, path)
		}
	}
	if err == nil {
		t.written[name] = c
	}
	return err
}

func (c content) create(path string) error {
	switch c.kind {
	case symlink:
		return os.Symlink(c.text, path)
	case directory:
		return mkdirAll(path)
	default:
		return c.write(path, unix.O_CREAT|unix.O_TRUNC)
	}
}

func (c content) write(path string, flags int) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC|flags, 0o600)
	if err == nil {
		defer closeFD(fd)
		_, err = unix.Write(fd, []byte(c.text+"\n"))
	}
	if mode := uint32(0o444); err == nil && flags&unix.O_CREAT != 0 {
		if c.kind == counterFile {
			mode |= 0o200
		}
		err = unix.Fchmod(fd, mode)
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}
