package decode

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/netip"
	"strconv"
	"time"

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

func (pt *printer) packet(p *dissect.Packet) {
	if pt.SummaryOnly {
		return
	}
	frame := strconv.Itoa(p.Frame)
	if p.Segment != 0 {
		frame += "." + strconv.Itoa(p.Segment)
	}
	switch pt.wrote = true; {
	case pt.Format == FormatJSON:
		_ = pt.json.Encode(newPacketJSON(p, pt.start))
	case pt.ladder != nil:
		pt.ladder.Arrow(timeline.Arrow{Time: p.Time, From: p.Header.Src.String(), To: p.Header.Dst.String(), Text: "(" + frame + ") " + p.String()})
	default:
		fmt.Fprintf(pt.w, "%5s %11.6f %v > %v", frame, p.Time.Sub(pt.start).Seconds(), p.Header.Src, p.Header.Dst)
		for _, id := range p.VLANs {
			fmt.Fprintf(pt.w, " vlan=%d", id)
		}
		fmt.Fprintf(pt.w, " icrc=%s %v\n", p.ICRC, p)
	}
}

func (pt *printer) connection(c connection) {
	switch pt.Format {
	case FormatJSON:
		if pt.SummaryOnly {
			_ = pt.json.Encode(c)
		}
	case FormatMermaid:
		pt.ladder.Host(c.From.Addr.String())
		pt.ladder.Host(c.To.Addr.String())
		for _, line := range c.lines() {
			pt.ladder.Note(time.Time{}, "", line)
		}
	default:
		if pt.wrote {
			fmt.Fprintln(pt.w)
		}
		indent := ""
		for _, line := range c.lines() {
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
	Text        string          `json:"text"`
}

func newPacketJSON(p *dissect.Packet, start time.Time) packetJSON {
	j := packetJSON{
		Frame: p.Frame, Segment: p.Segment, Time: p.Time.Sub(start).Seconds(),
		Src: p.Header.Src, Dst: p.Header.Dst, VLANs: p.VLANs, Bytes: p.Size,
		ICRC: p.ICRC, ICRCMistake: p.Mistake, Malformed: p.Malformed, Text: p.String(),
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
