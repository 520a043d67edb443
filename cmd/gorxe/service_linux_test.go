package main

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// supervisedDaemon is gorxe daemon, with the test as its service manager.
type supervisedDaemon struct {
	*exec.Cmd
	t      *testing.T
	notify *net.UnixConn
}

func superviseDaemon(t *testing.T, h *netns.Host, args ...string) supervisedDaemon {
	socket := filepath.Join(t.TempDir(), "n")
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: socket})
	netnstest.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	cmd := exec.CommandContext(t.Context(), "gorxe", append([]string{"daemon"}, args...)...)
	cmd.Env = append(os.Environ(), "NOTIFY_SOCKET="+socket, netnstest.QuickExit())
	netnstest.Must(t, h.Start(cmd))
	return supervisedDaemon{cmd, t, conn}
}

func (d supervisedDaemon) says(prefix string) {
	d.t.Helper()
	d.notify.SetReadDeadline(time.Now().Add(time.Minute))
	text := make([]byte, 1000)
	if n, err := d.notify.Read(text); !strings.HasPrefix(string(text), prefix) {
		d.t.Fatalf("the daemon says %q (%v), want %q", text[:max(n, 0)], err, prefix)
	}
}

func (d supervisedDaemon) exits(status int) {
	d.t.Helper()
	if d.Wait(); d.ProcessState.ExitCode() != status {
		d.t.Errorf("the daemon ends with %v, want status %d", d.ProcessState, status)
	}
}

func TestDaemonUnderAServiceManager(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	pair, err := netns.NewPair(0)
	netnstest.Must(t, err)
	defer pair.Close()

	superviseDaemon(t, pair.A).exits(exitConfig)
	superviseDaemon(t, pair.A, "-i", "eth0", "--no-such-flag").exits(exitConfig)

	d := superviseDaemon(t, pair.A, "-i", "eth9")
	d.says(`STATUS=no such interface "eth9"`)
	d.exits(exitFailure)

	d = superviseDaemon(t, pair.A, "-i", "eth0")
	d.says("READY=1")
	netnstest.Must(t, pair.A.Run(exec.Command("gorxe", "status")))
	d.Process.Signal(syscall.SIGHUP)
	d.Process.Signal(syscall.SIGABRT)
	d.exits(2) // Go's status for a crash, which is not exitConfig

	pcap := filepath.Join(t.TempDir(), "all.pcap")
	d = superviseDaemon(t, pair.A, "-i", "eth0", "--pcap", pcap)
	d.says("READY=1")
	netnstest.Must(t, errors.Join(os.Remove(pcap), d.Process.Signal(syscall.SIGHUP)))
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		if _, err := os.Stat(pcap); err == nil {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("after SIGHUP: %v", err)
		}
	}
	d.Process.Signal(syscall.SIGTERM)
	d.says("STOPPING=1")
	d.exits(0)
}
