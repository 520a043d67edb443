//go:build interop && linux

package interop

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

const execRping = "pair 'rping -s -C 3' 'rping -c -C 3 -V -v -a 127.0.0.1'"

func TestExecInAContainer(t *testing.T) {
	h := newExecHost(t, "rping")
	h.run(t, "exec_confine container "+underExec("-v", "if unshare -U true; then exit 9; fi; "+execRping), "in redirect mode", "rdma-ping-2")
	h.expect(t, 1, "exec_confine container gorxe exec --mode namespace -- true", "namespace mode is not possible")
	h.run(t, "exec_confine container "+underExec("--mode trap", execRping), "rdma-ping-2")
}

// gorxe wait makes many requests, which would bury what -v has to say of the program.
func TestExecVerboseOmitsControlRequests(t *testing.T) {
	if output := newExecHost(t).run(t, "gorxe exec -v -- gorxe conns", "running gorxe"); strings.Contains(output, "conns") {
		t.Error(output)
	}
}

func TestExecFindsFaults(t *testing.T) {
	h := newExecHost(t, "ib_write_bw", "tshark")
	t.Run("a flush polled too late", func(t *testing.T) {
		h.run(t, "gorxe exec -- exec_user stale-flush", "done")
		h.expect(t, 1, "gorxe exec --check -- exec_user stale-flush", "done", "destroyed")
		h.expect(t, 5, underExec("--check", "exec_user stale-flush; exit 5"))
	})
	t.Run("the link goes down", func(t *testing.T) {
		h.run(t, underExec("-v --fault 'link-down after=1s'", `
			ib_write_bw -F -x 1 -n 10000000 & await listening
			! ib_write_bw -F -x 1 -n 10000000 192.0.2.1 && ! wait $!`), "Completion with error", "down")
	})
	t.Run("a refused request", func(t *testing.T) {
		h.expect(t, 1, underExec("-v", "pair 'ibv_rc_pingpong -g 9' 'ibv_rc_pingpong -g 9 127.0.0.1'"), "ibv_modify_qp failed with E", "GID")
	})
	t.Run("capture and trace", func(t *testing.T) {
		h.run(t, underExec("--pcap out.pcap --trace", execRping)+"; tshark -r out.pcap", "icm_send_req", "RDMA Read Request", "DisconnectReply")
	})
	t.Run("gorxe's own commands", func(t *testing.T) {
		h.run(t, underExec("", "gorxe status; gorxe gids; pair 'rping -s -C 2' 'gorxe ping -c 2 192.0.2.1'"), "rxe0", "::ffff:192.0.2.1")
	})
	t.Run("noise in the rings", func(t *testing.T) {
		h.run(t, underExec("", "exec_user scribble & pair 'rping -s -C 300' 'rping -c -C 300 -V -v -a 127.0.0.1'; wait"), "done", "rdma-ping-299")
	})
}

func TestExecFollowsItsInterface(t *testing.T) {
	h := newExecHost(t, "ibv_asyncwatch")
	h.root = true
	h.run(t, underExec("-i eth0", `stdbuf -oL ibv_asyncwatch >events & await grep 'async event FD' events
		ip addr add 192.0.2.77/24 dev eth0; await grep GID_CHANGE events; ibv_devinfo -v
		ip link set eth0 down; await grep PORT_ERR events; ibv_devinfo
		ip link del eth0; await grep DEVICE_FATAL events; kill $! || true`), "::ffff:192.0.2.77", "PORT_DOWN")
}

