package rxetest

import (
	"errors"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/rxe/trace"
)

// leak identifies the event that reports an object as left open.
type leak struct {
	time   time.Time
	object trace.Object
}

// cleanup runs when the test ends.
func (n *Network) cleanup() {
	t := n.t
	t.Helper()
	n.cancel()
	stuck := n.awaitWorkers()
	for _, w := range stuck {
		t.Errorf("rxetest: the goroutine that was started at %s did not return when its context ended", w.site)
	}
	n.timeline.Stop()
	if n.plan != nil {
		n.plan.Finish()
	}
	if len(stuck) == 0 {
		n.awaitObjects()
	}
	if err := n.close(); err != nil {
		t.Errorf("rxetest: closing the network: %v", err)
	}
	if len(stuck) > 0 {
		n.awaitWorkers() // their calls have failed now, and they may want to report that
	}
	var findings, warnings []check.Finding
	for _, f := range n.checker.Findings() {
		_, excused := n.excused.Load(leak{f.Time, f.Object})
		if n.strict || f.Severity == check.Error || f.Rule == check.LeftOpen && !excused {
			f.Severity = check.Error
			n.fail(f)
		} else {
			warnings = append(warnings, f)
		}
		findings = append(findings, f)
	}
	if !t.Failed() {
		return
	}
	for _, f := range warnings {
		t.Logf("rxetest: %v", f)
	}
	failed := failure{timeline: n.timeline, Case: report.Case{
		Name: "a test", Outcome: report.Failed, Summary: "The test failed. Its own messages are in the output of go test.", Findings: findings,
	}}
	for _, p := range n.programs {
		t.Logf("rxetest: %s %s%s", p.name, p.fate(), p.lastWords())
		failed.Notes = append(failed.Notes, report.Note{Label: "Output of " + p.name, Text: p.output.last(shownOutput), Verbatim: true})
	}
	if named, ok := t.(interface{ Name() string }); ok {
		failed.Name, failed.pattern = named.Name(), runPattern(named.Name())
	}
	if run, ok := t.(*trial); ok {
		run.keepFindings(findings)
	} else {
		failed.explain(t)
	}
}

func (n *Network) fail(f check.Finding) {
	n.t.Helper()
	if run, ok := n.t.(*trial); ok && (f.Rule == check.LeftOpen || f.Rule == check.SRQBuffersLost) {
		run.record(Leaked, "rxetest: "+f.String())
	} else {
		n.t.Errorf("rxetest: %v", f)
	}
}

// close closes the hosts, which report what is still open. It may be called twice.
func (n *Network) close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil
	}
	n.closed = true
	var errs []error
	for _, e := range n.ends {
		errs = append(errs, e.close())
	}
	for _, h := range n.hosts {
		errs = append(errs, h.life.Stop())
	}
	return errors.Join(append(errs, n.fabric.Close())...)
}
