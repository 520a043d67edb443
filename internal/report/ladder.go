package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	// maxColumns is the most lifelines that a ladder has. The least eventful parties share the last.
	maxColumns = 10
	// minGroup is the fewest routine packets that are worth folding.
	minGroup = 4
	// minPause is the shortest silence that the ladder points out.
	minPause = 200 * time.Millisecond
)

var levelClass = [...]string{
	timeline.Detail: "detail", timeline.Routine: "routine", timeline.Handshake: "handshake",
	timeline.Trouble: "trouble", timeline.Milestone: "milestone", timeline.Failure: "failure",
}

// ladder is a record as the template draws it.
type ladder struct {
	Columns []timeline.Party
	Rungs   []rung

	record *timeline.Record
	id     string
	places map[timeline.Party]int
}

// rung is a line of the ladder: a packet, an event, a pause, or a fold that may have Inner ones.
type rung struct {
	Shape            string // "packet", "mark", "fold" or "pause"
	ID, Class, Conns string
	Time             string
	// First and Last are the columns that it spans.
	First, Last      int
	Label, Text, Why string
	Layers           []dissect.Layer
	Inner            []rung
}

func newLadder(record *timeline.Record, id string) *ladder {
	l := &ladder{record: record, id: id}
	l.chooseColumns()
	rows := record.Rows
	var previous time.Time // of the last row that shows without the details
	for i := 0; i < len(rows); {
		end := i + 1
		if !rows[i].Notable {
			for end < len(rows) && !rows[end].Notable && rows[end].Time.Sub(endOf(&rows[end-1])) < minPause {
				end++
			}
		}
		for _, r := range rows[i:end] {
			if r.Packets+r.Events == 0 {
				continue
			}
			if pause := r.Time.Sub(previous); !previous.IsZero() && pause >= minPause {
				l.Rungs = append(l.Rungs, rung{Shape: "pause", Text: span(pause) + " later"})
			}
			if last := endOf(&r); last.After(previous) {
				previous = last
			}
		}
		l.Rungs = append(l.Rungs, l.group(i, end)...)
		i = end
	}
	return l
}

func endOf(r *timeline.Row) time.Time { return cmp.Or(r.End, r.Time) }

// chooseColumns gives a lifeline to each process, and to each host that has none or whose
// packets cannot all be told apart.
func (l *ladder) chooseColumns() {
	weights, hasProcess := map[timeline.Party]timeline.Level{}, map[string]bool{}
	note := func(p timeline.Party, level timeline.Level) {
		if _, known := weights[p]; !known {
			l.Columns = append(l.Columns, p)
		}
		weights[p] = max(weights[p], level)
		hasProcess[p.Host] = hasProcess[p.Host] || p.Process != ""
	}
	for _, r := range l.record.Rows {
		if r.Dissected != nil {
			note(r.From, r.Level)
			note(r.Dest, r.Level)
		}
	}
	for _, r := range l.record.Rows {
		if r.From.Process != "" {
			note(r.From, r.Level)
		}
	}
	for _, r := range l.record.Rows {
		if r.From.Host != "" && !hasProcess[r.From.Host] {
			note(r.From, r.Level)
		}
	}
	for _, host := range l.record.Hosts {
		if len(l.record.Hosts) <= 2 && !hasProcess[host] {
			note(timeline.Party{Host: host}, timeline.Detail)
		}
	}
	hosts := slices.Clone(l.record.Hosts)
	for _, p := range l.Columns {
		if !slices.Contains(hosts, p.Host) {
			hosts = append(hosts, p.Host)
		}
	}
	crowded := len(l.Columns) > maxColumns
	if crowded {
		slices.SortStableFunc(l.Columns, func(a, b timeline.Party) int { return cmp.Compare(weights[b], weights[a]) })
		l.Columns = l.Columns[:maxColumns-1]
	}
	slices.SortStableFunc(l.Columns, func(a, b timeline.Party) int { return slices.Index(hosts, a.Host) - slices.Index(hosts, b.Host) })
	l.places = map[timeline.Party]int{}
	for i, p := range l.Columns {
		l.places[p], l.Columns[i] = i, timeline.Party{Host: line(p.Host, maxName), Process: line(p.Process, maxName)}
	}
	if crowded || len(l.Columns) == 0 {
		l.Columns = append(l.Columns, timeline.Party{Host: "others"})
	}
}

func (l *ladder) column(p timeline.Party) int {
	if i, ok := l.places[p]; ok {
		return i
	}
	return len(l.Columns) - 1
}

