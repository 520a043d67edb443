package decode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
)

const (
	// maxCaptures is how many captures can be merged.
	maxCaptures = 16
	// mergeWindow is how many packets may pass between two sightings of one.
	mergeWindow = 1 << 15
)

// Capture is one of several to merge. It is read twice.
type Capture struct {
	Name string
	Data io.ReadSeeker
}

// source reads the packets of one capture, without the copies that it has itself.
type source struct {
	*stream
	name string
	next *item
	err  error
}

func openSource(c Capture, totals *Totals) (*source, error) {
	if _, err := c.Data.Seek(0, io.SeekStart); err != nil {
		return nil, fmt.Errorf("%s cannot be read twice, as merging needs; save it to a file first", c.Name)
	}
	r, err := NewReader(c.Data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.Name, err)
	}
	return &source{name: c.Name, stream: newStream(r, totals)}, nil
}

// peek returns the next item, or nil at the end.
func (s *source) peek(ctx context.Context) *item {
	for s.next == nil || s.next.isCopy {
		if s.next = s.pop(s.err != nil); s.next != nil {
			continue
		}
		if s.err != nil {
			return nil
		}
		s.err = cmp.Or(s.read(), ctx.Err())
	}
	return s.next
}

func (s *source) advance() { s.next = nil }

// twinKey is what makes items of different captures the same.
type twinKey struct {
	identity
	pause pauseFrame
}

func twinKeyOf(it *item) twinKey {
	if it.pause != nil {
		return twinKey{pause: *it.pause}
	}
	return twinKey{identity: identityOf(&it.Packet)}
}

// merged is a packet that waits for its other sightings.
type merged struct {
	item
	first  int    // the capture that saw it first
	seenBy uint16 // a bit for each capture
	twin   int    // the number of the latest equal packet before it, or 0
}

// Merge is [Explain] for captures of one network, such as those at both ends of a
// connection. It corrects their clocks, shows each packet once, and numbers them anew.
// A packet is lost if the capture nearest to its receiver was running and lacks it.
func Merge(ctx context.Context, captures []Capture, out io.Writer, opts Options) (*Totals, error) {
	if len(captures) > maxCaptures {
		return nil, fmt.Errorf("at most %d captures can be merged; join those of one host with \"mergecap -w NEW FILE...\"", maxCaptures)
	}
	layout, err := survey(ctx, captures)
	if err != nil {
		return nil, err
	}
	totals := newTotals()
	totals.merged, totals.clocks = true, layout.describeClocks(captures)
	sources := make([]*source, len(captures))
	for i, c := range captures {
		if sources[i], err = openSource(c, totals); err != nil {
			return nil, err
		}
	}
	e := newExplainer(out, opts, totals)
	w := window{latest: map[twinKey]int{}, emit: func(m *merged, number int) {
		if m.lost = layout.isLost(m); m.lost {
			totals.lost++
		}
		origin := ""
		if opts.Timeline != nil {
			origin = fmt.Sprintf("%s, frame %d", captures[m.first].Name, m.Frame)
		}
		if m.Frame, m.Segment = number, 0; number == 1 {
			e.start = m.Time
		}
		e.add(&m.item, origin)
	}}
	for e.failed() == nil {
		next, at := -1, time.Time{}
		for i, s := range sources {
			if p := s.peek(ctx); p != nil && (next < 0 || layout.correct(i, p.Time).Before(at)) {
				next, at = i, layout.correct(i, p.Time)
			}
		}
		if next < 0 {
			break
		}
		p := sources[next].peek(ctx)
		if p.Time = at; w.add(p, next) && p.pause == nil {
			totals.shared++
		}
		sources[next].advance()
	}
	w.flush()
	if i := slices.IndexFunc(sources, func(s *source) bool { return s.err != nil && !errors.Is(s.err, io.EOF) }); i >= 0 {
		err = fmt.Errorf("%s: %w", sources[i].name, sources[i].err)
	}
	var end time.Time
	for i, s := range sources {
		if at := layout.correct(i, s.end()); at.After(end) {
			end = at
		}
	}
	return totals, cmp.Or(e.finish(end), err)
}

// window holds the latest packets, which are numbered from 1, until they leave by emit.
type window struct {
	ring   []merged
	total  int
	latest map[twinKey]int
	emit   func(m *merged, number int)
}

func (w *window) at(number int) *merged { return &w.ring[(number-1)%mergeWindow] }

// add reports whether p is a packet that another capture has shown already.
func (w *window) add(p *item, capture int) bool {
	const maxTwins = 64
	id, bit := twinKeyOf(p), uint16(1)<<capture
	n := w.latest[id]
	for range maxTwins {
		if n <= max(w.total-mergeWindow, 0) || !p.HasBTH && p.pause == nil {
			break
		}
		m := w.at(n)
		if n = m.twin; m.seenBy&bit == 0 {
			if m.seenBy |= bit; m.Reason == drop.None && p.Reason != drop.None { // it was damaged on the way
				m.ICRC, m.Mistake, m.Malformed, m.Reason = p.ICRC, p.Mistake, p.Malformed, p.Reason
			}
			return true
		}
	}
	if w.total++; w.total > mergeWindow {
		w.release(w.total - mergeWindow)
	} else {
		w.ring = append(w.ring, merged{})
	}
	*w.at(w.total) = merged{*p, capture, bit, w.latest[id]}
	w.latest[id] = w.total
	return false
}

func (w *window) release(number int) {
	m := w.at(number)
	if id := twinKeyOf(&m.item); w.latest[id] == number {
		delete(w.latest, id)
	}
	w.emit(m, number)
}

func (w *window) flush() {
	for n := max(w.total-mergeWindow, 0) + 1; n <= w.total; n++ {
		w.release(n)
	}
}
