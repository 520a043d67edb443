package report

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
)

// notRepeated marks a failure that came in one of two runs.
const notRepeated = "It did not repeat when the case ran again."

func (c *Case) unsteady() bool { return c.Repeated != nil && !*c.Repeated }

// remarks returns the summary, and the mark of a failure that did not repeat.
func (c *Case) remarks() string {
	if c.unsteady() {
		return c.Summary + " " + notRepeated
	}
	return c.Summary
}

// causes returns the places of the cases that went wrong, by cause. The first of each is the
// one to show: the earliest that has repeated, if any has.
func (r *Report) causes() (groups [][]int) {
	known := map[string]int{}
	for i := range r.Cases {
		c := &r.Cases[i]
		switch g, ok := known[c.Cause]; {
		case !c.Wrong():
		case !ok || c.Cause == "":
			known[c.Cause], groups = len(groups), append(groups, []int{i})
		case r.Cases[groups[g][0]].unsteady() && !c.unsteady():
			groups[g] = slices.Insert(groups[g], 0, i)
		default:
			groups[g] = append(groups[g], i)
		}
	}
	return groups
}

// names lists the first few of some cases.
func (r *Report) names(places []int, most int) string {
	var names []string
	for _, i := range places[:min(len(places), most)] {
		if names = append(names, r.Cases[i].Name); r.Cases[i].unsteady() {
			names[len(names)-1] += " (did not repeat)"
		}
	}
	if len(places) > most {
		names = append(names, fmt.Sprintf("and %d more", len(places)-most))
	}
	return strings.Join(names, ", ")
}

// WriteText writes each cause of failures once, and then a line that counts the outcomes.
func (r *Report) WriteText(w io.Writer) error {
	const mostNames, mostOutput = 6, 6
	var b strings.Builder
	indent := func(prefix, text string) {
		for line := range strings.Lines(text) {
			fmt.Fprintf(&b, "    %s%s\n", prefix, strings.TrimSuffix(line, "\n"))
		}
	}
	causes := r.causes()
	for _, group := range causes {
		c := &r.Cases[group[0]]
		fmt.Fprintf(&b, "%s: %s: %s\n", c.Outcome, c.Name, c.remarks())
		indent("", c.Details)
		output := slices.Collect(strings.Lines(c.Output))
		indent("| ", strings.Join(output[max(len(output)-mostOutput, 0):], ""))
		if len(group) > 1 {
			indent("", "the same cause: "+r.names(group[1:], mostNames))
		}
		if len(r.Cases) > 1 {
			fmt.Fprintf(&b, "    to repeat it: %s\n", c.Command)
		}
		b.WriteString("\n")
	}
	var outcomes []Outcome
	var unreached []int
	for i, c := range r.Cases {
		if !slices.Contains(outcomes, c.Outcome) {
			outcomes = append(outcomes, c.Outcome)
		}
		if c.Outcome == Unreached {
			unreached = append(unreached, i)
		}
	}
	if len(unreached) > 0 {
		fmt.Fprintf(&b, "unreached: %s\n", r.names(unreached, mostNames))
	}
	counts := []string{}
	for _, o := range outcomes {
		counts = append(counts, fmt.Sprint(r.count(func(c *Case) bool { return c.Outcome == o }), " ", o))
	}
	b.WriteString(strings.TrimSuffix(plural.Count(len(r.Cases), "case")+": "+strings.Join(counts, ", "), ": "))
	if len(causes) > 0 && len(r.Cases) > 1 {
		b.WriteString("; " + plural.Count(len(causes), "cause"))
	}
	if r.Omitted > 0 {
		fmt.Fprintf(&b, "; %d not run", r.Omitted)
	}
	if outcome, _ := r.verdict(); outcome == Unreached {
		b.WriteString("; no fault was tested")
	}
	_, err := fmt.Fprintln(w, escape.Lines(b.String()))
	return err
}

// matrix is the cases that have a row and a column.
type matrix struct {
	Columns []string
	Rows    []matrixRow
}

type matrixRow struct {
	Name string
	// Cells are nil where no case has run.
	Cells []*section
}

// newMatrix returns nil if no case has a place in one.
func newMatrix(cases []Case, sections []section) *matrix {
	var m matrix
	for _, c := range cases {
		if c.Row != "" && !slices.Contains(m.Columns, c.Column) {
			m.Columns = append(m.Columns, c.Column)
		}
	}
	if len(m.Columns) == 0 {
		return nil
	}
	rows := map[string]int{}
	for i, c := range cases {
		if c.Row == "" {
			continue
		}
		if _, ok := rows[c.Row]; !ok {
			rows[c.Row], m.Rows = len(m.Rows), append(m.Rows, matrixRow{line(c.Row, maxName), make([]*section, len(m.Columns))})
		}
		m.Rows[rows[c.Row]].Cells[slices.Index(m.Columns, c.Column)], sections[i].InMatrix = &sections[i], true
	}
	return &m
}
