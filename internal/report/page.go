package report

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe/trace"
)

// maxRows bounds the rows of all ladders on a page. The first ladder always fits.
const maxRows = 3000

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
	//go:embed page.js
	pageJS string

	pageTemplate = sync.OnceValue(func() *template.Template { return template.Must(template.New("page").Parse(pageHTML)) })
)

type page struct {
	Title, Command, Version, Summary string
	Outcome, Class                   string
	Sections                         []section
	// Single says that the page is about one case, which needs no heading of its own.
	Single bool
	// First is the first case that failed.
	First  *section
	Matrix *matrix

	CSS    template.CSS
	JS     template.JS
	Policy string
}

// section is a case as the template shows it.
type section struct {
	ID, Name, Outcome, Class, Summary, Command string

	Facts            []fact
	Failure          *pointer
	Before           *pointer // the last fault or change of the link before Failure
	Waiting          []pointer
	Notes            []Note
	Errors, Warnings []check.Finding
	Connections      []connection
	Unlisted         int
	Ladder           *ladder
	// LeftOut says that the case has a ladder for which the page has no room.
	LeftOut bool
	// Same says that ID is that of another case, which has the same cause and names this one in Others.
	Same     bool
	Others   string
	InMatrix bool
}

// Detailed reports whether there is more to show than a line of the overview.
func (s section) Detailed() bool {
	return !s.Same && (s.Class == string(Failed) || s.Ladder != nil || s.LeftOut || len(s.Notes)+len(s.Errors)+len(s.Warnings) > 0)
}

type fact struct {
	Value, Name string
	Bad         bool
}

// pointer leads to a row.
type pointer struct{ Heading, ID, Time, Who, Text string }

type connection struct {
	Name, From, To, Service, Traffic, Trouble, Outcome string
	Failed                                             bool
}

// WriteHTML writes the page, which loads nothing and runs no script but its own.
func (r *Report) WriteHTML(w io.Writer) error {
	outcome, summary := r.verdict()
	hash := sha256.Sum256([]byte(pageJS))
	p := page{
		Title: line(r.Title, maxTitle), Command: paragraph(r.Command), Version: line(r.Version, maxName), Summary: line(summary, maxText),
		Outcome: line(string(outcome), maxName), Class: outcomeClass(outcome), Single: len(r.Cases) == 1,
		Sections: make([]section, len(r.Cases)),
		CSS:      template.CSS(pageCSS), JS: template.JS(pageJS),
		Policy: "default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-" + base64.StdEncoding.EncodeToString(hash[:]) + "'",
	}
	rows := 0
	add := func(i int) *section {
		c := &r.Cases[i]
		fits := c.Record != nil && (rows == 0 || rows+len(c.Record.Rows) <= maxRows)
		if p.Sections[i] = newSection(c, fmt.Sprint("case", i), fits); fits {
			rows += len(c.Record.Rows)
		}
		return &p.Sections[i]
	}
	for _, group := range r.causes() { // failures get the room first
		shown := add(group[0])
		p.First, shown.Others = cmp.Or(p.First, shown), paragraph(r.names(group[1:], len(group)))
		for _, i := range group[1:] {
			p.Sections[i] = newSection(&r.Cases[i], shown.ID, false)
			p.Sections[i].Same = true
		}
	}
	for i := range r.Cases {
		if !r.Cases[i].Wrong() {
			add(i)
		}
	}
	p.Matrix = newMatrix(r.Cases, p.Sections)
	out := bufio.NewWriter(w)
	if err := pageTemplate().Execute(out, p); err != nil {
		return err
	}
	return out.Flush()
}

func outcomeClass(o Outcome) string {
	if o == Passed || o == Unreached {
		return string(o)
	}
	return string(Failed)
}

