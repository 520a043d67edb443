package repro

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestMain(m *testing.M) {
	netnstest.Main()
	os.Exit(m.Run())
}

// inMemory runs f at the protocol's real timeouts on a clock that skips ahead.
// A goroutine that a run leaves behind fails the test.
func inMemory(t *testing.T, f func(*testing.T, fabric.Kind)) {
	synctest.Test(t, func(t *testing.T) { f(t, fabric.Memory) })
}

func onBothLabs(t *testing.T, f func(*testing.T, fabric.Kind)) {
	t.Run("memory", func(t *testing.T) { inMemory(t, f) })
	t.Run("veth", func(t *testing.T) {
		netnstest.Require(t)
		netnstest.Must(t, fabric.Veth.Check())
		f(t, fabric.Veth)
	})
}

func story(r *Result) string {
	var b strings.Builder
	r.Print(&b)
	return b.String()
}

func TestEveryRun(t *testing.T) {
	t.Parallel()
	// What the reported variant shows. Every fixed one shows neither.
	reported := map[string]struct {
		symptom bool
		errors  []check.Rule
	}{
		"link-down-hang":          {symptom: true},
		"ifdown":                  {},
		"reject-no-drain":         {true, []check.Rule{check.CompletionAfterDestroy}},
		"undrained-send-queue":    {true, []check.Rule{check.CompletionAfterDestroy}},
		"srq-leak":                {true, []check.Rule{check.SRQBuffersLost}},
		"reject-after-destroy-qp": {true, []check.Rule{check.CMModifiedDestroyedQP}},
		"timewait-stale":          {true, []check.Rule{check.EarlyQPNReuse}},
	}
	onBothLabs(t, func(t *testing.T, lab fabric.Kind) {
		results := RunAll(t.Context(), Scenarios(), []Variant{Reported, Fixed}, lab)
		if len(results) != 2*len(reported) {
			t.Errorf("%d runs", len(results))
		}
		for _, r := range results {
			want := reported[r.Name]
			if r.Variant == Fixed {
				want.symptom, want.errors = false, nil
			}
			var errs []check.Rule
			for _, f := range r.Findings {
				if isError(f) {
					errs = append(errs, f.Rule)
				}
			}
			if !r.AsExpected || r.SymptomSeen != want.symptom || !slices.Equal(errs, want.errors) {
				t.Errorf("want %+v, got the errors %v and\n%s", want, errs, story(r))
			}
		}
	})
}

// cmLines reduces the affected host's CM events to the form of the report.
func cmLines(r *Result) (lines []string) {
	labels := r.objectLabels()
	for _, e := range r.Trace {
		if e.QPN = 0; e.Name.IsCM() {
			lines = append(lines, labels[e.Object]+" "+eventText(e))
		}
	}
	return lines
}

// The traces are those of the report, from Linux 5.10.42.
func TestTracesOfTheReport(t *testing.T) {
	t.Parallel()
	want := map[string][]string{
		"link-down-hang": {
			"A cm_disconnect", "A icm_send_dreq state=ESTABLISHED", "A cm_sent_dreq",
			"A icm_mad_send_err state=DREQ_SENT status=LOC_PROT_ERR",
			"A cm_event_handler DISCONNECTED (10/-110)", "A cm_event_done DISCONNECTED",
			"B cm_disconnect", "B icm_send_dreq state=ESTABLISHED", "B cm_sent_dreq",
			"C cm_disconnect", "C icm_send_dreq state=ESTABLISHED", "C cm_sent_dreq",
			"A cm_qp_destroy", "A cm_id_destroy",
			"B cm_qp_destroy", "B cm_id_destroy",
		},
		"ifdown": {
			"A cm_disconnect", "A icm_send_drep_err state=TIMEWAIT",
			"B cm_disconnect", "B icm_send_drep_err state=TIMEWAIT",
			"C cm_disconnect", "C icm_send_drep_err state=TIMEWAIT",
			"A cm_qp_destroy", "A cm_id_destroy",
			"B cm_qp_destroy", "B cm_id_destroy",
			"C cm_qp_destroy", "C cm_id_destroy",
		},
	}
	onBothLabs(t, func(t *testing.T, lab fabric.Kind) {
		for _, r := range RunAll(t.Context(), []Scenario{linkDownHang(), ifdown()}, []Variant{Reported}, lab) {
			if diff := cmp.Diff(want[r.Name], cmLines(r)); diff != "" {
				t.Errorf("%s (-want +got):\n%s", r.Name, diff)
			}
			var names []trace.Name
			for _, line := range want[r.Name] {
				names = append(names, trace.Name(strings.Fields(line)[1]))
			}
			if !slices.Equal(r.Events, names) {
				t.Errorf("%s has the events %v", r.Name, r.Events)
			}
		}
	})
}

