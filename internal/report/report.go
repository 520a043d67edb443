// Package report writes what happened in some runs: as one self-contained HTML page for
// people, and as JUnit XML and JSON for CI.
package report

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
)

// Report is the result of one command. All its text may come from anywhere.
type Report struct {
	Title string
	// Command repeats all of it: see [Command].
	Command string
	Version string
	Cases   []Case
	// Omitted counts the cases of a search that were not run.
	Omitted int
}

// Outcome is a word for how a case ended. Any but these three is a kind of failure,
// such as "hung".
type Outcome string

// The outcomes that every command has.
const (
	Passed Outcome = "passed"
	Failed Outcome = "failed"
	// Unreached is neither a pass nor a failure: the case never got to what it tests.
	Unreached Outcome = "unreached"
)

// Case is one run.
type Case struct {
	Name    string
	Outcome Outcome
	// Summary gives the reason for the outcome in a sentence.
	Summary  string
	Notes    []Note
	Findings []check.Finding
	Duration time.Duration
	// Command repeats this case alone, if the report has several.
	Command string
	// Record is nil for a case that needs no ladder.
	Record *timeline.Record

	// The rest is for the cases of a search. Control marks the one without faults, which tests nothing by itself.
	Control bool
	// Row and Column are its place in the matrix, if it has one.
	Row, Column string
	// Cause is equal in failures that are to be shown once.
	Cause string
	// Repeated says whether a failure came in a second run too, and is nil without one.
	Repeated *bool
	// Details and Output are lines for [Report.WriteText].
	Details, Output string

	tally *verdict.Tally
}

// Describe adds the findings and the counts of a checked run.
func (c *Case) Describe(t *verdict.Tally) {
	c.tally, c.Findings = t, t.Findings
	c.Notes = append(c.Notes, Note{Label: "Checked", Text: t.Counts()})
	if line := t.FirstFailureLine(false); line != "" {
		c.Notes = append(c.Notes, Note{Label: "First failed completion", Text: t.FirstFailure.String()})
	}
	for _, command := range t.Others {
		c.Notes = append(c.Notes, Note{Label: "Still running, without a device", Text: command})
	}
	for _, s := range t.Suppressed {
		c.Notes = append(c.Notes, Note{Label: "Suppressed", Text: s.String()})
	}
}

// Note is a paragraph about a case.
type Note struct {
	Label, Text string
	// Verbatim keeps the lines of a log or of a program's output.
	Verbatim bool
}

// Wrong reports whether the outcome is a kind of failure.
func (c *Case) Wrong() bool { return c.Outcome != Passed && c.Outcome != Unreached }

func (r *Report) count(match func(*Case) bool) (n int) {
	for i := range r.Cases {
		if match(&r.Cases[i]) {
			n++
		}
	}
	return n
}

func (r *Report) unreached() int {
	return r.count(func(c *Case) bool { return c.Outcome == Unreached })
}

// verdict sums all cases up.
func (r *Report) verdict() (Outcome, string) {
	if len(r.Cases) == 1 && (!r.Cases[0].Control || r.Cases[0].Wrong()) {
		return r.Cases[0].Outcome, r.Cases[0].Summary
	}
	failed, unreached, all := r.count((*Case).Wrong), r.unreached(), plural.Count(len(r.Cases), "case")
	rest := "."
	if unreached > 0 {
		rest = fmt.Sprintf(", and %d did not reach the fault.", unreached)
	}
	if r.Omitted > 0 {
		rest += fmt.Sprintf(" Not run: %s.", plural.Count(r.Omitted, "case"))
	}
	switch {
	case failed > 0:
		return Failed, fmt.Sprintf("%d of %s went wrong%s", failed, all, rest)
	case unreached+r.count(func(c *Case) bool { return c.Control }) == len(r.Cases):
		return Unreached, "Nothing was tested."
	}
	return Passed, fmt.Sprintf("%d of %s passed%s", len(r.Cases)-unreached, all, rest)
}

// firstFailure returns the place of the row to look at first, or -1. In a failed case
// whose rows have no failure, that is the first sign of trouble.
func (c *Case) firstFailure() int {
	if c.Record == nil {
		return -1
	}
	if i := c.Record.FirstFailure(); i >= 0 || !c.Wrong() {
		return i
	}
	return slices.IndexFunc(c.Record.Rows, func(r timeline.Row) bool { return r.Level == timeline.Trouble })
}

// offset returns the time of a row since the first.
func offset(record *timeline.Record, at time.Time) time.Duration { return at.Sub(record.Rows[0].Time) }

func partyName(p timeline.Party) string {
	if p.Host != "" && p.Process != "" {
		return p.Process + " on " + p.Host
	}
	return cmp.Or(p.Process, p.Host)
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// Command returns a line that a shell reads as args.
func Command(args ...string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		switch {
		case plainWord.MatchString(arg):
			words[i] = arg
		case escape.Lines(arg) == arg:
			words[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		default:
			words[i] = "$'"
			for _, b := range []byte(arg) {
				if b < ' ' || b > '~' || b == '\'' || b == '\\' {
					words[i] += fmt.Sprintf(`\x%02x`, b)
				} else {
					words[i] += string(rune(b))
				}
			}
			words[i] += "'"
		}
	}
	return strings.Join(words, " ")
}
