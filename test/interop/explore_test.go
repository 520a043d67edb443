//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// echoBugs has, for each bug of explore_echo.c, a case that shows it and what that says.
var echoBugs = []struct{ bug, name, outcome, text string }{
	{"early-data", "drop:client:rtu:1", "crashed", "explore_echo on server was ended by a signal: segmentation fault"},
	{"leak", "drop:server:rep:1", "leaked", "still holds 1 ID after REJECTED"},
	{"leak-qp", "drop:server:rep:1", "leaked", "still holds 1 QP after REJECTED"},
	{"no-drain", "drop:server:rep:1", "failed", "completion-after-destroy"},
	{"no-limit", "link-down:server:rc_send_only:1", "hung", "for 1 receive of QP"},
}

// newEchoHost returns a host with the script "echo-test BUG".
func newEchoHost(t *testing.T) *execHost {
	t.Helper()
	h, program := newExecHost(t), rig.CompileC(t, "testdata/explore_echo.c", "-g")
	h.run(t, "cp "+program+" explore_echo")
	h.write(t, "echo-test", `#!/bin/sh -e
gorxe exec --host server -- explore_echo $1 &
gorxe wait --host server listening 7600
gorxe exec --host client -- explore_echo $1 $GORXE_ADDR_SERVER
`)
	return h
}

const exploreEcho = "gorxe explore --hosts server,client "

// outcomes runs a search with --json, and returns the outcome of each case.
func (h *execHost) outcomes(t *testing.T, status int, flags string) map[string]string {
	t.Helper()
	found := map[string]string{}
	for line := range strings.Lines(h.expect(t, status, exploreEcho+"--json "+flags)) {
		var c struct{ Type, Name, Outcome string }
		if netnstest.Must(t, json.Unmarshal([]byte(line), &c)); c.Type == "case" {
			found[c.Name] = c.Outcome
		}
	}
	return found
}

func requireAllPassed(t *testing.T, outcomes map[string]string, least int) {
	t.Helper()
	if len(outcomes) < least {
		t.Errorf("only %d cases ran", len(outcomes))
	}
	for name, outcome := range outcomes {
		if outcome != "passed" {
			t.Errorf("%s: %s", name, outcome)
		}
	}
}

// It is not parallel, since a search takes most of a user's inotify instances.
func TestExploreSoundEcho(t *testing.T) {
	h := newEchoHost(t)
	requireAllPassed(t, h.outcomes(t, 0, "--timeout 15s --report all.html --junit all.xml -- echo-test none"), 60)
	h.requireIn(t, "all.html", `<th scope="row">client:rtu:1</th>`, `<th scope="col">crash</th>`)
	h.requireIn(t, "all.xml", `failures="0"`, `name="delay:server:drep:1"`)
}

func TestExploreOnlyFindsEachBug(t *testing.T) {
	t.Parallel()
	h := newEchoHost(t)
	var script strings.Builder
	for _, b := range echoBugs { // at once, since they mostly wait
		timeout := map[bool]string{true: "--timeout 15s"}[b.outcome == "hung"]
		fmt.Fprintf(&script, "{ %s%s --only %s --report %[4]s.html --pcap %[4]s.pcap -- echo-test %[4]s || echo status $?; } >%[4]s.log 2>&1 &\n",
			exploreEcho, timeout, b.name, b.bug)
	}
	h.run(t, script.String()+"wait")
	for _, b := range echoBugs {
		h.requireIn(t, b.bug+".log", b.outcome+": "+b.name+": ", b.text, "status 1")
		h.requireIn(t, b.bug+".html", b.text, "Ladder")
		h.run(t, "gorxe decode "+b.bug+".pcap || true", "REQ")
	}
}

func TestExploreSearch(t *testing.T) {
	t.Parallel()
	// The command exits with 9 in two cases, and with 8 in the first run of another.
	const picky = `-- sh -ec 'echo-test none; case $GORXE_CASE in *:req:1|*:rep:1) echo gave up; exit 9;; *:rtu:1) if mkdir once; then exit 8; fi; esac'`
	for name, c := range map[string]struct {
		status int
		script string
		want   []string
	}{
		"causes": {1, exploreEcho + "--lab memory --jobs 4 --faults duplicate --sample 0 " + picky, []string{
			"failed: duplicate:client:req:1: the command exited with status 9.\n", "| gave up", "the same cause: duplicate:server:rep:1\n",
			"status 8. It did not repeat", "--only duplicate:client:req:1 -- sh -ec", "3 failed; 2 causes",
		}},
		"a call":                {0, exploreEcho + "--only fail:client:ibv_create_cq:1 -- echo-test none", []string{"ibv_create_cq failed", "1 passed"}},
		"unreached":             {1, exploreEcho + "--only drop:client:rej:1 -- echo-test none", []string{"1 unreached"}},
		"no packet":             {1, exploreEcho + "-- gorxe exec --host server -- ibv_devinfo", []string{"sent no packet"}},
		"no packet in one case": {1, exploreEcho + "--only no-faults -- gorxe exec --host server -- ibv_devinfo", []string{"sent no packet"}},
		"budget":                {1, exploreEcho + "--jobs 2 --budget 1ms -- echo-test none", []string{"not run; no fault was tested"}},
		"shared file":           {1, exploreEcho + "--budget 1ms -- flock -n lock echo-test none", []string{"one case at a time"}},
		"interrupt": {130, "set -m; " + exploreEcho + `--jobs 1 --faults duplicate -- sh -ec 'case $GORXE_CASE in *:rep:1) touch late; sleep 1000; esac; echo-test none' &
			await test -e late; kill -INT -$!; wait $!`, []string{"2 cases: 2 passed; ", " not run"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newEchoHost(t).expect(t, c.status, c.script, c.want...)
		})
	}
}

// A Ctrl-C at a debugger's prompt is the debugger's. One that ends the command ends the case too.
func TestExploreOnATerminal(t *testing.T) {
	inBothLabs(t, func(t *testing.T, h *execHost, lab string) {
		h.run(t, "cp "+rig.CompileC(t, "testdata/explore_echo.c", "-g")+" explore_echo")
		h.write(t, "debug", `#!/bin/sh
			{ gorxe wait --host server --timeout 1h listening 7600; gorxe exec --host client -- explore_echo none $GORXE_ADDR_SERVER; } &
			exec gorxe exec --host server -- gdb -nx -q -ex run --args ./explore_echo early-data`)
		h.run(t, `{ await grep '(gdb)' screen; printf '\3'; await grep Quit screen; sleep 1.2; echo 'print 6*7'
				await grep '= 42' screen; echo kill; echo y; echo quit; await grep '1 case' screen; } |
			timeout 2m script -qfec 'exec env TERM=dumb `+exploreEcho+lab+` --timeout 0 --only drop:client:rtu:1 debug' screen`, "SIGSEGV", "= 42", "1 case: ")
		h.expect(t, 130, `{ await grep ready ended; printf '\3'; await grep 'not run' ended; } |
			script -qfec 'exec `+exploreEcho+lab+` --only drop:client:rtu:1 -- sh -c "echo ready; exec sleep 1000"' ended`, "0 cases; 1 not run")
	}, "gdb", "script")
}
