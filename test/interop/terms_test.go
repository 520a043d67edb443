//go:build interop && linux

package interop

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/test/rig"
)

// TestHandshakeLinux73 checks what a handshake settles, with one boot.
func TestHandshakeLinux73(t *testing.T) {
	r := rig.Boot(t, rig.Config{Kernel: rig.Linux73, MTU: 9000})
	// 7.3's rdma_resolve_addr takes its whole timeout for a neighbour that it has to ask for.
	r.Guest.Until(t, "echo >/dev/udp/%v/9; ip neigh | grep '^%[1]v .*REACHABLE'", rig.HostIPv4)
	t.Run("ECE under exec", func(t *testing.T) { testECEUnderExec(t, r) })
	t.Run("ECE in Go", func(t *testing.T) { testECEInGo(t, r) })
	t.Run("a larger MTU than gorxe's", func(t *testing.T) { testKernelWithLargerMTU(t, r) })
}

var eceOffer, eceAnswer = mad.ECE{VendorID: 0x1234ab, Options: 0x30000005}, mad.ECE{VendorID: 0x1234ab, Options: 0x80000001}

func eceCommand(t *testing.T, role string, addr netip.Addr, port int, e mad.ECE) string {
	return fmt.Sprintf("%s %s %v %d %#x %#x", rig.CompileC(t, "testdata/cm_ece.c"), role, addr, port, e.VendorID, e.Options)
}

func wantText(t *testing.T, got string, want ...string) {
	t.Helper()
	for _, text := range want {
		if !strings.Contains(got, text) {
			t.Errorf("want %q in:\n%s", text, got)
		}
	}
}

func testECEUnderExec(t *testing.T, r *rig.Rig) {
	type end struct {
		*rig.Machine
		prefix string
		addr   netip.Addr
	}
	pcap := filepath.Join(rig.Dir(t), "ece.pcap")
	kernel, ours := end{r.Guest, "", rig.GuestIPv4}, end{r.Host, fmt.Sprintf("%s exec -i %s --pcap %s -- ", rig.Gorxe(t), rig.Interface, pcap), rig.HostIPv4}
	port := 7400
	for _, ends := range [][2]end{{kernel, kernel}, {kernel, ours}, {ours, kernel}} {
		client, server := ends[0], ends[1]
		for role, want := range map[string][2]string{
			"accept": {eceAnswer.String(), "ECE " + eceAnswer.String()},
			"reject": {"RDMA_CM_EVENT_REJECTED 35", "unsupported vendor option"},
		} {
			port++
			listener := server.Start(t, "%s%s", server.prefix, eceCommand(t, role, server.addr, port, eceAnswer))
			listener.WaitFor(t, "listening")
			wantText(t, client.Run(t, "%s%s", client.prefix, eceCommand(t, "connect", server.addr, port, eceOffer)), want[0])
			wantText(t, listener.Succeed(t), eceOffer.String())
			if client != server {
				wantText(t, r.Host.Run(t, "%s decode %s", rig.Gorxe(t), pcap), "ECE "+eceOffer.String(), want[1])
			}
		}
	}
}

func testECEInGo(t *testing.T, r *rig.Rig) {
	m := newManagedEnd(t, r)
	server := r.Guest.Start(t, "%s", eceCommand(t, "accept", rig.GuestIPv6, 7410, eceAnswer))
	server.WaitFor(t, "listening")
	dialled, err := m.mgr.Dial(m.ctx, netip.AddrPortFrom(rig.GuestIPv6, 7410).String(), cm.ConnConfig{ECE: eceOffer})
	orFatal(t, err)
	// The kernel's program ends only if it hears of this failure.
	orFatal(t, dialled.QP().Drain(m.ctx))
	wantText(t, server.Succeed(t), eceOffer.String())

	listener, err := m.mgr.Listen(":7410", cm.ListenConfig{Conn: cm.ConnConfig{ECE: eceAnswer}})
	orFatal(t, err)
	client := r.Guest.Start(t, "%s", eceCommand(t, "connect", rig.HostIPv6, 7410, eceOffer))
	accepted, err := listener.Accept(m.ctx)
	orFatal(t, err)
	wantText(t, client.Succeed(t), eceAnswer.String())
	if dialled.RemoteECE() != eceAnswer || accepted.RemoteECE() != eceOffer {
		t.Errorf("the kernel answered %v and offered %v", dialled.RemoteECE(), accepted.RemoteECE())
	}
	orFatal(t, errors.Join(dialled.Close(), accepted.Close(), listener.Close()))
}

// Linux takes any path MTU that it is asked for, and does not ask again.
func testKernelWithLargerMTU(t *testing.T, r *rig.Rig) {
	orFatal(t, r.Net.SetMTU(rig.Interface, 1500))
	startDaemon(t, r, "")
	r.Guest.Start(t, "rping -s -a %v -p 7420 -S 9000", rig.GuestIPv4)
	r.WaitListening(t, 7420)
	wantText(t, r.Host.Run(t, "%s ping -c 1 -s 9000 --timeout 60s %v:7420", rig.Gorxe(t), rig.GuestIPv4), "path MTU 1024", "1 verified")
	wantText(t, r.Guest.Run(t, "%s", eceCommand(t, "connect", rig.HostIPv4, 7174, eceOffer)), "RDMA_CM_EVENT_REJECTED 26")
	examineGuest(t, r, rig.GuestIPv4).want("fail", "peer-mtu", "connections that it opens are rejected")
}

func TestToolsAskAgainWithASmallerMTU(t *testing.T) {
	w := newWard(t, false, 9000, 1500)
	w.daemon(w.b)
	gorxe := func(want string, args string) {
		t.Helper()
		out, status := w.run(w.a.Namespace, append([]string{rig.Gorxe(t)}, strings.Fields(args)...)...)
		if wantText(t, out, want); status != 0 {
			t.Errorf("%s: status %d", args, status)
		}
	}
	gorxe("path MTU 1024", "ping -c 1 -s 60000 --timeout 60s 192.0.2.2")
	gorxe("path MTU 1024", "perf read --verify --qps 3 -s 64k --duration 10ms --timeout 60s 2001:db8::2")
	gorxe("rdma-ping-1", "exec -i eth0 -- rping -c -V -v -C 2 -S 9000 -a 192.0.2.2")
	// The ping responder takes the connection, though not the login.
	out, _ := w.run(w.a.Namespace, rig.Gorxe(t), "probe", "iser", "--target", probeIQN, "--timeout", "60s", "192.0.2.2:7174")
	wantText(t, out, "MTU 1024")
}

func TestConnsShowsAProgramsFailedQP(t *testing.T) {
	h := newExecHost(t)
	h.write(t, "both", fmt.Sprintf(`%s >server & await grep listening server
		%s >client & await grep failed client
		await sh -c 'gorxe status | grep "connections  1"'; gorxe conns; cat client; kill $(jobs -p)`,
		eceCommand(t, "accept", h.IPv4.Addr(), 7000, eceAnswer), eceCommand(t, "fail", h.IPv4.Addr(), 7000, eceOffer)))
	out := h.run(t, underExec("", ". ./both"), "ESTABLISHED", "FAILED", "the QP was moved to the error state")
	if strings.Contains(out, "RDMA_CM_EVENT") {
		t.Errorf("the program got an event, which Linux does not give:\n%s", out)
	}
}