// The variant stays Reported, so the quirk is the only difference.
func TestTurningTheQuirkOffEndsTheHang(t *testing.T) {
	t.Parallel()
	sound := linkDownHang()
	sound.quirk = 0
	onBothLabs(t, func(t *testing.T, lab fabric.Kind) {
		results := RunAll(t.Context(), []Scenario{linkDownHang(), sound}, []Variant{Reported}, lab)
		with, without := results[0], results[1]
		if !with.SymptomSeen || !strings.Contains(with.Observed, "closing B gave up. Its ID is held by a DREQ") ||
			!strings.Contains(with.Observed, "C is held") {
			t.Errorf("with the quirk:\n%s", story(with))
		}
		destroyed := 0
		for _, name := range without.Events {
			if name == trace.CMIDDestroy {
				destroyed++
			}
		}
		if without.SymptomSeen || without.AsExpected || without.Error != "" || destroyed != 3 {
			t.Errorf("without the quirk:\n%s", story(without))
		}
	})
}

func TestFixedHangCompletesEveryDREQ(t *testing.T) {
	inMemory(t, func(t *testing.T, lab fabric.Kind) {
		lines := cmLines(linkDownHang().Run(t.Context(), Fixed, lab))
		for _, label := range []string{"A", "B", "C"} {
			if !slices.Contains(lines, label+" cm_event_handler DISCONNECTED (10/-110)") {
				t.Errorf("%s has no DISCONNECTED in %q", label, lines)
			}
		}
	})
}

func TestLadder(t *testing.T) {
	inMemory(t, func(t *testing.T, lab fabric.Kind) {
		got := story(timewaitStale().Run(t.Context(), Fixed, lab))
		rest := got
		for _, want := range []string{
			"initiator       target",
			"0.000000 |--------------x|  DREQ, lost\n",
			"4.608000 |-------------->|  DREQ\n",
			"4.608000 |<--------------|  DREP\n",
			"4.608000 *               |  cm_event_handler DISCONNECTED (10/0)\n",
			"5.120000 *               |  cm_event_handler TIMEWAIT_EXIT (15/0)\n",
			"|-------------->|  REQ from QP 17\n",
			"Result:   no symptom, as expected.", "Cause:", "Fix:", "Inferred:",
		} {
			var found bool
			if _, rest, found = strings.Cut(rest, want); !found {
				t.Fatalf("%q is missing or out of order in\n%s", want, got)
			}
		}
	})
}

func TestRunThatCannotFinish(t *testing.T) {
	waiter := Scenario{Name: "waiter", affected: "a", peer: "b", control: true, program: func(s *stage) outcome {
		s.affected.listen().expect(cm.EventConnectRequest)
		return outcome{}
	}}
	inMemory(t, func(t *testing.T, lab fabric.Kind) {
		cancelled, cancel := context.WithCancelCause(t.Context())
		cancel(errors.New("interrupted"))
		for want, r := range map[string]*Result{
			fmt.Sprintf("waiting for CONNECT_REQUEST at a: it did not happen within %v", runLimit): waiter.Run(t.Context(), Fixed, lab),

			"waiting for CONNECT_REQUEST at a: interrupted": waiter.Run(cancelled, Fixed, lab),
			"choose veth or memory":                         waiter.Run(t.Context(), Fixed, "cloud"),
		} {
			if r.AsExpected || !strings.Contains(r.Error, want) || !strings.Contains(story(r), "FAILED") {
				t.Errorf("want the error %q, got\n%s", want, story(r))
			}
		}
	})
}

func TestFind(t *testing.T) {
	if s, err := Find(" SRQ-Leak "); err != nil || s.Name != "srq-leak" {
		t.Errorf("got %q, %v", s.Name, err)
	}
	if _, err := Find("srq"); err == nil || !strings.Contains(err.Error(), `"srq": choose from link-down-hang, ifdown`) {
		t.Errorf("got %v", err)
	}
}
