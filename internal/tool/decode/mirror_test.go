package decode

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func fileOf(frames ...dissect.Frame) []byte { return pcap(le, true, dissect.LinkEthernet, frames...) }

func summaries(t testing.TB, frames ...dissect.Frame) (all []conntrack.Connection) {
	t.Helper()
	out, err := explain(t, fileOf(frames...), Options{Format: FormatJSON, SummaryOnly: true})
	for dec := json.NewDecoder(strings.NewReader(out)); err == nil && dec.More(); {
		all = append(all, conntrack.Connection{})
		err = dec.Decode(&all[len(all)-1])
	}
	if err != nil {
		t.Fatal(err)
	}
	return all
}

// differences compares connections but for what names a frame or a time.
func differences(want, got []conntrack.Connection) string {
	plain := func(all []conntrack.Connection) []conntrack.Connection {
		all = slices.Clone(all)
		for i := range all {
			c := &all[i]
			c.FirstFrame, c.LastFrame, c.FaultFrame, c.Outcome = 0, 0, 0, c.Outcome[:min(15, len(c.Outcome))]
			c.Fault, _, _ = strings.Cut(c.Fault, " after ")
		}
		return all
	}
	return cmp.Diff(plain(want), plain(got), cmpopts.EquateComparable(conntrack.Endpoint{}))
}

// rewritten returns the RoCEv2 frames with changed headers, and ICRCs to match.
func rewritten(frames []dissect.Frame, change func(*roce.Header)) (out []dissect.Frame) {
	for _, f := range frames {
		var h roce.Header
		if transport, err := h.ParseFrame(f.Data); err == nil {
			change(&h)
			f.Data = append(h.AppendFrame(nil, len(transport)), transport...)
			roce.Seal(&h, f.Data[len(f.Data)-len(transport):])
			out = append(out, f)
		}
	}
	return out
}

func delayed(frames []dissect.Frame, by time.Duration) []dissect.Frame {
	frames = slices.Clone(frames)
	for i := range frames {
		frames[i].Time = frames[i].Time.Add(by)
	}
	return frames
}

func interleaved(captures ...[]dissect.Frame) []dissect.Frame {
	all := slices.Concat(captures...)
	slices.SortStableFunc(all, func(a, b dissect.Frame) int { return a.Time.Compare(b.Time) })
	return all
}

func routed(h *roce.Header) { h.HopLimit, h.SrcMAC[5] = h.HopLimit-1, 0x77 }

// mirrors are ways in which a capture may show what was sent.
var mirrors = map[string]func(sent []dissect.Frame) []dissect.Frame{
	"once":         func(s []dissect.Frame) []dissect.Frame { return s },
	"twice":        func(s []dissect.Frame) []dissect.Frame { return interleaved(s, s) },
	"twice, later": func(s []dissect.Frame) []dissect.Frame { return interleaved(s, delayed(s, 3*time.Microsecond)) },
	"three times":  func(s []dissect.Frame) []dissect.Frame { return interleaved(s, s, delayed(s, time.Microsecond)) },
	"routed": func(s []dissect.Frame) []dissect.Frame {
		return interleaved(s, rewritten(delayed(s, 300*time.Microsecond), routed))
	},
}

// The kernel's captures have every kind of true repeat. With a constant IPv4 ID those of
// requests have the same bytes, and hardware would send them sooner.
func TestMirrorsOfKernelCaptures(t *testing.T) {
	paths, _ := filepath.Glob("../../../roce/testdata/*.pcap")
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".pcap")
		frames, _ := readAll(capture(t, name))
		if len(frames) > 40 {
			continue
		}
		constant := rewritten(frames, func(h *roce.Header) { h.ID = 0 })
		fast := slices.Clone(constant)
		for i := range fast {
			fast[i].Time = epoch.Add(fast[i].Time.Sub(frames[0].Time)/50 + time.Duration(i)*5*time.Microsecond)
		}
		for sender, sent := range map[string][]dissect.Frame{"Linux": rewritten(frames, func(*roce.Header) {}), "constant ID": constant, "fast": fast} {
			for mirror, show := range mirrors {
				if diff := differences(track(sent...), summaries(t, show(sent)...)); diff != "" {
					t.Errorf("%s, %s, %s (-sent +decoded):\n%s", name, sender, mirror, diff)
				}
			}
		}
	}
}

