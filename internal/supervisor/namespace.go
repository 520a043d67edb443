//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// namespaceAttr asks for the launcher's namespaces. Root gets no user
// namespace, in which it could no longer switch users.
func namespaceAttr(attr *syscall.SysProcAttr) {
	attr.Cloneflags = unix.CLONE_NEWNS
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
	}
}

// mountDevices makes the tree's devices appear in /dev and /sys/class of the
// launcher's mount namespace, and gives up the capability that was lent for it.
func mountDevices(tree string) error {
	if err := mount("", "/", unix.MS_REC|unix.MS_SLAVE); err != nil {
		return err
	}
	stage := filepath.Join(tree, stageDir)
	if err := cover("/sys/class", stage, func() error { return addClasses(tree, stage) }); err != nil {
		return err
	}
	const misc = "/sys/class/misc"
	if err := cover(misc, stage, func() error {
		return bind(filepath.Join(tree, cmClassDir), filepath.Join(stage, cmNode), true)
	}); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := cover("/dev", stage, func() error { return addNodes(tree, stage) }); err != nil {
		return err
	}
	if os.Geteuid() == 0 {
		return nil
	}
	// Emptying the inheritable set empties the ambient one too.
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var none [2]unix.CapUserData
	return os.NewSyscallError("capset", unix.Capset(&header, &none[0]))
}

// cover replaces dir by a copy that is put together at stage. The copy has
// dir's entries, less any that are RDMA's, and whatever add puts there.
func cover(dir, stage string, add func() error) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", stage, "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return fmt.Errorf("mount a tmpfs: %w", err)
	}
	for _, e := range entries {
		if isRDMA(e.Name()) {
			continue
		}
		if err := carryOver(dir, stage, e); err != nil {
			return err
		}
	}
	if err := add(); err != nil {
		return err
	}
	return mount(stage, dir, unix.MS_MOVE)
}

func carryOver(dir, stage string, e fs.DirEntry) error {
	from, to := filepath.Join(dir, e.Name()), filepath.Join(stage, e.Name())
	switch {
	case e.Type()&fs.ModeSymlink != 0:
		target, err := os.Readlink(from)
		if err != nil {
			return err
		}
		return os.Symlink(target, to)
	case from == "/dev/ptmx":
		// The kernel looks for pts beside ptmx, so it cannot be bound alone.
		const whole = ".host"
		if err := bind(dir, filepath.Join(stage, whole), true); err != nil {
			return err
		}
		return os.Symlink(whole+"/ptmx", to)
	}
	return bind(from, to, e.IsDir())
}

func addClasses(tree, stage string) error {
	for _, class := range rdmaClasses {
		if err := bind(filepath.Join(tree, "class", class), filepath.Join(stage, class), true); err != nil {
			return err
		}
	}
	return nil
}

// addNodes binds the null device in place of each node.
func addNodes(tree, stage string) error {
	entries, err := os.ReadDir(tree + deviceDir)
	if err != nil {
		return err
	}
	dir := filepath.Join(stage, filepath.Base(deviceDir))
	if err := mkdir(dir); err != nil {
		return err
	}
	for _, e := range entries {
		if err := bind(os.DevNull, filepath.Join(dir, e.Name()), false); err != nil {
			return err
		}
	}
	return nil
}

func bind(from, to string, isDir bool) error {
	var err error
	if isDir {
		err = mkdir(to)
	} else {
		err = os.WriteFile(to, nil, 0o600)
	}
	if err != nil {
		return err
	}
	return mount(from, to, unix.MS_BIND|unix.MS_REC)
}

func mount(from, to string, flags uintptr) error {
	if err := unix.Mount(from, to, "", flags, ""); err != nil {
		return fmt.Errorf("mount on %s: %w", to, err)
	}
	return nil
}
