package decode

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
)

// printer writes packets and connections in one format. Errors stick in w.
type printer struct {
	Options
	w      *bufio.Writer
	json   *json.Encoder
	ladder *timeline.Ladder
	start  time.Time // of the first frame
	wrote  bool
	line   []byte
}

func newPrinter(w *bufio.Writer, opts Options) *printer {
	pt := &printer{Options: opts, w: w, json: json.NewEncoder(w)}
	switch opts.Format {
	case FormatLadder:
		pt.ladder = timeline.NewLadder(w)
	case FormatMermaid:
		pt.ladder = timeline.NewMermaid(w)
	}
	return pt
}

func (pt *printer) print(e *entry) {
	if pt.SummaryOnly || pt.Format == FormatJSON && e.pause != nil {
		return
	}
	frame := strconv.AppendInt(make([]byte, 0, 32), int64(e.Frame), 10)
	if e.Segment != 0 {
		frame = strconv.AppendInt(append(frame, '.'), int64(e.Segment), 10)
	}
	switch pt.wrote = true; {
	case pt.Format == FormatJSON:
		_ = pt.json.Encode(newPacketJSON(e, pt.start))
	case pt.ladder != nil:
		pt.draw(e, "("+string(frame)+") ")
	default:
		pt.line = append(pt.appendLine(appendRight(pt.line[:0], frame, 5), e), '\n')
		_, _ = pt.w.Write(pt.line)
	}
}

func (pt *printer) draw(e *entry, label string) {
	switch {
	case e.isCopy:
	case e.pause != nil:
		pt.ladder.Note(e.Time, e.pause.from.String(), label+e.pause.String())
	default:
		if e.stall != "" {
			pt.ladder.Note(e.Time, e.Header.Src.String(), e.stall)
		}
		pt.ladder.Arrow(timeline.Arrow{Time: e.Time, From: e.Header.Src.String(), To: e.Header.Dst.String(), Text: label + e.String(), Lost: e.lost})
	}
}

// appendLine appends what follows the frame's number in a line. It does without
// fmt, which would take most of the time.
func (pt *printer) appendLine(b []byte, e *entry) []byte {
	seconds := appendSeconds(make([]byte, 0, 32), e.Time.Sub(pt.start))
	if b = append(appendRight(append(b, ' '), seconds, 11), ' '); e.pause != nil {
		b = append(b, e.pause.String()...)
	} else {
		b = appendPacket(b, e)
	}
	if e.isCopy {
		b = append(b, " [copy]"...)
	}
	if e.lost {
		b = append(b, " [lost]"...)
	}
	if e.stall != "" {
		b = append(b, " [stall: "+e.stall+"]"...)
	}
	return b
}

// appendSeconds appends d with six decimals.
func appendSeconds(b []byte, d time.Duration) []byte {
	if d < 0 {
		b = append(b, '-')
	}
	micros := d.Abs().Round(time.Microsecond).Microseconds()
	b = strconv.AppendInt(b, micros/1e6, 10)
	point := len(b)
	b = strconv.AppendInt(b, 1e6+micros%1e6, 10) // the 1 keeps the leading zeros
	b[point] = '.'
	return b
}

func appendPacket(b []byte, e *entry) []byte {
	b = e.Header.Dst.AppendTo(append(e.Header.Src.AppendTo(b), " > "...))
	if e.via.name != "" {
		if b = append(append(b, " via="...), e.via.name...); e.via.id != 0 {
			b = strconv.AppendUint(append(b, ':'), uint64(e.via.id), 10)
		}
	}
	for _, id := range e.VLANs {
		b = strconv.AppendUint(append(b, " vlan="...), uint64(id), 10)
	}
	b = append(append(append(b, " icrc="...), e.ICRC...), ' ')
	return e.AppendLine(b)
}

// appendRight appends text at the right of a column.
func appendRight(b, text []byte, width int) []byte {
	for range width - len(text) {
		b = append(b, ' ')
	}
	return append(b, text...)
}

func (pt *printer) connection(c conntrack.Connection) {
	switch pt.Format {
	case FormatJSON:
		if pt.SummaryOnly {
			_ = pt.json.Encode(c)
		}
	case FormatMermaid:
		pt.ladder.Host(c.From.Addr.String())
		pt.ladder.Host(c.To.Addr.String())
		for _, line := range c.Lines() {
			pt.ladder.Note(time.Time{}, "", line)
		}
	default:
		if pt.wrote {
			fmt.Fprintln(pt.w)
		}
		indent := ""
		for _, line := range c.Lines() {
			fmt.Fprintln(pt.w, indent+line)
			indent, pt.wrote = "  ", true
		}
	}
}

// packetJSON is a packet in JSON. The BTH's keys are missing only if the BTH is.
type packetJSON struct {
	Frame       int             `json:"frame"`
	Segment     int             `json:"segment,omitempty"`
	Time        float64         `json:"time"`
	Src         netip.Addr      `json:"src"`
	Dst         netip.Addr      `json:"dst"`
	VLANs       []uint16        `json:"vlans,omitempty"`
	Tunnel      string          `json:"tunnel,omitempty"`
	TunnelID    uint32          `json:"tunnel_id,omitempty"`
	Opcode      *roce.Opcode    `json:"opcode,omitempty"`
	Name        string          `json:"name,omitempty"`
	DestQP      *uint32         `json:"dest_qp,omitempty"`
	PSN         *roce.PSN       `json:"psn,omitempty"`
	Bytes       int             `json:"bytes"`
	CM          string          `json:"cm,omitempty"`
	ECEVendor   uint32          `json:"ece_vendor,omitempty"`
	ECEOptions  uint32          `json:"ece_options,omitempty"`
	ICRC        dissect.Verdict `json:"icrc"`
	ICRCMistake string          `json:"icrc_mistake,omitempty"`
	Malformed   string          `json:"malformed,omitempty"`
	Reason      string          `json:"reason,omitempty"`
	Lost        bool            `json:"lost,omitempty"`
	Copy        bool            `json:"copy,omitempty"`
	Stall       string          `json:"stall,omitempty"`
	Text        string          `json:"text"`
}

func newPacketJSON(e *entry, start time.Time) packetJSON {
	p := &e.Packet
	j := packetJSON{
		Frame: p.Frame, Segment: p.Segment, Time: p.Time.Sub(start).Seconds(),
		Src: p.Header.Src, Dst: p.Header.Dst, VLANs: p.VLANs, Bytes: p.Size,
		ICRC: p.ICRC, ICRCMistake: p.Mistake, Malformed: p.Malformed, Lost: e.lost, Text: p.String(),
		Tunnel: e.via.name, TunnelID: e.via.id, Copy: e.isCopy, Stall: e.stall,
	}
	if p.Reason != drop.None {
		j.Reason = p.Reason.String()
	}
	if p.HasBTH {
		j.Opcode, j.Name, j.DestQP, j.PSN = &p.Opcode, p.Opcode.String(), &p.DestQP, &p.PSN
	}
	if p.CM != nil {
		j.CM, j.ECEVendor, j.ECEOptions = p.CM.Attribute().String(), p.ECE.VendorID, p.ECE.Options
	} else if p.CutCM != 0 {
		j.CM = p.CutCM.String()
	}
	return j
}
