package peer

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// maxBacklog bounds the bytes of the lines that wait for a slow reader. A line counts as lineBytes and its frame.
const maxBacklog, lineBytes = 32 << 20, 512

// The types of lines.
const (
	Ready     = "ready"
	Received  = "received"
	Sent      = "sent"
	Completed = "completion"
)

// WrongData is the Reason for data that was taken, but is not what was expected.
const WrongData = "wrong_data"

// Line is a frame, the start of the run, or the end of one of its requests.
type Line struct {
	Type string    `json:"type"`
	Time time.Time `json:"time"`

	Src    netip.Addr `json:"src,omitzero"`
	Dst    netip.Addr `json:"dst,omitzero"`
	SrcMAC roce.MAC   `json:"src_mac,omitzero"`
	// Text describes the packet as gorxe decode does. Opcode, QPN and PSN are set if it has a BTH.
	Text   string  `json:"text,omitzero"`
	Opcode string  `json:"opcode,omitzero"`
	QPN    *uint32 `json:"qpn,omitzero"`
	PSN    *uint32 `json:"psn,omitzero"`

	Op     string `json:"op,omitzero"`
	Status string `json:"status,omitzero"`

	// Reason is that for which the frame was dropped, or [WrongData].
	Reason string `json:"reason,omitzero"`
	// Detail says what was expected and what came, or what was done.
	Detail string `json:"detail,omitzero"`
	// Frame is the Ethernet frame, if that was asked for.
	Frame []byte `json:"frame,omitzero"`
}

// Batch is the next lines.
type Batch struct {
	Lines []Line `json:"lines"`
	// Lost counts the frames among or after these that have no line, because the reader was too slow.
	Lost int `json:"lost,omitzero"`
}

// Summary counts a run, including the frames whose lines were lost.
type Summary struct {
	// Started says that the QP was ready.
	Started  bool `json:"started"`
	Received int  `json:"received"`
	Sent     int  `json:"sent"`
	// Drops counts the received frames that were dropped, by reason.
	Drops map[string]int `json:"drops"`
	// Served counts the host's requests that were executed, and Completed the own that succeeded.
	Served    int `json:"served"`
	Completed int `json:"completed"`
	// CheckedBytes were compared with the expected pattern, and WrongData counts the messages that differed.
	CheckedBytes int `json:"checked_bytes"`
	WrongData    int `json:"wrong_data"`
	// Memory is set if it was asked for.
	Memory []byte `json:"memory,omitzero"`
}

// log stands between the engine, which must never wait, and a reader that may be slow.
type log struct {
	o            Options
	wake, served chan struct{}

	mu      sync.Mutex
	batch   Batch
	size    int
	summary Summary
	ended   bool
	// expected is the PSN that the responder waits for.
	expected roce.PSN
	message  message
}

// message is the host's SEND or WRITE that is arriving.
type message struct {
	addr   uint64 // of a WRITE
	offset int    // the bytes so far
	wrong  bool
}

func newLog(o Options) *log {
	return &log{
		o: o, wake: make(chan struct{}, 1), served: make(chan struct{}, 1),
		expected: roce.PSN(o.RemotePSN), summary: Summary{Drops: map[string]int{}},
	}
}

// report passes the lines on until ctx ends, and then the last of them.
func (l *log) report(ctx context.Context, report func(Batch)) {
	for over := false; !over; chans.Wait(ctx, l.wake) {
		over = ctx.Err() != nil
		l.mu.Lock()
		batch := l.batch
		l.batch, l.size = Batch{}, 0
		l.mu.Unlock()
		if len(batch.Lines) > 0 {
			report(batch)
		}
	}
}

// end returns the summary. The engine may still show a frame that was on its way when
// the QP closed, which then changes nothing.
func (l *log) end() Summary {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = true
	return l.summary
}

// progress returns how many requests have been served and how many frames the QP has
// sent, and a channel that is signalled when the first changes.
func (l *log) progress() (served, sent int, changed <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.Served, l.summary.Sent, l.served
}

func (l *log) add(line Line) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.addLocked(line)
}

func (l *log) addLocked(line Line) {
	if l.size >= maxBacklog {
		l.batch.Lost++
		return
	}
	line.Time = time.Now()
	l.batch.Lines, l.size = append(l.batch.Lines, line), l.size+lineBytes+len(line.Frame)
	chans.Signal(l.wake)
}

// complete adds the line of a request that has succeeded, and checks what it has read.
func (l *log) complete(line Line, read []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.summary.Completed++
	if mismatch := l.checkLocked(read, 0); mismatch != "" {
		line.Reason, line.Detail = WrongData, mismatch
		l.summary.WrongData++
	} else {
		line.Detail += l.describeData(read)
	}
	l.addLocked(line)
}

func (l *log) checkLocked(data []byte, offset int) (mismatch string) {
	if l.o.Expect == "" {
		return ""
	}
	l.summary.CheckedBytes += len(data)
	return l.o.Expect.mismatch(data, offset)
}

// observe is called by the engine for every frame.
func (l *log) observe(s *diagnose.Sighting) {
	var p roce.Packet
	_ = p.Parse(s.Transport) // The engine has judged it.
	ours := p.DestQP == l.o.QPN
	if !s.Sent && !ours && s.Header.Src != l.o.Host.WithZone("") && (s.Reason == drop.None || s.Reason.Routine()) {
		return // It is the business of another QP of a daemon.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	var seen taken
	switch {
	case l.ended:
		return
	case s.Sent:
		l.summary.Sent++
	case s.Reason != drop.None:
		l.summary.Received++
		l.summary.Drops[s.Reason.String()]++
	case ours:
		seen = l.takeLocked(&p)
		fallthrough
	default:
		l.summary.Received++
	}
	if l.size < maxBacklog/2 || l.size < maxBacklog && s.Reason == drop.None { // A flood of drops leaves room for the rest.
		l.addLocked(l.describe(s, &p, seen))
	} else {
		l.batch.Lost++
	}
	if ours && s.ByQP {
		l.expected = s.NextPSN
	}
}

// taken is where the data of a packet went.
type taken struct {
	offset   int // in its message
	mismatch string
}

// takeLocked follows a packet that the QP has accepted.
func (l *log) takeLocked(p *roce.Packet) (seen taken) {
	t, m := p.Opcode.Traits(), &l.message
	if t.Any(roce.IsResponse) || p.Opcode == roce.CNP {
		return seen
	}
	if t.Any(roce.IsFirst) {
		*m = message{addr: p.Addr}
	}
	if t.Any(roce.IsSend | roce.IsWrite) {
		seen = taken{m.offset, l.checkLocked(p.Payload, m.offset)}
		if m.offset += len(p.Payload); seen.mismatch != "" && !m.wrong {
			m.wrong = true
			l.summary.WrongData++
		}
	}
	if t.Any(roce.IsLast) {
		l.summary.Served++
		chans.Signal(l.served)
	}
	return seen
}
