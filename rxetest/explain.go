package rxetest

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

const ladderSize = 60

// explain logs the end of a timeline, and saves its packets if t has a place for them.
func explain(t T, record *timeline.Timeline) {
	t.Helper()
	entries := record.Entries()
	if len(entries) == 0 {
		return
	}
	var ladder strings.Builder
	record.Draw(timeline.NewLadder(&ladder), entries[max(len(entries)-ladderSize, 0):], describe)
	t.Logf("rxetest: the last events (-x marks a packet that did not arrive):\n%s", strings.TrimSuffix(ladder.String(), "\n"))
	artifacts, ok := t.(interface{ ArtifactDir() string })
	if !ok || !slices.ContainsFunc(entries, func(e timeline.Entry) bool { return e.IsPacket() }) {
		return
	}
	path, err := savePcap(artifacts.ArtifactDir(), entries)
	switch kept := flag.Lookup("test.artifacts"); {
	case err != nil:
		t.Logf("rxetest: cannot save the packets: %v", err)
	case kept != nil && kept.Value.String() == "true":
		t.Logf("rxetest: the last packets are in %s", path)
	default:
		t.Logf("rxetest: the last packets are in %s; go test -artifacts keeps that file", path)
	}
}

func savePcap(dir string, entries []timeline.Entry) (path string, err error) {
	file, err := os.CreateTemp(dir, "rxetest-*.pcap")
	if err != nil {
		return "", err
	}
	return file.Name(), errors.Join(timeline.WritePcap(file, entries), file.Close())
}

// worthKeeping picks the events that a program sees, or that explain a packet.
func worthKeeping(e *trace.Event) bool {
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
		return entry.Note
	case e.Name != trace.CMEventHandler:
		return e.String()
	case e.Code != 0:
		return fmt.Sprintf("%v: %s, status %d", e.Object, e.Status, e.Code)
	}
	return fmt.Sprintf("%v: %s", e.Object, e.Status)
}
