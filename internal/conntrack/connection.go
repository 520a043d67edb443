package conntrack

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/gorxe/gorxe/internal/plural"
)

// Endpoint is one end of a connection. QP is 0 if no packet has named it.
type Endpoint struct {
	Addr netip.Addr `json:"addr"`
	QP   uint32     `json:"qp,omitempty"`
}

func (e Endpoint) String() string {
	if e.QP == 0 {
		return e.Addr.String()
	}
	return fmt.Sprintf("%v qp %#x", e.Addr, e.QP)
}

// Connection sums up the traffic between two QPs, with the CM messages about them.
type Connection struct {
	// Transport is "RC", "UC", "UD" or "SIDR", or the service of a stray packet.
	Transport string `json:"transport"`
	// From sent the first packet.
	From Endpoint `json:"from"`
	To   Endpoint `json:"to"`
	// Service is what the CM's request asked for, such as "tcp/7174".
	Service string `json:"service,omitempty"`

	FirstFrame  int `json:"first_frame"`
	LastFrame   int `json:"last_frame"`
	Packets     int `json:"packets"`
	Bytes       int `json:"bytes"` // of payload, repeats included and CM messages not
	Retransmits int `json:"retransmits"`
	NAKs        int `json:"naks"`
	BadICRCs    int `json:"bad_icrcs"`
	CNPs        int `json:"cnps"`
	// Hidden is how many of the Packets the snap length has cut out of super-frames. They make
	// Bytes an estimate. Uncounted is how many frames may hold an unknown number besides.
	Hidden    int `json:"hidden_packets,omitempty"`
	Uncounted int `json:"uncounted_frames,omitempty"`
	// Missed counts the requests that were acknowledged, and that the capture lacks.
	Missed int `json:"missed_packets,omitempty"`

	// Stalls counts the gaps that pause frames account for. Stall describes the longest, which
	// StallFrame ends, or else the longest that has pause frames in it.
	Stalls     int    `json:"stalls,omitempty"`
	Stall      string `json:"stall,omitempty"`
	StallFrame int    `json:"stall_frame,omitempty"`

	// Fault is the first thing that went wrong, if anything did, in FaultFrame.
	Fault      string `json:"fault,omitempty"`
	FaultFrame int    `json:"fault_frame,omitempty"`
	// Outcome is how things stood after the last packet, if there is something to say.
	Outcome string `json:"outcome,omitempty"`
	// Failed means that it was refused, ended in an error, or was left repeating a packet in vain.
	Failed bool `json:"failed,omitempty"`
}

// Estimated reports whether the counts may be off. After a loss, the packets that are cut out
// of a super-frame need not have the PSNs that follow its first.
func (c *Connection) Estimated() bool { return c.Hidden > 0 && c.Retransmits+c.NAKs > 0 }

// Lines describes the connection: a heading, then details.
func (c *Connection) Lines() []string {
	head := fmt.Sprintf("%s %v to %v", c.Transport, c.From, c.To)
	if c.Service != "" {
		head += ", service " + c.Service
	}
	packets, bytes := plural.Count(c.Packets, "packet"), plural.Count(c.Bytes, "byte")
	if c.Estimated() {
		packets = "about " + packets
	} else if c.Uncounted > 0 {
		packets = "at least " + packets
	}
	if c.Hidden+c.Uncounted > 0 {
		bytes = "about " + bytes
	}
	counts := []string{fmt.Sprintf("frames %d-%d: %s, %s", c.FirstFrame, c.LastFrame, packets, bytes)}
	for i, n := range []int{c.Retransmits, c.NAKs, c.BadICRCs, c.CNPs, c.Stalls} {
		if n > 0 {
			counts = append(counts, plural.Count(n, []string{"retransmission", "NAK", "bad ICRC", "congestion notification", "stall"}[i]))
		}
	}
	if c.Estimated() && c.Retransmits > 0 {
		counts[1] = "about " + counts[1]
	}
	lines := []string{head, strings.Join(counts, ", ")}
	if c.Missed > 0 {
		lines = append(lines, "the capture lacks "+plural.Count(c.Missed, "packet")+" that did arrive")
	}
	if c.Stall != "" {
		lines = append(lines, fmt.Sprintf("longest stall, before frame %d: %s", c.StallFrame, c.Stall))
	}
	if c.Fault != "" {
		lines = append(lines, fmt.Sprintf("first fault, frame %d: %s", c.FaultFrame, c.Fault))
	}
	if c.Outcome != "" {
		lines = append(lines, "at the end: "+c.Outcome)
	}
	return lines
}
