//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// inLab returns the command that runs script in a lab with flags. There "on HOST PROG" is gorxe exec.
func inLab(flags, script string) string {
	const prelude = `on() { gorxe exec --host "$1" -- "${@:2}"; }
fails() { if "$@"; then echo "$* has not failed"; exit 1; fi; }
`
	return "gorxe lab " + flags + " -- bash -eu -o pipefail -c '" + strings.ReplaceAll(prelude+script, "'", `'\''`) + "'"
}

// inBothLabs runs body on veth and in memory, where lab is the flag for that.
func inBothLabs(t *testing.T, body func(t *testing.T, h *execHost, lab string), tools ...string) {
	t.Parallel()
	for _, kind := range []string{"veth", "memory"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			body(t, newExecHost(t, tools...), "--lab "+kind)
		})
	}
}

func (h *execHost) requireIn(t *testing.T, file string, want ...string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(h.dir, file))
	netnstest.Must(t, err)
	for _, part := range want {
		if !strings.Contains(string(text), part) {
			t.Errorf("%s lacks %q", file, part)
		}
	}
}

func TestLabLinkDown(t *testing.T) {
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		// The link goes down while the client has a request on its way, so both ends fail.
		h.expect(t, 255, inLab(lab+" --hosts server:2,client --check --report run.html --junit run.xml --pcap run.pcap", `
			[ $(id -u) = 1000 ]
			gorxe fault add --host server -i eth0 link-down dir=in op=send_only nth=5
			on server rping -s -p 7500 &
			gorxe wait --host server listening 7500
			on client rping -c -a $GORXE_ADDR_SERVER -p 7500`), "cq completion failed status 12")
		h.requireIn(t, "run.html", "the outage begins", "DOWN", "RETRY_EXC_ERR", "rping exited with status 255", "server", "client")
		h.requireIn(t, "run.xml", `failures="1"`)
		h.run(t, "gorxe decode run.pcap || true", "REQ", "RTU")
	}, "rping")
}

func TestLabVerdict(t *testing.T) {
	t.Parallel()
	h := newExecHost(t, "rping")
	const pair = `on a rping -s -C 3 &
		gorxe wait --host a listening 7174
		on b rping -c -C 3 -a $GORXE_ADDR_A
		wait $!
		`
	h.run(t, inLab("--hosts a,b --strict --json", pair), "checked: 2 devices, 1 connection", `"outcome":"passed"`)
	h.run(t, inLab("--hosts a --json", `gorxe exec --host a -- sh -c 'ulimit -c 0; kill -SEGV $$' & wait`),
		"gorxe lab: sh on a was ended by a signal: segmentation fault", "status 0; sh on a was ended")
	h.expect(t, 1, inLab("--hosts a --check", "on a true"), "no program opened an RDMA device")
	h.expect(t, 1, inLab("--hosts a,b --check", pair+"gorxe fault add --host b drop; gorxe restart --host b"), "'drop' on b never fired", "1 connection")
	h.expect(t, 12, inLab("--hosts a,b", "gorxe fault add --host b fail call=ibv_reg_mr errno=ENOMEM\n"+pair), "reg_mr failed")
	h.expect(t, 1, inLab("--hosts a --check", "on a rping -s & gorxe wait --host a listening 7174"),
		"on a is still running, and waits", "a connection request at")
}

func TestLabNamesWhatRunsWhenItIsCutShort(t *testing.T) {
	t.Parallel()
	script := inLab("--hosts a --check", `on a sleep 1001 &
		on a rping -s -a $GORXE_ADDR_A &
		gorxe wait --host a listening 7174
		sh -c 'sleep 1002; :' &
		exec sleep 1003`)
	out := newExecHost(t, "rping", "pgrep").expect(t, 143, script+` &
		for n in 1 2 3; do await pgrep -g 0 -xf "sleep 100$n"; done; kill $!; wait $!`,
		"device: sleep 1001\n", "device: sleep 1002\n", "device: sleep 1003\n", "on a is still running, and waits")
	if regexp.MustCompile(`device: (rping|idle|\S*gorxe)`).MatchString(out) {
		t.Errorf("too much is named:\n%s", out)
	}
}

