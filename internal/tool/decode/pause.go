package decode

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/roce"
)

// pauseFrame is a frame of priority flow control, or one of 802.3x that pauses the whole link.
type pauseFrame struct {
	from roce.MAC
	// named has a bit for each priority whose quanta count, or that of conntrack.AllPriorities.
	named  uint16
	quanta [conntrack.AllPriorities + 1]uint16
}

func parsePause(n dissect.Network) *pauseFrame {
	const etherMACControl, opPause, opPFC = 0x8808, 1, 0x101
	switch b := n.Data; {
	case n.EtherType != etherMACControl || len(b) < 4:
	case be.Uint16(b) == opPause:
		p := &pauseFrame{from: n.SrcMAC, named: 1 << conntrack.AllPriorities}
		p.quanta[conntrack.AllPriorities] = be.Uint16(b[2:])
		return p
	case be.Uint16(b) == opPFC && len(b) >= 4+2*conntrack.AllPriorities && b[3] != 0:
		p := &pauseFrame{from: n.SrcMAC, named: uint16(b[3])}
		for i := range conntrack.AllPriorities {
			p.quanta[i] = be.Uint16(b[4+2*i:])
		}
		return p
	}
	return nil
}

// each yields the priorities that the frame names, with their quanta.
func (p *pauseFrame) each(yield func(priority int, quanta uint16) bool) {
	for priority, quanta := range p.quanta {
		if p.named>>priority&1 != 0 && !yield(priority, quanta) {
			return
		}
	}
}

func (p *pauseFrame) String() string {
	var parts []string
	for priority, quanta := range p.each {
		if quanta == 0 {
			parts = append(parts, "resumes "+priorityName(priority))
		} else {
			parts = append(parts, fmt.Sprintf("pauses %s for %d quanta", priorityName(priority), quanta))
		}
	}
	kind := "PFC"
	if p.named == 1<<conntrack.AllPriorities {
		kind = "PAUSE"
	}
	return fmt.Sprintf("%v %s %s", p.from, kind, strings.Join(parts, ", "))
}

func priorityName(priority int) string {
	if priority == conntrack.AllPriorities {
		return "the link"
	}
	return fmt.Sprint("priority ", priority)
}

// maxPausePorts is how many ports' pause frames are counted apart.
const maxPausePorts = 32

// pauseCounts has the frames that resume and that pause each priority.
type pauseCounts [conntrack.AllPriorities + 1]struct{ pauses, resumes int }

// pauseTotals counts pause frames by their sender and priority.
type pauseTotals struct {
	ports  map[roce.MAC]*pauseCounts
	others pauseCounts
}

func (t *pauseTotals) add(p *pauseFrame) {
	if t.ports == nil {
		t.ports = map[roce.MAC]*pauseCounts{}
	}
	if t.ports[p.from] == nil && len(t.ports) < maxPausePorts {
		t.ports[p.from] = new(pauseCounts)
	}
	counts := cmp.Or(t.ports[p.from], &t.others)
	for priority, quanta := range p.each {
		if quanta == 0 {
			counts[priority].resumes++
		} else {
			counts[priority].pauses++
		}
	}
}

func (t *pauseTotals) lines() (lines []string) {
	for _, mac := range slices.SortedFunc(maps.Keys(t.ports), func(a, b roce.MAC) int { return bytes.Compare(a[:], b[:]) }) {
		lines = t.ports[mac].appendLines(lines, mac.String())
	}
	return t.others.appendLines(lines, "other ports")
}

func (c *pauseCounts) appendLines(lines []string, from string) []string {
	for priority, n := range c {
		kind := "PFC frame"
		if priority == conntrack.AllPriorities {
			kind = "pause frame"
		}
		if all := n.pauses + n.resumes; all > 0 {
			lines = append(lines, fmt.Sprintf("%s for %s from %s: %d to pause, %d to resume", plural.Count(all, kind), priorityName(priority), from, n.pauses, n.resumes))
		}
	}
	return lines
}
