package timeline_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/timeline/timelinetest"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

func qp(serial uint64) trace.Object { return trace.Object{Kind: trace.KindQP, Serial: serial} }

func TestEveryPacketIsCountedOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := timelinetest.NewPair(rapid.IntRange(1, 64).Draw(t, "limit"))
		var want timeline.Counts
		var late []func()
		for _, step := range rapid.SliceOfN(rapid.IntRange(0, 14), 1, 8).Draw(t, "steps") {
			switch conn := step % 3; step / 3 {
			case 0:
				p.Exchange(conn, 600)
				want.Packets += 1200
			case 1:
				p.Send(conn)
				p.Repeat(conn)()
				want.Add(timeline.Counts{Packets: 2, Lost: 1, Repeats: 1})
			case 2:
				for range 400 {
					late = append(late, p.Send(conn))
				}
				want.Packets += 400
			case 3:
				p.Event("a", trace.Event{Time: p.Now, Name: trace.WCError, Object: qp(1), QPN: uint32(100 + conn)})
			default:
				for range 700 {
					p.Send(conn)
				}
				want.Add(timeline.Counts{Packets: 700, Lost: 700})
			}
			if len(late) > 400 {
				for _, arrive := range late {
					arrive()
				}
				late = nil
			}
		}
		want.Lost += len(late)
		record := p.Record()
		var rows timeline.Counts
		lost := 0
		for _, r := range record.Rows {
			rows.Add(r.Counts)
		}
		for _, c := range record.Connections {
			lost += c.Lost
		}
		got := record.Totals.Counts
		if rows != got || got.Packets != want.Packets || got.Lost != want.Lost || got.Repeats != want.Repeats || lost != want.Lost {
			t.Fatalf("the rows have %+v, the totals %+v and the connections %d lost; want %+v", rows, got, lost, want)
		}
		if !slices.IsSortedFunc(record.Rows, func(a, b timeline.Row) int { return a.Time.Compare(b.Time) }) {
			t.Fatal("the rows are out of order")
		}
	})
}

func TestWhatSurroundsAFailureIsKept(t *testing.T) {
	p := timelinetest.NewPair(16)
	lossy := func() {
		for range 1000 {
			p.Exchange(1, 10)
			p.Send(1)
			p.Repeat(1)()
		}
	}
	lossy()
	p.Exchange(0, 20)
	p.Exchange(1, 50) // the failing connection's packets are not the last ones
	p.Send(0)()
	p.Answer(0, roce.NakRemoteAccess)
	p.Exchange(1, 4)
	lossy()

	record := p.Record()
	at := record.FirstFailure()
	if at < 0 || !strings.Contains(record.Rows[at].Why, "remote access") || record.Totals.FailedConnections != 1 {
		t.Fatalf("the first failure is row %d, and the totals are %+v", at, record.Totals)
	}
	own := 0
	for i, r := range record.Rows {
		if r.Notable && slices.Equal(r.Conns, record.Rows[at].Conns) {
			own++
		}
		if i > at-16 && i <= at+8 && (r.Dissected == nil || !r.Notable) {
			t.Errorf("row %+d is %+v", i-at, r)
		}
	}
	if own < 16 || len(record.Rows) > 2000 {
		t.Errorf("%d rows, of which %d are of the connection that failed", len(record.Rows), own)
	}
}

func TestABurstStandsOutOnlyAtItsStart(t *testing.T) {
	p := timelinetest.NewPair(16)
	for range 100 {
		p.Send(0)
	}
	rows := p.Record().Rows
	if i := slices.IndexFunc(rows, func(r timeline.Row) bool { return !r.Notable }); i < 3 || i > 8 || !rows[99].Entry.Lost {
		t.Errorf("%d of %d lost packets stand out", i, len(rows))
	}
}

