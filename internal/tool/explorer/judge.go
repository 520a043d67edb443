package explorer

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The outcomes beside those of package report.
const (
	Crashed   report.Outcome = "crashed"
	Hung      report.Outcome = "hung"
	Leaked    report.Outcome = "leaked"
	Unhealthy report.Outcome = "unhealthy"
)

// problem is why a case went wrong.
type problem struct {
	outcome report.Outcome
	summary string
	// cause has nothing that differs between runs, such as a PID, so that cases can share it.
	cause string
	// details are lines for the terminal.
	details string
}

// judge compares the trial with the run without faults, which may be the trial itself.
func (t *trial) judge(clean *trial) report.Case {
	plan := t.cfg.Plan
	c := report.Case{Name: plan.Case.String(), Outcome: report.Passed, Duration: t.Duration, Summary: "the command " + timeline.Fate(t.Status)}
	if len(plan.Case) == 1 {
		c.Row, c.Column = plan.Case[0].Place(), string(plan.Case[0].Fault)
	}
	p := cmp.Or(t.unhealthy, t.crash(clean), t.hang(clean), t.leak(clean), t.findings(), t.failure())
	switch {
	case p != nil:
		c.Outcome, c.Summary, c.Cause, c.Details = p.outcome, p.summary, string(p.outcome)+": "+p.cause, t.crashedHosts()+p.details
		if !plan.Reached() {
			c.Summary += ", although the fault was not reached"
		}
	case !plan.Reached():
		c.Outcome, c.Summary = report.Unreached, "the run never came to the fault"
	case t.Status.ExitStatus() != 0:
		c.Summary += ", as it may after such a fault"
	}
	c.Summary += "."
	c.Describe(&t.Tally)
	if c.Output = string(t.output.text); p != nil {
		c.Notes = append(c.Notes, report.Note{Label: "The end of the output", Text: c.Output, Verbatim: true})
	}
	if t.unhealthy != nil {
		c.Notes = append(c.Notes, report.Note{Label: "Health", Text: c.Details, Verbatim: true})
	}
	c.Record = t.cfg.Timeline.Record(t.Tally.Entries("", p != nil)...)
	return c
}

// crashedHosts returns a line for each. The name of a case has the packet's sender, which is not the one to crash.
func (t *trial) crashedHosts() (lines string) {
	for _, h := range t.hosts {
		if h.State == lab.Crashed && t.cfg.Interface == "" {
			lines += "the host " + h.Name + " has crashed\n"
		}
	}
	return lines
}

// needsComparison reports whether the verdict depends on the run without faults.
func (t *trial) needsComparison() bool {
	nothing := &trial{Result: new(lab.Result)}
	if p := t.crash(nothing); p != nil {
		return t.crash(t) == nil
	}
	return t.CutShort == nil && t.leak(nothing) != nil
}

func processName(p verdict.Process) string { return p.Program + " on " + p.Host }

func (t *trial) crash(clean *trial) *problem {
	for _, p := range t.Programs {
		signal, ok := p.Crash()
		if !ok || signal == syscall.SIGKILL && clean.kills(p.Name()) {
			continue
		}
		return &problem{outcome: Crashed, summary: p.Fate(), cause: p.Fate()}
	}
	return nil
}

// kills reports whether SIGKILL ended such a program, as a script may have it.
func (t *trial) kills(program string) bool {
	return slices.ContainsFunc(t.Programs, func(p lab.Program) bool {
		signal, _ := p.Crash()
		return signal == syscall.SIGKILL && p.Name() == program
	})
}

func (t *trial) hang(clean *trial) *problem {
	if t.CutShort == nil {
		return nil
	}
	p := &problem{outcome: Hung, summary: t.CutShort.Error()}
	running := verdict.Tally{FirstFailure: t.Tally.FirstFailure, Others: t.Tally.Others}
	var waits []string
	early := false
	for _, process := range t.Tally.Processes {
		if process.Running {
			if running.Processes = append(running.Processes, process); clean == t || !clean.leaves(waitOf(process)) {
				waits = append(waits, waitOf(process))
			}
			early = early || slices.ContainsFunc(process.Waits, func(w verdict.Wait) bool { return verdict.AwaitsAnswer(w.State) })
		}
	}
	if early && t.timeout < DefaultTimeout {
		p.summary += ", which may be too short: the CM had yet to give up"
	}
	if p.cause, p.details = joinSet(waits), running.Trouble(true); len(running.Processes) == 0 {
		p.summary += ", and no process has a device open"
	}
	p.cause = cmp.Or(p.cause, "the command itself waits")
	return p
}

// leaves reports whether a process was left with that wait at the end, as an idle server is.
func (t *trial) leaves(wait string) bool {
	return slices.ContainsFunc(t.Tally.Processes, func(p verdict.Process) bool { return p.Running && waitOf(p) == wait })
}

