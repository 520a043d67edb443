package check

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

// maxFindings bounds the distinct errors, and apart from them the distinct warnings.
const maxFindings = 256

// Result is what one or more checkers have found.
type Result struct {
	// Findings has the errors and then the warnings, each in the order in which they first
	// happened. Those of one rule about objects from one line of a program are one, with a count.
	Findings []Finding `json:"findings,omitzero"`
	// Errors and Warnings count every time, also of findings that are not listed.
	Errors   int `json:"errors"`
	Warnings int `json:"warnings"`
	// Suppressed has the user's suppressions, and the built-in ones that were used.
	Suppressed []Suppressed `json:"suppressed,omitzero"`

	groups []group // of Findings; made again where it is missing
}

// Suppressed counts the findings that a [Suppression] has excused.
type Suppressed struct {
	Source string `json:"source"`
	Text   string `json:"text"`
	Count  int    `json:"count"`
}

// String says how many findings it has excused.
func (s Suppressed) String() string {
	return escape.Line(fmt.Sprintf("%s by '%s' (%s)", plural.Count(s.Count, "finding"), s.Text, s.Source))
}

// group is what findings have in common when they repeat one mistake.
type group struct {
	rule           Rule
	kind           trace.Kind
	program, place string
}

func groupOf(f *Finding) group {
	if f.Made != nil { // whichever process it was
		return group{f.Rule, f.Object.Kind, f.Made.Program, f.Made.Place()}
	}
	return group{f.Rule, f.Object.Kind, "", f.Site}
}

// list adds a finding to the one that it repeats, or else after those of its severity.
func (r *Result) list(f Finding) {
	for i := len(r.groups); i < len(r.Findings); i++ {
		r.groups = append(r.groups, groupOf(&r.Findings[i]))
	}
	g := groupOf(&f)
	if i := slices.Index(r.groups, g); i >= 0 {
		r.Findings[i].Count += f.Count
		return
	}
	start, end := 0, len(r.Findings)
	if errs, _ := slices.BinarySearchFunc(r.Findings, Warning, func(f Finding, s Severity) int { return cmp.Compare(f.Severity, s) }); f.Severity == Error {
		end = errs
	} else {
		start = errs
	}
	if end-start < maxFindings {
		r.Findings, r.groups = slices.Insert(r.Findings, end, f), slices.Insert(r.groups, end, g)
	}
}

func (r *Result) suppress(s Suppressed) {
	if i := slices.IndexFunc(r.Suppressed, func(old Suppressed) bool { return old.Source == s.Source && old.Text == s.Text }); i >= 0 {
		r.Suppressed[i].Count += s.Count
	} else {
		r.Suppressed = append(r.Suppressed, s)
	}
}

// Add adds the result of another checker, which ran on host.
func (r *Result) Add(host string, other Result) {
	r.Errors, r.Warnings = r.Errors+other.Errors, r.Warnings+other.Warnings
	for _, f := range other.Findings {
		f.Host = cmp.Or(f.Host, host)
		r.list(f)
	}
	for _, s := range other.Suppressed {
		r.suppress(s)
	}
}

// Text returns the lines for each error, for each rule with warnings and for each suppression,
// and one that counts the findings.
func (r *Result) Text() string {
	var b strings.Builder
	unlisted, shown := r.Errors+r.Warnings, map[Rule]bool{}
	for i, f := range r.Findings {
		switch unlisted -= f.Count; {
		case f.Severity == Error:
			fmt.Fprintln(&b, f)
		case !shown[f.Rule]:
			shown[f.Rule] = true
			fmt.Fprintln(&b, f.text(others(r.Findings[i+1:], f.Rule)))
		}
	}
	suppressed := 0
	for _, s := range r.Suppressed {
		suppressed += s.Count
		fmt.Fprintln(&b, "suppressed:", s)
	}
	fmt.Fprintf(&b, "lifecycle check: %s, %s", plural.Count(r.Errors, "error"), plural.Count(r.Warnings, "warning"))
	if unlisted > 0 {
		fmt.Fprintf(&b, " (%d not listed)", unlisted)
	}
	if suppressed > 0 {
		fmt.Fprintf(&b, ", %d suppressed", suppressed)
	}
	return b.String() + "\n"
}

// others returns short lines for the findings of a rule that are among list. If they are
// many, the last line sums up the rest.
func others(list []Finding, rule Rule) (lines string) {
	const mostLines = 4
	list = slices.DeleteFunc(slices.Clone(list), func(f Finding) bool { return f.Rule != rule })
	var rest []Finding
	if len(list) > mostLines {
		list, rest = list[:mostLines-1], list[mostLines-1:]
	}
	for _, f := range list {
		lines += "\n    also: " + plural.Count(f.Count, string(f.Object.Kind))
		if f.Site != "" {
			lines += " made at " + f.Site
		}
	}
	if rest != nil {
		count := 0
		for _, f := range rest {
			count += f.Count
		}
		lines += fmt.Sprintf("\n    also: %d from %d other places", count, len(rest))
	}
	return lines
}
