package decode

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/plural"
)

// Format is a way to show a capture.
type Format int

// The formats.
const (
	FormatText    Format = iota // a line per packet, then the connections
	FormatLadder                // a ladder in text, then the connections
	FormatMermaid               // a Mermaid diagram, with the connections as notes
	FormatJSON                  // an object per packet, and nothing else
)

// Options says what [Explain] writes.
type Options struct {
	Format Format
	// SummaryOnly leaves the packets out. In JSON it gives an object per connection.
	SummaryOnly bool
}

// Totals counts what a capture held.
type Totals struct {
	Frames   [dissect.Kinds]int // by Kind
	Verdicts map[dissect.Verdict]int
	// Obscured counts the packets that were cut inside a CM message or a response's headers.
	Obscured int
	// Copies counts the packets that had already been captured on another interface.
	Copies int
	// UnknownLink is the last link type that was not understood.
	UnknownLink dissect.LinkType
}

// Lines describes the totals, and names the traffic that was not decoded.
func (t *Totals) Lines() []string {
	frames, packets := 0, 0
	for _, n := range t.Frames {
		frames += n
	}
	var verdicts []string
	for _, v := range []dissect.Verdict{dissect.ICRCGood, dissect.ICRCBad, dissect.ICRCUnchecked} {
		if n := t.Verdicts[v]; n > 0 {
			packets += n
			verdicts = append(verdicts, fmt.Sprintf("%d %s", n, v))
		}
	}
	lines := []string{plural.Count(frames, "frame") + ", " + plural.Count(packets, "RoCEv2 packet")}
	if packets > 0 {
		lines[0] += "; ICRC: " + strings.Join(verdicts, ", ")
	}
	if t.Obscured > 0 {
		lines = append(lines, plural.Count(t.Obscured, "packet")+" cut inside a header or CM message, so the summaries may miss faults; "+
			"capture with a larger snap length, such as tcpdump -s 400")
	}
	if t.Copies > 0 {
		lines = append(lines, plural.Count(t.Copies, "packet")+" captured on another interface before, which the summaries count once")
	}
	for kind, what := range [dissect.Kinds]string{
		dissect.KindRoCEv1:      "RoCEv1 (EtherType 0x8915), which has no IP header and does not work with RoCEv2",
		dissect.KindInfiniBand:  "native InfiniBand, not RoCEv2; tshark reads it",
		dissect.KindTooShort:    "too short to tell; capture with a larger snap length, such as tcpdump -s 0",
		dissect.KindUnknownLink: fmt.Sprintf("link type %d, which is not supported", t.UnknownLink),
	} {
		if n := t.Frames[kind]; n > 0 && what != "" {
			lines = append(lines, plural.Count(n, "frame")+" not decoded: "+what)
		}
	}
	return lines
}

// Explain decodes the capture in and writes what it finds to out, promptly even
// if in is live. If the capture is damaged or ctx ends, it sums up what it has
// read and then returns the error. A Read of in may outlast a cancelled call.
// The totals are nil if in does not start as a capture does.
func Explain(ctx context.Context, in io.Reader, out io.Writer, opts Options) (*Totals, error) {
	w := bufio.NewWriterSize(out, 64<<10)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, err := NewReader(readAhead(ctx, in, w))
	if err != nil {
		return nil, err
	}
	pt := newPrinter(w, opts)
	totals := &Totals{Verdicts: map[dissect.Verdict]int{}}
	seen := &conntrack.Tracker{Evicted: pt.connection}
	var earlier copies
	for {
		var f dissect.Frame
		if f, err = r.Next(); err != nil {
			break
		}
		if f.Number == 1 {
			pt.start = f.Time
		}
		at := placeOf(f)
		mayRepeat := f.Link == dissect.LinkCooked || f.Link == dissect.LinkCooked2 || len(r.interfaces) > 1
		kind := dissect.Dissect(f, func(p *dissect.Packet) {
			totals.Verdicts[p.ICRC]++
			if p.Obscured() {
				totals.Obscured++
			}
			if pt.packet(p); mayRepeat && earlier.isCopy(p, at) {
				totals.Copies++
			} else {
				seen.Add(p)
			}
		})
		if totals.Frames[kind]++; kind == dissect.KindUnknownLink {
			totals.UnknownLink = f.Link
		}
	}
	for _, c := range seen.Connections() {
		pt.connection(c)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return totals, cmp.Or(w.Flush(), err)
}
