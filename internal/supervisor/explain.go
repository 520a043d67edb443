//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// warn reports, once for each text, something that keeps a thread from its device.
func (p *Process) warn(t thread, format string, args ...any) {
	p.warnOnce(t.String()+" ", fmt.Sprintf(format, args...))
}

func (p *Process) warnOnce(subject, text string) {
	p.mu.Lock()
	const most = 100
	skip := p.warned[text] || len(p.warned) >= most
	if !skip {
		p.warned[text] = true
	}
	p.mu.Unlock()
	if !skip {
		p.log.Warn(subject + text)
	}
}

// noteLister remembers that a thread's process has listed the devices.
func (p *Process) noteLister(t thread) {
	pid := t.pid()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listers.Put(pid, struct{}{})
}

// explainUnreadPath warns if the path that err kept from the supervisor is likely
// to be a device's. Programs without RDMA hide their memory too, and lose nothing.
func (p *Process) explainUnreadPath(t thread, err error) {
	if !errors.Is(err, os.ErrPermission) {
		return
	}
	pid := t.pid()
	p.mu.Lock()
	_, likely := p.listers.Get(pid)
	p.mu.Unlock()
	if likely {
		p.warn(t, "cannot open a device: %v", explainAccess(err))
	}
}

// explainUnseenFile warns if the descriptor that err kept from the supervisor has
// the number of an open device file.
func (p *Process) explainUnseenFile(t thread, fd uint32, err error) {
	if !errors.Is(err, os.ErrPermission) {
		return
	}
	likely := false
	p.mu.Lock()
	for _, f := range p.files {
		likely = likely || f.number.Load() == fd
	}
	p.mu.Unlock()
	if likely {
		p.warn(t, "has lost its device: %v", explainAccess(err))
	}
}

// copyFailure returns the errno for a failed copy from or to the program, and warns
// unless a bad address is to blame.
func (p *Process) copyFailure(c *call, err error) syscall.Errno {
	if !errors.Is(err, os.ErrPermission) {
		return unix.EFAULT
	}
	p.warn(thread(c.tid), "has lost its device: %v", explainAccess(err))
	return unix.EPERM
}

// explainAccess says why a program's memory or descriptors cannot be reached.
func explainAccess(err error) error {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	return explainAccessUnder(string(bytes.TrimSpace(scope)), err)
}

func explainAccessUnder(yamaScope string, err error) error {
	if yamaScope == "2" || yamaScope == "3" {
		return fmt.Errorf("cannot reach the program's memory (%w): Yama forbids it, as kernel.yama.ptrace_scope is %s; "+
			"it must be 0 or 1, or 2 with CAP_SYS_PTRACE", err, yamaScope)
	}
	return fmt.Errorf("cannot reach the program's memory (%w): the program must not be non-dumpable, as PR_SET_DUMPABLE or a change of user makes it, "+
		"and the seccomp or security policy must allow process_vm_readv and process_vm_writev", err)
}

// explainExhaustion adds the remedy to an error that comes from a resource limit.
func explainExhaustion(err error) error {
	switch {
	case errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE):
		return fmt.Errorf("%w; raise the limit on descriptors with ulimit -n before gorxe starts", err)
	case errors.Is(err, unix.EFBIG):
		return fmt.Errorf("%w; the file is sparse, so lift the limit on file sizes with ulimit -f unlimited before gorxe starts", err)
	}
	return err
}
