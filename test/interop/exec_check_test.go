//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/test/rig"
)

// checkedCase returns the verdict in the output of --json.
func checkedCase(t *testing.T, output string) (c report.CaseJSON) {
	t.Helper()
	var decoded struct {
		Findings, Check json.RawMessage
	}
	netnstest.Must(t, json.Unmarshal([]byte(regexp.MustCompile(`(?m)^{"type":"case".*`).FindString(output)), &decoded))
	netnstest.Must(t, json.Unmarshal(decoded.Findings, &c.Findings))
	netnstest.Must(t, json.Unmarshal(decoded.Check, &c.Check))
	return c
}

// wantedPlaces returns those that exec_places has printed.
func wantedPlaces(t *testing.T, output string) (places []string) {
	for _, match := range regexp.MustCompile(`(?m)^want (.*)`).FindAllStringSubmatch(output, -1) {
		places = append(places, match[1])
	}
	if len(places) < 4 {
		t.Fatalf("exec_places has not run:\n%s", output)
	}
	return places
}

func TestExecCheckIsNeverGreenForNothing(t *testing.T) {
	h := newExecHost(t, "rping", "ibv_devices")
	const noDevice = "check failed: no program opened an RDMA device"
	h.expect(t, 1, "gorxe exec --check -- true", noDevice, "checked: 0 devices, 0 connections, 0 packets sent")
	h.expect(t, 1, "gorxe exec --check --junit run.xml -- ibv_devices || { grep 'no program opened' run.xml >&2; exit 1; }", noDevice, "<failure")

	output := h.expect(t, 1, underExec("--check --fault 'drop op=atomic' --fault 'drop op=read_request count=1'",
		"gorxe fault add duplicate op=req count=1; gorxe fault add link-down after=1h; "+execRping+"; gorxe fault clear"),
		"check failed: the fault rule 'drop op=atomic' never fired", "check failed: the fault rule 'link-down after=1h",
		"checked: 1 device, 1 connection, ", "'drop op=read_request count=1': 1 hit; 'duplicate op=req count=1': 1 hit")
	if strings.Count(output, "check failed") != 2 || strings.Contains(output, " 0 packets") {
		t.Error(output)
	}

	h.expect(t, 1, "gorxe exec --fault carrier-loss -- true", "cannot act on a private device", "use link-down")
	h.expect(t, 1, "gorxe exec -- gorxe fault add drop dir=in", "cannot act on a private device", "leave out dir=in")
	h.expect(t, 1, "gorxe exec --fault 'drop peer=192.0.2.9' -- true", "cannot act on a private device", "leave out peer")
	h.run(t, "gorxe exec --fault 'drop peer=192.0.2.1' --fault 'drop peer=::1' -- true")
}

func TestExecCheckCoversAGoProgram(t *testing.T) {
	h, program := newExecHost(t, "rping"), rig.CompileGo(t, "./testdata/attached")
	output := h.run(t, underExec("--check", program+" serve 7500 & gorxe wait listening 7500; "+program+" ping 192.0.2.1:7500 2; kill $!"),
		"checked: 2 devices, 1 connection, ")
	if strings.Contains(output, " 0 packets") {
		t.Error(output)
	}
}

func TestExecCheckSuppressions(t *testing.T) {
	h := newExecHost(t)
	program := rig.CompileC(t, "testdata/exec_user.c", "-g") + " stale-flush"
	h.write(t, "known", "# ours\ncompletion-after-destroy function=elsewhere\ncompletion-after-destroy file=exec_user.c function=flush\n")
	h.run(t, "gorxe exec --suppressions <(cat known) -- "+program, "suppressed: 0 findings by 'completion-after-destroy function=elsewhere'",
		"suppressed: 1 finding by", ":3)", "0 errors, 0 warnings, 1 suppressed")
	h.expect(t, 1, "gorxe exec --suppressions <(head -2 known) -- "+program, "error: completion-after-destroy")
	h.write(t, "wrong", "\nleft-open fn=main\n")
	h.expect(t, 2, "gorxe exec --suppressions wrong -- touch ran", `wrong:2: "fn=main" is no condition`)
	h.expect(t, 2, "gorxe exec --suppressions missing -- touch ran", "missing: no such file")
	if _, err := os.Stat(filepath.Join(h.dir, "ran")); err == nil {
		t.Error("the program ran")
	}
}

