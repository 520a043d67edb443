//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bufio"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

func init() { //nolint:gochecknoinits // RunFront needs the main thread
	if os.Getenv(scenarioVariable) == "command" {
		runtime.LockOSThread()
	}
}

// actAsCommand runs its arguments as gorxe exec does.
func actAsCommand() error {
	front := FindFront()
	if front == nil {
		return RunFront()
	}
	p, err := Start(Config{Args: os.Args[1:], Stdin: os.Stdin, Stdout: os.Stdout, Backend: new(scripted).connect, Mode: Trap, Dedicated: true, Front: front})
	if err != nil {
		return err
	}
	front.Detach(p)
	status := p.Wait()
	p.Settle()
	front.Exit(status)
	<-p.Done()
	return nil
}

// command is a script behind a front process.
type command struct {
	*exec.Cmd
	input  io.Closer
	output *bufio.Reader
}

func startCommand(t *testing.T, script string) command {
	requireSupervision(t)
	cmd := exec.Command("/proc/self/exe", "sh", "-c", script)
	cmd.Env = scenarioEnv("command")
	stdin, input, err := os.Pipe()
	netnstest.Must(t, err)
	defer stdin.Close()
	output, stdout, err := os.Pipe()
	netnstest.Must(t, err)
	defer stdout.Close()
	t.Cleanup(func() { input.Close(); output.Close() })
	cmd.Stdin, cmd.Stdout = stdin, stdout
	netnstest.Must(t, cmd.Start())
	return command{cmd, input, bufio.NewReader(output)}
}

func (c command) line() string {
	line, _ := c.output.ReadString('\n')
	return strings.TrimSpace(line)
}

func (c command) status() syscall.WaitStatus {
	c.Wait()
	return c.ProcessState.Sys().(syscall.WaitStatus)
}

func TestFrontPassesSignalsAndStatusOn(t *testing.T) {
	c := startCommand(t, `trap 'exit 3' TERM; echo ready; while :; do sleep 0.01; done`)
	c.line()
	c.Process.Signal(unix.SIGTERM)
	if status := c.status(); status.ExitStatus() != 3 {
		t.Errorf("status %#x", status)
	}
	if status := startCommand(t, `kill -USR1 $$`).status(); status.Signal() != unix.SIGUSR1 {
		t.Errorf("status %#x", status)
	}
}

func TestKillingTheFrontKillsTheProgram(t *testing.T) {
	c := startCommand(t, `echo ready; read line; echo alive`)
	c.line()
	c.Process.Kill()
	c.status()
	if rest, _ := io.ReadAll(c.output); len(rest) != 0 { // it ends with the program
		t.Errorf("the program printed %q", rest)
	}
}

func TestDescendantKeepsItsDevice(t *testing.T) {
	c := startCommand(t, `exec 3<&0; (read line <&3; test -c /dev/infiniband/rdma_cm; echo $?) & exit 5`)
	if status := c.status(); status.ExitStatus() != 5 {
		t.Errorf("status %#x", status)
	}
	c.input.Close()
	if rest, _ := io.ReadAll(c.output); string(rest) != "0\n" {
		t.Errorf("the descendant printed %q", rest)
	}
}

func TestKilledSupervisorLeavesNoDirectory(t *testing.T) {
	c := startCommand(t, `echo $SYSFS_PATH; kill -KILL $PPID`)
	dir := c.line()
	status := c.status()
	if f, err := os.Open(dir); err == nil { // another supervisor may be sweeping it up
		unix.Flock(int(f.Fd()), unix.LOCK_SH)
		f.Close()
	}
	if _, err := os.Stat(dir); dir == "" || !errors.Is(err, fs.ErrNotExist) || status.ExitStatus() != 1 {
		t.Errorf("status %#x, and %q: %v", status, dir, err)
	}
}

func TestSweepTakesOnlyTheDirectoriesOfTheDead(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "[a] gorxe-") // TMPDIR may look like a glob
	patterns := []string{prefix + "XXXX"}
	live, err := newTempDir(patterns)
	netnstest.Must(t, err)
	defer live.remove()
	dead, err := newTempDir(patterns)
	netnstest.Must(t, err)
	netnstest.Must(t, unix.Flock(int(dead.lock.Fd()), unix.LOCK_UN))
	dead.lock.Close()
	namesake, copied, link, target := prefix+"mine", prefix+"copy", prefix+"link", t.TempDir()
	netnstest.Must(t, errors.Join(
		os.MkdirAll(filepath.Join(namesake, markName), 0o755), os.CopyFS(copied, os.DirFS(live.dir)),
		os.Symlink(target, link), os.WriteFile(filepath.Join(target, markName), []byte(filepath.Base(link)), 0o600)))

	sweep(patterns)
	for path, want := range map[string]bool{live.dir: true, dead.dir: false, namesake: true, copied: true, filepath.Join(link, markName): true} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: %v", path, err)
		}
	}
}
