//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// The test binary is also the supervised program, under the name of a scenario.
const scenarioVariable = "GORXE_TEST_SCENARIO"

var scenarios = map[string]func() error{
	"device": useDevice, "signal": interruptWait, "nested": nest, "exhaust": exhaust, "hoard": hoard,
	"hideBeforeOpen": hideBeforeOpen, "hideAfterOpen": hideAfterOpen, "hideWithoutRDMA": hideWithoutRDMA,
	"register": registerMemory, "stat": statNodes,
	"write-only": writeCommands, "events": readEvents, "openVerbs": failToOpenVerbs, "command": actAsCommand,
}

func TestMain(m *testing.M) {
	if scenario := scenarios[os.Getenv(scenarioVariable)]; scenario != nil {
		if err := scenario(); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

var probed = sync.OnceValues(Probe)

func requireSupervision(t *testing.T) {
	if _, err := probed(); err != nil {
		netnstest.Skip(t, err.Error())
	}
}

// run returns the program's status, its output, and the supervisor's warnings.
func run(t *testing.T, cfg Config) (status syscall.WaitStatus, output, warnings string) {
	t.Helper()
	requireSupervision(t)
	out, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	var log bytes.Buffer
	backend := new(scripted)
	cfg.Stdout, cfg.Stderr, cfg.Backend, cfg.Logger = out, out, backend.connect, slog.New(slog.NewTextHandler(&log, nil))
	p, err := Start(cfg)
	if errors.As(err, new(modeError)) {
		netnstest.Skip(t, err.Error())
	}
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	select {
	case <-p.Done():
	case <-time.After(time.Minute):
		t.Fatal("the program does not end")
	}
	if backend.opened != backend.closed {
		t.Errorf("%d device files were opened and %d closed", backend.opened, backend.closed)
	}
	if _, err := os.Stat(p.tree.dir); err == nil {
		t.Errorf("%s is left behind", p.tree.dir)
	}
	text, _ := os.ReadFile(out.Name())
	return p.Wait(), string(text), log.String()
}

func scenarioEnv(name string) []string {
	return append(os.Environ(), scenarioVariable+"="+name, netnstest.QuickExit())
}

func runScenario(t *testing.T, name string, mode Mode) (warnings string) {
	t.Helper()
	status, output, warnings := run(t, Config{Args: []string{"/proc/self/exe"}, Env: scenarioEnv(name), Mode: mode})
	if status != 0 {
		t.Errorf("status %#x: %s%s", status, output, warnings)
	}
	return warnings
}

func TestProgramFindsAndOpensTheDevice(t *testing.T) {
	for _, mode := range []Mode{Namespace, Redirect, Trap} {
		t.Run(string(mode), func(t *testing.T) {
			if warnings := runScenario(t, "device", mode); warnings != "" {
				t.Error(warnings)
			}
		})
	}
}

func TestTrappedStatGivesTheNumberOfTheOpenNode(t *testing.T) { runScenario(t, "stat", Trap) }

func statNodes() error {
	for _, path := range []string{verbsNode(), deviceDir + "/" + cmNode} {
		var named, open unix.Stat_t
		fd, err := unix.Open(path, deviceOpenFlags, 0)
		if err = errors.Join(err, unix.Stat(path, &named), unix.Fstat(fd, &open)); err != nil || named.Rdev != open.Rdev {
			return fmt.Errorf("%s has the number %#x, and %#x once open (%w)", path, named.Rdev, open.Rdev, err)
		}
	}
	return nil
}

// nodeFormat is the constant that libibverbs has, and that redirect mode changes.
var nodeFormat = "/dev/infiniband/%s\x00"

// useDevice takes libibverbs' steps.
func useDevice() error {
	if _, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_RDMA); err != nil {
		return fmt.Errorf("RDMA netlink: %w", err)
	}
	sysfs := os.Getenv(sysfsVariable)
	if sysfs == "" {
		sysfs = "/sys"
	}
	for name, want := range map[string]string{"gids/1": "0000:0000:0000:0000:0000:ffff:c000:0201\n", "gid_attrs/ndevs/1": "lo\n"} {
		if got, err := os.ReadFile(sysfs + "/class/infiniband/rxe0/ports/1/" + name); string(got) != want {
			return fmt.Errorf("%s holds %q (%w)", name, got, err)
		}
	}
	nodes, _ := filepath.Glob(sysfs + "/class/infiniband_verbs/uverbs*")
	path := fmt.Sprintf(strings.TrimSuffix(nodeFormat, "\x00"), filepath.Base(nodes[0]))
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return fmt.Errorf("stat %s: %w", path, err)
	}
	fd, err := unix.Open(path, deviceOpenFlags, 0)
	if err = errors.Join(err, unix.Fstat(fd, &st)); err != nil || st.Mode&unix.S_IFMT != unix.S_IFCHR || unix.Major(st.Rdev) != verbsMajor {
		return fmt.Errorf("%s has mode %o and number %#x (%w)", path, st.Mode, st.Rdev, err)
	}
	context, err := verb(fd, abi.GetContext, nil)
	if err = errors.Join(err, unix.Fstat(int(context[0]), &st)); err != nil || st.Mode&unix.S_IFMT != unix.S_IFIFO || context[1] != 3 {
		return fmt.Errorf("GetContext gave %v, of mode %o (%w)", context, st.Mode, err)
	}
	copied, _ := unix.Dup(fd)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(copied), abi.Ioctl, 1); errno != unix.EFAULT {
		return fmt.Errorf("an ioctl at a bad address, through a copy: %w", errno)
	}
	_, err = unix.Write(copied, abi.Doorbell(1))
	if end, _ := unix.Seek(fd, 0, io.SeekCurrent); end != shm.RingSpace+abi.DoorbellSize {
		return fmt.Errorf("a doorbell ends at %#x, not after the rings (%w)", end, err)
	}
	return nil
}

