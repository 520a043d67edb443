package netns_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// roleVar makes the test binary play a program in place of running tests.
const roleVar = "LAB_TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVar) {
	case "enter":
		if netns.Enter() != nil || !netns.Inside() || os.Geteuid() != 0 {
			os.Exit(1)
		}
		fallthrough
	case "show":
		ns, _ := os.Readlink("/proc/self/ns/net")
		_, _ = os.Stdout.WriteString(ns)
		os.Exit(42)
	case "sleep":
		time.Sleep(time.Hour)
	}
	os.Exit(m.Run())
}

func role(t *testing.T, name string) *exec.Cmd {
	self, err := os.Executable()
	netnstest.Must(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env = append(os.Environ(), roleVar+"="+name)
	return cmd
}

func TestEnterRunsTheProgramAgainAndKeepsItsStatus(t *testing.T) {
	netnstest.Must(t, netns.Check())
	cmd := role(t, "enter")
	out, _ := cmd.Output()
	own, _ := os.Readlink("/proc/self/ns/net")
	if cmd.ProcessState.ExitCode() != 42 || !strings.HasPrefix(string(out), "net:") || string(out) == own {
		t.Errorf("got %v in %q, want status 42 outside %s", cmd.ProcessState, out, own)
	}
}

func TestRefusalNamesTheRemedy(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	// The limit is the sandbox's own only if it has a user namespace. The first one maps every ID.
	if ids, _ := os.ReadFile("/proc/self/uid_map"); len(ids) == 0 || strings.HasSuffix(string(ids), " 4294967295\n") {
		netnstest.Skip(t, "no user namespaces")
	}
	if err := os.WriteFile("/proc/sys/user/max_net_namespaces", []byte("0"), 0); err != nil {
		netnstest.Skip(t, err.Error())
	}
	if err := netns.Check(); !errors.Is(err, netns.ErrRefused) || !strings.Contains(err.Error(), "run as root") {
		t.Errorf("Check() = %v", err)
	}
}

// exchange sends a datagram from one namespace to an address in another.
func exchange(t *testing.T, from, to *netns.Namespace, addr netip.Addr) {
	t.Helper()
	var server, client *net.UDPConn
	netnstest.Must(t, to.Do(func() (err error) {
		server, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
		return err
	}))
	defer server.Close()
	netnstest.Must(t, from.Do(func() (err error) {
		client, err = net.DialUDP("udp", nil, server.LocalAddr().(*net.UDPAddr))
		return err
	}))
	defer client.Close()
	_, err := client.Write([]byte("hello"))
	netnstest.Must(t, errors.Join(err, server.SetDeadline(time.Now().Add(20*time.Second))))
	if n, err := server.Read(make([]byte, 16)); n != 5 {
		t.Fatalf("read %d bytes at %v: %v", n, addr, err)
	}
}

func TestPairTalksBeforeAndAfterAnOutage(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	p := netnstest.Pair(t, 9000)
	for range 2 {
		exchange(t, p.A.Namespace, p.B.Namespace, p.B.IPv4.Addr())
		exchange(t, p.B.Namespace, p.A.Namespace, p.A.IPv6.Addr())
		netnstest.Must(t, errors.Join(p.A.Flush("eth0"), p.A.SetUp("eth0", false), p.A.Restore()))
		netnstest.Must(t, errors.Join(p.A.WaitRunning("eth0"), p.B.WaitRunning("eth0")))
	}
	if i, err := p.B.Interface("eth0"); err != nil || i.MTU != 9000 || i.HardwareAddr.String() != "02:00:00:00:00:02" {
		t.Errorf("eth0 of b is %+v, %v", i, err)
	}
	if own, _ := net.Interfaces(); len(own) == 0 || own[len(own)-1].Name == "eth0" {
		t.Errorf("the sandbox itself has %v", own)
	}
}

func TestBridgeAndRoute(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	a, b, hub := netnstest.Namespace(t, "a"), netnstest.Namespace(t, "b"), netnstest.Namespace(t, "hub")
	near, far := netip.MustParsePrefix("192.0.2.2/24"), netip.MustParsePrefix("198.51.100.1/32")
	netnstest.Must(t, errors.Join(
		a.AddVeth("eth0", hub, "pa"), b.AddVeth("eth0", hub, "pb"), hub.AddBridge("br0", "pa", "pb"),
		a.SetUp("eth0", true), a.AddAddr("eth0", netip.MustParsePrefix("192.0.2.1/24")),
		b.SetUp("eth0", true), b.AddAddr("eth0", near, far), a.AddRoute("eth0", far, near.Addr()),
		a.WaitRunning("eth0"), b.WaitRunning("eth0"), hub.WaitRunning("pa"), hub.WaitRunning("pb"),
	))
	exchange(t, a, b, far.Addr())
}

func TestTap(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	tun, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		netnstest.Skip(t, err.Error())
	}
	defer tun.Close()
	n := netnstest.Namespace(t, "n")
	netnstest.Must(t, errors.Join(n.AddTap("tap0"), n.AddBridge("br0", "tap0"), n.Remove("tap0")))
	if _, err := n.Interface("tap0"); err == nil || !strings.Contains(err.Error(), "tap0 in namespace n") {
		t.Errorf("looking up a removed tap: %v", err)
	}
}

func TestCommandsRunInsideAndEndWithTheNamespace(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	n := netnstest.Namespace(t, "n")
	var out strings.Builder
	show, sleep := role(t, "show"), role(t, "sleep")
	show.Stdout = &out
	_ = n.Run(show)
	if want, err := os.Readlink(n.Path()); err != nil || out.String() != want {
		t.Errorf("the command ran in %q, want %q (%v)", &out, want, err)
	}
	netnstest.Must(t, errors.Join(n.Start(sleep), n.Close()))
	if err := sleep.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
		t.Errorf("after Close the command ended with %v", err)
	}
	for _, err := range []error{n.SetUp("lo", false), n.AddBridge("br0"), n.Run(role(t, "show"))} {
		if !errors.Is(err, os.ErrClosed) {
			t.Errorf("using a closed namespace: %v", err)
		}
	}
}

func TestCommandsShareAThread(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	n, program := netnstest.Namespace(t, "n"), netnstest.Tool(t, "true")
	for range 100 {
		cmd := exec.Command(program)
		netnstest.Must(t, n.Start(cmd))
		netnstest.Must(t, cmd.Wait())
	}
	if threads, err := os.ReadDir("/proc/self/task"); err != nil || len(threads) >= 100 {
		t.Errorf("100 commands left %d threads (%v)", len(threads), err)
	}
}