func TestMemoryIsBounded(t *testing.T) {
	p, n := timelinetest.NewPair(64), uint64(0)
	heapAfter := func(rounds uint64) int64 {
		for ; n < rounds; n++ { // each round has a new QP, a new peer, a loss and a failure
			conn := int(n % 20000)
			p.Event("a", trace.Event{Time: p.Now, Name: trace.ObjectCreate, Object: qp(n + 1), QPN: uint32(100 + conn), PID: int(n + 1)})
			p.Send(conn)
			p.Event("a", trace.Event{Time: p.Now, Name: trace.WCError, Object: qp(n + 1), QPN: uint32(100 + conn)})
		}
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	if early, late := heapAfter(5*4096), heapAfter(15*4096); late-early > 3<<20 {
		t.Errorf("the heap grew from %d to %d bytes", early, late)
	}
	if record := p.Record(); len(record.Rows) > 2500 || len(record.Connections) > 200 || record.Totals.Lost != int(n) {
		t.Errorf("%d rows and %d connections for %+v", len(record.Rows), len(record.Connections), record.Totals)
	}
}

// Two programs of one host number their objects alike, and their entries come long after the packets.
func TestEntriesOfOtherProcessesMergeByTime(t *testing.T) {
	p := timelinetest.NewPair(1)
	var streams [2]bytes.Buffer
	for conn := range streams {
		s := timeline.NewSender(&streams[conn])
		qpn := uint32(100 + conn)
		s.Record(trace.Event{Time: p.Now, Name: trace.ObjectCreate, Object: qp(1), QPN: qpn, PID: 7 + conn, Process: "client"})
		p.Exchange(conn, 1)
		at := p.Now.Add(time.Nanosecond)
		s.Record(trace.Event{Time: at, Name: trace.WCError, Object: qp(1), QPN: qpn})
		s.Add(timeline.Entry{Time: at, Finding: &check.Finding{Severity: check.Error, Object: qp(1)}})
		s.Add(timeline.Entry{Time: at, Kind: timeline.KindWaiting, Note: "in ibv_get_cq_event"})
		if err := errors.Join(s.Close(), s.Close()); err != nil {
			t.Fatal(err)
		}
		p.Now = at.Add(time.Nanosecond)
	}
	p.Exchange(2, 1)
	for i := range streams {
		if err := p.Receive(&streams[i], "a", fmt.Sprint("sh", i)); err != nil {
			t.Fatal(err)
		}
	}
	var got []string
	for _, r := range p.Record().Rows {
		got = append(got, fmt.Sprint(r.Level, r.From, r.Dest, r.Conns))
	}
	want := []string{
		"0 {a client[7]} { } [0]", "1 {a client[7]} {b } [0]", "1 {b } {a client[7]} [0]", "5 {a client[7]} { } [0]", "5 {a client[7]} { } [0]", "4 {a sh0} { } []",
		"0 {a client[8]} { } [1]", "1 {a client[8]} {b } [1]", "1 {b } {a client[8]} [1]", "5 {a client[8]} { } [1]", "5 {a client[8]} { } [1]", "4 {a sh1} { } []",
		"1 {a } {b } [2]", "1 {b } {a } [2]",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestASlowReaderCostsOnlyMinorEntries(t *testing.T) {
	r, w := io.Pipe()
	s := timeline.NewSender(w)
	for range 10000 {
		s.Record(trace.Event{Name: trace.QPRetry})
	}
	s.Add(timeline.Entry{Kind: timeline.KindFailure, Note: strings.Repeat("\x00", 1<<20)})
	go func() { w.CloseWithError(s.Close()) }()
	var notes []timeline.Entry
	events := 0
	received := timeline.New(10000)
	err := received.Receive(r, "a", "")
	for _, e := range received.Entries() {
		if e.Event != nil {
			events++
		} else {
			notes = append(notes, e)
		}
	}
	if err != nil || len(notes) != 2 || notes[0].Kind != timeline.KindFailure || !strings.Contains(notes[1].Note, fmt.Sprintf(" %d events ", 10000-events)) {
		t.Errorf("%d events, %d notes, %v", events, len(notes), err)
	}
}

func TestReceiveRefusesWhatIsNoEntry(t *testing.T) {
	for input, want := range map[string]string{"{}\nhello\n": "entry 2 from a", strings.Repeat(" ", 1<<20): "too long"} {
		if err := timeline.New(1).Receive(strings.NewReader(input), "a", ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func BenchmarkRecord(b *testing.B) {
	p := timelinetest.NewPair(4096)
	for b.Loop() {
		p.Send(0)()
	}
}
