package dissect

import (
	"bytes"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// Set makes p the one packet that a link has passed at some time.
func (p *Packet) Set(at time.Time, h *roce.Header, transport []byte) {
	*p = Packet{Time: at, Header: *h, ICRC: ICRCUnchecked}
	p.dissect(transport, len(transport))
}

// Field is one field of a header, as text.
type Field struct{ Name, Value string }

// Layer is one header of a packet.
type Layer struct {
	Name   string
	Fields []Field
}

type layers []Layer

func (l *layers) begin(name string) { *l = append(*l, Layer{Name: name}) }

func (l *layers) add(name, value string) {
	last := &(*l)[len(*l)-1]
	last.Fields = append(last.Fields, Field{name, value})
}

func hex[N ~uint8 | ~uint16 | ~uint32 | ~uint64](n N) string { return fmt.Sprintf("%#x", uint64(n)) }

// both writes a number as packets' summaries do, and as traces do.
func both(n uint32) string { return fmt.Sprintf("%#x (%d)", n, n) }

// Layers returns the fields of each header. Of a CM message it leaves out those that are zero.
func (p *Packet) Layers() []Layer {
	var l layers
	h := &p.Header
	l.begin("IP and UDP")
	l.add("Source", h.Src.String())
	l.add("Destination", h.Dst.String())
	for _, id := range p.VLANs {
		l.add("VLAN", fmt.Sprint(id))
	}
	l.add("DSCP, ECN", fmt.Sprintf("%d, %d", h.TrafficClass>>2, h.TrafficClass&roce.ECNMask))
	l.add("Hop limit", fmt.Sprint(h.HopLimit))
	if h.Dst.Is4() {
		l.add("ID", hex(h.ID))
	} else {
		l.add("Flow label", hex(h.FlowLabel))
	}
	l.add("Source port", fmt.Sprint(h.SrcPort))
	if !p.HasBTH {
		return l
	}
	l.begin("BTH")
	l.add("Opcode", fmt.Sprintf("%v (%#02x)", p.Opcode, uint8(p.Opcode)))
	l.add("Destination QP", both(p.DestQP))
	l.add("PSN", both(uint32(p.PSN)))
	l.add("P_Key", hex(p.PKey))
	if flags := p.flags(); flags != "" {
		l.add("Flags", flags)
	}
	l.add("ICRC", string(p.ICRC))
	if p.HasHeaders {
		p.addExtensions(&l)
	}
	switch {
	case p.CM != nil:
		l.begin("CM " + p.CM.Attribute().String())
		l.addStruct("", reflect.ValueOf(p.CM).Elem())
	case p.Size > 0:
		l.begin("Payload")
		l.add("Bytes", fmt.Sprint(p.Size))
	}
	return l
}

func (p *Packet) flags() string {
	var names []string
	for i, set := range []bool{p.AckReq, p.Solicited, p.MigReq, p.FECN, p.BECN} {
		if set {
			names = append(names, []string{"AckReq", "SE", "MigReq", "FECN", "BECN"}[i])
		}
	}
	return strings.Join(names, ", ")
}

func (p *Packet) addExtensions(l *layers) {
	t := p.Opcode.Traits()
	if t.Any(roce.HasDETH) {
		l.begin("DETH")
		l.add("Q_Key", hex(p.QKey))
		l.add("Source QP", both(p.SrcQP))
	}
	if t.Any(roce.HasFETH) {
		l.begin("FETH")
		l.add("Type", strings.TrimSpace(describeFlush(p.FlushType)))
	}
	if t.Any(roce.HasRETH) {
		l.begin("RETH")
		l.add("Address", hex(p.Addr))
		l.add("R_Key", hex(p.RKey))
		l.add("Length", fmt.Sprint(p.Length))
	}
	if t.Any(roce.HasAETH) {
		l.begin("AETH")
		l.add("Syndrome", fmt.Sprintf("%v (%#02x)", p.Syndrome, uint8(p.Syndrome)))
		l.add("MSN", fmt.Sprint(p.MSN))
	}
	switch {
	case t.Any(roce.HasAtomicETH):
		l.begin("AtomicETH")
		l.add("Address", hex(p.Addr))
		l.add("R_Key", hex(p.RKey))
		l.add("Swap or add", hex(p.SwapAdd))
		l.add("Compare", hex(p.Compare))
	case t.Any(roce.HasAtomicAckETH):
		l.begin("AtomicAckETH")
		l.add("Original", hex(p.Original))
	case t.Any(roce.HasImm):
		l.begin("ImmDt")
		l.add("Immediate", hex(p.Imm))
	case t.Any(roce.HasIETH):
		l.begin("IETH")
		l.add("R_Key", hex(p.RKey))
	}
}

// addStruct adds the fields of a CM message under the names that package mad has for them.
func (l *layers) addStruct(prefix string, v reflect.Value) {
	for i := range v.NumField() {
		name, f := prefix+v.Type().Field(i).Name, v.Field(i)
		if f.IsZero() || !f.CanInterface() {
			continue
		}
		switch value, named := f.Interface().(fmt.Stringer); {
		case named:
			l.add(name, value.String())
		case f.Kind() == reflect.Struct:
			l.addStruct(name+".", f)
		case f.Kind() == reflect.Array && f.Type().Elem().Kind() == reflect.Uint8:
			l.add(name, fmt.Sprintf("% x", bytes.TrimRight(f.Bytes(), "\x00")))
		case f.Kind() == reflect.Uint32:
			l.add(name, both(uint32(f.Uint())))
		case f.Kind() == reflect.Uint16 || f.Kind() == reflect.Uint64:
			l.add(name, hex(f.Uint()))
		default:
			l.add(name, fmt.Sprint(f))
		}
	}
}
