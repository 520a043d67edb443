//go:build interop && linux

package rig

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// The kernel series that a guest can run.
const (
	Linux73  = "7.3"
	Linux612 = "6.12"
	Linux61  = "6.1"
	Linux510 = "5.10"
)

// Interface is the name of the Ethernet interface, in the host namespace and in the guest.
const Interface = "eth0"

// The addresses of the two ends.
var (
	HostIPv4  = netip.MustParseAddr("192.0.2.1")
	HostIPv6  = netip.MustParseAddr("2001:db8::1")
	GuestIPv4 = netip.MustParseAddr("192.0.2.2")
	GuestIPv6 = netip.MustParseAddr("2001:db8::2")
)

// Config describes a rig. The zero value is the [Shared] one's.
type Config struct {
	Kernel string // Linux612 by default
	MTU    int    // 1500 by default
	// NICs are QEMU models, such as e1000e, that the guest gets as nic1, nic2 and so on.
	// They are down, have their offloads, and are on the same wire as its [Interface].
	NICs []string
	// Systemd makes that the guest's PID 1, with none of the host's services.
	Systemd bool
}

// Rig is a guest, and a host namespace for gorxe to meet it from.
type Rig struct {
	Host, Wire, Guest *Machine
	// Net is the host namespace, for a test that opens [Interface] itself.
	Net *netns.Host

	wire    *netns.Namespace
	console string
	closers []func()
}

// Shared returns the rig that tests take turns on, which boots on first use.
// A test must leave it as it was: in particular, 6.12 never recovers from
// having its link set down. Tests that use it must not run in parallel.
func Shared(t testing.TB) *Rig {
	t.Helper()
	run.mu.Lock()
	defer run.mu.Unlock()
	if run.shared != nil && !run.shared.Guest.alive() {
		run.shared.close()
		run.shared = nil
	}
	if run.shared == nil {
		run.shared = boot(t, Config{})
	}
	run.shared.logKernelOnFailure(t)
	return run.shared
}

// Boot returns a fresh rig, which ends with the test. A boot takes about 10 s.
func Boot(t testing.TB, cfg Config) *Rig {
	t.Helper()
	r := boot(t, cfg)
	t.Cleanup(r.close)
	r.logKernelOnFailure(t)
	return r
}

func boot(t testing.TB, cfg Config) *Rig {
	t.Helper()
	netnstest.Require(t)
	for _, tool := range []string{"qemu-system-x86_64", "busybox", "rdma", "nft"} {
		netnstest.Tool(t, tool)
	}
	cfg.Kernel, cfg.MTU = cmp.Or(cfg.Kernel, Linux612), cmp.Or(cfg.MTU, 1500)
	r := &Rig{}
	err := r.buildNetwork(cfg.MTU)
	for i := 0; i < len(cfg.NICs) && err == nil; i++ {
		err = r.addTap(fmt.Sprint("tap", i+1))
	}
	if err == nil {
		err = r.startGuest(cfg)
	}
	if err != nil {
		r.close()
		netnstest.Must(t, err)
	}
	return r
}

func (r *Rig) close() {
	for _, f := range slices.Backward(r.closers) {
		f()
	}
}

// namespace makes a namespace with an agent in it.
func (r *Rig) namespace(name string) (*netns.Namespace, *Machine, error) {
	ns, err := netns.NewNamespace(name)
	if err != nil {
		return nil, nil, err
	}
	r.closers = append(r.closers, func() { ns.Close() })
	self, err1 := os.Executable()
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr = append(os.Environ(), agentEnv+"=-"), os.Stderr
	in, err2 := cmd.StdinPipe()
	out, err3 := cmd.StdoutPipe()
	if err := cmp.Or(err1, err2, err3); err != nil {
		return nil, nil, err
	}
	if err := ns.Start(cmd); err != nil {
		return nil, nil, err
	}
	r.closers = append(r.closers, func() {
		in.Close()
		_ = cmd.Wait()
	})
	return ns, newMachine(name, out, in), nil
}

func (r *Rig) startGuest(cfg Config) error {
	dir, err := os.MkdirTemp(run.dir, "")
	if err != nil {
		return err
	}
	socket := filepath.Join(dir, "channel")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	defer listener.Close()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	r.console = filepath.Join(dir, "console")
	options := strings.Join(append([]string{""}, cfg.NICs...), " -n ")
	if cfg.Systemd {
		options += " -s"
	}
	qemu := r.Wire.start(fmt.Sprintf(`exec %q%s -k %s -u %d -t tap0 -a %v/24 -a %v/64 -T 3600 -x %q -c %q -l %q - <<<'%s=$CHANNEL exec %q'`,
		kernelPeer(), options, cfg.Kernel, cfg.MTU, GuestIPv4, GuestIPv6, exchangeDir(), socket, r.console, agentEnv, self))
	r.closers = append(r.closers, func() { qemu.stop(syscall.SIGTERM) })
	go func() {
		qemu.await(func() bool { return false })
		listener.Close()
	}()
	conn, err := listener.Accept()
	if err != nil {
		return fmt.Errorf("QEMU did not start:\n%s", qemu.Output())
	}
	r.closers = append(r.closers, func() { conn.Close() })
	r.Guest = newMachine("guest", conn, conn)
	if p := r.Guest.start("true"); !p.await(func() bool { return p.exited && p.status == 0 }) {
		return errors.New("the guest did not come up:\n" + qemu.Output() + tail(r.KernelLog()))
	}
	return nil
}

// KernelLog returns the guest's console so far: the kernel's warnings and worse.
// For all its messages, run dmesg.
func (r *Rig) KernelLog() string {
	b, _ := os.ReadFile(r.console)
	return strings.ReplaceAll(string(b), "\r", "")
}

func (r *Rig) logKernelOnFailure(t testing.TB) {
	start := len(r.KernelLog())
	t.Cleanup(func() {
		if log := r.KernelLog()[start:]; t.Failed() && log != "" {
			t.Logf("the guest's kernel:\n%s", tail(log))
		}
	})
}

// WaitListening waits until a program in the guest listens on an RDMA CM port.
func (r *Rig) WaitListening(t testing.TB, port int) {
	t.Helper()
	r.Guest.Until(t, `rdma resource show cm_id | grep 'state LISTEN .*:%d '`, port)
}

// Eventually polls until done returns true, and fails the test after [Patience].
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