func TestExecNamesWhatIsWrong(t *testing.T) {
	h := newExecHost(t, "ibv_devinfo")
	h.expect(t, 127, "gorxe exec -- no-such-program", "no-such-program")
	h.expect(t, 126, "gorxe exec -- /dev/null", "permission denied")
	h.expect(t, 2, "gorxe exec --mode best -- true", "namespace, redirect, trap")
	h.expect(t, 2, "gorxe exec --fault explode -- true", "explode")
	h.expect(t, 1, "gorxe exec -- gorxe exec -- true", "cannot be nested")
	h.expect(t, 1, "exec_confine no-seccomp gorxe exec -- true", "seccomp is refused")
	h.expect(t, 1, "exec_confine old-kernel gorxe exec -- true", "Linux 5.19")
	h.expect(t, 1, "exec_confine no-memory gorxe exec -- true", "process_vm_readv")
	h.expect(t, 1, "gorxe exec -i eth0 --link packet -- true", "CAP_NET_RAW")
	h.run(t, "gorxe exec -i eth0 -- true", "using the UDP link")
	h.run(t, underExec("--mode redirect", "env -i /usr/bin/ibv_devinfo"), "has lost SYSFS_PATH", "PORT_ACTIVE")
	h.run(t, "gorxe exec -- env -i /usr/bin/ibv_devinfo", "rxe0")
	h.run(t, underExec("", "ulimit -n 100; ibv_devinfo"), "rxe0")
	h.run(t, "ulimit -n 200; gorxe exec -- ibv_devinfo", "rxe0")
	h.root = true
	h.run(t, `unshare -m bash -c 'mount -t tmpfs none /usr/lib/*/libibverbs/ && ! gorxe exec -- ibv_devinfo'`, "ibverbs-providers")
	h.run(t, `unshare -m bash -c 'mount -t tmpfs none /usr/lib/*/libibverbs/ && gorxe doctor | grep provider'`, "ibverbs-providers")
}

func TestExecBehavesLikeEnv(t *testing.T) {
	h := newExecHost(t, "rping")
	same := func(t *testing.T, script string) {
		t.Helper()
		want := h.run(t, strings.ReplaceAll(script, "RUN", "env"))
		if got := h.run(t, strings.ReplaceAll(script, "RUN", "gorxe exec")); got != want {
			t.Errorf("%s\nprinted %q, and under env %q", script, got, want)
		}
	}
	for name, script := range map[string]string{
		"streams":           "echo in | RUN sh -c 'cat; echo err >&2' 2>err; cat err",
		"other descriptors": "RUN sh -c 'ls /proc/$$/fd; cat <&3; cat <&9' 3<<<three 9<<<nine",
		"arguments":         "RUN printf '[%s]' '' -v --help $'\\xff'",
		"environment":       "A=$'\\xff' RUN env | grep -av '^_=\\|^GORXE_SOCKET=' | sort",
		"limits":            "ulimit -Sn 700; umask 027; RUN sh -c 'ulimit -Sn; umask; id -u; pwd; grep CapEff /proc/self/status'",
		"status":            "RUN sh -c 'exit 42' || echo $?",
		"death by signal":   `python3 -c 'import os, sys; print(os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:]))' RUN sh -c 'kill -USR1 $$'`,
		"ignored hang-up":   "trap '' HUP; RUN sh -c 'kill -HUP $$; echo alive'",
		"no interpreter":    "echo 'echo ran' >plain; chmod +x plain; RUN ./plain",
		"a signal": `rm -f up; RUN bash -c 'trap "echo TERM; exit 3" TERM; >up; while :; do sleep 0.05; done' &
			await test -e up; kill $!; wait $! || echo $?`,
		"rarer signals": `for sig in XCPU XFSZ VTALRM IO PWR RTMIN RTMIN+3 RTMAX; do
			rm -f up; RUN bash -c "trap 'echo $sig; exit' $sig; >up; for i in {1..200}; do sleep 0.05; done" &
			await test -e up; kill -$sig $!; wait $! || echo $?; done`,
		"SIGKILL": `rm -f pid; RUN sh -c 'echo $$ >pid; exec sleep 1000' & disown
			await test -s pid; kill -9 $!; await eval '! kill -0 $(<pid)'`,
	} {
		t.Run(name, func(t *testing.T) { same(t, script) })
	}
	t.Run("a descendant lives on", func(t *testing.T) {
		// The pipe ends only if the supervisor has let go of it.
		h.run(t, underExec("", `echo $PPID >supervisor; (await test -e go; exec_user >late) </dev/null &>/dev/null &`)+` 2>&1 | cat
			>go; await grep done late; await eval '[[ $(ps -o state= -p $(<supervisor)) != [RSD] ]]'`)
	})
	t.Run("a killed program is disconnected", func(t *testing.T) {
		// A request that finds the client's memory gone must not fail before the event.
		h.run(t, underExec("", `rping -s & server=$!; await listening
			stdbuf -oL rping -c -v -a 127.0.0.1 >pings & client=$!; await grep rdma-ping-3 pings
			kill -9 $client; await eval '! gorxe conns | grep ESTABLISHED'
			wait $server || true; await eval '! gorxe qps --json | grep \"RC\"'`), "DISCONNECT")
	})
}

