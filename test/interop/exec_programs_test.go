//go:build interop && linux

package interop

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// execProgram is a server whose client is the same command with an address.
type execProgram struct {
	command, want string
	cm            bool // the server listens through RDMA CM, not TCP
}

func (p execProgram) name() string {
	name, _, _ := strings.Cut(p.command, " ")
	for _, flag := range []string{" -e", " -R", " -N"} {
		if strings.Contains(p.command, flag) {
			name += flag[1:]
		}
	}
	return name
}

// flags returns what gorxe exec needs for the program. With -R, perftest's client
// asks for a second connection without waiting for the server to listen again.
func (p execProgram) flags() string {
	if p.cm {
		return "--fault 'delay op=req nth=2 by=700ms'"
	}
	return ""
}

// execPrograms are the pingpongs and perftest.
func execPrograms() (all []execProgram) {
	for _, kind := range []string{"rc", "uc", "ud", "srq"} {
		command := "ibv_" + kind + "_pingpong -g 1 -n 100 -c"
		if kind == "ud" {
			command += " -s 1024"
		}
		all = append(all, execProgram{command: command, want: "100 iters in"}, execProgram{command: command + " -e", want: "100 iters in"})
	}
	for _, op := range []string{"write", "read", "send", "atomic"} {
		for _, kind := range []string{"bw", "lat"} {
			command := fmt.Sprintf("ib_%s_%s -F -n 20", op, kind)
			all = append(all, execProgram{command: command + " -x 1", want: "#iterations"}, execProgram{command + " -R", "#iterations", true})
		}
	}
	return all
}

// runChecked runs a script on a private device, ordinary and strict, and fails on any error of the checker.
func runChecked(t *testing.T, tool, flags, script string, want ...string) {
	t.Parallel()
	for _, check := range []string{"--check ", "--strict "} {
		rejectInvalidData(t, newExecHost(t, tool).run(t, underExec(check+flags, script), want...))
	}
}

// rejectInvalidData looks for the complaint of the pingpongs, which succeed all the same.
func rejectInvalidData(t *testing.T, output string) {
	t.Helper()
	if strings.Contains(output, "invalid data") {
		t.Error(output)
	}
}

func TestExecPingpongsAndPerftest(t *testing.T) {
	for _, p := range append(execPrograms(), execProgram{command: "ibv_rc_pingpong -g 1 -n 100 -c -N", want: "100 iters in"}) {
		t.Run(p.name(), func(t *testing.T) {
			runChecked(t, strings.Fields(p.command)[0], p.flags(), fmt.Sprintf("pair '%s' '%[1]s 192.0.2.1'", p.command), p.want)
		})
	}
}

// libfabric 1.17 and 2.6.0 free an RDM connection before they empty its CQ, and then use it if a
// message is left there. So no disconnect may overtake one, and with an SRQ no credits are sent.
const safeRDM = "gorxe fault add 'drop op=dreq'; export FI_OFI_RXM_USE_SRX=1 FI_OFI_RXM_MSG_RX_SIZE=128; "

func TestExecOtherPrograms(t *testing.T) {
	const fabric = "fi_pingpong -I 20 -S 4096 -c -p verbs"
	// With their default pools, UCX and libfabric pass the usual ulimit -l of 8 MiB, which --strict enforces.
	const smallRXM = "export FI_OFI_RXM_BUFFER_SIZE=1024; "
	const ucx = "UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=128 UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1 ucx_perftest"
	for _, c := range []struct{ name, tool, script, want string }{
		{"ibv_devinfo", "ibv_devinfo", "ibv_devinfo -v", "GID[  1]:\t\t::ffff:192.0.2.1, RoCE v2"},
		{"ibv_asyncwatch", "ibv_asyncwatch", `stdbuf -oL ibv_asyncwatch >events &
			await grep 'async event FD' events
			gorxe fault add 'link-down for=100ms'
			await grep IBV_EVENT_PORT_ACTIVE events; kill $!; cat events`, "IBV_EVENT_PORT_ERR"},
		{"rping", "rping", "pair 'rping -s -C 10' 'rping -c -C 10 -V -v -a 127.0.0.1'", "rdma-ping-9"},
		{"rping-IPv6", "rping", "pair 'rping -s -C 10 -a ::' 'rping -c -C 10 -V -v -a 2001:db8::1'", "rdma-ping-9"},
		{"rping-own-QP", "rping", "pair 'rping -s -C 10 -q' 'rping -c -C 10 -q -V -v -a 192.0.2.1'", "rdma-ping-9"},
		{"rdma_server", "rdma_server", "pair rdma_server 'rdma_client -s 192.0.2.1'", "rdma_client: end 0"},
		{"ucmatose", "ucmatose", "pair 'ucmatose -c 20 -m' 'ucmatose -c 20 -m -t 32 -a 16 -s 192.0.2.1'", "return status 0"},
		{"udaddy", "udaddy", "pair udaddy 'udaddy -s 192.0.2.1'", "return status 0"},
		{"mckey", "mckey", "mckey -m 239.1.2.3 -b 192.0.2.1 & sleep 1; mckey -m 239.1.2.3 -b 192.0.2.1 -s; wait $!", "data transfers complete"},
		{"fi_pingpong-msg", "fi_pingpong", "pair '" + fabric + " -e msg' '" + fabric + " -e msg 192.0.2.1'", "MB/sec"},
		{"fi_pingpong-rdm", "fi_pingpong", smallRXM + safeRDM + "pair '" + fabric + " -e rdm' '" + fabric + " -e rdm 192.0.2.1'", "MB/sec"},
		{"fi_pingpong-dgram", "fi_pingpong", "pair '" + fabric + " -S 256 -e dgram' '" + fabric + " -S 256 -e dgram 192.0.2.1'", "MB/sec"},
		{"ucx_perftest", "ucx_perftest", "pair '" + ucx + "' '" + ucx + " 192.0.2.1 -t tag_bw -n 200 -w 10 -s 4096'", "Final:"},
		{"resize", "gcc", "exec_user resize", "done"},
		{"drain", "gcc", "exec_user drain", "done"},
		{"protections", "gcc", "exec_user protections", "done"},
	} {
		t.Run(c.name, func(t *testing.T) { runChecked(t, c.tool, "", c.script, c.want) })
	}
}