// columnsOf returns those of a process, of all of a host, or of the whole network.
func (l *ladder) columnsOf(p timeline.Party) (first, last int) {
	if p.Host == "" && p.Process == "" {
		return 0, len(l.Columns) - 1
	}
	first, last = len(l.Columns)-1, -1
	for other, i := range l.places {
		if other == p || p.Process == "" && other.Host == p.Host {
			first, last = min(first, i), max(last, i)
		}
	}
	return first, max(first, last)
}

// group returns the rungs for some rows: one fold if they are routine and many.
func (l *ladder) group(from, to int) []rung {
	var sum timeline.Row
	inner := make([]rung, 0, to-from)
	for i := from; i < to; i++ {
		r := &l.record.Rows[i]
		inner = append(inner, l.rung(i))
		if r.Packets+r.Events == 0 {
			continue
		}
		sum.Add(r.Counts)
		sum.Time, sum.End, sum.AnyConn = cmp.Or(sum.Time, r.Time), endOf(r), sum.AnyConn || r.AnyConn
		sum.Conns = append(sum.Conns, r.Conns...)
	}
	if to-from == 1 || sum.Packets+sum.Events < minGroup {
		return inner
	}
	slices.Sort(sum.Conns)
	sum.Conns = slices.Compact(sum.Conns)
	outer := l.fold(&sum)
	outer.Inner = inner
	return []rung{outer}
}

func (l *ladder) fold(r *timeline.Row) rung {
	g := rung{Shape: "fold", Time: l.time(r), Conns: connsOf(r), Text: describeCounts(r.Counts, r.End.Sub(r.Time))}
	switch {
	case r.Packets+r.Events == 0:
		g.Class, g.Text = "detail", count(r.Folded, "event")
	case r.Counts.Lost+r.Repeats+r.Problems > 0:
		g.Class = "trouble"
	}
	return g
}

func (l *ladder) rowID(i int) string { return fmt.Sprintf("%s-%d", l.id, i) }

func (l *ladder) time(r *timeline.Row) string {
	return fmt.Sprintf("%.6f", offset(l.record, r.Time).Seconds())
}

func (l *ladder) rung(i int) rung {
	r := &l.record.Rows[i]
	if r.Folded > 0 {
		return l.fold(r)
	}
	g := rung{Shape: "mark", ID: l.rowID(i), Class: levelClass[r.Level], Conns: connsOf(r), Time: l.time(r), Why: line(r.Why, maxText)}
	g.Label, g.Text = describe(r)
	about := dissect.Layer{Name: "When and where"}
	add := func(name, value string) {
		if value != "" {
			about.Fields = append(about.Fields, dissect.Field{Name: name, Value: line(value, maxText)})
		}
	}
	add("Time", r.Time.UTC().Format("15:04:05.000000 UTC"))
	if p := r.Dissected; p != nil {
		add("From", partyName(r.From))
		add("To", partyName(r.Dest))
		if p.Frame != 0 {
			add("Frame", fmt.Sprint(p.Frame))
			add("First seen", r.Note)
		}
		l.arrow(&g, r)
		g.Layers = append([]dissect.Layer{about}, p.Layers()...)
		return g
	}
	add("On", partyName(r.From))
	if r.Event != nil && r.Event.String() != g.Text {
		add("Trace", r.Event.String())
	}
	if r.Finding != nil {
		add("Fix", r.Finding.Fix)
	}
	if g.First, g.Last = l.columnsOf(r.From); g.First != g.Last {
		g.Class += " wide"
	}
	g.Layers = []dissect.Layer{about}
	return g
}

func (l *ladder) arrow(g *rung, r *timeline.Row) {
	from, to := l.column(r.From), l.column(r.Dest)
	g.Shape, g.First, g.Last = "packet", min(from, to), max(from, to)
	switch {
	case from == to:
		g.Class += " self"
	case from > to:
		g.Class += " back"
	}
	if r.Entry.Lost {
		g.Class += " lost"
		g.Why = strings.TrimSuffix("lost on the way; "+g.Why, "; ")
	}
}

// connsOf lists a row's connections for the filter. A row without the list always shows.
func connsOf(r *timeline.Row) string {
	switch {
	case r.AnyConn:
		return ""
	case len(r.Conns) > 0:
		return strings.Trim(fmt.Sprint(r.Conns), "[]")
	case r.Packets > 0: // of a connection that is not listed
		return "-"
	}
	return ""
}