func TestDamageBetweenTwoPlacesIsNoCopy(t *testing.T) {
	sent := lossyTransfer(rand.New(rand.NewPCG(1, 2)), v4, 20, 0)
	beyond := rewritten(delayed(sent, time.Microsecond), routed)
	data := beyond[0].Data
	data[len(data)-roce.ICRCLen-1] ^= 1
	if got := summaries(t, interleaved(sent, beyond)...); len(got) != 1 || got[0].BadICRCs != 1 || !strings.Contains(got[0].Fault, "bad ICRC") {
		t.Errorf("got %+v", got)
	}
}

// lossyTransfer returns SENDs in bursts, of which the responder misses a share. It then NAKs, and
// the requester goes back within microseconds.
func lossyTransfer(random *rand.Rand, h roce.Header, messages int, loss float64) (frames []dissect.Frame) {
	now, ends := epoch, [2]roce.Header{h, reversed(h)}
	send := func(side int, p *roce.Packet) {
		ends[side].ID++
		f := sealed(ends[side], p)
		now = now.Add(4 * time.Microsecond)
		f.Time = now
		frames = append(frames, f)
	}
	for next := 0; next < messages; {
		answer := packet(roce.Ack, 0, 0)
		end := min(messages, next+1+random.IntN(12))
		arrived := end
		for psn := next; psn < end; psn++ {
			p := packet(roce.SendOnly, roce.PSN(psn), 8)
			p.AckReq = true
			if send(0, p); random.Float64() < loss {
				arrived = min(arrived, psn)
			}
		}
		if answer.PSN, next = roce.PSN(end-1), arrived; arrived < end {
			answer.PSN, answer.Syndrome = roce.PSN(arrived), roce.NakSequence
		}
		send(1, answer)
	}
	return frames
}

func TestMirrorsOfLossyTransfers(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, h := range []roce.Header{v4, v6} {
		for _, loss := range []float64{0, 0.02, 0.4} {
			for _, messages := range []int{2, 5, 60} {
				sent := lossyTransfer(random, h, messages, loss)
				for mirror, show := range mirrors {
					if diff := differences(track(sent...), summaries(t, show(sent)...)); diff != "" {
						t.Errorf("%v, %d messages, loss %v, %s (-sent +decoded):\n%s", h.Src, messages, loss, mirror, diff)
					}
				}
			}
		}
	}
}

func TestMirrorsThatQueueDropOrCopyOneWay(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, h := range []roce.Header{v4, v6} {
		sent := lossyTransfer(random, h, 300, 0)
		some := func(drop func(dissect.Frame) bool) []dissect.Frame {
			return slices.DeleteFunc(slices.Clone(sent), drop)
		}
		for name, shown := range map[string][]dissect.Frame{
			"a queue":         interleaved(sent, delayed(sent, 5*time.Millisecond)),
			"lost copies":     interleaved(sent, some(func(dissect.Frame) bool { return random.IntN(10) == 0 })),
			"only requests":   interleaved(sent, some(func(f dissect.Frame) bool { return len(f.Data) < len(sent[0].Data) })),
			"a file repeated": slices.Concat(sent, sent),
		} {
			if diff := differences(track(sent...), summaries(t, shown...)); diff != "" {
				t.Errorf("%v, %s (-sent +decoded):\n%s", h.Src, name, diff)
			}
		}
	}
}