func TestExecLeavesOrdinaryWorkAlone(t *testing.T) {
	for _, mode := range []string{"namespace", "redirect"} {
		flags := "--mode " + mode
		run := "gorxe exec " + flags + " -- "
		each := func(name string, tools []string, test func(t *testing.T, h *execHost)) {
			t.Run(mode+"/"+name, func(t *testing.T) {
				t.Parallel()
				test(t, newExecHost(t, tools...))
			})
		}
		each("jobserver", []string{"make"}, func(t *testing.T, h *execHost) {
			// Each inner job waits for the other, so they finish only if they got tokens.
			h.write(t, "Makefile", "outer:\n\t+"+run+"$(MAKE) a b\n"+
				"a:\n\t>a.up; until test -e b.up; do sleep 0.05; done; exec_user\nb:\n\t>b.up; until test -e a.up; do sleep 0.05; done\n")
			if output := h.run(t, "make -j3 outer", "done"); strings.Contains(output, "warning") {
				t.Error(output)
			}
		})
		each("storm of signals", nil, func(t *testing.T, h *execHost) {
			h.run(t, underExec(flags, `signals=0 missing=0; trap 'signals=$((signals + 1))' USR1
				while kill -USR1 $$; do sleep 0.001; done &
				for ((i = 0; i < 20000 || signals < 200; i++)); do [ -e /etc/passwd ] || missing=$((missing + 1)); done
				kill $!; echo "missing=$missing."`), "missing=0.")
		})
		each("pty", []string{"script"}, func(t *testing.T, h *execHost) {
			h.run(t, run+"script -qec 'tty && exec_user' /dev/null </dev/null", "pts/", "done")
		})
		each("Ctrl-C", []string{"script"}, func(t *testing.T, h *execHost) {
			h.run(t, `{ await grep ready screen; printf '\3'; await grep done screen; } |
				script -qfec 'exec `+run+`exec_user interrupt' screen`, "cleaned up after 1", "done")
		})
		each("Ctrl-Z", []string{"script"}, func(t *testing.T, h *execHost) {
			h.run(t, `{ echo '`+run+`exec_user interrupt'; await grep ready screen; printf '\32'; await grep Stopped screen
				resumed() { sed 1,/Stopped/d screen | grep interrupt; } # Ctrl-C would discard an unread fg
				echo fg; await resumed
				until grep -q cleaned screen; do printf '\3'; sleep 1; done; echo; echo exit 0; } |
				script -qfec 'env --default-signal bash --norc -i' screen`, "cleaned up after")
		})
		each("2000 sockets", nil, func(t *testing.T, h *execHost) {
			h.run(t, "ulimit -Sn 1024; "+run+"exec_user sockets", "done")
		})
	}
}

// The guest has a real root, and a real RDMA device that must stay out of the way.
func TestExecAsRootSwitchingUser(t *testing.T) {
	r := rig.Shared(t)
	r.Guest.Run(t, "install %s /run/exec_user", rig.CompileC(t, "testdata/exec_user.c"))
	for _, mode := range []string{"namespace", "redirect"} {
		output := r.Guest.Run(t, `%s exec --mode %s -- setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec \
			'id -u; cat ${SYSFS_PATH-/sys}/class/infiniband/*/node_desc; /run/exec_user'`, rig.Gorxe(t), mode)
		if output != "65534\ngorxe\ndone\n" {
			t.Errorf("in %s mode: %q", mode, output)
		}
	}
}

func TestExecUnderYama(t *testing.T) {
	r := rig.Shared(t)
	r.Guest.Run(t, "install %s /run/exec_user; install %s /run/gorxe.bin", rig.CompileC(t, "testdata/exec_user.c"), rig.Gorxe(t))
	const scope = "/proc/sys/kernel/yama/ptrace_scope"
	defer r.Guest.Run(t, "echo %s >%s", strings.TrimSpace(r.Guest.Run(t, "cat "+scope)), scope)
	const run = "cd /; setpriv --reuid 65534 --regid 65534 --clear-groups /run/gorxe.bin exec --mode redirect --"

	// An orphan stays within reach only because the supervisor adopts it.
	r.Guest.Start(t, "echo 1 >%s; %s sh -c '(while kill -0 $$; do sleep 0.1; done; /run/exec_user) &' | cat", scope, run).WaitFor(t, "done")
	refused := r.Guest.Start(t, "echo 2 >%s; %s true", scope, run)
	if refused.Wait(t) != 1 || !strings.Contains(refused.Output(), "ptrace_scope is 2") {
		t.Error(refused.Output())
	}
}
