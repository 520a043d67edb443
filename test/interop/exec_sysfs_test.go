//go:build interop && linux

package interop

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/test/rig"
)

// survey prints what sysfs and netlink show of an idle device, and then of one with
// connections and other objects. Those of rping are all there once it has sent.
const survey = `
cd /sys/class
find infiniband/rxe0/ infiniband_verbs/abi_version infiniband_verbs/uverbs0/ misc/rdma_cm/ \
	-name power -prune -o -name device -prune -o -regex '.*/\([4-9]\|[0-9][0-9]+\)' -o -type d -print -o -name subsystem -print -o -printf '%p\n' |
	while read -r f; do
		if [[ -d $f ]]; then echo "$f"; elif text=$(cat "$f" 2>&1); then echo "$f:" $text; else echo "$f ${text##*:}"; fi
	done
ibstat; ibstatus
rdma -d link; rdma dev; rdma system; rdma stat; rdma stat qp mode; rdma stat qp show; rdma stat mode supported
wait_for() { until eval "$1" >/dev/null; do sleep 0.1; done; }
rping -s -a $address >/dev/null & pids=$!
wait_for 'rdma res show cm_id | grep LISTEN'
rping -c -a $address -v >/tmp/pings.$$ & pids="$pids $!"
wait_for "test -s /tmp/pings.$$"
kill -STOP $pids; rm /tmp/pings.$$
ibv_srq_pingpong -g 1 -q 2 -p 1998 >/dev/null & pids="$pids $!"
ibv_ud_pingpong -g 1 -p 1999 >/dev/null & pids="$pids $!"
wait_for '[[ $(ss -Hltn | grep -c :199[89]) == 2 ]]'
rdma res; rdma stat show mr
for kind in qp cm_id cq mr pd srq ctx; do rdma res show $kind; done
rdma res show qp link rxe0/1 lqpn 1
grep . infiniband/rxe0/ports/1/cm_[rt]x_msgs/*
kill -KILL $pids
`

// generalize replaces what may differ between two devices, and sorts the lines.
func generalize(output string) []string {
	for _, r := range [][2]string{
		{`\b(pid|pdn|cqn|mrn|ctxn|srqn|cm-idn|[lr]qpn|[rs]q-psn|netdev_index) \d+`, "$1 N"},
		{`(?m)lqpn N-\d+(.*) comm .*$`, "lqpn N-N$1"}, // rdma 6.1 shows the range as the command
		{`key 0x[0-9a-f]+`, "key K"},
		{`(192\.0\.2\.)\d:(7174)?\d*`, "${1}N:$2"},
		{`([0-9a-f]{4}:){3,7}[0-9a-f]{3}[1-9a-f]|(0x[0-9a-f]{16})|([0-9a-f]{4}:){3,7}[0-9a-f]{2}[1-9a-f]0`, "ID"},
		// The differences that docs/differences.md lists.
		{`(?m)^.*\[(ib_core|gorxe)\] *$`, "the connection manager's"},
		{`(node_desc|lifespan|cap_mask|Capability mask|rate|Rate):.*`, "$1"},
		{` comp_cntr 0`, ""},
	} {
		output = regexp.MustCompile(r[0]).ReplaceAllString(output, r[1])
	}
	return slices.Sorted(strings.Lines(output))
}

func TestExecShowsWhatTheKernelShows(t *testing.T) {
	h := newExecHost(t, "rdma", "ibstat", "ibstatus", "rping", "ibv_srq_pingpong")
	h.root = true
	ours := h.run(t, underExec("--mode namespace", "exec 2>/dev/null; address=192.0.2.1"+survey))
	guest := rig.Boot(t, rig.Config{Kernel: rig.Linux73}).Guest
	kernel := guest.Run(t, "address=%v%s", rig.GuestIPv4, survey)
	if diff := cmp.Diff(generalize(kernel), generalize(ours)); diff != "" {
		t.Errorf("-kernel +gorxe:\n%s", diff)
	}
}