// The remedy for a waiting thread's signals rests on a detail of the kernel.
func TestSignalInterruptsTheWaitForAnEvent(t *testing.T) { runScenario(t, "signal", Auto) }

func interruptWait() error {
	fd, err := openCM()
	if err != nil {
		return err
	}
	// The runtime's handlers ask for restarts, so take that flag off one.
	var action [4]uint64
	unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGUSR1), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
	const restart = 0x10000000
	action[1] &^= restart
	unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGUSR1), uintptr(unsafe.Pointer(&action)), 0, 8, 0, 0)

	runtime.LockOSThread()
	tid := unix.Gettid()
	go func() {
		for _, sig := range []syscall.Signal{unix.SIGUSR2, unix.SIGUSR2, unix.SIGUSR1} {
			time.Sleep(3 * signalCheck)
			unix.Tgkill(os.Getpid(), tid, sig)
		}
		for range time.Tick(3 * signalCheck) {
			unix.Tgkill(os.Getpid(), tid, unix.SIGUSR1)
		}
	}()
	if _, err := unix.Write(fd, getEvent); !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("a blocking wait ended with: %w", err)
	}
	unix.SetNonblock(fd, true)
	if _, err := ignoringEINTR(func() (int, error) { return unix.Write(fd, getEvent) }); !errors.Is(err, unix.EAGAIN) {
		return fmt.Errorf("a non-blocking wait ended with: %w", err)
	}
	return nil
}

func TestNestingIsNamed(t *testing.T) { runScenario(t, "nested", Auto) }

func nest() error {
	if _, err := Probe(); err == nil || !strings.Contains(err.Error(), "cannot be nested") {
		return fmt.Errorf("nesting: %w", err)
	}
	return nil
}

func TestExhaustedDescriptorsAreNamed(t *testing.T) {
	if warnings := runScenario(t, "exhaust", Auto); !strings.Contains(warnings, "beyond its limit") {
		t.Errorf("warnings: %q", warnings)
	}
}

func exhaust() error {
	unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 20, Max: 20})
	if _, err := openCM(); !errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("open beyond the limit: %w", err)
	}
	return nil
}

