package dissect

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// String describes the packet in one line of printable text, without its
// addresses. It mentions the ICRC only if that is bad.
func (p *Packet) String() string { return string(p.AppendLine(make([]byte, 0, 128))) }

// AppendLine appends what String returns.
func (p *Packet) AppendLine(b []byte) []byte {
	b = p.appendContent(b)
	if p.Malformed != "" {
		b = append(b, " [malformed: "+p.Malformed+"]"...)
	}
	if p.ICRC == ICRCBad {
		b = append(b, " ["+p.BadICRC()+"]"...)
	}
	return b
}

// BadICRC says what is known of why the ICRC is wrong.
func (p *Packet) BadICRC() string { return "bad ICRC: " + diagnose.BadICRC(p.Mistake) }

// line is text for a data packet. A capture has millions, and fmt would take most of its time.
type line []byte

func (l line) hex(label string, n uint64) line {
	return strconv.AppendUint(append(append(l, label...), "0x"...), n, 16)
}

func (l line) decimal(label string, n int64) line {
	return strconv.AppendInt(append(l, label...), n, 10)
}

func (l line) flag(set bool, name string) line {
	if set {
		return append(l, name...)
	}
	return l
}

func (p *Packet) appendContent(b line) line {
	switch {
	case !p.HasBTH:
		return append(b, "no transport header"...)
	case p.ECE != mad.ECE{}:
		return append(b, fmt.Sprintf("CM %s ECE %v", describeCM(p.CM), p.ECE)...)
	case p.CM != nil:
		return append(b, "CM "+describeCM(p.CM)...)
	case p.CutCM != 0:
		return append(b, "CM "+p.CutCM.String()+", cut by the snap length"...)
	}
	b = append(b, p.Opcode.String()...).hex(" qp=", uint64(p.DestQP)).hex(" psn=", uint64(p.PSN))
	if p.HasHeaders {
		b = p.appendExtensions(b)
	}
	if p.Opcode.Traits().Any(roce.HasPayload) && p.Opcode != roce.CNP {
		b = b.decimal(" bytes=", int64(p.Size))
	}
	if p.PKey != roce.DefaultPKey {
		b = append(b, fmt.Sprintf(" pkey=%#04x", p.PKey)...)
	}
	return b.flag(p.AckReq, " ackreq").flag(p.IsKeepAlive(), " keep-alive").flag(p.Solicited, " solicited").flag(p.FECN, " fecn").flag(p.BECN, " becn").
		flag(p.Header.TrafficClass&roce.ECNMask == roce.ECNCongested, " congested").
		flag(p.Rest > 0 || p.Cut && p.Size > roce.MaxPayload, " (the rest of the super-frame is cut off)")
}

func (p *Packet) appendExtensions(b line) line {
	t := p.Opcode.Traits()
	if t.Any(roce.HasDETH) {
		b = b.hex(" srcqp=", uint64(p.SrcQP)).hex(" qkey=", uint64(p.QKey))
	}
	if t.Any(roce.HasRETH | roce.HasAtomicETH) {
		b = b.hex(" addr=", p.Addr).hex(" rkey=", uint64(p.RKey))
	}
	if t.Any(roce.HasRETH) {
		b = b.decimal(" length=", int64(p.Length))
	}
	if t.Any(roce.HasAETH) {
		if !p.Syndrome.IsAck() {
			b = append(b, " "+p.Syndrome.String()...)
		}
		b = b.decimal(" msn=", int64(p.MSN))
	}
	switch {
	case p.Opcode == roce.CompareSwap:
		return b.hex(" compare=", p.Compare).hex(" swap=", p.SwapAdd)
	case p.Opcode == roce.FetchAdd:
		return b.hex(" add=", p.SwapAdd)
	case t.Any(roce.HasFETH):
		return append(b, describeFlush(p.FlushType)...)
	case t.Any(roce.HasAtomicAckETH):
		return b.hex(" original=", p.Original)
	case t.Any(roce.HasImm):
		return b.hex(" imm=", uint64(p.Imm))
	case t.Any(roce.HasIETH):
		return b.hex(" invalidate=", uint64(p.RKey))
	}
	return b
}

// describeFlush gives the two fields of an FETH, as numbers where they are undefined.
func describeFlush(feth uint32) string {
	field := func(value uint32, names map[uint32]string) string {
		return cmp.Or(names[value], fmt.Sprintf("%#x", value))
	}
	return " placement=" + field(feth&roce.FlushPlacementMask, map[uint32]string{
		roce.FlushGlobal: "global", roce.FlushPersistent: "persistent", roce.FlushGlobal | roce.FlushPersistent: "global,persistent",
	}) + " level=" + field(feth&roce.FlushSelectivityMask/roce.FlushRegion, map[uint32]string{0: "range", 1: "region"})
}

func describeCM(m mad.Message) string {
	s := escape.Line(m.String())
	if rej, ok := m.(*mad.REJ); ok {
		s += QuotePrivateData(rej.PrivateData[:])
	}
	return s
}

// QuotePrivateData quotes the start of a message's private data, if it has any.
func QuotePrivateData(b []byte) string {
	const limit = 48
	switch b = bytes.TrimRight(b, "\x00"); {
	case len(b) == 0:
		return ""
	case len(b) > limit:
		return fmt.Sprintf(", private data %+q...", b[:limit])
	}
	return fmt.Sprintf(", private data %+q", b)
}
