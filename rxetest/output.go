package rxetest

import (
	"bytes"
	"slices"
	"sync"

	"github.com/gorxe/gorxe/internal/chans"
)

// tail is a writer that keeps at least the last maxOutput bytes.
type tail struct {
	mu      sync.Mutex
	text    []byte
	dropped int // the bytes before text
	grown   chans.Broadcast
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.text) > 2*maxOutput {
		t.dropped += len(t.text) - maxOutput
		t.text = slices.Delete(t.text, 0, len(t.text)-maxOutput)
	}
	t.text = append(t.text, p...)
	t.grown.Raise()
	return len(p), nil
}

func (t *tail) last(n int) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.text[max(len(t.text)-n, 0):])
}

// lineSearch looks for the first line with some text, in output that grows.
type lineSearch struct {
	text []byte
	// Offsets in the whole output: where the line in hand starts, and how far it has no end.
	start, scanned int
}

// next returns the line, or else a channel that is closed when there is more output.
// If final is set, the last line needs no newline.
func (s *lineSearch) next(t *tail, final bool) (line string, more <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.start, s.scanned = max(s.start, t.dropped), max(s.scanned, t.dropped)
	for end := t.dropped + len(t.text); s.start < end; s.start = s.scanned {
		if i := bytes.IndexByte(t.text[s.scanned-t.dropped:], '\n'); i >= 0 {
			s.scanned += i + 1
		} else if s.scanned = end; !final {
			break
		}
		if line := t.text[s.start-t.dropped : s.scanned-t.dropped]; bytes.Contains(line, s.text) {
			return string(bytes.TrimRight(line, "\r\n")), nil
		}
	}
	return "", t.grown.Next()
}