func TestUnwritableTreeIsOneError(t *testing.T) {
	tree, err := newTree()
	netnstest.Must(t, err)
	defer tree.remove()
	netnstest.Must(t, os.WriteFile(tree.dir+"/class", nil, 0o644))
	err = tree.update([]uverbs.Device{{Name: "rxe0", GIDs: make([]uverbs.GID, 16)}})
	if !errors.Is(err, unix.ENOTDIR) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got: %v", err)
	}
}

const fewVerbsFiles = 8

func TestContextsAreLimited(t *testing.T) {
	defer func(usual int32) { maxVerbsFiles = usual }(maxVerbsFiles)
	maxVerbsFiles = fewVerbsFiles
	if warnings := runScenario(t, "hoard", Trap); !strings.Contains(warnings, "contexts open") {
		t.Errorf("warnings: %q", warnings)
	}
}

// hoard keeps device files by their mappings, which take no descriptors.
func hoard() error {
	node := verbsNode()
	open := func() (int, error) { return unix.Open(node, deviceOpenFlags, 0) }
	var last []byte
	for range fewVerbsFiles {
		fd, err := open()
		if err == nil {
			last, err = unix.Mmap(fd, 0, 1, unix.PROT_READ, unix.MAP_SHARED)
		}
		if err != nil {
			return err
		}
		unix.Close(fd)
	}
	if _, err := open(); !errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("one file too many: %w", err)
	}
	unix.Munmap(last)
	for _, err := open(); err != nil; _, err = open() {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func TestProgramIsFoundAsEnvFindsIt(t *testing.T) {
	dir := t.TempDir()
	netnstest.Must(t, os.WriteFile(dir+"/sh", nil, 0o644))
	t.Setenv("PATH", dir)
	if _, err := findProgram("sh"); !errors.Is(err, fs.ErrPermission) {
		t.Errorf("a file that is not executable: %v", err)
	}
	t.Setenv("PATH", dir+":/bin")
	if path, err := findProgram("sh"); path != "/bin/sh" {
		t.Errorf("an executable one behind it: %q, %v", path, err)
	}
	os.Unsetenv("PATH")
	if path, err := findProgram("sh"); path != "/bin/sh" {
		t.Errorf("without PATH: %q, %v", path, err)
	}
}

func TestStatusAndDirectoryPassThrough(t *testing.T) {
	dir, _ := filepath.EvalSymlinks(t.TempDir())
	status, output, _ := run(t, Config{Args: []string{"sh", "-c", "pwd -P; exit 7"}, Dir: dir})
	if status.ExitStatus() != 7 || output != dir+"\n" {
		t.Errorf("status %#x, output %q", status, output)
	}
	if status, _, _ := run(t, Config{Args: []string{"sh", "-c", "kill -TERM $$"}}); status.Signal() != unix.SIGTERM {
		t.Errorf("status %#x", status)
	}
}

func TestProgramThatCannotRun(t *testing.T) {
	requireSupervision(t)
	for name, want := range map[string]error{"no-such-program": fs.ErrNotExist, "/no/such": fs.ErrNotExist, "/": fs.ErrPermission} {
		_, err := Start(Config{Args: []string{name}, Backend: new(scripted).connect})
		if _, ok := errors.AsType[*ExecError](err); !ok || !errors.Is(err, want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestProgramRunsInTheProbedModeUntilClosed(t *testing.T) {
	requireSupervision(t)
	sleep, _ := exec.LookPath("sleep")
	p, err := Start(Config{Args: []string{sleep, "1000"}, Backend: new(scripted).connect})
	if err != nil {
		t.Fatal(err)
	}
	if mode, _ := probed(); mode != p.mode {
		t.Errorf("Probe expects %s mode, and the program runs in %s mode", mode, p.mode)
	}
	p.Close()
	p.Close()
	if p.Wait().Signal() != unix.SIGKILL || !errors.Is(p.Signal(unix.SIGTERM), os.ErrProcessDone) {
		t.Errorf("status %#x", p.Wait())
	}
}
