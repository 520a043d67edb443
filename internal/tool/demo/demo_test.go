package demo

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

func checkTour(t *testing.T, lab fabric.Kind) {
	var story strings.Builder
	if err := Run(t.Context(), lab, func(l Line) { story.WriteString(l.Text + "\n") }); err != nil {
		t.Fatalf("%v, after:\n%s", err, &story)
	}
	for text, want := range map[string]int{
		"matches": 4, "with 0 packets lost": 0, "retry count exceeded": 1, "flushed": 2, "A dialled": 2, "were freed": 1,
	} {
		if got := strings.Count(story.String(), text); got != want {
			t.Errorf("%q occurs %d times, want %d:\n%s", text, got, want, &story)
		}
	}
}

func TestMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { checkTour(t, fabric.Memory) })
}

func TestVeth(t *testing.T) {
	if netnstest.Enter(t) {
		checkTour(t, fabric.Veth)
	}
}

// The bubble fails the test if anything is left running.
func TestInterrupt(t *testing.T) {
	for _, step := range []int{1, 2, 5} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			err := Run(ctx, fabric.Memory, func(l Line) {
				if l.Step == step {
					cancel()
				}
			})
			if err == nil || !strings.HasPrefix(err.Error(), "interrupted") {
				t.Errorf("step %d: %v", step, err)
			}
		})
	}
}
