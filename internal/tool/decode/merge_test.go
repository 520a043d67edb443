package decode

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
)

// merge returns the packets of some captures as "PSN>" or "PSN<", with an x for a lost one.
func merge(t *testing.T, ends ...[]dissect.Frame) (packets []string, totals *Totals) {
	t.Helper()
	var captures []Capture
	for i, frames := range ends {
		file := pcap(le, true, dissect.LinkEthernet)
		for _, f := range frames {
			file = append(file, pcap(le, true, dissect.LinkEthernet, f)[24:]...)
		}
		captures = append(captures, Capture{fmt.Sprint("end", i), bytes.NewReader(file)})
	}
	var out bytes.Buffer
	totals, err := Merge(t.Context(), captures, &out, Options{Format: FormatJSON})
	if err != nil {
		t.Fatal(err)
	}
	for lines := json.NewDecoder(&out); lines.More(); {
		var p packetJSON
		if err := lines.Decode(&p); err != nil || p.Frame != len(packets)+1 {
			t.Fatal(p, err)
		}
		word := fmt.Sprint(int(*p.PSN), map[bool]string{true: ">", false: "<"}[*p.Opcode != roce.Ack])
		packets = append(packets, word+map[bool]string{true: "x"}[p.Lost])
	}
	return packets, totals
}

// ends plays a script such as "1> 1< 2>x" between two hosts, the second of which has a clock
// that is ahead. After ! the second is not capturing, and after ? it is again.
func ends(h roce.Header, script string, ahead time.Duration) (a, b []dissect.Frame) {
	const latency = 50 * time.Microsecond
	capturing := true
	for i, word := range strings.Fields(script) {
		var psn roce.PSN
		if n, _ := fmt.Sscanf(word, "%d", &psn); n == 0 {
			capturing = word == "?"
			continue
		}
		h.ID++
		sent, lost := epoch.Add(time.Duration(i)*time.Millisecond), strings.HasSuffix(word, "x")
		f, atA, atB, inA, inB := sealed(h, packet(roce.SendOnly, psn, 0)), sent, sent.Add(latency), true, !lost
		if strings.Contains(word, "<") {
			f, atA, atB, inA, inB = sealed(reversed(h), packet(roce.Ack, psn, 0)), atB, atA, inB, inA
		}
		if f.Time = atA; inA {
			a = append(a, f)
		}
		if f.Time = atB.Add(ahead); inB && capturing {
			b = append(b, f)
		}
	}
	return a, b
}

func TestMergeShowsEachPacketOnce(t *testing.T) {
	for _, script := range []string{
		"1> 1< 2> 2<",
		"1>x 1> 1< 2> 2<x 2> 2< 3> 3<",
		"1> 1< 2>x 2>x 2>x", // the receiver's capture ends early because nothing arrives
		"1> 1< 2> 2<x 2> 2<x",
		"! 1> 1< ? 2> 2< 3>x 3> 3< 4> 4< ! 5> 5<",
	} {
		want := strings.Fields(strings.NewReplacer("!", "", "?", "").Replace(script))
		for _, h := range []roce.Header{v4, v6} { // in IPv6 a retransmission equals its original
			for _, ahead := range []time.Duration{0, time.Hour, -3 * time.Millisecond} {
				a, b := ends(h, script, ahead)
				for _, order := range [][][]dissect.Frame{{a, b}, {b, a}} {
					got, totals := merge(t, order...)
					if !slices.Equal(got, want) || totals.lost != strings.Count(script, "x") || (ahead != 0) != (totals.clocks != nil) {
						t.Errorf("%s from %v, %v ahead, gives %v\n%q", script, h.Src, ahead, got, totals.Lines())
					}
				}
			}
		}
	}
}

func TestMergeShowsDamageOnTheWay(t *testing.T) {
	sent := lossyTransfer(rand.New(rand.NewPCG(1, 2)), v4, 20, 0)
	arrived := rewritten(delayed(sent, time.Microsecond), routed)
	data := arrived[0].Data
	data[len(data)-roce.ICRCLen-1] ^= 1
	var out strings.Builder
	_, err := Merge(t.Context(), []Capture{{"a", bytes.NewReader(fileOf(sent...))}, {"b", bytes.NewReader(fileOf(arrived...))}}, &out, Options{SummaryOnly: true})
	if err != nil || !strings.Contains(out.String(), "sent a packet with a bad ICRC") {
		t.Errorf("got %v and:\n%s", err, &out)
	}
}

