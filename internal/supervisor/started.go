//go:build linux && (amd64 || arm64)

package supervisor

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/redirect"
)

// goCPUSet is the size of the set with which Go's runtime first counts the CPUs.
const goCPUSet = 8192

// startFilter intercepts, in redirect mode, a call that a C library or Go's runtime makes
// before any of a program's own code runs. No handler is set yet whose signal could fail it.
func startFilter(mode Mode) []bpf.Instruction {
	if mode != Redirect {
		return nil
	}
	trap := []bpf.Instruction{notify}
	return slices.Concat(
		onCall(redirect.LoadedCall, trap),
		onCall(unix.SYS_SCHED_GETAFFINITY, ifArg(0, 0, ifArg(1, goCPUSet, trap))))
}

// started redirects a process that has begun a program or loaded a library.
func (p *Process) started(c *call) {
	_ = p.tree.redirector.Apply(int(c.tid)) // discover names a failure that matters
	if c.number == redirect.LoadedCall && c.args[0] == redirect.LoadedMark {
		c.succeed(0)
		return
	}
	p.warnOfScript(thread(c.tid))
	c.pass()
}

var interpreter = regexp.MustCompile(`^(a|ba|da|k|z)?sh$|^(python|perl|ruby|node|lua|tclsh)[0-9.]*$`)

// warnOfScript names the remedy for a program that gets a device's path from its arguments or its script.
func (p *Process) warnOfScript(t thread) {
	args := strings.Split(t.read("cmdline"), "\x00")
	names := strings.HasPrefix
	if interpreter.MatchString(filepath.Base(args[0])) {
		names = strings.Contains
		if i := slices.IndexFunc(args[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") }); i >= 0 {
			args = append(args, p.readNewScript(t, args[1+i]))
		}
	}
	for path, instead := range map[string]string{redirect.ClassDir: "/class/infiniband", redirect.NodeDir: redirect.NodeDir} {
		// A script that follows the advice may still hold the path.
		if slices.ContainsFunc(args[1:], func(s string) bool { return names(s, path) && !strings.Contains(s, sysfsVariable) }) {
			p.warn(t, "names %s, where a script or an argument finds no device in redirect mode: use $%s%s, or namespace mode, "+
				"which needs user namespaces or CAP_SYS_ADMIN, and on Ubuntu sysctl kernel.apparmor_restrict_unprivileged_userns=0",
				path, sysfsVariable, instead)
		}
	}
}

// scriptKey names a script as it was at one time.
type scriptKey struct {
	inode
	size    int64
	changed unix.Timespec
}

// readNewScript returns the start of a file that a thread names, unless it has been read
// before. A build starts the same long script, such as libtool, for each file.
func (p *Process) readNewScript(t thread, name string) string {
	path := t.file("cwd/" + name)
	if filepath.IsAbs(name) {
		path = t.file("root" + name)
	}
	// Opening a device or a pipe has effects, and /dev/stdin would be the supervisor's.
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || strings.HasPrefix(name, "/dev/") || strings.HasPrefix(name, "/proc/") {
		return ""
	}
	key := scriptKey{inode{st.Dev, st.Ino}, st.Size, st.Ctim}
	p.mu.Lock()
	_, known := p.scripts.Get(key)
	p.scripts.Put(key, struct{}{})
	p.mu.Unlock()
	if known {
		return ""
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 1<<20))
	return string(text)
}