func TestMirrorOfASuperFrameThatRepeatsAPacket(t *testing.T) {
	sent := lossyTransfer(rand.New(rand.NewPCG(1, 1)), v6, 20, 0)
	twice := superFrame(v6, 0, packet(roce.SendOnly, 20, 8), packet(roce.SendOnly, 20, 8))
	twice.Time = epoch.Add(time.Millisecond)
	sent = append(sent, twice)
	for _, shown := range [][]dissect.Frame{sent, interleaved(sent, sent)} {
		if diff := differences(track(sent...), summaries(t, shown...)); diff != "" {
			t.Errorf("(-sent +decoded):\n%s", diff)
		}
	}
}

func TestMirrorOfMoreThanIsRemembered(t *testing.T) {
	sent := lossyTransfer(rand.New(rand.NewPCG(5, 6)), v6, maxRemembered/2, 0.01)
	if diff := differences(track(sent...), summaries(t, interleaved(sent, delayed(sent, 2*time.Microsecond))...)); diff != "" {
		t.Errorf("(-sent +decoded):\n%s", diff)
	}
}

func TestRepeatsThatAreNoCopies(t *testing.T) {
	sent := lossyTransfer(rand.New(rand.NewPCG(7, 8)), v6, 20, 0)
	last := sent[len(sent)-2 : len(sent)-1]
	var datagrams []dissect.Frame
	for i := range 9 {
		p := packet(roce.SendOnly.In(roce.ServiceUD), 0, 0)
		p.Payload = fmt.Append(nil, "sample ", i)
		datagrams = append(datagrams, delayed([]dissect.Frame{sealed(v6, p)}, time.Duration(i/2)*time.Second)...)
	}
	for name, frames := range map[string][]dissect.Frame{
		"one frame again":            interleaved(sent, delayed(last, 20*time.Microsecond)),
		"again by another router":    interleaved(sent, rewritten(delayed(last, 2*time.Millisecond), routed)),
		"all again after a timeout":  interleaved(sent, delayed(sent, 67*time.Millisecond)),
		"datagrams with a fixed PSN": datagrams,
		"CNPs":                       slices.Repeat([]dissect.Frame{sealed(v6, packet(roce.CNP, 0, 16))}, 2),
	} {
		if out, _ := explain(t, fileOf(frames...), Options{}); strings.Contains(out, "cop") {
			t.Errorf("%s:\n%s", name, out)
		}
	}
}

func TestCopiesAreMarked(t *testing.T) {
	frames, _ := readAll(capture(t, "cm-connect-disconnect"))
	file := fileOf(interleaved(frames, frames)...)
	for opts, mark := range map[Options]string{{}: " [copy]\n", {Format: FormatJSON}: `"copy":true`, {Format: FormatLadder}: "|  ("} {
		if out, _ := explain(t, file, opts); strings.Count(out, mark) != len(frames) || strings.Contains(out, "again") {
			t.Errorf("want %d times %q in\n%s", len(frames), mark, out)
		}
	}
}

// A mirror port that passes on 128 bytes gives frames that a capture takes for whole.
func TestMirrorThatCutsFrames(t *testing.T) {
	frames, _ := readAll(capture(t, "rc-write"))
	want := track(frames...)
	for i, f := range frames {
		frames[i].Data, frames[i].Length = f.Data[:min(128, len(f.Data))], 0
	}
	if diff := differences(want, summaries(t, frames...)); diff != "" {
		t.Error(diff)
	}
	wrong := sealed(v4, packet(roce.SendOnly, 1, 200))
	wrong.Data = wrong.Data[:len(wrong.Data)-roce.ICRCLen]
	if out, _ := explain(t, fileOf(wrong), Options{}); !strings.Contains(out, "malformed") {
		t.Errorf("a sender's wrong length passes:\n%s", out)
	}
}

func TestTrailers(t *testing.T) {
	frames, _ := readAll(capture(t, "rping-ipv6"))
	want := track(frames...)
	for i, f := range frames { // an FCS, and a switch's timestamp
		frames[i].Data = slices.Concat(f.Data, bytes.Repeat([]byte{byte(i)}, 4+12))
	}
	if diff := differences(want, summaries(t, frames...)); diff != "" {
		t.Error(diff)
	}
}