func newSection(c *Case, id string, withLadder bool) section {
	s := section{
		ID: id, Name: line(c.Name, maxText), Outcome: line(string(c.Outcome), maxName), Class: outcomeClass(c.Outcome),
		Summary: line(c.remarks(), maxText), Command: paragraph(c.Command), LeftOut: c.Record != nil && !withLadder,
	}
	for _, n := range c.Notes {
		if n.Text != "" {
			s.Notes = append(s.Notes, Note{line(n.Label, maxName), paragraph(n.Text), n.Verbatim})
		}
	}
	for _, f := range c.Findings {
		f.Rule = check.Rule(line(string(f.Rule), maxName))
		f.Message, f.Fix = line(f.Message, maxText)+times(f.Count), line(f.Fix, maxText)
		if f.Severity == check.Error {
			s.Errors = append(s.Errors, f)
		} else {
			s.Warnings = append(s.Warnings, f)
		}
	}
	if withLadder {
		s.addRecord(c)
	}
	return s
}

func (s *section) addRecord(c *Case) {
	record, t := c.Record, c.Record.Totals
	s.Ladder = newLadder(record, s.ID)
	duration := c.Duration
	if n := len(record.Rows); duration == 0 && n > 0 {
		duration = offset(record, endOf(&record.Rows[n-1]))
	}
	s.Facts = []fact{
		{span(duration), "duration", false}, {number(t.Connections), noun(t.Connections, "connection"), false},
		{number(t.Packets), noun(t.Packets, "packet"), false}, {size(t.Bytes), "payload", false},
	}
	if t.Lost > 0 { // a 0 would promise too much where the receiver is not seen
		s.Facts = append(s.Facts, fact{number(t.Lost), "lost", true})
	}
	if t.Repeats > 0 {
		s.Facts = append(s.Facts, fact{number(t.Repeats), "sent again", true})
	}
	point := func(heading string, i int) *pointer {
		r := &record.Rows[i]
		return &pointer{heading, s.Ladder.rowID(i), s.Ladder.time(r), line(partyName(r.From), maxName), account(r)}
	}
	first := c.firstFailure()
	if first < 0 { // a retransmission alone may be a probe on a busy machine
		first = slices.IndexFunc(record.Rows, func(r timeline.Row) bool { return r.Dissected != nil && r.Counts.Lost+r.Problems > 0 })
	}
	if first >= 0 {
		if s.Failure = point("First failure", first); record.Rows[first].Level != timeline.Failure {
			s.Failure.Heading = "First sign of trouble"
		}
		if i := causeAmong(record.Rows[:first]); i >= 0 {
			s.Before = point("Before it", i)
		}
	}
	for i, r := range record.Rows {
		if r.Kind == timeline.KindWaiting {
			s.Waiting = append(s.Waiting, *point("At the end", i))
		}
	}
	for _, c := range record.Connections {
		s.Connections = append(s.Connections, newConnection(c))
	}
	s.Unlisted = t.Connections - len(s.Connections)
}

// causeAmong returns the place of the last injected fault or loss of a link, or else of
// the last step, or -1.
func causeAmong(rows []timeline.Row) int {
	step := -1
	for i, r := range slices.Backward(rows) {
		switch e := r.Event; {
		case r.Level != timeline.Milestone:
		case r.Kind == timeline.KindFault, e != nil && (e.State == "DOWN" || e.Name == trace.GIDDelete || e.Name == trace.DeviceRemoval):
			return i
		case e == nil && r.Kind == timeline.KindStep:
			step = max(step, i)
		}
	}
	return step
}

func newConnection(c timeline.Connection) connection {
	end := func(e conntrack.Endpoint, p timeline.Party) string {
		if name := cmp.Or(p.Process, p.Host); name != e.Addr.String() {
			return line(name, maxName) + " " + e.String()
		}
		return e.String()
	}
	out := connection{
		From: end(c.From, c.Ends[0]), To: end(c.To, c.Ends[1]), Service: strings.TrimSpace(c.Transport + " " + c.Service),
		Traffic: count(c.Packets, "packet") + ", " + size(c.Bytes), Outcome: line(c.Outcome, maxText), Failed: c.Failed,
	}
	out.Name = out.From + " → " + out.To
	var trouble []string
	for i, n := range []int{c.Lost, c.Retransmits, c.NAKs, c.BadICRCs} {
		if n > 0 {
			trouble = append(trouble, []string{number(n) + " lost", number(n) + " sent again", count(n, "NAK"), count(n, "bad ICRC")}[i])
		}
	}
	out.Trouble = strings.Join(trouble, ", ")
	return out
}
