//go:build linux && (amd64 || arm64)

package main

import (
	"io"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
)

const (
	// execHost is what a timeline calls the host of gorxe exec.
	execHost = "localhost"
	// execWindow is how many packets and events may pass while one packet is on its way.
	execWindow = 4096
)

// execRun collects what one gorxe exec has to report.
type execRun struct {
	args     []string
	started  time.Time
	timeline *timeline.Timeline // nil unless a report is wanted
	tally    *verdict.Tally     // nil without --check

	closing  []timeline.Entry
	problems []string // why it has failed
	remarks  []string
}

// ended records how the program has ended.
func (r *execRun) ended(status syscall.WaitStatus) {
	exit := timeline.Exit(execHost, filepath.Base(r.args[0]), status)
	if r.closing = append(r.closing, exit); exit.Kind == timeline.KindBadExit {
		r.problems = append(r.problems, exit.Note)
	} else {
		r.remarks = append(r.remarks, exit.Note)
	}
}

// fail records an error of gorxe's own.
func (r *execRun) fail(err error) {
	r.problems = append(r.problems, oneLine(err))
	r.closing = append(r.closing, timeline.Entry{Time: time.Now(), Host: execHost, Kind: timeline.KindFailure, Note: oneLine(err)})
}

// judge prints the result of --check, and reports whether it passes.
func (r *execRun) judge(w io.Writer, t *verdict.Tally) bool {
	problems := t.Problems()
	r.tally, r.problems = t, append(r.problems, problems...)
	if t.Errors == 0 {
		r.remarks = append(r.remarks, "the checker found no error")
	}
	r.closing = append(r.closing, t.Entries(execHost, len(r.problems) > 0)...)
	return t.Print(w, len(r.problems) > 0) == nil && len(problems) == 0
}

func (r *execRun) result() report.Case {
	c := report.Case{Name: report.Command(r.args...), Outcome: report.Passed, Duration: time.Since(r.started)}
	if r.tally != nil {
		c.Describe(r.tally)
	}
	if len(r.problems) > 0 {
		c.Outcome = report.Failed
	}
	c.Summary = strings.Join(append(r.problems, r.remarks...), "; ") + "."
	c.Record = r.timeline.Record(r.closing...)
	return c
}

// report writes the verdict, if one is wanted.
func (r *execRun) report(a *app, files *reportFiles) error {
	if r.timeline == nil {
		return nil
	}
	return a.writeVerdict(files, r.result())
}
