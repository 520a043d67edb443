package lab

import (
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Case judges the run of a command in a lab with that configuration. It ends the lab's timeline.
func (r *Result) Case(cfg Config, args []string) report.Case {
	c := report.Case{Name: report.Command(args...), Outcome: report.Passed, Duration: r.Duration}
	var problems, remarks []string
	switch fate := "the command " + timeline.Fate(r.Status); {
	case r.CutShort != nil:
		problems = append(problems, r.CutShort.Error())
	case r.Status.ExitStatus() != 0:
		problems = append(problems, fate)
	default:
		remarks = append(remarks, fate)
	}
	remarks = append(remarks, r.Crashes()...)
	if cfg.Check.On {
		if problems = append(problems, r.Tally.Problems()...); r.Tally.Errors == 0 {
			remarks = append(remarks, "the checker found no error")
		}
	}
	if len(problems) > 0 {
		c.Outcome = report.Failed
	}
	c.Summary = strings.Join(slices.Concat(problems, remarks), "; ") + "."
	if cfg.tallies() {
		c.Describe(&r.Tally)
	}
	if cfg.Timeline != nil {
		c.Record = cfg.Timeline.Record(r.Tally.Entries("", len(problems) > 0)...)
	}
	return c
}

// Crashes names the programs that have crashed, of which a shell says nothing if they
// ran in its background. They do not decide the verdict, and a script may kill its own.
func (r *Result) Crashes() (fates []string) {
	for _, p := range r.Programs {
		if signal, ok := p.Crash(); ok && signal != syscall.SIGKILL && !slices.Contains(fates, p.Fate()) {
			fates = append(fates, p.Fate())
		}
	}
	return fates
}

// Name returns the program's name and its host.
func (p Program) Name() string { return filepath.Base(p.Args[0]) + " on " + p.Host }

// Fate says how a program has ended.
func (p Program) Fate() string { return p.Name() + " " + timeline.Fate(p.Status) }

// Crash returns the signal that ended the program, unless the lab sent it, or it only asks a program to end.
func (p Program) Crash() (s syscall.Signal, ok bool) {
	if !p.Ended || !p.Status.Signaled() || p.Killed != "" {
		return 0, false
	}
	s = p.Status.Signal()
	return s, s != syscall.SIGTERM && s != syscall.SIGINT && s != syscall.SIGHUP
}
