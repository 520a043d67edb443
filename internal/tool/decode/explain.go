package decode

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/gorxe/gorxe/internal/conntrack"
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
	// Filter, if set, chooses the connections that are shown.
	Filter *Filter
	// Timeline, if set, gets every packet that is shown.
	Timeline *timeline.Timeline
}

// Explain decodes the capture in and writes what it finds to out, promptly even
// if in is live. If the capture is damaged or ctx ends, it sums up what it has
// read and then returns the error. A Read of in may outlast a cancelled call.
// The totals are nil if in does not start as a capture does.
func Explain(ctx context.Context, in io.Reader, out io.Writer, opts Options) (*Totals, error) {
	totals := newTotals()
	e := newExplainer(out, opts, totals)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ahead := readAhead(ctx, in, e.w)
	r, err := NewReader(ahead)
	if err != nil {
		return nil, err
	}
	s := newStream(r, totals)
	release := func(all bool) {
		e.start = s.start
		for it := s.pop(all); it != nil; it = s.pop(all) {
			e.add(it, "")
		}
	}
	ahead.idle = func() {
		release(true)
		e.chooser.flush()
	}
	for err == nil {
		err = s.read()
		release(err != nil)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return totals, cmp.Or(e.finish(s.end()), err)
}

// explainer prints packets, and the connections that they make up.
type explainer struct {
	*printer
	totals  *Totals
	tracker conntrack.Tracker
	chooser chooser
	entry   entry // the one that is being added
}

func newExplainer(out io.Writer, opts Options, totals *Totals) *explainer {
	e := &explainer{printer: newPrinter(bufio.NewWriterSize(out, 64<<10), opts), totals: totals}
	e.tracker.Evicted = func(f *conntrack.Flow) { e.sumUp(f.Summary()) }
	e.chooser, totals.choice.filtered = chooser{Filter: opts.Filter, pass: e.show}, opts.Filter != nil
	return e
}

// add takes the next item. origin says which of several captures it is from.
func (e *explainer) add(it *item, origin string) {
	e.entry = entry{item: it, origin: origin}
	switch {
	case it.pause == nil && it.isCopy:
		e.entry.flow = e.tracker.Find(&it.Packet)
	case it.pause == nil:
		seen := e.tracker.Add(&it.Packet)
		e.entry.flow, e.entry.stall = seen.Flow, seen.Stall
	case !it.isCopy:
		e.totals.pauses.add(it.pause)
		for priority, quanta := range it.pause.each {
			e.tracker.AddPause(conntrack.Pause{Frame: it.Frame, Time: it.Time, From: it.pause.from, Priority: priority, Quanta: quanta})
		}
	}
	e.chooser.add(&e.entry)
}

func (e *explainer) show(en *entry) {
	if e.print(en); e.Timeline != nil && en.pause == nil && !en.isCopy {
		e.Timeline.AddCaptured(&en.Packet, en.origin, en.lost)
	}
}

func (e *explainer) sumUp(c conntrack.Connection) {
	shown := e.Filter.takes(&c)
	if e.totals.addConnection(&c, shown); shown {
		e.connection(c)
	}
}

// failed returns the output's error, if there has been one.
func (e *explainer) failed() error {
	_, err := e.w.Write(nil)
	return err
}

// finish sums up the connections of a capture that has run until end.
func (e *explainer) finish(end time.Time) error {
	e.chooser.flush()
	if e.tracker.Advance(end); e.Timeline != nil {
		e.Timeline.EndCapture(end)
	}
	for _, c := range e.tracker.Connections() {
		e.sumUp(c)
	}
	return e.w.Flush()
}
