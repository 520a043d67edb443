//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// newStrictHost also has exec_strict on its PATH.
func newStrictHost(t *testing.T, tools ...string) *execHost {
	t.Helper()
	h := newExecHost(t, tools...)
	netnstest.Must(t, os.Symlink(rig.CompileC(t, "testdata/exec_strict.c"), filepath.Join(h.dir, "exec_strict")))
	return h
}

func TestExecStrict(t *testing.T) {
	for _, c := range []struct {
		mode string
		// forgiven is what the program prints on an ordinary device, where it passes --check.
		forgiven string
		status   int
		strict   []string
	}{
		{"right", "sent 50", 0, []string{"received posted", "sent 50", "0 errors, 0 warnings"}},
		{"overwrite", "received", 1, []string{"received changed", "error: buffer-changed-in-flight", "its 100 bytes"}},
		{"never-signal", "sent 50", 1, []string{"sent 5\n", "error: send-queue-stuck", "5 unsignalled requests"}},
		{"no-receive", "0 errors", 1, []string{"error: receiver-not-ready"}},
		{"poll-after-destroy", "", 1, []string{"error: completion-after-destroy"}},
		{"slots", "granted 7 7 7, inline 16, cq 31; took 7 7 7", 0, []string{"granted 5 5 5, inline 0, cq 20; took 5 5 5"}},
		{"memlock", "0 warnings", 0, []string{"second region: ENOMEM", "warning: memlock-exceeded", "which is 64 KiB"}},
	} {
		t.Run(c.mode, func(t *testing.T) {
			t.Parallel()
			h := newStrictHost(t)
			if c.forgiven != "" {
				h.run(t, "gorxe exec --check -- exec_strict "+c.mode, c.forgiven)
			}
			h.expect(t, c.status, "gorxe exec --strict -- exec_strict "+c.mode, c.strict...)
		})
	}
	t.Run("in a lab", func(t *testing.T) {
		t.Parallel()
		newStrictHost(t).expect(t, 1, "gorxe lab --hosts a --strict -- gorxe exec --host a -- exec_strict overwrite", "buffer-changed-in-flight")
	})
}

func TestExecFailsCalls(t *testing.T) {
	for call, mode := range map[string]string{
		"ibv_open_device": "right", "ibv_alloc_pd": "right", "ibv_create_cq": "right", "ibv_reg_mr": "right", "ibv_create_qp": "right",
		"ibv_modify_qp": "right", "ibv_create_srq": "slots", "ibv_create_comp_channel": "calls", "ibv_req_notify_cq": "calls",
		"rdma_create_id": "calls", "rdma_resolve_addr": "calls", "rdma_get_cm_event": "calls",
	} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			script := fmt.Sprintf("gorxe exec --fault 'fail call=%s errno=ENOBUFS count=1' -- exec_strict %s | grep '%[1]s(.*: ENOBUFS'", call, mode)
			newStrictHost(t).expect(t, 3, script, call)
		})
	}
	t.Run("by port and peer", func(t *testing.T) {
		t.Parallel()
		h, script := newStrictHost(t), "gorxe exec --check --fault 'fail call=rdma_resolve_route errno=EIO %s' -- exec_strict calls"
		h.expect(t, 3, fmt.Sprintf(script, "port=7471 peer=127.0.0.1"), "rdma_resolve_route(id, 60000): EIO")
		h.expect(t, 1, fmt.Sprintf(script, "port=7472"), "never fired")
	})
	t.Run("refused", func(t *testing.T) {
		t.Parallel()
		newStrictHost(t).expect(t, 2, "gorxe exec --fault 'fail call=ibv_post_send errno=EIO' -- true", "never reaches the device", "ibv_reg_mr")
	})
}

// A host counts the calls of all its programs together.
func TestFaultsReachEveryEngine(t *testing.T) {
	const scenario = `
		$add fail call=ibv_reg_mr errno=ENOMEM nth=3
		$add fail call=ibv_reg_mr errno=EFAULT skip=8 count=2
		echo "first: $($run exec_strict register)"
		echo "second: $($run exec_strict register)"
		$run exec_strict fatal >out &
		await grep ready out
		$add qp-error
		wait $!; cat out
		$list | tr -s " "`
	for name, script := range map[string]string{
		"private": underExec("--check", `add="gorxe fault add" list="gorxe fault list" run=`+scenario),
		"daemon": `export GORXE_SOCKET=$PWD/socket; gorxe daemon -i eth0 >log 2>&1 & trap "kill $!" EXIT; await gorxe status
			add="gorxe fault add" list="gorxe fault list" run="gorxe exec --"` + scenario,
		"lab": `gorxe lab --hosts a,b --check -- bash -euc 'add="gorxe fault add --host b" list="gorxe fault list --host b" run="gorxe exec --host b --"` + scenario + `'`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newStrictHost(t)
			h.root = name == "daemon"
			h.run(t, script, "first: ok ENOMEM ok ok ok ok", "second: EFAULT EFAULT ok ok ok ok", "event: local work queue catastrophic error",
				"completion: Work Request Flushed Error", "done 1 fail call=ibv_reg_mr errno=ENOMEM", "done 2 fail", "done 2 qp-error")
		})
	}
}

// The peer and the port that conns shows select a connection that is older than the rule.
func TestExecSelectsAsConnsShows(t *testing.T) {
	newExecHost(t, "rping").run(t, underExec("", `
		rping -s -p 7001 & await listening
		stdbuf -oL rping -c -v -p 7001 -a 127.0.0.1 >out & await grep rdma-ping-1: out
		gorxe conns | grep 127.0.0.1:7001
		for selector in peer=127.0.0.1 port=7001 peer=192.0.2.2 port=7002; do gorxe fault add watch $selector; done
		hits() { gorxe fault list | grep -E " $1 +watch $2"; }
		await hits "[1-9][0-9]+" peer=127.0.0.1; await hits "[1-9][0-9]+" port=7001
		hits 0 peer=192.0.2.2; hits 0 port=7002
		kill $(jobs -p)`))
}
