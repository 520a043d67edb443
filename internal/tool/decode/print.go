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

func (pt *printer) packet(p *dissect.Packet, lost bool) {
	if pt.SummaryOnly {
		return
	}
	frame := strconv.AppendInt(make([]byte, 0, 32), int64(p.Frame), 10)
	if p.Segment != 0 {
		frame = strconv.AppendInt(append(frame, '.'), int64(p.Segment), 10)
	}
	switch pt.wrote = true; {
	case pt.Format == FormatJSON:
		_ = pt.json.Encode(newPacketJSON(p, pt.start, lost))
	case pt.ladder != nil:
		pt.ladder.Arrow(timeline.Arrow{Time: p.Time, From: p.Header.Src.String(), To: p.Header.Dst.String(), Text: "(" + string(frame) + ") " + p.String(), Lost: lost})
	default:
		pt.line = pt.appendLine(appendRight(pt.line[:0], frame, 5), p)
		if lost {
			pt.line = append(pt.line, " [lost]"...)
		}
		pt.line = append(pt.line, '\n')
		_, _ = pt.w.Write(pt.line)
	}
}

// appendLine appends what follows the frame's number in a packet's line. It does without
// fmt, which would take most of the time.
func (pt *printer) appendLine(b []byte, p *dissect.Packet) []byte {
	seconds := strconv.AppendFloat(make([]byte, 0, 32), p.Time.Sub(pt.start).Seconds(), 'f', 6, 64)
	b = appendRight(append(b, ' '), seconds, 11)
	b = p.Header.Dst.AppendTo(append(p.Header.Src.AppendTo(append(b, ' ')), " > "...))
	for _, id := range p.VLANs {
		b = strconv.AppendUint(append(b, " vlan="...), uint64(id), 10)
	}
	b = append(append(append(b, " icrc="...), p.ICRC...), ' ')
	return p.AppendLine(b)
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
	Lost        bool            `json:"lost,omitempty"`
	Text        string          `json:"text"`
}

func newPacketJSON(p *dissect.Packet, start time.Time, lost bool) packetJSON {
	j := packetJSON{
		Frame: p.Frame, Segment: p.Segment, Time: p.Time.Sub(start).Seconds(),
		Src: p.Header.Src, Dst: p.Header.Dst, VLANs: p.VLANs, Bytes: p.Size,
		ICRC: p.ICRC, ICRCMistake: p.Mistake, Malformed: p.Malformed, Lost: lost, Text: p.String(),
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
