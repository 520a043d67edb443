//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// modeError is a failure that another mode may avoid.
type modeError struct{ error }

// launcher is the supervisor's view of a launcher that is ready to execute the program.
type launcher struct {
	pid      int
	conn     socket
	in       *gob.Decoder
	out      *gob.Encoder
	listener int
	report   launchReport
}

// findProgram looks name up as env would.
func findProgram(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	dirs, set := os.LookupEnv("PATH")
	if !set {
		dirs = "/bin:/usr/bin"
	}
	var why error = notInPath{}
	for dir := range strings.SplitSeq(dirs, ":") {
		path := cmp.Or(dir, ".") + "/" + name
		if _, err := exec.LookPath(path); err == nil {
			return path, nil
		}
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			why = unix.EACCES
		}
	}
	return "", &ExecError{name, why}
}

type notInPath struct{}

func (notInPath) Error() string { return "no such program in PATH" }
func (notInPath) Unwrap() error { return fs.ErrNotExist }

// chooseMode returns a launcher in the first of the allowed modes that works.
func chooseMode(cfg *Config, path string, tree *tree) (*launcher, Mode, error) {
	if mode := cfg.Mode; mode != "" && mode != Auto {
		l, err := startLauncher(cfg, mode, path, tree)
		if errors.As(err, new(modeError)) {
			err = fmt.Errorf("%s mode is not possible here: %w", mode, err)
		}
		return l, mode, err
	}
	var reasons []string
	for _, mode := range []Mode{Namespace, Redirect} {
		l, err := startLauncher(cfg, mode, path, tree)
		if !errors.As(err, new(modeError)) {
			return l, mode, err
		}
		reason := fmt.Sprintf("%s mode is not possible: %v", mode, err)
		cfg.Logger.Debug(reason)
		reasons = append(reasons, reason)
	}
	l, err := startLauncher(cfg, Trap, path, tree)
	if err == nil {
		cfg.Logger.Warn("using trap mode, in which a signal can make stat fail with EINTR, because " + strings.Join(reasons, ", and "))
	}
	return l, Trap, err
}

func startLauncher(cfg *Config, mode Mode, path string, tree *tree) (*launcher, error) {
	if mode == Redirect {
		if err := tree.makeAlias(); err != nil {
			return nil, modeError{err}
		}
	}
	ignored := cfg.Front.beforeLaunch()
	l, err := spawnLauncher(cfg, mode)
	if err != nil {
		return nil, err
	}
	plan := launchPlan{Mode: mode, Tree: tree.dir, Path: path, Dir: cfg.Dir, Args: cfg.Args, Env: environment(cfg.Env, mode, tree.dir), Ignored: ignored}
	if err = l.prepare(plan); err == nil {
		err = l.probe(mode)
	}
	if err != nil {
		l.abandon()
		return nil, err
	}
	return l, nil
}

func environment(env []string, mode Mode, tree string) []string {
	if env == nil {
		env = os.Environ()
	}
	env = slices.DeleteFunc(slices.Clone(env), func(e string) bool { return strings.HasPrefix(e, sysfsVariable+"=") })
	if mode != Namespace {
		env = append(env, sysfsVariable+"="+tree)
	}
	return env
}

func spawnLauncher(cfg *Config, mode Mode) (*launcher, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDONLY, 0)
	if err != nil {
		return nil, explainExhaustion(err)
	}
	defer null.Close()
	discard, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return nil, explainExhaustion(err)
	}
	defer discard.Close()
	stdio := [3]uintptr{cmp.Or(cfg.Stdin, null).Fd(), cmp.Or(cfg.Stdout, discard).Fd(), cmp.Or(cfg.Stderr, discard).Fd()}
	attr := &syscall.SysProcAttr{Setpgid: !cfg.Dedicated}
	if mode == Namespace {
		namespaceAttr(attr)
	}
	pid, conn, err := spawnSelf(stdio, attr, func(fd string) (args, env []string) {
		return []string{launcherName, fd}, os.Environ()
	})
	if err != nil && mode == Namespace {
		return nil, modeError{fmt.Errorf("create a namespace: %w", err)}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot start a launcher through /proc/self/exe: %w", explainExhaustion(err))
	}
	return &launcher{pid: pid, conn: conn, in: gob.NewDecoder(conn), out: gob.NewEncoder(conn), listener: -1}, nil
}

// prepare has the launcher install the filter, and takes the listener.
func (l *launcher) prepare(plan launchPlan) error {
	err := l.out.Encode(plan)
	if err == nil {
		err = l.receiveListener()
	}
	if err == nil {
		err = l.in.Decode(&l.report)
	}
	switch {
	case err != nil && plan.Mode == Namespace: // a policy may kill it for calling mount
		return modeError{fmt.Errorf("the launcher failed: %w", err)}
	case err != nil:
		return fmt.Errorf("the launcher failed, perhaps killed by a policy that forbids seccomp: %w", err)
	case l.report.ModeError != "":
		return modeError{errors.New(l.report.ModeError)}
	case l.report.Error != "":
		return errors.New(l.report.Error)
	case l.listener < 0:
		return explainExhaustion(fmt.Errorf("cannot receive the seccomp listener: %w", unix.EMFILE))
	}
	return nil
}

func (l *launcher) receiveListener() error {
	control := make([]byte, unix.CmsgSpace(4))
	n, err := ignoringEINTR(func() (int, error) {
		_, n, _, _, err := unix.Recvmsg(int(l.conn), make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
		return n, err
	})
	if err != nil {
		return err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:n])
	for _, m := range messages {
		if fds, _ := unix.ParseUnixRights(&m); len(fds) == 1 {
			l.listener = fds[0]
		}
	}
	return nil
}

// probe tries on the launcher the kinds of access that the program will need,
// since the filter cannot be changed once the program runs.
func (l *launcher) probe(mode Mode) error {
	c := call{notification: notification{tid: uint32(l.pid)}}
	text := make([]byte, len(probeText))
	if err := c.read(l.report.ProbeAddr, text); err != nil {
		return explainAccess(err)
	}
	mem, err := os.OpenFile(thread(l.pid).file("mem"), os.O_RDWR, 0)
	if err != nil {
		return explainAccess(err)
	}
	defer mem.Close()
	if mode != Redirect {
		return nil
	}
	if _, err := mem.WriteAt(text, int64(l.report.ProbeAddr)); err != nil {
		return modeError{fmt.Errorf("the kernel refuses forced writes to a process's memory (proc_mem.force_override): %w", err)}
	}
	return nil
}

// execute turns the launcher into the program.
func (l *launcher) execute(name string) error {
	if err := l.out.Encode(true); err != nil {
		return fmt.Errorf("the launcher failed: %w", err)
	}
	var report launchReport
	if l.in.Decode(&report) == nil {
		return &ExecError{name, report.Errno}
	}
	closeFD(int(l.conn))
	return nil
}

func (l *launcher) abandon() {
	_ = unix.Kill(l.pid, unix.SIGKILL)
	_, _ = ignoringEINTR(func() (int, error) { return unix.Wait4(l.pid, nil, 0, nil) })
	closeFD(int(l.conn))
	if l.listener >= 0 {
		closeFD(l.listener)
	}
}