func TestExecNetlink(t *testing.T) {
	program := rig.CompileC(t, "testdata/exec_netlink.c")
	for _, mode := range []string{"namespace", "redirect", "trap"} {
		t.Run(mode, func(t *testing.T) {
			h, flags := newExecHost(t, "rdma", "rping"), "--mode "+mode
			h.run(t, underExec(flags, program+" fork"), "done")
			h.run(t, underExec(flags, program+" raw"), "done")
			h.run(t, underExec(flags, `rping -s & await listening
				rdma res show cm_id | grep "state LISTEN ps TCP pid $! comm rping src-addr 0.0.0.0:7174"
				kill $!; await eval 'rdma res | grep "cm_id 0 mr 0 ctx 0"'`))
			h.run(t, underExec(flags, "! rdma link add rxe1 type rxe netdev eth0"), "Operation not permitted", "gorxe exec provides the devices")
		})
	}
	t.Run("a dump that outgrows the socket's buffer", func(t *testing.T) {
		newExecHost(t, "rdma").run(t, underExec("", program+` many 'rdma res show mr | (sleep 0.2; sort -u | grep -c "mrlen 100 .* comm exec_netlink")'`), "5000\n")
	})
}

func TestExecCountersAreLive(t *testing.T) {
	h := newExecHost(t, "rdma", "ibv_rc_pingpong", "rping")
	h.run(t, underExec("", `cd /sys/class/infiniband/rxe0/ports/1
		is() { [[ $(<$1) == "$2" ]]; }
		exec 3<hw_counters/rdma_sends
		pair 'ibv_rc_pingpong -g 1 -n 100' 'ibv_rc_pingpong -g 1 -n 100 127.0.0.1'
		await is hw_counters/rdma_recvs 200; await is hw_counters/rdma_sends 200
		echo "kept open: $(cat <&3)"
		await eval 'rdma stat | grep "sent_pkts $(<counters/port_xmit_packets) "'

		rping -s & await listening
		rping -c -a 127.0.0.1 & await is cm_rx_msgs/rtu 1
		before=$(<hw_counters/rcvd_pkts); await eval '(($(<hw_counters/rcvd_pkts) > before + 100))'
		kill $(jobs -p)

		gorxe fault add link-down
		await is hw_counters/link_downed 1; rdma link; cat phys_state`), "kept open: 200", "state DOWN physical_state DISABLED", "3: Disabled")
}

func TestExecRedirectsCompiledPaths(t *testing.T) {
	const source = "testdata/exec_paths.c"
	h := newExecHost(t, "ibstat")
	library := rig.CompileC(t, source, "-DLIBRARY", "-shared", "-fPIC")
	for _, flags := range []string{"-O2", "-O0 -no-pie", "-O2 -fsanitize=address"} {
		program := rig.CompileC(t, source, strings.Fields(flags)...)
		got := h.run(t, fmt.Sprintf("exec_confine container gorxe exec -- %s %s", program, library))
		if want := "program has looked\nlibrary has looked\nlibrary has looked\n"; got != want {
			t.Errorf("with %s:\n%s", flags, got)
		}
	}
	h.run(t, underExec("--mode redirect", "ibstat"), "State: Active")
}

func TestExecTellsScriptsTheRemedy(t *testing.T) {
	h := newExecHost(t, "ibstatus")
	const remedy = "use $SYSFS_PATH/class/infiniband, or namespace mode"
	h.write(t, "follows", "#!/bin/sh\ncat ${SYSFS_PATH-/sys}/class/infiniband/rxe0/node_type; ls $SYSFS_PATH/dev/infiniband")
	for _, command := range []string{"ibstatus", "ls /sys/class/infiniband", "sh -c 'cd /sys/class/infiniband'"} {
		h.run(t, "! gorxe exec --mode redirect -- "+command, remedy)
	}
	h.write(t, "line", ": /sys/class/infiniband")
	h.run(t, underExec("--mode redirect", "echo : >edited; sh edited; cat line >>edited; sh edited"), remedy)
	if got := h.run(t, "gorxe exec --mode redirect -- ./follows", "1: CA", "rdma_cm"); strings.Contains(got, "redirect mode") {
		t.Error(got)
	}
}
