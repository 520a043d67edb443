//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// discover handles libibverbs' first step in listing devices, an RDMA netlink
// socket. Refusing it sends the library to sysfs. It is also the moment to
// redirect the library, and to name what would keep it from finding a device.
func (p *Process) discover(c *call) {
	defer c.fail(unix.EPROTONOSUPPORT)
	t := thread(c.tid)
	if err := c.read(0, make([]byte, 1)); errors.Is(err, unix.EPERM) {
		p.warn(t, "will find no device: %v", explainAccess(err))
		return
	}
	p.noteLister(t)
	_ = p.markDeviceCalls(t) // if that fails, opening a device says why
	text, err := os.ReadFile(t.file("maps"))
	if err != nil && c.waiting() {
		p.warn(t, "may find no device: %v", explainExhaustion(err))
	}
	maps := slices.Collect(mappings(bytes.NewReader(text)))
	library := ""
	if i := slices.IndexFunc(maps, isLibibverbs); i >= 0 {
		library = maps[i].path
		if !hasProvider(t, library) {
			p.warn(t, "will find no device: libibverbs' rxe provider (librxe-rdmav*.so) is not installed; "+
				"install ibverbs-providers on Debian or Ubuntu, or libibverbs on Fedora")
		}
	}
	if p.mode == Namespace {
		return
	}
	if library != "" && t.getenv(sysfsVariable) != p.tree.dir {
		p.warn(t, "will find no device: its environment has lost %s=%s, which %s mode needs; keep that variable",
			sysfsVariable, p.tree.dir, p.mode)
	}
	if p.mode == Redirect {
		if err := redirect(t, maps, library, p.tree.dir); err != nil {
			p.warn(t, "will find no device: %v; try --mode trap", err)
		}
	}
}

const sysfsVariable = "SYSFS_PATH"

func isLibibverbs(m mapping) bool { return strings.HasPrefix(filepath.Base(m.path), "libibverbs") }

// hasProvider looks for the rxe provider wherever libibverbs might load it from.
func hasProvider(t thread, library string) bool {
	dirs := append(filepath.SplitList(t.getenv("LD_LIBRARY_PATH")), filepath.Dir(library), "/usr/lib*", "/usr/lib/*-linux-*")
	for _, dir := range dirs {
		for _, sub := range []string{"libibverbs", "."} {
			if found, _ := filepath.Glob(filepath.Join(t.file("root"), dir, sub, "librxe*.so")); len(found) > 0 {
				return true
			}
		}
	}
	return strings.Contains(t.getenv("RDMAV_DRIVERS"), "rxe")
}

// redirect overwrites, in the process's private copy of libibverbs, the
// directory in which it looks for device nodes. Without a library the constant
// is sought in the executable, which need not be an RDMA program at all.
func redirect(t thread, maps []mapping, library, dir string) error {
	mem, err := os.OpenFile(t.file("mem"), os.O_RDWR, 0)
	if err != nil {
		return explainAccess(err)
	}
	defer mem.Close()
	holder := library
	if holder == "" {
		holder, _ = os.Readlink(t.file("exe"))
	}
	found := false
	for _, m := range maps {
		if m.path != holder || m.perms[:2] != "r-" || m.perms[3] != 'p' {
			continue
		}
		image := make([]byte, min(m.end-m.start, 1<<30))
		n, _ := mem.ReadAt(image, int64(m.start))
		found = found || bytes.Contains(image[:n], []byte(dir+"/%s\x00"))
		for at := 0; ; at++ {
			i := bytes.Index(image[at:n], []byte(deviceDir+"/%s\x00"))
			if i < 0 {
				break
			}
			at, found = at+i, true
			if _, err := mem.WriteAt([]byte(dir), int64(m.start)+int64(at)); err != nil {
				return fmt.Errorf("cannot redirect libibverbs: %w", err)
			}
		}
	}
	if !found && library != "" {
		return fmt.Errorf("%s does not hold the path %s, so it cannot be redirected", library, deviceDir)
	}
	return nil
}