func TestLabFallsBackToMemory(t *testing.T) {
	t.Parallel()
	h := newExecHost(t, "rping")
	h.run(t, "exec_confine container "+inLab("--hosts a,b", `
		gorxe hosts
		on a rping -s -C 3 &
		gorxe wait --host a listening 7174
		on b rping -c -C 3 -v -a $GORXE_ADDR_A`), "using the memory lab", "127.224.0.2", "rdma-ping-2")
	h.expect(t, 1, "exec_confine container gorxe lab --lab veth --hosts a true", "--lab memory needs nothing")
}

func TestLabPerftest(t *testing.T) {
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		h.run(t, inLab(lab+" --hosts a,b --mtu 9000 --check", `
			gorxe fault add --host b delay op=req nth=2 by=700ms # until the server listens again
			for flags in '-x 1' -R; do
				on a ib_write_bw -n 100 $flags &
				gorxe wait --host a listening 18515
				fails gorxe wait --host b listening 18515 --timeout 0
				on b ib_write_bw -n 100 $flags $GORXE_ADDR_A
				wait $!
			done`), "65536      100", "4096[B]")
	}, "ib_write_bw")
}

func (h *execHost) requireReceived(t *testing.T, file string, least int) {
	t.Helper()
	if got := bytesReceived(t, filepath.Join(h.dir, file)); got < least {
		t.Errorf("%s: %d bytes were received, and the job sends at least %d", file, got, least)
	}
}

func TestLabOpenMPI(t *testing.T) {
	t.Parallel()
	h := newExecHost(t)
	h.write(t, "rsh", "#!/bin/sh\nhost=$1; shift; exec gorxe exec --host \"$host\" -- sh -c \"$*\"\n")
	h.run(t, condaEnvironment(t)+inLab("--hosts a,b,c --check", `
		export UCX_TLS=rc_verbs,ud_verbs,self UCX_FENCE_MODE=weak
		mpirun --host a,b,c --prtemca plm_ssh_agent $PWD/rsh --prtemca plm_ssh_no_tree_spawn 1 --bind-to none \
			--mca mpi_yield_when_idle 1 --mca btl self --mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
			$MPI_JOB one-sided
		for host in a b c; do gorxe stats --host $host --json >$host; done`), "checked")
	for _, host := range []string{"a", "b", "c"} {
		h.requireReceived(t, host, 3<<20)
	}
}

func TestLabMultipath(t *testing.T) {
	program := rig.CompileC(t, "testdata/lab_multipath.c")
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		h.run(t, inLab(lab+" --hosts server:2,client", `
			gorxe fault add --host server -i eth0 link-down op=write_only nth=20
			on server `+program+` >log &
			gorxe wait --host server listening 7500
			on client `+program+` $GORXE_ADDR_SERVER_ETH0 $GORXE_ADDR_SERVER_ETH1
			await grep all log; cat log`),
			"path 0 is on rxe0", "path 1 is on rxe1", "path 0 has failed: transport retry", "all numbers have come")
	})
}

func TestLabCrashAndRestart(t *testing.T) {
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		h.run(t, inLab(lab+" --hosts a,b --report run.html", `
			on a sh -c 'setsid sleep 1000 & echo $! >orphan'
			on a rping -s & server=$!
			gorxe wait --host a listening 7174
			on b rping -c -a $GORXE_ADDR_A &
			gorxe wait --host b connected 7174
			gorxe wait --host a qp RTS
			gorxe fault add --host b watch dir=in op=dreq

			gorxe crash --host a
			wait $server || echo server: $?
			fails grep -q 'State:.[RS]' /proc/$(cat orphan)/status
			fails on a true
			fails gorxe crash --host a
			gorxe hosts
			gorxe fault list --host b --json

			gorxe restart --host a
			gorxe wait --host a disconnected --timeout 0
			on a rping -s -C 3 &
			gorxe wait --host a listening 7174
			on b rping -c -C 3 -v -a $GORXE_ADDR_A`),
			"server: 137", "a has crashed; start it again", "crashed already", "a     crashed", `"hits":0`, "rdma-ping-2")
		h.requireIn(t, "run.html", "rping was killed, since its host crashed", "restart")
	}, "rping")
}

