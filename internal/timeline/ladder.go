package timeline

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/escape"
)

const (
	// maxHosts is the most lifelines that a ladder has. Further hosts share the last.
	maxHosts = 12
	// rung is the distance between lifelines in text.
	rung = 16
	// timeWidth is the width of the time column.
	timeWidth = 12
)

// Arrow is a message from one host to another.
type Arrow struct {
	Time     time.Time
	From, To string
	Text     string
	// Lost draws an arrow that does not arrive.
	Lost bool
}

// Ladder draws a sequence diagram, line by line as it is fed. Hosts get a
// lifeline when they are first named, and times count from the first one given.
// All text is escaped. It ignores errors from writing, so its writer should be one
// that remembers them or has none.
type Ladder struct {
	w       io.Writer
	mermaid bool

	hosts  []string
	headed int // how many hosts the output has named
	start  time.Time
}

// NewLadder returns a ladder that writes text for a terminal.
func NewLadder(w io.Writer) *Ladder { return &Ladder{w: w} }

// NewMermaid returns a ladder that writes a Mermaid sequence diagram.
func NewMermaid(w io.Writer) *Ladder {
	l := NewLadder(w)
	l.mermaid = true
	l.printf("sequenceDiagram\n")
	return l
}

// Host adds a lifeline.
func (l *Ladder) Host(name string) { l.column(name) }

// Arrow draws a message.
func (l *Ladder) Arrow(a Arrow) {
	from, to := l.column(a.From), l.column(a.To)
	l.head()
	if l.mermaid {
		tip := ">>"
		if a.Lost {
			tip = "x"
		}
		l.printf("    h%d-%sh%d: %s\n", from, tip, to, mermaidText(a.Text))
		return
	}
	row := l.lifelines()
	for i := min(from, to)*rung + 1; i < max(from, to)*rung; i++ {
		row[i] = '-'
	}
	tip, at := byte('<'), to*rung+1
	if to > from {
		tip, at = '>', to*rung-1
	}
	if a.Lost {
		tip = 'x'
	}
	row[at] = tip
	l.printRow(a.Time, row, a.Text)
}

// Note writes text beside a host's lifeline, or across all if host is "".
// The time may be zero.
func (l *Ladder) Note(at time.Time, host, text string) {
	first, last := 0, len(l.hosts)-1
	if host != "" || last < 0 {
		first = l.column(host)
		last = first
	}
	l.head()
	switch {
	case !l.mermaid:
		row := l.lifelines()
		for i := first; i <= last; i++ {
			row[i*rung] = '*'
		}
		l.printRow(at, row, text)
	case first == last:
		l.printf("    Note over h%d: %s\n", first, mermaidText(text))
	default:
		l.printf("    Note over h%d,h%d: %s\n", first, last, mermaidText(text))
	}
}

func (l *Ladder) column(host string) int {
	if i := slices.Index(l.hosts, host); i >= 0 {
		return i
	}
	switch {
	case len(l.hosts) < maxHosts-1:
		l.hosts = append(l.hosts, host)
	case len(l.hosts) < maxHosts:
		l.hosts = append(l.hosts, "others")
	}
	return len(l.hosts) - 1
}

// head names the lifelines again if there are new ones.
func (l *Ladder) head() {
	if l.headed == len(l.hosts) {
		return
	}
	if l.mermaid {
		for ; l.headed < len(l.hosts); l.headed++ {
			l.printf("    participant h%d as %s\n", l.headed, mermaidText(l.hosts[l.headed]))
		}
		return
	}
	line := ""
	for i, host := range l.hosts {
		indent := timeWidth + 1 + i*rung
		if len(line) >= indent { // the name before is too long to share a line
			l.printf("%s\n", line)
			line = ""
		}
		line = fmt.Sprintf("%-*s%s", indent, line, escape.Line(host))
	}
	l.printf("%s\n", line)
	l.headed = len(l.hosts)
}

func (l *Ladder) lifelines() []byte {
	return []byte(strings.Repeat("|"+strings.Repeat(" ", rung-1), len(l.hosts))[:(len(l.hosts)-1)*rung+2])
}

func (l *Ladder) printRow(at time.Time, row []byte, text string) {
	seconds := ""
	if !at.IsZero() {
		if l.start.IsZero() {
			l.start = at
		}
		seconds = fmt.Sprintf("%.6f", at.Sub(l.start).Seconds())
	}
	l.printf("%*s %s %s\n", timeWidth, seconds, row, escape.Line(text))
}

func (l *Ladder) printf(format string, args ...any) {
	fmt.Fprintf(l.w, format, args...)
}

// mermaidText writes all that Mermaid or HTML could take for syntax as entities.
func mermaidText(s string) string {
	var b strings.Builder
	for _, r := range escape.Line(s) {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || strings.ContainsRune(" .,=_/()-", r) {
			b.WriteRune(r)
		} else {
			fmt.Fprintf(&b, "#%d;", r)
		}
	}
	return b.String()
}
