//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
)

// discover answers libibverbs' first step in listing devices, the request for an RDMA
// netlink socket. It is the moment to hook the library, and to name what would keep it
// from finding a device.
func (p *Process) discover(c *call) {
	t := thread(c.tid)
	if err := c.read(0, make([]byte, 1)); errors.Is(err, unix.EPERM) {
		p.warn(t, "will find no device: %v", explainAccess(err))
		c.fail(unix.EPROTONOSUPPORT)
		return
	}
	p.noteLister(t)
	library, err := p.checkLibrary(t)
	if err != nil && c.waiting() {
		p.warn(t, "may find no device: %v", explainExhaustion(err))
	}
	if p.mode == Redirect { // again, as not every loader can tell of its libraries
		if err := p.tree.redirector.Apply(int(t)); err != nil && c.waiting() {
			p.warn(t, "will find no device: %v; try --mode trap", explainExhaustion(err))
		}
	}
	// Opening a device tells of any other failure.
	if err := p.markDeviceCalls(t); errors.Is(err, errNoLibrary) && library != "" && p.mode == Redirect {
		p.warn(t, "will find no device: %s does not hold the path %s, so it cannot be redirected; try --mode trap", library, deviceDir)
	}
	if err := p.openNetlink(c); err != nil && c.waiting() {
		p.warn(t, "gets no RDMA netlink socket, because %v. libibverbs does without, but ibv_fork_init then hides registered pages from a child",
			explainExhaustion(err))
		c.fail(unix.EPROTONOSUPPORT)
	}
}

const sysfsVariable = "SYSFS_PATH"

// checkLibrary returns the path of a process's libibverbs, if it has one, and warns of what that lacks.
func (p *Process) checkLibrary(t thread) (string, error) {
	maps, err := procmem.Mappings(int(t))
	if err != nil {
		return "", err
	}
	for _, m := range maps {
		if !strings.HasPrefix(filepath.Base(m.Path), "libibverbs") {
			continue
		}
		if !hasProvider(t, filepath.Dir(m.Path)) {
			p.warn(t, "will find no device: %v", errNoProvider)
		}
		if p.mode != Namespace && t.getenv(sysfsVariable) != p.tree.dir {
			p.warn(t, "has lost %s=%s, without which libibverbs cannot read the device's sysfs files, such as its P_Keys, in %s mode; keep that variable",
				sysfsVariable, p.tree.dir, p.mode)
		}
		return m.Path, nil
	}
	return "", nil
}

var errNoProvider = errors.New("libibverbs' rxe provider (librxe-rdmav*.so) is not installed; " +
	"install ibverbs-providers on Debian or Ubuntu, or libibverbs on Fedora")

// CheckProvider fails, with the remedy after "; ", if the system's libibverbs lacks the rxe provider.
func CheckProvider() error {
	if !hasProvider(thread(os.Getpid()), "/usr/local/lib*") {
		return errNoProvider
	}
	return nil
}

// hasProvider looks for the rxe provider wherever a libibverbs in libraryDir might load it from.
func hasProvider(t thread, libraryDir string) bool {
	dirs := append(filepath.SplitList(t.getenv("LD_LIBRARY_PATH")), libraryDir, "/usr/lib*", "/usr/lib/*-linux-*")
	for _, dir := range dirs {
		for _, sub := range []string{"libibverbs", "."} {
			if found, _ := filepath.Glob(filepath.Join(t.file("root"), dir, sub, "librxe*.so")); len(found) > 0 {
				return true
			}
		}
	}
	return strings.Contains(t.getenv("RDMAV_DRIVERS"), "rxe")
}
