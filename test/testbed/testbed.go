//go:build linux

// Package testbed runs the gorxe binary and other programs on two hosts in a
// private lab, for the benchmarks and the soak test.
package testbed

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
)

// Patience is how long a program may run before it counts as hung and is killed.
const Patience = 2 * time.Minute

// Testbed is two hosts on a veth pair.
type Testbed struct {
	*netns.Pair
	// Daemons is empty, or has those of A and B.
	Daemons []*Process

	gorxe, dir string
}

// New makes the hosts, in which gorxe is the binary at that path.
func New(gorxe string, mtu int) (t *Testbed, err error) {
	t = &Testbed{gorxe: gorxe}
	if t.Pair, err = netns.NewPair(mtu); err != nil {
		return nil, err
	}
	if t.dir, err = os.MkdirTemp("", "testbed"); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

// Hosts returns A and B.
func (t *Testbed) Hosts() []*netns.Host { return []*netns.Host{t.A, t.B} }

// StartDaemons starts one on each host, and returns once both answer.
func (t *Testbed) StartDaemons(flags ...string) error {
	for _, h := range t.Hosts() {
		p, err := Start(h, t.Gorxe(h, append([]string{"daemon", "-i", h.Link}, flags...)...))
		if err != nil {
			return err
		}
		t.Daemons = append(t.Daemons, p)
		if err := Retry(func() error { return t.Do(h, "status") }); err != nil {
			return err
		}
	}
	return nil
}

// Gorxe returns a command that works through h's daemon, if there is one.
func (t *Testbed) Gorxe(h *netns.Host, args ...string) *exec.Cmd {
	cmd := exec.Command(t.gorxe, args...)
	if args[0] == "daemon" || len(t.Daemons) > 0 {
		return t.OnDaemon(h, cmd)
	}
	return cmd
}

// OnDaemon points cmd at h's daemon, and returns it.
func (t *Testbed) OnDaemon(h *netns.Host, cmd *exec.Cmd) *exec.Cmd {
	cmd.Env = append(os.Environ(), "GORXE_SOCKET="+filepath.Join(t.dir, h.Name()))
	return cmd
}

// Do runs a gorxe command whose output does not matter.
func (t *Testbed) Do(h *netns.Host, args ...string) error {
	_, err := Run(h, t.Gorxe(h, args...))
	return err
}

// Close stops the daemons and removes the hosts.
func (t *Testbed) Close() {
	for _, p := range t.Daemons {
		p.Stop()
	}
	_ = t.Pair.Close()
	_ = os.RemoveAll(t.dir)
}

// Process is a program in the lab. Its output may be read once it has ended.
type Process struct {
	*exec.Cmd
	Out, Err bytes.Buffer
}

// Start starts a program on h.
func Start(h *netns.Host, cmd *exec.Cmd) (*Process, error) {
	p := &Process{Cmd: cmd}
	cmd.Stdout, cmd.Stderr = &p.Out, &p.Err
	return p, h.Start(cmd)
}

// Run runs a program on h to its end.
func Run(h *netns.Host, cmd *exec.Cmd) (*Process, error) {
	p, err := Start(h, cmd)
	if err != nil {
		return p, err
	}
	return p, p.Finish()
}

// Finish waits for the program, and puts its output in the error if it fails.
func (p *Process) Finish() error {
	limit := time.AfterFunc(Patience, func() { _ = p.Process.Kill() })
	err := p.Wait()
	if !limit.Stop() {
		err = fmt.Errorf("killed, as it had not ended after %v", Patience)
	}
	if err != nil {
		return fmt.Errorf("%v: %w\n%s%s", p.Args, err, &p.Out, &p.Err)
	}
	return nil
}

// Stop interrupts the program and waits for it.
func (p *Process) Stop() {
	_ = p.Process.Signal(os.Interrupt)
	_ = p.Finish() // some servers die of the signal
}

// Retry gives a server ten seconds to come up.
func Retry(f func() error) (err error) {
	for end := time.Now().Add(10 * time.Second); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		if err = f(); err == nil {
			break
		}
	}
	return err
}

// MemoryKiB returns a size from a process's status in /proc, such as VmRSS, its
// resident memory, or VmHWM, the peak of that.
func MemoryKiB(pid int, field string) (kiB float64, err error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), field+":")
	if _, err := fmt.Sscan(rest, &kiB); err != nil {
		return 0, fmt.Errorf("reading %s: %w", field, err)
	}
	return kiB, nil
}
