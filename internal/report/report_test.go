package report

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/timeline/timelinetest"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

func html(t *testing.T, cases ...Case) []byte {
	t.Helper()
	var page bytes.Buffer
	if err := (&Report{Title: "a run", Command: "gorxe again", Cases: cases}).WriteHTML(&page); err != nil {
		t.Fatal(err)
	}
	return page.Bytes()
}

// twoConnections has a healthy connection, and one that loses a packet and then fails.
func twoConnections() Case {
	p := timelinetest.NewPair(8)
	p.Exchange(0, 50)
	p.Add(timeline.Entry{Time: p.Now, Host: "b", Kind: timeline.KindFault, Note: "drop count=1"})
	p.Event("b", trace.Event{Time: p.Now, Name: trace.ObjectCreate, Object: trace.Object{Kind: trace.KindPD, Serial: 1}})
	p.Send(1)
	p.Now = p.Now.Add(time.Second)
	p.Repeat(1)()
	p.Answer(1, roce.NakRemoteAccess)
	p.Exchange(0, 50)
	p.Add(timeline.Entry{Time: p.Now, Host: "a", Kind: timeline.KindWaiting, Note: "waits in rdma_get_cm_event"})
	return Case{Name: "two", Outcome: Failed, Summary: "It went wrong.", Duration: time.Second, Record: p.Record()}
}

const hostile = `</pre></title></style></script>--><img src=x onerror="document.title='x'"><script>alert(1)</script>" a="{{.}}]]>&amp;` + "\x00\x1b[2J\u202e\xff"

// hostileCase has the hostile string wherever text comes from outside.
func hostileCase() Case {
	p := timelinetest.NewPair(8)
	object := trace.Object{Kind: trace.KindQP, Serial: 1}
	p.Event("a", trace.Event{Time: p.Now, Name: trace.ObjectCreate, Object: object, QPN: 100, PID: 1, Process: hostile})
	p.Exchange(0, 1)
	for _, name := range []trace.Name{trace.WCError, trace.CMEventHandler, trace.PortState, trace.GIDAdd, hostile} {
		p.Event(hostile, trace.Event{Time: p.Now, Name: name, Device: hostile, Status: hostile, State: hostile, Detail: hostile, Site: hostile})
	}
	p.Add(timeline.Entry{Time: p.Now, Host: hostile, Process: hostile, Kind: hostile, Note: hostile})
	p.Add(timeline.Entry{Time: p.Now, Kind: timeline.KindWaiting, Note: hostile})
	findings := []check.Finding{{Time: p.Now, Severity: hostile, Rule: hostile, Message: hostile, Fix: hostile}}
	return Case{
		Name: hostile, Outcome: hostile, Summary: hostile, Command: hostile, Findings: findings,
		Notes: []Note{{hostile, hostile, true}, {hostile, hostile, false}}, Record: p.Record(timeline.Findings("a", findings)...),
	}
}

func hostileReport() *Report {
	return &Report{Title: hostile, Command: hostile, Version: hostile, Cases: []Case{hostileCase(), hostileCase()}}
}

// aMillionPackets fills every kind of row that a record keeps.
func aMillionPackets() Case {
	p := timelinetest.NewPair(4096)
	long := strings.Repeat("a cause in many words, ", 10)
	for round := range 2000 {
		conn := round % 300
		p.Exchange(conn, 249)
		p.Send(conn)
		p.Repeat(conn)()
		e := trace.Event{Time: p.Now, Object: trace.Object{Kind: trace.KindQP, Serial: uint64(conn + 1)}, QPN: uint32(100 + conn), Detail: long}
		e.Name = []trace.Name{trace.WCError, trace.PortState, trace.QPState, trace.ObjectCreate}[round%4]
		p.Event("a", e)
	}
	return Case{Name: "long", Outcome: Failed, Record: p.Record()}
}

