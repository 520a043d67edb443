package rxetest

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/decode"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const ladderSize = 60

// explain logs the end of a history, and saves its packets if t has a place for them.
func explain(t T, entries []entry) {
	t.Helper()
	if len(entries) == 0 {
		return
	}
	t.Logf("rxetest: the last events (-x marks a packet that did not arrive):\n%s", ladder(entries))
	artifacts, ok := t.(interface{ ArtifactDir() string })
	if !ok || !slices.ContainsFunc(entries, func(e entry) bool { return e.Direction == link.Sent }) {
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

func savePcap(dir string, entries []entry) (path string, err error) {
	file, err := os.CreateTemp(dir, "rxetest-*.pcap")
	if err != nil {
		return "", err
	}
	w := link.NewPcapWriter(file)
	for _, e := range entries {
		if e.Direction == link.Sent {
			w.Record(e.Record)
		}
	}
	return file.Name(), errors.Join(w.Flush(), file.Close())
}

func ladder(entries []entry) string {
	start := len(entries)
	for rows := 0; start > 0 && rows < ladderSize; {
		if start--; entries[start].Direction != link.Received {
			rows++
		}
	}
	entries = entries[start:]

	var text strings.Builder
	l := decode.NewLadder(&text)
	for _, h := range hostsOf(entries) {
		l.Host(h.name)
	}
	for i, e := range entries {
		switch {
		case e.Direction == link.Sent:
			drawPacket(l, e, entries[i+1:])
		case e.event != nil:
			l.Note(e.Time, e.host.name, describe(e.event))
		case e.note != "" && e.host != nil:
			l.Note(e.Time, e.host.name, "== "+e.note)
		case e.note != "":
			l.Note(e.Time, "", "== "+e.note)
		}
	}
	return strings.TrimSuffix(text.String(), "\n")
}

func hostsOf(entries []entry) []*Host {
	var hosts []*Host
	for _, e := range entries {
		hosts = append(hosts, e.host, e.to)
	}
	hosts = slices.DeleteFunc(hosts, func(h *Host) bool { return h == nil })
	slices.SortFunc(hosts, func(a, b *Host) int { return a.number - b.number })
	return slices.Compact(hosts)
}

func drawPacket(l *decode.Ladder, e entry, later []entry) {
	header, data := &e.Packet.Header, e.Packet.Data
	frame := append(header.AppendFrame(nil, len(data)), data...)
	decode.Dissect(decode.Frame{Time: e.Time, Link: decode.LinkEthernet, Data: frame}, func(p *decode.Packet) {
		arrow := l.ArrowOf(p)
		if arrow.From = e.host.name; e.to != nil {
			arrow.To = e.to.name
		}
		arrow.Lost = e.to != nil && e.to != e.host && !arrives(header, data, later)
		l.Arrow(arrow)
	})
}

// arrives reports whether a packet is received before an equal one is sent.
func arrives(header *roce.Header, data []byte, later []entry) bool {
	i := slices.IndexFunc(later, func(e entry) bool {
		return e.Direction != 0 && e.Packet.Header.Src == header.Src && bytes.Equal(icrc(e.Packet.Data), icrc(data))
	})
	return i >= 0 && later[i].Direction == link.Received
}

func describe(e *trace.Event) string {
	switch {
	case e.Name != trace.CMEventHandler:
		return e.String()
	case e.Code != 0:
		return fmt.Sprintf("%v: %s, status %d", e.Object, e.Status, e.Code)
	}
	return fmt.Sprintf("%v: %s", e.Object, e.Status)
}