func TestLabTCPFailsWithRDMA(t *testing.T) {
	t.Parallel()
	h := newExecHost(t, "python3")
	h.write(t, "echo.py", `import socket, threading
listener = socket.create_server(("", 8000))
def echo(c):
    while data := c.recv(1):
        c.send(data)
while True:
    threading.Thread(target=echo, args=listener.accept()[:1]).start()
`)
	h.run(t, inLab("--lab veth --hosts a:2,b", `
		try() { on b timeout $1 bash -c "exec 3<>/dev/tcp/$2/8000; printf x >&3; read -n1 -u3"; }
		works() { await try 10 $1; }
		[ $(on a hostname) = a ]
		on a python3 echo.py &
		gorxe wait --host a listening tcp:8000
		works a
		for outage in link-down carrier-loss ifdown addr-remove; do
			gorxe fault add --host a -i eth0 $outage
			fails try 0.2 a
			works $GORXE_ADDR_A_ETH1
			gorxe fault clear --host a
			works a
		done
		gorxe fault add --host a -i eth1 link-down after=50ms for=50ms
		await eval 'gorxe fault list --host a | grep done'
		works $GORXE_ADDR_A_ETH1

		gorxe network --partition a
		fails try 0.2 a
		gorxe network --heal
		works a

		# A crash sends no FIN, and the restarted host has forgotten the connection.
		exec 4<>/dev/tcp/a/8000
		gorxe restart --host a
		ss -Htn state established | grep 8000
		printf x >&4
		fails read -n1 -u4`), "reset by peer")
}

func TestLabNetwork(t *testing.T) {
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		h.run(t, inLab(lab+" --hosts a,b,c", `
			gorxe ping --host a --listen >/dev/null &
			gorxe wait --host a listening rdma:7174
			gorxe network --partition a,b
			gorxe ping --host b -c 1 --timeout 1m a
			fails gorxe ping --host c -c 1 --timeout 100ms a
			gorxe network --heal --mtu 4200 --latency 25ms
			gorxe ping --host c -c 1 --timeout 1m a | tee log
			grep -E 'in ([5-9][0-9]|[0-9]{3,})\.[0-9]* ms, path MTU 4096' log`))
	})
}

func TestLabEndsEverything(t *testing.T) {
	const start = `echo $GORXE_LAB >socket
		setsid sleep 1000 & echo $! >>pids
		(setsid sleep 1000 & echo $! >>pids)
		on a sh -c 'setsid sleep 1000 & echo $! $PPID >>pids'
		on a sh -c 'trap "" TERM; echo $$ >>pids; exec rping -s' &
		gorxe wait --host a listening 7174
		echo $$ >>pids; touch ready
		`
	const gone = `
		gone() { for pid in $(cat pids); do if grep -q 'State:.[RS]' /proc/$pid/status; then return 1; fi; done; [ ! -e $(cat socket) ]; }
		rm -f pids ready; `
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		forEver := inLab(lab+" --hosts a", start+"sleep 1000")
		h.run(t, gone+inLab(lab+" --hosts a", start+"exit 7")+" || echo status $?; gone", "status 7")
		h.run(t, gone+forEver+" & await test -e ready; kill $!; wait $! || echo status $?; gone", "status 143")
		h.run(t, gone+forEver+" & await test -e ready; kill -9 $!; await gone")
		h.expect(t, 124, "gorxe lab "+lab+" --hosts a --timeout 50ms sleep 1000", "outlived --timeout")
		h.expect(t, 127, "gorxe lab "+lab+" --hosts a no-such-program", "cannot run no-such-program")
		h.run(t, "echo in | gorxe lab "+lab+" --hosts a sh -c 'cat >&3' 3>out; grep in out")
	}, "rping")
}
