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
	"github.com/gorxe/gorxe/internal/timeline"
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
	// Timeline, if set, gets every packet.
	Timeline *timeline.Timeline
}

// Totals counts what a capture held.
type Totals struct {
	Frames   [dissect.Kinds]int // by Kind
	Verdicts map[dissect.Verdict]int
	// Obscured counts the packets that were cut inside a CM message or a response's headers.
	Obscured int
	// Copies counts the packets that had already been captured on another interface.
	Copies int
	// Shared counts the packets that another of several captures had shown already, and
	// Lost those that did not reach the capture at their receiver.
	Shared, Lost int
	// Clocks says how the times of several captures were corrected.
	Clocks []string
	// UnknownLink is the last link type that was not understood.
	UnknownLink dissect.LinkType

	merged bool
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
	if t.Shared+t.Lost > 0 {
		lines = append(lines, fmt.Sprintf("%s seen again in another capture, and shown once; %d lost on the way", plural.Count(t.Shared, "packet"), t.Lost))
	} else if t.merged {
		lines = append(lines, "the captures have no packet in common, so none is marked as lost")
	}
	lines = append(lines, t.Clocks...)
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
	e, totals := newExplainer(out, opts), newTotals()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, err := NewReader(readAhead(ctx, in, e.w))
	if err != nil {
		return nil, err
	}
	var earlier copies
	for {
		var f dissect.Frame
		if f, err = r.Next(); err != nil {
			break
		}
		if f.Number == 1 {
			e.start = f.Time
		}
		totals.dissect(f, r, &earlier, func(p *dissect.Packet, isCopy bool) {
			if e.packet(p, false); !isCopy {
				e.track(p, "", false)
			}
		})
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return totals, cmp.Or(e.finish(), err)
}

func newTotals() *Totals { return &Totals{Verdicts: map[dissect.Verdict]int{}} }

// dissect counts a frame of r and its packets, and yields those.
func (t *Totals) dissect(f dissect.Frame, r *Reader, earlier *copies, yield func(p *dissect.Packet, isCopy bool)) {
	at := placeOf(f)
	mayRepeat := f.Link == dissect.LinkCooked || f.Link == dissect.LinkCooked2 || len(r.interfaces) > 1
	kind := dissect.Dissect(f, func(p *dissect.Packet) {
		t.Verdicts[p.ICRC]++
		if p.Obscured() {
			t.Obscured++
		}
		isCopy := mayRepeat && earlier.isCopy(p, at)
		if isCopy {
			t.Copies++
		}
		yield(p, isCopy)
	})
	if t.Frames[kind]++; kind == dissect.KindUnknownLink {
		t.UnknownLink = f.Link
	}
}

// explainer prints packets, and the connections that they make up.
type explainer struct {
	*printer
	tracker conntrack.Tracker
}

func newExplainer(out io.Writer, opts Options) *explainer {
	e := &explainer{printer: newPrinter(bufio.NewWriterSize(out, 64<<10), opts)}
	e.tracker.Evicted = func(f *conntrack.Flow) { e.connection(f.Summary()) }
	return e
}

func (e *explainer) track(p *dissect.Packet, origin string, lost bool) {
	if e.tracker.Add(p); e.Timeline != nil {
		e.Timeline.AddCaptured(p, origin, lost)
	}
}

// failed returns the output's error, if there has been one.
func (e *explainer) failed() error {
	_, err := e.w.Write(nil)
	return err
}

func (e *explainer) finish() error {
	for _, c := range e.tracker.Connections() {
		e.connection(c)
	}
	return e.w.Flush()
}
