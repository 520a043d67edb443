//go:build linux && (amd64 || arm64)

package supervisor

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The launcher is this binary, executed again under another name. It becomes
// the program, in these steps on a socket to the supervisor:
//
//	supervisor: a launchPlan
//	launcher:   mounts, installs the filter, and sends the listener and a launchReport
//	supervisor: checks that it can reach the launcher's memory, and sends true
//	launcher:   executes the program, which closes the socket, or sends a launchReport
const launcherName = "gorxe-launcher"

// probeText is read-only memory on which the supervisor tries its access.
const probeText = "gorxe probe"

type launchPlan struct {
	Mode      Mode
	Tree      string
	Path, Dir string
	Args, Env []string
	Ignored   signalSet
}

type launchReport struct {
	// ModeError is a failure that another mode may avoid, and Error one that none can.
	ModeError, Error string
	Errno            syscall.Errno // from executing the program
	Numbers          numbers
	ProbeAddr        uint64
}

func init() { //nolint:gochecknoinits // the launcher must take over before any main or TestMain
	if len(os.Args) != 2 || os.Args[0] != launcherName {
		return
	}
	// Filters and capabilities belong to a thread, and this one executes the program.
	runtime.LockOSThread()
	if fd, err := strconv.Atoi(os.Args[1]); err == nil {
		launch(fd)
	}
	os.Exit(1)
}

// launch returns only if it fails.
func launch(fd int) {
	unix.CloseOnExec(fd)
	conn := socket(fd)
	in, out := gob.NewDecoder(conn), gob.NewEncoder(conn)
	var plan launchPlan
	if in.Decode(&plan) != nil {
		return
	}
	listener, report := prepare(plan)
	var rights []byte
	if listener >= 0 {
		rights = unix.UnixRights(listener)
	}
	if unix.Sendmsg(fd, []byte{0}, rights, nil, unix.MSG_NOSIGNAL) != nil || out.Encode(report) != nil {
		return
	}
	var proceed bool
	if in.Decode(&proceed) != nil {
		return
	}
	plan.Ignored.ignore()
	err := syscall.Exec(plan.Path, plan.Args, plan.Env)
	if errors.Is(err, unix.ENOEXEC) { // a script without an interpreter line
		err = syscall.Exec("/bin/sh", append([]string{"/bin/sh", plan.Path}, plan.Args[1:]...), plan.Env)
	}
	_ = out.Encode(launchReport{Errno: errnoOf(err)})
}

func prepare(plan launchPlan) (int, launchReport) {
	if plan.Mode == Namespace {
		if err := mountDevices(plan.Tree); err != nil {
			return -1, launchReport{ModeError: err.Error()}
		}
	}
	if plan.Dir != "" {
		if err := os.Chdir(plan.Dir); err != nil {
			return -1, launchReport{Error: err.Error()}
		}
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return -1, launchReport{Error: fmt.Sprintf("cannot read the limit on open files: %v", err)}
	}
	n := chooseNumbers(limit.Max, plan.Mode == Trap || isStaticPIE(plan.Path) || !allowsForcedWrites())
	listener, err := installFilter(filter(plan.Mode, n))
	if err != nil {
		return -1, launchReport{Error: err.Error()}
	}
	return listener, launchReport{Numbers: n, ProbeAddr: probeAddr()}
}

func probeAddr() uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.StringData(probeText)))) }

// allowsForcedWrites reports whether the kernel lets read-only memory be edited through /proc.
func allowsForcedWrites() bool {
	mem, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
	if err != nil {
		return false
	}
	defer mem.Close()
	_, err = mem.WriteAt([]byte(probeText), int64(probeAddr()))
	return err == nil
}
