package timeline

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// maxQueued is how many entries below Milestone wait in a Sender. As many again are
	// kept free for the others.
	maxQueued = 4096
	// maxLine bounds an entry in JSON, and maxNote the text that a Sender passes on.
	maxLine, maxNote = 256 << 10, 16 << 10
)

// Sender carries entries to the [Timeline.Receive] of another process on this machine,
// as one JSON object a line. Its methods may be called concurrently, and only Close waits.
type Sender struct {
	queue chan Entry
	done  chan error

	mu      sync.Mutex
	closed  bool
	dropped int
}

// NewSender returns a sender that writes to w until it is closed.
func NewSender(w io.Writer) *Sender {
	s := &Sender{queue: make(chan Entry, 2*maxQueued), done: make(chan error, 1)}
	go func() {
		defer close(s.done)
		out := bufio.NewWriter(w)
		lines := json.NewEncoder(out)
		for e := range s.queue {
			if _ = lines.Encode(e); len(s.queue) == 0 {
				_ = out.Flush() // errors stick in out
			}
		}
		if s.dropped > 0 {
			_ = lines.Encode(Entry{Time: time.Now(), Note: "missing here: " + plural.Count(s.dropped, "event") + " that came faster than they were read"})
		}
		s.done <- out.Flush()
	}()
	return s
}

// Add sends an entry that is no packet. If the reader falls behind, the less important
// entries are dropped first, and a last note counts them.
func (s *Sender) Add(e Entry) {
	if len(e.Note) > maxNote {
		e.Note = strings.ToValidUTF8(e.Note[:maxNote], "") + "…"
	}
	room := cap(s.queue)
	if e.level() < Milestone {
		room = maxQueued
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
	case len(s.queue) < room:
		s.queue <- e
	default:
		s.dropped++
	}
}

// Record implements [trace.Recorder].
func (s *Sender) Record(e trace.Event) { s.Add(Entry{Time: e.Time, Event: &e}) }

// Close waits until all is written, and returns the writer's error the first time.
func (s *Sender) Close() error {
	s.mu.Lock()
	if !s.closed {
		s.closed = true
		close(s.queue)
	}
	s.mu.Unlock()
	return <-s.done
}

// Receive adds the entries of one [Sender] until r ends. They become those of host, and
// of process if they name none. Their times put them among the packets.
func (t *Timeline) Receive(r io.Reader, host, process string) error {
	stream := t.newStream()
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxLine)
	for n := 1; lines.Scan(); n++ {
		e := Entry{Process: process, stream: stream}
		if err := json.Unmarshal(lines.Bytes(), &e); err != nil {
			return fmt.Errorf("entry %d from %s: %w", n, host, err)
		}
		if e.Host = host; e.Time.IsZero() {
			e.Time = time.Now()
		}
		t.Add(e)
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("entries from %s: %w", host, err)
	}
	return nil
}

// NewRecorder returns what adds the events of one more tracer on a host, which is that of a process.
func (t *Timeline) NewRecorder(host, process string) trace.RecorderFunc {
	stream := t.newStream()
	return func(e trace.Event) {
		t.Add(Entry{Time: e.Time, Host: host, Process: process, Event: &e, stream: stream})
	}
}

func (t *Timeline) newStream() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.streams++
	return t.streams
}
