package dissect

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// String describes the packet in one line of printable text, without its
// addresses. It mentions the ICRC only if that is bad.
func (p *Packet) String() string {
	s := p.content()
	if p.Malformed != "" {
		s += " [malformed: " + p.Malformed + "]"
	}
	if p.ICRC == ICRCBad {
		s += " [" + p.BadICRC() + "]"
	}
	return s
}

// BadICRC says what is known of why the ICRC is wrong.
func (p *Packet) BadICRC() string {
	if p.Mistake == "" {
		return "bad ICRC: no usual mistake fits, so the packet may be damaged or rewritten"
	}
	return "bad ICRC: " + p.Mistake
}

func (p *Packet) content() string {
	switch {
	case !p.HasBTH:
		return "no transport header"
	case p.ECE != mad.ECE{}:
		return fmt.Sprintf("CM %s ECE %v", describeCM(p.CM), p.ECE)
	case p.CM != nil:
		return "CM " + describeCM(p.CM)
	case p.CutCM != 0:
		return fmt.Sprintf("CM %v, cut by the snap length", p.CutCM)
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%v qp=%#x psn=%#x", p.Opcode, p.DestQP, p.PSN)
	if p.HasHeaders {
		p.describeExtensions(&b)
	}
	if p.Opcode.Traits().Any(roce.HasPayload) && p.Opcode != roce.CNP {
		fmt.Fprintf(&b, " bytes=%d", p.Size)
	}
	if p.PKey != roce.DefaultPKey {
		fmt.Fprintf(&b, " pkey=%#04x", p.PKey)
	}
	for _, flag := range [...]struct {
		set  bool
		name string
	}{
		{p.AckReq, " ackreq"},
		{p.Solicited, " solicited"},
		{p.FECN, " fecn"},
		{p.BECN, " becn"},
		{p.Header.TrafficClass&roce.ECNMask == roce.ECNCongested, " congested"},
		{p.Cut && p.Size > roce.MaxPayload, " (a super-frame, cut before its second packet)"},
	} {
		if flag.set {
			b.WriteString(flag.name)
		}
	}
	return b.String()
}

func (p *Packet) describeExtensions(b *strings.Builder) {
	t := p.Opcode.Traits()
	if t.Any(roce.HasDETH) {
		fmt.Fprintf(b, " srcqp=%#x qkey=%#x", p.SrcQP, p.QKey)
	}
	if t.Any(roce.HasRETH | roce.HasAtomicETH) {
		fmt.Fprintf(b, " addr=%#x rkey=%#x", p.Addr, p.RKey)
	}
	if t.Any(roce.HasRETH) {
		fmt.Fprintf(b, " length=%d", p.Length)
	}
	if t.Any(roce.HasAETH) {
		if !p.Syndrome.IsAck() {
			b.WriteString(" " + p.Syndrome.String())
		}
		fmt.Fprintf(b, " msn=%d", p.MSN)
	}
	switch {
	case p.Opcode == roce.CompareSwap:
		fmt.Fprintf(b, " compare=%#x swap=%#x", p.Compare, p.SwapAdd)
	case p.Opcode == roce.FetchAdd:
		fmt.Fprintf(b, " add=%#x", p.SwapAdd)
	case t.Any(roce.HasFETH):
		b.WriteString(describeFlush(p.FlushType))
	case t.Any(roce.HasAtomicAckETH):
		fmt.Fprintf(b, " original=%#x", p.Original)
	case t.Any(roce.HasImm):
		fmt.Fprintf(b, " imm=%#x", p.Imm)
	case t.Any(roce.HasIETH):
		fmt.Fprintf(b, " invalidate=%#x", p.RKey)
	}
}

// describeFlush gives the two fields of an FETH, as numbers where they are undefined.
func describeFlush(feth uint32) string {
	field := func(value uint32, names map[uint32]string) string {
		return cmp.Or(names[value], fmt.Sprintf("%#x", value))
	}
	return " placement=" + field(feth&roce.FlushPlacement, map[uint32]string{
		roce.FlushGlobal: "global", roce.FlushPersistent: "persistent", roce.FlushGlobal | roce.FlushPersistent: "global,persistent",
	}) + " level=" + field(feth&roce.FlushSelectivity/roce.FlushRegion, map[uint32]string{0: "range", 1: "region"})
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
