package rxetest

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

const ladderSize = 60

// failure is what is known of a test or a case that has gone wrong.
type failure struct {
	report.Case
	timeline *timeline.Timeline
	pattern  string // for go test -run
}

// explain logs the end of a timeline. If t has a place for them, it saves the last
// packets, and a page about the whole run.
func (f failure) explain(t T) {
	t.Helper()
	entries := f.timeline.Entries()
	var keepAlives dissect.KeepAlives // those that arrive would crowd out the rest
	hidden := func(e timeline.Entry) bool {
		return !inText(&e) || e.IsPacket() && keepAlives.Match(&e.Packet.Header, e.Packet.Data) && !e.Lost
	}
	if shown := slices.DeleteFunc(slices.Clone(entries), hidden); len(shown) > 0 {
		var ladder strings.Builder
		f.timeline.Draw(timeline.NewLadder(&ladder), shown[max(len(shown)-ladderSize, 0):], describe)
		t.Logf("rxetest: the last events (-x marks a packet that did not arrive):\n%s", strings.TrimSuffix(ladder.String(), "\n"))
	}
	artifacts, ok := t.(interface{ ArtifactDir() string })
	if !ok {
		return
	}
	save := func(what, pattern string, write func(io.Writer) error) {
		t.Helper()
		file, err := os.CreateTemp(artifacts.ArtifactDir(), pattern)
		if err == nil {
			err = errors.Join(write(file), file.Close())
		}
		switch kept := flag.Lookup("test.artifacts"); {
		case err != nil:
			t.Logf("rxetest: cannot save %s: %v", what, err)
		case kept != nil && kept.Value.String() == "true":
			t.Logf("rxetest: saved %s in %s", what, file.Name())
		default:
			t.Logf("rxetest: saved %s in %s; go test -artifacts keeps that file", what, file.Name())
		}
	}
	if slices.ContainsFunc(entries, func(e timeline.Entry) bool { return e.IsPacket() }) {
		save("the last packets", "rxetest-*.pcap", func(w io.Writer) error { return timeline.WritePcap(w, entries) })
	}
	save("a report", "rxetest-*.html", f.report().WriteHTML)
}

func (f failure) report() *report.Report {
	var closing []timeline.Entry
	for _, finding := range f.Findings { // a device has its host's name
		closing = append(closing, timeline.Entry{Time: finding.Time, Host: finding.Device, Finding: &finding})
	}
	f.Record = f.timeline.Record(closing...)
	r := &report.Report{Title: f.Name, Version: "(devel)", Cases: []report.Case{f.Case}}
	command := []string{"go", "test", "-run", f.pattern}
	if build, ok := debug.ReadBuildInfo(); ok {
		if path, isTest := strings.CutSuffix(build.Path, ".test"); isTest && path != "command-line-arguments" {
			command = append(command, path)
		}
		for _, module := range build.Deps {
			if module.Path == "github.com/gorxe/gorxe" {
				r.Version = module.Version
			}
		}
	}
	r.Command = report.Command(command...)
	return r
}

// runPattern returns the pattern by which go test -run selects a test.
func runPattern(name string) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^") + "$"
}

// linkEvents and ownerEvents are for the page only. From the latter it learns which
// connection a QP or an ID belongs to.
var (
	linkEvents  = []trace.Name{trace.PortState, trace.GIDAdd, trace.GIDDelete, trace.DeviceRemoval}
	ownerEvents = []trace.Name{trace.ICMSendREQ, trace.ICMSendREP, trace.ICMSendREJ}
)

// worthKeeping picks the events for the timeline.
func worthKeeping(e *trace.Event) bool {
	return worthLogging(e) || slices.Contains(linkEvents, e.Name) || slices.Contains(ownerEvents, e.Name) ||
		e.Object.Kind == trace.KindQP && (e.Name == trace.ObjectCreate || e.Name == trace.ObjectDestroy)
}

// inText reports whether an entry belongs in the ladder of a test's log.
func inText(e *timeline.Entry) bool {
	return e.Kind != timeline.KindHit && (e.Event == nil || worthLogging(e.Event))
}

// worthLogging picks the events that a program sees, or that explain a packet.
func worthLogging(e *trace.Event) bool {
	switch e.Name {
	case trace.AsyncEvent:
		return e.Status != "GID_CHANGE"
	case trace.QPState:
		return e.QPN != roce.GSIQPN && e.Detail != ""
	}
	return slices.Contains([]trace.Name{trace.CMEventHandler, trace.WCError, trace.QPRetry, trace.PacketDrop, trace.ICMMADSendErr}, e.Name)
}

func describe(entry *timeline.Entry, p *dissect.Packet) string {
	e := entry.Event
	switch {
	case p != nil:
		return p.String()
	case e == nil:
		return "== " + entry.Note
	case e.Name != trace.CMEventHandler:
		return e.String()
	case e.Code != 0:
		return fmt.Sprintf("%v: %s, status %d", e.Object, e.Status, e.Code)
	}
	return fmt.Sprintf("%v: %s", e.Object, e.Status)
}
