//go:build interop && long && linux

package interop

import (
	"maps"
	"testing"
)

// The whole search finds each bug, and nothing of another kind.
func TestExploreSearchesForEachBug(t *testing.T) {
	h := newEchoHost(t)
	for _, b := range echoBugs {
		t.Run(b.bug, func(t *testing.T) {
			found := h.outcomes(t, 1, "--timeout 15s -- echo-test "+b.bug)
			if found[b.name] != b.outcome {
				t.Errorf("%s: %s", b.name, found[b.name])
			}
			for name, outcome := range found {
				if outcome != "passed" && outcome != b.outcome {
					t.Errorf("%s: %s", name, outcome)
				}
			}
		})
	}
}

func TestExploreTenTimes(t *testing.T) {
	h := newEchoHost(t)
	const flags = "--timeout 15s -- echo-test early-data"
	first := h.outcomes(t, 1, flags)
	for run := 2; run <= 10; run++ {
		if got := h.outcomes(t, 1, flags); !maps.Equal(got, first) {
			t.Fatalf("run %d gave\n%v\nand the first\n%v", run, got, first)
		}
	}
}
