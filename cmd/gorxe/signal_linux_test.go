package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// terminal returns the program's end of a new pseudo-terminal.
func terminal(t *testing.T) *os.File {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		netnstest.Skip(t, "no pseudo-terminals: "+err.Error())
	}
	t.Cleanup(func() { master.Close() })
	netnstest.Must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	netnstest.Must(t, err)
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	netnstest.Must(t, err)
	t.Cleanup(func() { tty.Close() })
	return tty
}

// On veth the command is two processes, and the outer one passes signals on.
func TestInterruptEndsALabWithItsSummary(t *testing.T) {
	netnstest.Must(t, netns.Check())
	for name, sign := range map[string]int{"process": 1, "group": -1} {
		for _, onTerminal := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " terminal=", onTerminal), func(t *testing.T) {
				state, stderr := interruptDemo(t, sign, onTerminal)
				for try := 0; state.Success() && try < 5; try++ { // It ended while this process was stalled.
					state, stderr = interruptDemo(t, sign, onTerminal)
				}
				if state.ExitCode() != exitFailure || !strings.Contains(stderr, "interrupted at step") {
					t.Errorf("%v, with %q", state, stderr)
				}
			})
		}
	}
}

// interruptDemo signals the demo after its first line, or with a sign of -1 its group.
func interruptDemo(t *testing.T, sign int, onTerminal bool) (*os.ProcessState, string) {
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "gorxe", "demo", "--lab", "veth")
	cmd.Stderr, cmd.SysProcAttr = &stderr, &syscall.SysProcAttr{Setsid: true, Setctty: onTerminal}
	if onTerminal {
		cmd.Stdin = terminal(t)
	}
	stdout, err := cmd.StdoutPipe()
	netnstest.Must(t, err)
	netnstest.Must(t, cmd.Start())
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err == nil {
		netnstest.Must(t, unix.Kill(sign*cmd.Process.Pid, unix.SIGINT))
	}
	io.Copy(io.Discard, stdout)
	cmd.Wait()
	return cmd.ProcessState, stderr.String()
}