// waitOf names the places where a process sleeps, or else what it has asked for.
func waitOf(p verdict.Process) string {
	var words []string
	for _, call := range p.Blocked {
		words = append(words, "in "+call.Place())
	}
	if len(words) == 0 {
		for _, w := range p.Waits {
			words = append(words, "for "+string(w.For))
		}
	}
	return strings.TrimSpace(processName(p) + " waits " + joinSet(words))
}

func joinSet(words []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(words))), "; ")
}

// holding is a kind of object in a program.
type holding struct {
	process string
	kind    trace.Kind
}

// ended counts what running programs still hold of connections whose end they were told,
// and returns those objects that the tally lists.
func (t *trial) ended() (counts map[holding]int, listed map[holding][]verdict.Object) {
	counts, listed = map[holding]int{}, map[holding][]verdict.Object{}
	for _, p := range t.Tally.Processes {
		if !p.Running {
			continue
		}
		counts[holding{processName(p), trace.KindQP}] += p.EndedQPs
		counts[holding{processName(p), trace.KindID}] += p.EndedIDs
		for _, o := range p.Holds {
			if h := (holding{processName(p), o.Kind}); o.Ended() {
				listed[h] = append(listed[h], o)
			}
		}
	}
	return counts, listed
}

func (t *trial) leak(clean *trial) *problem {
	now, held := t.ended()
	usual, _ := clean.ended()
	var counts, causes []string
	var details strings.Builder
	for _, h := range slices.SortedFunc(maps.Keys(held), func(a, b holding) int {
		return cmp.Or(cmp.Compare(a.process, b.process), cmp.Compare(a.kind, b.kind))
	}) {
		extra := now[h] - usual[h]
		if extra <= 0 {
			continue
		}
		var told []string
		for _, o := range held[h] {
			told = append(told, o.Told)
			fmt.Fprintf(&details, "%s holds %s\n", h.process, describe(o))
		}
		counts = append(counts, fmt.Sprintf("%s still holds %s after %s", h.process, plural.Count(extra, string(h.kind)), joinSet(told)))
		causes = append(causes, fmt.Sprintf("%s of %s after %s", h.kind, h.process, joinSet(told)))
	}
	if len(counts) == 0 {
		return nil
	}
	return &problem{Leaked, strings.Join(counts, "; "), strings.Join(causes, "; "), details.String()}
}

func describe(o verdict.Object) string {
	text := fmt.Sprintf("QP %d on %s", o.QPN, o.Device)
	if o.Kind == trace.KindID {
		text = fmt.Sprintf("the ID from %v to %v", o.Local, o.Remote)
	}
	return fmt.Sprintf("%s, in %s, and was last told %s", text, o.State, o.Told)
}

func (t *trial) findings() *problem {
	var rules, causes []string
	var details strings.Builder
	for _, f := range t.Tally.Findings {
		if f.Severity != check.Error {
			continue
		}
		cause := fmt.Sprintf("%s on %s", f.Rule, f.Host)
		if call := cmp.Or(f.Destroyed, f.Made); call != nil {
			cause += ", " + call.Place()
		}
		rules, causes = append(rules, string(f.Rule)), append(causes, cause)
		fmt.Fprintln(&details, f)
	}
	if len(rules) == 0 && len(t.Tally.Unchecked) > 0 {
		return &problem{outcome: report.Failed, summary: strings.Join(t.Tally.Unchecked, "; "), cause: "a program was not checked"}
	}
	if len(rules) == 0 {
		return nil
	}
	return &problem{report.Failed, "the checker found " + joinSet(rules), joinSet(causes), details.String()}
}

func (t *trial) failure() *problem {
	plan := t.cfg.Plan
	if t.Status.ExitStatus() == 0 {
		return t.emptiness()
	}
	if plan.HadOutage() {
		return nil
	}
	var fates []string
	for _, p := range t.Programs {
		if p.Ended && p.Killed == "" && p.Status.ExitStatus() != 0 {
			fates = append(fates, p.Fate())
		}
	}
	text := "the command " + timeline.Fate(t.Status)
	if len(fates) > 0 {
		text += " (" + joinSet(fates) + ")"
	}
	return &problem{report.Failed, text, text, t.Tally.FirstFailureLine(false)}
}

// emptiness is the problem of a run without faults that has tested nothing.
func (t *trial) emptiness() *problem {
	var text string
	switch problems, onWire := t.Tally.Problems(), t.cfg.Interface != ""; {
	case len(t.cfg.Plan.Case) > 0:
		return nil
	case len(problems) > 0 && !onWire: // there the command may be one of gorxe's own, which open no device
		text = strings.Join(problems, "; ")
	case t.cfg.Plan.Packets() > 0:
		return nil
	case onWire:
		text = "the command sent no packet, so there is nothing to explore; run its programs with `gorxe exec`"
	default:
		text = "the command sent no packet, so there is nothing to explore; run its programs with `gorxe exec --host NAME`"
	}
	return &problem{outcome: report.Failed, summary: text, cause: text}
}