func TestExecAgainstKernel(t *testing.T) {
	r := rig.Shared(t)
	for i, p := range execPrograms() {
		onWire := fmt.Sprintf("%s exec -i %s --check %s -- ", rig.Gorxe(t), rig.Interface, p.flags())
		// A port of its own keeps each run clear of the last one's TIME_WAIT.
		port := 19000 + i
		command := fmt.Sprintf("%s -p %d", p.command, port)
		tcp := fmt.Sprintf("ss -Hltn | grep :%d", port)
		check := func(t *testing.T, output string) {
			if !strings.Contains(output, p.want) || strings.Contains(output, "invalid data") {
				t.Error(output)
			}
		}
		t.Run(p.name()+"/client", func(t *testing.T) {
			server := r.Guest.Start(t, "%s", command)
			if p.cm {
				r.WaitListening(t, port)
			} else {
				r.Guest.Until(t, "%s", tcp)
			}
			check(t, r.Host.Run(t, "%s%s %v", onWire, command, rig.GuestIPv4)+server.Succeed(t))
		})
		t.Run(p.name()+"/server", func(t *testing.T) {
			server := r.Host.Start(t, `%sbash -c '%s & until %s || %s conns --all | grep LISTEN; do sleep 0.05; done; echo ready; wait $!'`,
				onWire, command, tcp, rig.Gorxe(t))
			server.WaitFor(t, "ready")
			check(t, r.Guest.Run(t, "%s %v", command, rig.HostIPv4)+server.Succeed(t))
		})
	}
}

func TestExecSharesTheDaemon(t *testing.T) {
	r, gorxe := rig.Shared(t), rig.Gorxe(t)
	daemon := r.Host.Start(t, "exec %s daemon -i %s", gorxe, rig.Interface)
	r.Host.Until(t, "%s status", gorxe)
	client := gorxe + " exec -i " + rig.Interface + " -- stdbuf -oL "

	t.Run("one program is killed", func(t *testing.T) {
		servers := []*rig.Proc{r.Guest.Start(t, "rping -s -p 7001"), r.Guest.Start(t, "rping -s -p 7002")}
		r.WaitListening(t, 7001)
		r.WaitListening(t, 7002)
		victim := r.Host.Start(t, "exec %srping -c -V -v -p 7001 -a %v", client, rig.GuestIPv4)
		victim.WaitFor(t, "rdma-ping-5:")
		other := r.Host.Start(t, "exec %srping -c -V -v -C 500 -p 7002 -a %v", client, rig.GuestIPv4)
		other.WaitFor(t, "rdma-ping-5:")
		victim.Signal(syscall.SIGKILL)
		if strings.Contains(other.Output(), "rdma-ping-499:") {
			t.Fatal("the other program ended too soon to tell")
		}
		servers[0].WaitFor(t, "DISCONNECT")
		if output := other.Succeed(t); strings.Count(output, "rdma-ping-") != 500 {
			t.Errorf("%d pings arrived", strings.Count(output, "rdma-ping-"))
		}
		servers[1].Wait(t)
		r.Host.Until(t, "! %s qps --json | grep '\"RC\"'", gorxe)
	})
	t.Run("a program takes the responder's port", func(t *testing.T) {
		server := r.Host.Start(t, "%srping -s -v -C 3", client)
		r.Host.Until(t, "(( $(%s conns --all | grep -c 'LISTEN.*:7174') > 1 ))", gorxe)
		r.Guest.Run(t, "rping -c -V -C 3 -a %v", rig.HostIPv4)
		server.WaitFor(t, "rdma-ping-2:")
		server.Wait(t)
		r.Guest.Run(t, "rping -c -V -C 3 -a %v", rig.HostIPv4)
	})
	t.Run("the daemon dies", func(t *testing.T) {
		program := r.Host.Start(t, "%s%s survive", client, rig.CompileC(t, "testdata/exec_user.c"))
		server := r.Host.Start(t, "%srping -s -d -p 7003", client)
		program.WaitFor(t, "ready")
		r.Host.Until(t, "%s conns --all | grep 'LISTEN.*:7003'", gorxe)
		daemon.Signal(syscall.SIGKILL)
		program.Succeed(t)
		program.WaitFor(t, "the daemon has gone away")
		server.WaitFor(t, "device removal")
	})
}
