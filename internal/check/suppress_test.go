package check

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/rxe/trace"
)

var (
	inProgram = callstack.Frame{Object: "server", Function: "teardown", File: "/src/net/conn.c", Line: 9}
	inFabric  = callstack.Frame{Object: "libfabric.so.1.20.0", Offset: 0x4f2a}
)

// pollLate has a process destroy a QP from stack, and then consume one of its completions.
func pollLate(c *Checker, pid int, status, opcode string, stack ...callstack.Frame) {
	qp := obj(trace.KindQP, pid)
	made := &callstack.Call{Program: "server", PID: pid, Name: "ibv_create_qp", Stack: []callstack.Frame{{Object: "server", Function: "setup"}}}
	c.RecordCall(trace.Event{Name: trace.ObjectCreate, Object: qp, QPN: 17, Site: made.String()}, made)
	c.RecordCall(trace.Event{Name: trace.ObjectDestroy, Object: qp}, &callstack.Call{Program: "server", PID: pid, Stack: stack})
	c.Record(trace.Event{Name: trace.WCAfterDestroy, Object: qp, Status: status, Detail: opcode})
}

func TestLibfabricIsExcusedOnlyWhereItDoesNoHarm(t *testing.T) {
	for _, c := range []struct {
		status, opcode string
		by             callstack.Frame
		errors         int
	}{
		{"WR_FLUSH_ERR", "RECV", inFabric, 0},
		{"WR_FLUSH_ERR", "SEND", inFabric, 0},
		{"SUCCESS", "SEND", inFabric, 0},
		{"SUCCESS", "RECV", inFabric, 1},
		{"SUCCESS", "RDMA_READ", inFabric, 1},
		{"RETRY_EXC_ERR", "SEND", inFabric, 0},
		{"LOC_LEN_ERR", "RECV", inFabric, 0},
		{"WR_FLUSH_ERR", "RECV", inProgram, 1},
	} {
		var checker Checker
		pollLate(&checker, 1, c.status, c.opcode, c.by, inProgram)
		if text := report(&checker); checker.Result().Errors != c.errors || strings.Contains(text, "(built in)") != (c.errors == 0) {
			t.Errorf("%+v:\n%s", c, text)
		}
	}
}

func TestSuppressionsMatch(t *testing.T) {
	for conditions, want := range map[string]int{
		"":                                1,
		"program=serv*":                   1,
		"program=client":                  0,
		"function=teardown":               1,
		"function=setup":                  1, // which made it
		"function=tear":                   0,
		"file=conn.c":                     1,
		"file=net/*.c":                    1,
		"file=/src/net/conn.c":            1,
		"file=src/conn.c":                 0,
		"library=libx.so*":                1,
		"library=libx.so* function=close": 1,
		"library=libx.so* file=conn.c":    0, // these are two frames
		"status=SUCCESS opcode=RECV":      1,
		"status=WR_FLUSH_ERR":             0,
		"opcode=SEND":                     0,
	} {
		list, err := ReadSuppressions("s", strings.NewReader("left-open\ncompletion-after-destroy "+conditions))
		if err != nil {
			t.Fatal(err)
		}
		c := Checker{Suppressions: list}
		pollLate(&c, 1, "SUCCESS", "RECV", callstack.Frame{Object: "libx.so.1", Function: "close"}, inProgram)
		if r := c.Result(); r.Errors != 1-want || len(r.Findings) != 1-want || r.Suppressed[0].Count != 0 || r.Suppressed[1].Count != want {
			t.Errorf("with %q:\n%s", conditions, r.Text())
		}
	}
}

func TestSuppressionFilesOfAnyEditor(t *testing.T) {
	for _, end := range []string{"\n", "\r\n", "\r"} {
		text := strings.Join([]string{"\ufeff# caf\xe9", "", " \tleft-open\u00a0 program=a#b\t# why", "stale-reject"}, end)
		got, err := ReadSuppressions("s", strings.NewReader(text))
		first := Suppression{Source: "s:3", Text: "left-open program=a#b", Rule: LeftOpen, Program: "a#b"}
		if err != nil || len(got) != 2 || got[0] != first || got[1].Source != "s:4" {
			t.Errorf("with %q: %+v, %v", end, got, err)
		}
	}
}

func TestWrongSuppressions(t *testing.T) {
	for line, want := range map[string]string{
		"left_open":                           `s:2: "left_open" is no rule; start the line with one of [`,
		"left-open libfabric":                 `s:2: "libfabric" is no condition`,
		"left-open file = a.c":                `s:2: "file": the pattern is missing`,
		"left-open file=a.c file=b.c":         "s:2: file is given twice",
		"left-open file=a.c,b.c":              "a line for each alternative",
		`left-open file="a.c"`:                "no quotes",
		"left-open file=a.c:12":               "without a line number",
		"left-open function=f[":               "malformed",
		"left-open library=/lib/libx.so":      "without its directory",
		"left-open status=SUCCESS":            "only completion-after-destroy",
		"left-open program=ibv_srq_pingpong":  "write program=ibv_srq_pingpon",
		"left-open file=a\u200b.c":            "s:2: \"left-open file=a\\u200b.c\" has an invisible character",
		"l\x00e\x00":                          "UTF-16",
		strings.Repeat("left-open\n", 1025):   "s:1026: a file may have 1024",
		strings.Repeat("# comment\n", 110000): "larger than 1 MiB",
	} {
		if _, err := ReadSuppressions("s", strings.NewReader("# first\n"+line)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: %v, want %s", line, err, want)
		}
	}
}

func TestOneMistakeOfManyProcessesIsOneFinding(t *testing.T) {
	var sum Result
	for _, host := range []string{"a", "b"} {
		var c Checker
		for pid := range 3 {
			pollLate(&c, pid+1, "SUCCESS", "RECV", inProgram)
		}
		sum.Add(host, c.Result())
	}
	if len(sum.Findings) != 1 || sum.Findings[0].Count != 6 || sum.Findings[0].Host != "a" || sum.Errors != 6 {
		t.Error(sum.Text())
	}
}

func TestWarningsOfARuleAreFolded(t *testing.T) {
	var c Checker
	for i := range 20 {
		pd := obj(trace.KindPD, i+1)
		c.Record(trace.Event{Name: trace.ObjectCreate, Object: pd, Site: fmt.Sprint("a.go:", i/2)})
		c.Record(trace.Event{Name: trace.ObjectLeak, Object: pd})
	}
	const want = `warning: left-open: PD#1 (made at a.go:0) was left open (2 times)
    also: 2 PDs made at a.go:1
    also: 2 PDs made at a.go:2
    also: 2 PDs made at a.go:3
    also: 12 from 6 other places
    fix: close it before its device or connection manager
lifecycle check: 0 errors, 20 warnings
`
	if got := report(&c); got != want || len(c.Findings()) != 10 {
		t.Error(got)
	}
}

func TestOneLineIsNotFolded(t *testing.T) {
	list := []Finding{{Rule: LeftOpen}, {Rule: LeftOpen}, {Rule: StaleReject}, {Rule: LeftOpen}, {Rule: LeftOpen, Site: "last.go:1"}}
	if got := others(list, LeftOpen); strings.Count(got, "also") != 4 || !strings.HasSuffix(got, "last.go:1") {
		t.Error(got)
	}
}
