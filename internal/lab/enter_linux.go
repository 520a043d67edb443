package lab

import (
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

// enter moves the calling goroutine, and its thread, into a network namespace. Where the
// system allows, it also gets the lab's host names and, unless that is "", the host's name.
func enter(namespace, hostname, dir string) error {
	if namespace == "" {
		return nil
	}
	file, err := os.Open(namespace)
	if err != nil {
		return err
	}
	defer file.Close()
	runtime.LockOSThread()
	if err := unix.Setns(int(file.Fd()), unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("setns", err)
	}
	// Containers forbid some of the rest, and most programs do without.
	if unix.Unshare(unix.CLONE_NEWNS) != nil || unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "") != nil {
		return nil //nolint:nilerr // see above
	}
	showInterfaces(filepath.Join(dir, "sys"))
	// Programs look their own host's name up, so it must be among the names.
	if bind(filepath.Join(dir, filepath.Base(namesFile)), namesFile) == nil && hostname != "" && unix.Unshare(unix.CLONE_NEWUTS) == nil {
		_ = unix.Sethostname([]byte(hostname))
	}
	return nil
}

// showInterfaces makes /sys list the interfaces of this network namespace. A new sysfs in
// its place would hide the mounts below it, such as the cgroups.
func showInterfaces(stage string) {
	if os.MkdirAll(stage, 0o700) != nil || unix.Mount("sysfs", stage, "sysfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "") != nil {
		return
	}
	defer unix.Unmount(stage, unix.MNT_DETACH) //nolint:errcheck // it goes with the namespace
	if bind(stage+"/devices/virtual/net", "/sys/devices/virtual/net") == nil {
		_ = bind(stage+"/class/net", "/sys/class/net")
	}
}

func bind(from, to string) error { return unix.Mount(from, to, "", unix.MS_BIND, "") }