func TestMergeWithOneDirectionTrustsTheClocks(t *testing.T) {
	a, b := ends(v4, "1> 2>x 3>", 0)
	if got, _ := merge(t, b, a); fmt.Sprint(got) != "[1> 2>x 3>]" {
		t.Error(got)
	}
}

func TestMergeWhereNothingGetsThrough(t *testing.T) {
	for _, script := range []string{"1>x 1>x", "1>x 7<x 1>x"} {
		a, b := ends(v4, script, 0)
		if got, _ := merge(t, b, a); strings.Join(got, " ") != script {
			t.Errorf("%s gives %v", script, got)
		}
	}
}

func TestMergeOfUnrelatedCapturesLosesNothing(t *testing.T) {
	a, _ := ends(v4, "1> 1<", 0)
	_, b := ends(v6, "5> 5<", time.Second)
	if got, totals := merge(t, a, b, nil); fmt.Sprint(got) != "[1> 1< 5> 5<]" || !strings.Contains(fmt.Sprint(totals.Lines()), "no packet in common") {
		t.Error(got, totals.Lines())
	}
}

func TestMergeOfLongCaptures(t *testing.T) {
	var script strings.Builder
	for psn := range mergeWindow * 3 / 5 {
		if psn%1000 == 500 {
			fmt.Fprintf(&script, "%d>x ", psn)
		}
		fmt.Fprintf(&script, "%d> %[1]d< ", psn)
	}
	a, b := ends(v4, script.String(), time.Minute)
	if got, totals := merge(t, a, b); !slices.Equal(got, strings.Fields(script.String())) {
		t.Errorf("%d packets: %q", len(got), totals.Lines())
	}
}

func FuzzMergeAndReport(f *testing.F) {
	f.Add(capture(f, "cm-rej-stale"), capture(f, "cm-rej-stale"))
	f.Add(capture(f, "rc-ack-lost"), capture(f, "rc-send"))
	f.Fuzz(func(t *testing.T, a, b []byte) {
		record := timeline.New(1)
		totals, err := Merge(t.Context(), []Capture{{"a", bytes.NewReader(a)}, {"b", bytes.NewReader(b)}}, io.Discard, Options{Timeline: record})
		if totals == nil {
			return
		}
		if err := (&report.Report{Cases: []report.Case{totals.Case("", record.Record(), err)}}).WriteHTML(io.Discard); err != nil {
			t.Error(err)
		}
	})
}

func TestVerdictsOnCaptures(t *testing.T) {
	failed := strings.Fields(`cm-dreq-timeout cm-rej-consumer cm-rej-destroy cm-rej-no-listener cm-rej-stale cm-rep-timeout cm-req-timeout
		cm-sidr-no-listener cm-sidr-timeout rc-nak-remote-access rc-nak-remote-access-read rc-nak-send-too-long rc-retry-exhausted
		rc-rnr-exhausted ulp-srp-login-rej`)
	paths, _ := filepath.Glob("../../../roce/testdata/*.pcap")
	for _, path := range paths {
		name, record := strings.TrimSuffix(filepath.Base(path), ".pcap"), timeline.New(1)
		totals, err := Explain(t.Context(), bytes.NewReader(capture(t, name)), io.Discard, Options{Timeline: record})
		if err != nil {
			t.Fatal(err)
		}
		c := totals.Case(name, record.Record(), nil)
		if want := slices.Contains(failed, name); (c.Outcome == report.Failed) != want || (c.JSON().FirstFailure != nil) != want {
			t.Errorf("%s: %+v", name, c.JSON())
		}
		if err := (&report.Report{Cases: []report.Case{c}}).WriteHTML(io.Discard); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	if len(paths) < len(failed) {
		t.Error("the captures are missing")
	}
}