func TestAPageWithManyLaddersHasRoomForFailuresFirst(t *testing.T) {
	cases := make([]Case, 100)
	for i := range cases {
		cases[i] = twoConnections()
		cases[i].Outcome = Passed
	}
	cases[99].Outcome = "hung"
	page := string(html(t, cases...))
	for _, want := range []string{"1 of 100 cases went wrong.", `id="case99-0"`, `id="case0-0"`, "no room for another ladder"} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	if len(page) > 5e6 {
		t.Errorf("the page has %d bytes", len(page))
	}
}

func TestManyHostsShareAColumn(t *testing.T) {
	record := timeline.New(8)
	for i := range 100 {
		record.Event(fmt.Sprint("host", i), trace.Event{Time: time.Unix(int64(i), 0), Name: trace.QPRetry})
	}
	record.Event("host70", trace.Event{Time: time.Unix(100, 0), Name: trace.WCError})
	l := newLadder(record.Record(), "")
	last := l.Rungs[len(l.Rungs)-1]
	if len(l.Columns) != maxColumns || l.Columns[maxColumns-1].Host != "others" || l.Columns[last.First].Host != "host70" {
		t.Errorf("the columns are %v, and the failure is in %d", l.Columns, last.First)
	}
}

func TestVerdicts(t *testing.T) {
	for outcomes, want := range map[string]Outcome{
		"": Unreached, "passed": Passed, "hung": "hung", "passed unreached": Passed, "unreached unreached": Unreached, "passed leaked": Failed,
	} {
		var r Report
		for o := range strings.FieldsSeq(outcomes) {
			r.Cases = append(r.Cases, Case{Outcome: Outcome(o)})
		}
		if got := r.Summary().Outcome; got != want {
			t.Errorf("%q gives %s, want %s", outcomes, got, want)
		}
	}
}

func TestJUnit(t *testing.T) {
	r := hostileReport()
	r.Cases = []Case{twoConnections(), {Name: "fine", Outcome: Passed}, {Outcome: Unreached}, r.Cases[0]}
	r.Omitted = 40
	var text bytes.Buffer
	if err := r.WriteJUnit(&text); err != nil {
		t.Fatal(err)
	}
	var got struct {
		Suite junitSuite `xml:"testsuite"`
	}
	if err := xml.Unmarshal(text.Bytes(), &got); err != nil {
		t.Fatal(err)
	}
	s, c := got.Suite, got.Suite.Cases
	if s.Tests != 5 || s.Failures != 2 || s.Skipped != 2 || c[4].Skipped.Message != "Not run: 40 cases." ||
		s.Time != "1.000" || c[1].Failure != nil || c[2].Skipped == nil ||
		c[0].Failure.Message != "It went wrong." || !strings.Contains(c[0].Failure.Text, "First failure, at 1.000102 s: b: 192.0.2.2 answered") ||
		!strings.Contains(c[3].Failure.Text, `]]>&amp;\x00\x1b[2J\u202e`) {
		t.Errorf("got %s", &text)
	}
}

func TestJSON(t *testing.T) {
	c := twoConnections()
	c.Record.Rows[c.Record.FirstFailure()].Time = time.Unix(1, 0).UTC()
	got, err := json.Marshal(c.JSON())
	const want = `{"type":"case","name":"two","outcome":"failed","summary":"It went wrong.","seconds":1,` +
		`"first_failure":{"time":"1970-01-01T00:00:01Z","host":"b","text":"192.0.2.2 answered PSN 0x1 with NAK remote access error: ` +
		`the key, the address range or the access rights are wrong"},"findings":[],` +
		`"packets":203,"bytes":816,"lost":1,"retransmits":1,"connections":2,"failed_connections":1}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAShellReadsCommandAsItsArguments(t *testing.T) {
	args := []string{"plain=1", "", "it's $HOME *", "two\nlines\\", "é\x1b'\\\xffa", "~", "#"}
	line := Command(append([]string{"printf", `%s\0`}, args...)...)
	got, err := exec.CommandContext(t.Context(), netnstest.Tool(t, "bash"), "-c", paragraph(line)).Output()
	if want := strings.Join(args, "\x00") + "\x00"; err != nil || string(got) != want {
		t.Errorf("%s gives %q, %v", line, got, err)
	}
}
