package rxetest

import (
	"context"
	"fmt"
	"path"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/check"
)

// maxLog bounds the lines that one case keeps.
const maxLog = 1000

// trial is the [T] of one case. It keeps what the body reports.
type trial struct {
	ctx    context.Context
	cancel context.CancelFunc

	mu       sync.Mutex
	outcome  Outcome // of the first thing that went wrong
	log      []string
	findings []check.Finding
	sealed   bool // the verdict is final
	cleanups []func()
	helpers  map[uintptr]bool // the places that called Helper
}

var _ T = (*trial)(nil)

func (t *trial) Context() context.Context          { return t.ctx }
func (t *trial) Log(args ...any)                   { t.say("", fmt.Sprintln(args...)) }
func (t *trial) Logf(format string, args ...any)   { t.say("", fmt.Sprintf(format, args...)) }
func (t *trial) Error(args ...any)                 { t.say(Failed, fmt.Sprintln(args...)) }
func (t *trial) Errorf(format string, args ...any) { t.say(Failed, fmt.Sprintf(format, args...)) }
func (t *trial) Fatal(args ...any)                 { t.Error(args...); runtime.Goexit() }
func (t *trial) Fatalf(format string, args ...any) { t.Errorf(format, args...); runtime.Goexit() }

func (t *trial) FailNow() {
	if !t.Failed() {
		t.Error("FailNow was called")
	}
	runtime.Goexit()
}

func (t *trial) Failed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.outcome != ""
}

func (t *trial) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

func (t *trial) Helper() {
	var pc [1]uintptr
	runtime.Callers(2, pc[:])
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.helpers == nil {
		t.helpers = map[uintptr]bool{}
	}
	t.helpers[pc[0]] = true
}

func (t *trial) say(o Outcome, text string) { t.record(o, t.caller()+strings.TrimSuffix(text, "\n")) }

// caller returns "file:line: " for the innermost call that is neither a helper's nor gorxe's.
func (t *trial) caller() string {
	helpers := map[string]bool{}
	t.mu.Lock()
	for pc := range t.helpers {
		f, _ := runtime.CallersFrames([]uintptr{pc}).Next()
		helpers[f.Function] = true
	}
	t.mu.Unlock()
	var pcs [32]uintptr
	frames := runtime.CallersFrames(pcs[:runtime.Callers(1, pcs[:])])
	for more := true; more; {
		var f runtime.Frame
		if f, more = frames.Next(); !helpers[f.Function] && isTheirs(f.Function, f.File) {
			return fmt.Sprintf("%s:%d: ", path.Base(f.File), f.Line)
		}
	}
	return ""
}

// record adds a line, which is a failure unless o is empty.
func (t *trial) record(o Outcome, text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sealed {
		return
	}
	first := o != "" && t.outcome == ""
	if first {
		t.outcome = o
	}
	if first || len(t.log) < maxLog {
		t.log = append(t.log, text)
	}
}

// keepFindings keeps the checker's findings, unless the verdict is final.
func (t *trial) keepFindings(findings []check.Finding) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.sealed {
		t.findings = findings
	}
}

// seal makes the verdict final, and returns it.
func (t *trial) seal() (Outcome, []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sealed = true
	return t.outcome, slices.Clone(t.log)
}

// catch, when deferred, makes a panic a failure.
func (t *trial) catch() {
	if r := recover(); r != nil {
		t.record(Failed, fmt.Sprintf("panic: %v\n%s", r, debug.Stack()))
	}
}

// run calls body and then the cleanups, however each of them ends.
func (t *trial) run(body func()) {
	defer t.cleanUp()
	defer t.cancel()
	defer t.catch()
	body()
}

func (t *trial) cleanUp() {
	t.mu.Lock()
	last := len(t.cleanups) - 1
	if last < 0 {
		t.mu.Unlock()
		return
	}
	f := t.cleanups[last]
	t.cleanups = t.cleanups[:last]
	t.mu.Unlock()
	t.run(f)
}
