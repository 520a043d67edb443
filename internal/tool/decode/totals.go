package decode

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/plural"
)

// Totals counts what a capture held.
type Totals struct {
	frames   [dissect.Kinds]int // by Kind
	verdicts map[dissect.Verdict]int
	// obscured counts the packets that were cut inside a CM message or a response's headers.
	obscured int
	// copies counts the packets that a mirror or another interface had shown already.
	copies int
	// shared counts the packets that another of several captures had shown already, and
	// lost those that did not reach the capture at their receiver.
	shared, lost int
	// clocks says how the times of several captures were corrected.
	clocks []string
	// unknownLink is the last link type that was not understood.
	unknownLink dissect.LinkType

	merged, estimated bool
	// hidden, uncounted and stalls are the sums over all connections.
	hidden, uncounted, stalls int
	tunnels                   map[string]int // frames, by the outermost's name
	tunnelGaps                int
	pauses                    pauseTotals
	other                     otherTraffic
	choice                    choice
}

func newTotals() *Totals {
	return &Totals{verdicts: map[dissect.Verdict]int{}, tunnels: map[string]int{}}
}

// HasPackets reports whether there was any RoCEv2.
func (t *Totals) HasPackets() bool { return len(t.verdicts) > 0 }

func (t *Totals) addConnection(c *conntrack.Connection, shown bool) {
	t.hidden, t.uncounted, t.stalls = t.hidden+c.Hidden, t.uncounted+c.Uncounted, t.stalls+c.Stalls
	t.estimated = t.estimated || c.Estimated()
	t.choice.add(c, shown)
}

// Lines describes the totals, and names the traffic that was not decoded.
func (t *Totals) Lines() []string {
	lines := slices.Concat([]string{t.headline()}, t.choice.lines(), t.cutLines(), t.mirrorLines(), t.pauses.lines())
	if t.stalls > 0 {
		lines = append(lines, "pause frames account for "+plural.Count(t.stalls, "stall"))
	}
	if t.shared+t.lost > 0 {
		lines = append(lines, fmt.Sprintf("%s seen again in another capture, and shown once; %d lost on the way", plural.Count(t.shared, "packet"), t.lost))
	} else if t.merged {
		lines = append(lines, "the captures have no packet in common, so none is marked as lost")
	}
	return slices.Concat(lines, t.clocks, t.otherLines())
}

func (t *Totals) headline() string {
	frames, packets := 0, 0
	for _, n := range t.frames {
		frames += n
	}
	var verdicts []string
	for _, v := range []dissect.Verdict{dissect.ICRCGood, dissect.ICRCBad, dissect.ICRCUnchecked} {
		n := t.verdicts[v]
		if v == dissect.ICRCUnchecked {
			n += t.hidden
		}
		if n > 0 {
			packets += n
			verdicts = append(verdicts, fmt.Sprintf("%d %s", n, v))
		}
	}
	line := plural.Count(packets, "RoCEv2 packet")
	if t.estimated {
		line = "about " + line
	} else if t.uncounted > 0 {
		line = "at least " + line
	}
	if packets > 0 {
		line += "; ICRC: " + strings.Join(verdicts, ", ")
	}
	return plural.Count(frames, "frame") + ", " + line
}

func (t *Totals) cutLines() (lines []string) {
	const remedy = "; capture whole frames, as with tcpdump -s 0"
	if t.obscured > 0 {
		lines = append(lines, plural.Count(t.obscured, "packet")+" cut inside a header or CM message, so the summaries may miss faults; "+
			"capture with a larger snap length, such as tcpdump -s 400")
	}
	if t.hidden > 0 {
		lines = append(lines, "the snap length has cut "+plural.Count(t.hidden, "packet")+" out of super-frames; they are counted by sizes and PSNs, and not shown"+remedy)
	}
	if t.uncounted > 0 {
		lines = append(lines, "the snap length hides how many packets are in "+plural.Count(t.uncounted, "possible super-frame")+remedy)
	}
	return lines
}

func (t *Totals) mirrorLines() (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(t.tunnels)) {
		lines = append(lines, plural.Count(t.tunnels[name], "frame")+" taken out of "+name)
	}
	if t.tunnelGaps > 0 {
		lines = append(lines, "by the tunnel's sequence numbers the capture lacks "+plural.Count(t.tunnelGaps, "frame")+", so not every gap in the PSNs is a loss")
	}
	if t.copies > 0 {
		lines = append(lines, plural.Count(t.copies, "packet")+" copied by a mirror or captured on another interface before, which the summaries count once")
	}
	return lines
}

func (t *Totals) otherLines() (lines []string) {
	for kind, what := range [dissect.Kinds]string{
		dissect.KindRoCEv1:      "RoCEv1 (EtherType 0x8915), which has no IP header and does not work with RoCEv2",
		dissect.KindInfiniBand:  "native InfiniBand, not RoCEv2; tshark reads it",
		dissect.KindTooShort:    "too short to tell; capture with a larger snap length, such as tcpdump -s 0",
		dissect.KindUnknownLink: fmt.Sprintf("link type %d, which is not supported", t.unknownLink),
	} {
		if n := t.frames[kind]; n > 0 && what != "" {
			lines = append(lines, plural.Count(n, "frame")+" not decoded: "+what)
		}
	}
	explained := len(lines) > 0 || t.HasPackets() || len(t.tunnels) > 0
	if t.frames == [dissect.Kinds]int{} {
		lines = append(lines, "the capture is empty; check its interface and its filter")
	}
	if lines = append(lines, t.other.lines(t.HasPackets())...); !explained {
		lines = append(lines, "an adapter's RoCE traffic bypasses the kernel and its interfaces; "+
			"capture it on a mirror port, or on the RDMA device, as with tcpdump -i mlx5_0")
	}
	return lines
}