func TestExecCheckSaysWhere(t *testing.T) {
	h := newExecHost(t, "addr2line", "strip")
	places := func(t *testing.T, command string) (got, want []string) {
		output := h.run(t, "gorxe exec --check --json "+command+" leak")
		for _, f := range checkedCase(t, output).Findings {
			got = append(got, f.Made.Place())
			if len(f.Made.Stack) == 0 || !strings.Contains(f.Message, f.Made.Place()) {
				t.Errorf("%+v", f)
			}
		}
		return slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(wantedPlaces(t, output)))
	}
	for _, flags := range [][]string{{"-g"}, {"-g", "-O0"}, {"-gdwarf-4", "-gz", "-no-pie"}} {
		t.Run(strings.Join(flags, ""), func(t *testing.T) {
			if got, want := places(t, rig.CompileC(t, "testdata/exec_places.c", flags...)); !slices.Equal(got, want) {
				t.Errorf("got %q\nwant %q", got, want)
			}
		})
	}
	program := rig.CompileC(t, "testdata/exec_places.c", "-g")
	t.Run("symbols", func(t *testing.T) {
		h.run(t, "strip --strip-debug -o symbols "+program)
		if got, _ := places(t, "--mode redirect ./symbols"); !slices.Contains(got, "ibv_create_cq in make_cq of symbols") {
			t.Errorf("got %q", got)
		}
	})
	t.Run("stripped", func(t *testing.T) {
		h.run(t, "strip -o stripped "+program)
		got, want := places(t, "./stripped")
		for i, place := range got {
			_, offset, _ := strings.Cut(place, " in stripped+")
			_, line, _ := strings.Cut(want[i], " at ")
			h.run(t, "addr2line -i -e "+program+" "+offset, line)
		}
		if len(got) != len(want) {
			t.Errorf("got %q", got)
		}
	})
}

func TestExecCheckSaysWhatProcessesWaitFor(t *testing.T) {
	h := newExecHost(t, "ibv_rc_pingpong")
	program := rig.CompileC(t, "testdata/exec_places.c", "-g")
	// The script goes on once the program sleeps in its read.
	start := func(how string) string {
		return fmt.Sprintf(`%s %s >out 2>&1 & await grep 'want .*_event' out
			until read -r call rest </proc/$!/syscall; [[ $call == %d ]]; do sleep 0.05; done; cat out; `, program, how, syscall.SYS_READ)
	}
	for how, want := range map[string][]verdict.WaitKind{
		"cm-event":   {verdict.Listener},
		"completion": {verdict.CompletionEvent, verdict.Listener, verdict.Requests},
	} {
		for end, running := range map[string]bool{"exit 7": true, "kill -KILL $!; wait $! || exit 7": false} {
			output := h.expect(t, 7, "rm -f out; "+underExec("--check --json", start(how)+end), "for a connection request at 192.0.2.1:7500")
			processes := checkedCase(t, output).Check.Processes
			if len(processes) != 1 || processes[0].Running != running {
				t.Fatal(output)
			}
			var got []verdict.WaitKind
			for _, w := range processes[0].Waits {
				got = append(got, w.For)
			}
			places := wantedPlaces(t, output)
			if slices.Sort(got); !slices.Equal(got, want) || strings.Contains(output, "\n    in "+places[len(places)-1]+"\n") != running {
				t.Errorf("%s, %s:\n%s", how, end, output)
			}
		}
	}

	const broken = `ibv_rc_pingpong -g 1 -e & await listening; ibv_rc_pingpong -g 1 -e 192.0.2.1 || { kill $!; exit 1; }`
	for _, flags := range []string{"", "--check"} {
		h.expect(t, 1, underExec(flags+" --fault drop", broken), "first failed completion: ibv_rc_pingpong[", "got RETRY_EXC_ERR: ")
	}
}
