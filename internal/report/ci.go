package report

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
)

// CaseJSON is a case in JSON.
type CaseJSON struct {
	Type    string  `json:"type"` // "case"
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	Summary string  `json:"summary"`
	Seconds float64 `json:"seconds"`
	Command string  `json:"command,omitzero"`

	Cause    string `json:"cause,omitzero"`
	Repeated *bool  `json:"repeated,omitzero"`

	FirstFailure *failureJSON    `json:"first_failure,omitzero"`
	Findings     []check.Finding `json:"findings"`
	// Check is the tally of a checked run, without the findings.
	Check *verdict.Tally `json:"check,omitzero"`
	*timeline.Totals
}

type failureJSON struct {
	Time time.Time `json:"time"`
	timeline.Party
	Text string `json:"text"`
}

// SummaryJSON is the verdict on all cases in JSON.
type SummaryJSON struct {
	Type      string  `json:"type"` // "summary"
	Outcome   Outcome `json:"outcome"`
	Cases     int     `json:"cases"`
	Failed    int     `json:"failed"`
	Unreached int     `json:"unreached"`
	Omitted   int     `json:"omitted,omitzero"`
	Command   string  `json:"command"`
}

// JSON returns the case as an object of a stream, which [Report.Summary] ends.
func (c *Case) JSON() CaseJSON {
	j := CaseJSON{
		Type: "case", Name: c.Name, Outcome: c.Outcome, Summary: c.Summary, Seconds: c.Duration.Seconds(), Command: c.Command,
		Cause: c.Cause, Repeated: c.Repeated, Findings: append([]check.Finding{}, c.Findings...),
	}
	if c.tally != nil {
		j.Check = new(*c.tally)
		j.Check.Findings, j.Check.Unpaired = nil, nil
	}
	if c.Record != nil {
		j.Totals = &c.Record.Totals
	}
	if i := c.firstFailure(); i >= 0 {
		r := &c.Record.Rows[i]
		j.FirstFailure = &failureJSON{r.Time, r.From, account(r)}
	}
	return j
}

// Summary returns the last object of a stream.
func (r *Report) Summary() SummaryJSON {
	outcome, _ := r.verdict()
	return SummaryJSON{"summary", outcome, len(r.Cases), r.count((*Case).Wrong), r.unreached(), r.Omitted, r.Command}
}

type junitSuite struct {
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Errors   int         `xml:"errors,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Time     string      `xml:"time,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string       `xml:"name,attr"`
	Class   string       `xml:"classname,attr"`
	Time    string       `xml:"time,attr"`
	Failure *junitResult `xml:"failure"`
	Skipped *junitResult `xml:"skipped"`
	Output  string       `xml:"system-out,omitempty"`
}

type junitResult struct {
	Message string `xml:"message,attr"`
	Type    string `xml:"type,attr,omitempty"`
	Text    string `xml:",chardata"`
}

// WriteJUnit writes one test suite, with a test for each case.
func (r *Report) WriteJUnit(w io.Writer) error {
	seconds := func(d time.Duration) string { return fmt.Sprintf("%.3f", d.Seconds()) }
	suite := junitSuite{Name: line(r.Title, maxText), Tests: len(r.Cases), Failures: r.count((*Case).Wrong), Skipped: r.unreached()}
	var total time.Duration
	for i := range r.Cases {
		c := &r.Cases[i]
		test := junitCase{Name: line(c.Name, maxText), Class: "gorxe", Time: seconds(c.Duration)}
		switch summary, details := line(c.remarks(), maxText), c.details(cmp.Or(c.Command, r.Command)); {
		case c.Wrong():
			test.Failure = &junitResult{summary, line(string(c.Outcome), maxName), details}
		case c.Outcome == Unreached:
			test.Skipped = &junitResult{Message: summary}
		default:
			test.Output = details
		}
		suite.Cases, total = append(suite.Cases, test), total+c.Duration
	}
	if r.Omitted > 0 {
		skipped := &junitResult{Message: "Not run: " + plural.Count(r.Omitted, "case") + "."}
		suite.Cases = append(suite.Cases, junitCase{Name: "the other cases", Class: "gorxe", Time: seconds(0), Skipped: skipped})
		suite.Tests, suite.Skipped = suite.Tests+1, suite.Skipped+1
	}
	suite.Time = seconds(total)
	text, err := xml.MarshalIndent(struct {
		XMLName xml.Name   `xml:"testsuites"`
		Suite   junitSuite `xml:"testsuite"`
	}{Suite: suite}, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	}
	return err
}

// details is the top of the page as text.
func (c *Case) details(command string) string {
	lines := []string{c.remarks()}
	if i := c.firstFailure(); i >= 0 {
		r := &c.Record.Rows[i]
		lines = append(lines, fmt.Sprintf("First failure, at %.6f s: %s", offset(c.Record, r.Time).Seconds(), strings.TrimPrefix(partyName(r.From)+": "+account(r), ": ")))
	}
	if c.Details != "" {
		lines = append(lines, strings.TrimSpace(c.Details))
	}
	for _, f := range c.Findings {
		lines = append(lines, f.String())
	}
	for _, n := range c.Notes {
		if n.Text != "" {
			lines = append(lines, n.Label+": "+n.Text)
		}
	}
	return paragraph(strings.Join(append(lines, "To repeat it: "+command), "\n"))
}
