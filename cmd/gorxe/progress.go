package main

import (
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// isTerminal reports whether w is a terminal.
func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// wantsStyle reports whether the user's terminal should be sent bold text.
func wantsStyle() bool {
	name := os.Getenv("TERM")
	return name != "" && name != "dumb" && os.Getenv("NO_COLOR") == ""
}

// progress is a bar on standard error. Unless that is a terminal it shows
// nothing, so callers need not check.
type progress struct {
	bar *progressbar.ProgressBar
}

// newProgress returns a bar that is full at total, or a spinner if total is
// not positive.
func (a *app) newProgress(total int64) progress {
	if !isTerminal(a.stderr) {
		return progress{}
	}
	if total <= 0 {
		total = -1
	}
	return progress{progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(a.stderr),
		progressbar.OptionSetWidth(24),
		progressbar.OptionThrottle(50*time.Millisecond),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetElapsedTime(false),
		progressbar.OptionSetSpinnerChangeInterval(0),
		progressbar.OptionShowDescriptionAtLineEnd(),
		progressbar.OptionClearOnFinish(),
	)}
}

// set moves the bar and puts text beside it. Call it a few times a second at most.
func (p progress) set(done int64, text string) {
	if p.bar != nil {
		p.bar.Describe(text)
		_ = p.bar.Set64(done) // A bar that cannot be drawn is no reason to stop.
	}
}

// clear erases the bar, as is needed before any other output. set draws it again.
func (p progress) clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
