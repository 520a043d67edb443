//go:build interop && linux

package interop

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// TestExecDifferential makes the same seeded calls, valid and invalid, on Linux 7.3 and under
// gorxe exec, on a private device and on an interface, and compares all that they return.
// DIFFERENTIAL_ROUNDS=N runs N times as many seeds.
func TestExecDifferential(t *testing.T) {
	r := rig.Boot(t, rig.Config{Kernel: rig.Linux73, MTU: 4200}) // a private device's path MTU fits
	rounds := "DIFFERENTIAL_ROUNDS=" + cmp.Or(os.Getenv("DIFFERENTIAL_ROUNDS"), "1")
	met := map[string]bool{}
	for _, library := range []string{"verbs", "cm"} {
		program := rig.CompileC(t, "testdata/differential_"+library+".c")
		// The transcripts go by files, so that a failure does not log them.
		dir := rig.Dir(t)
		transcript := func(name string) string {
			text, err := os.ReadFile(filepath.Join(dir, name))
			netnstest.Must(t, err)
			return string(text)
		}
		kernel := r.Guest.Start(t, "DIFFERENTIAL_ALONE=1 %s %s %v %v >/run/out; cp /run/out %s/kernel", rounds, program, rig.GuestIPv4, rig.GuestIPv6, dir)
		devices := map[string]string{"private": "", "interface": "-i " + rig.Interface}
		for name, flags := range devices {
			r.Host.Run(t, "%s %s exec %s -- %s %v %v >%s/%s", rounds, rig.Gorxe(t), flags, program, rig.HostIPv4, rig.HostIPv6, dir, name)
		}
		kernel.Succeed(t)
		for name := range devices {
			t.Run(library+"/"+name, func(t *testing.T) { compareTranscripts(t, transcript("kernel"), transcript(name), met) })
		}
	}
	page, err := os.ReadFile("../../docs/differences.md")
	netnstest.Must(t, err)
	for _, known := range knownDifferences {
		if !met[known.pattern] {
			t.Errorf("no run shows the known difference %q: remove it, or add a call that shows it", known.pattern)
		}
		if !strings.Contains(string(page), "\n- **"+known.matter+":** ") {
			t.Errorf("docs/differences.md has no entry for %q", known.matter)
		}
	}
}

// compareTranscripts compares each run up to its first difference that is unknown, or after which
// the two have different states. It notes in met the patterns of the known differences that occur.
func compareTranscripts(t *testing.T, kernel, ours string, met map[string]bool) {
	t.Helper()
	kernelRuns, ourRuns := strings.Split(kernel, "# ")[1:], strings.Split(ours, "# ")[1:]
	if len(kernelRuns) == 0 || len(kernelRuns) != len(ourRuns) {
		t.Fatalf("Linux made %d runs and gorxe %d", len(kernelRuns), len(ourRuns))
	}
	compared := 0
	for i := range kernelRuns {
		compared += compareRun(t, strings.Split(kernelRuns[i], "\n"), strings.Split(ourRuns[i], "\n"), met)
	}
	total := strings.Count(kernel, "\n")
	t.Logf("compared %d of %d lines in %d runs", compared, total, len(kernelRuns))
	if compared < total*3/4 {
		t.Error("differences end too many runs early")
	}
}

// compareRun returns how many lines it compared.
func compareRun(t *testing.T, kernel, ours []string, met map[string]bool) int {
	t.Helper()
	for i := range min(len(kernel), len(ours)) {
		diverged := false
		for _, d := range differences(kernel[i], ours[i]) {
			at := slices.IndexFunc(knownDifferences, func(k knownDifference) bool { return k.matches(d) })
			if at < 0 {
				t.Errorf("%s: %s\nafter\n%s", kernel[0], d, strings.Join(kernel[max(i-8, 0):i], "\n"))
				return i
			}
			met[knownDifferences[at].pattern] = true
			diverged = diverged || knownDifferences[at].diverges
		}
		if diverged {
			return i
		}
	}
	return len(kernel) - 1
}

// differences describes how two lines differ, each as "CALL: Linux VALUE, gorxe VALUE".
// If their results are the same, that is once for each KEY=VALUE that is not.
func differences(kernel, ours string) (all []string) {
	call, kernelValues, _ := strings.Cut(kernel, " -> ")
	ourCall, ourValues, _ := strings.Cut(ours, " -> ")
	a, b := strings.Split(kernelValues, " "), strings.Split(ourValues, " ")
	describe := func(a, b string) string { return fmt.Sprintf("%s: Linux %s, gorxe %s", call, a, b) }
	switch {
	case call != ourCall || strings.Contains(call, "BROKEN"):
		return []string{describe(kernelValues, ours)}
	case a[0] != b[0] || len(a) != len(b):
		return []string{describe(a[0], b[0])}
	case call == "event":
		call += " " + a[0]
	}
	for i := range a {
		if a[i] != b[i] {
			all = append(all, describe(a[i], b[i]))
		}
	}
	return all
}

// knownDifference is a kind of call on which gorxe differs from Linux on purpose.
type knownDifference struct {
	matter   string // its entry in docs/differences.md, which has the reason
	pattern  string // for what [differences] returns
	diverges bool   // later calls of the run cannot be compared
}

func (k knownDifference) matches(difference string) bool {
	return regexp.MustCompile("^(?:" + k.pattern + ")$").MatchString(difference)
}
