package decode

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

var (
	epoch = time.Unix(1700000000, 123456000)
	v4    = roce.Header{
		Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"),
		TrafficClass: 2, HopLimit: 64, ID: 0xfffe, IPFlags: roce.DontFragment, SrcPort: 0xc001,
	}
	v6 = roce.Header{
		Src: netip.MustParseAddr("2001:db8::1"), Dst: netip.MustParseAddr("2001:db8::2"),
		TrafficClass: 2, HopLimit: 64, FlowLabel: 5, SrcPort: 0xc001,
	}
)

func capture(t testing.TB, name string) []byte {
	t.Helper()
	b, err := os.ReadFile("../../../roce/testdata/" + name + ".pcap")
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func readAll(file []byte) (frames []dissect.Frame, err error) {
	r, err := NewReader(bytes.NewReader(file))
	for err == nil {
		var f dissect.Frame
		if f, err = r.Next(); err == nil {
			f.Data = slices.Clone(f.Data)
			frames = append(frames, f)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return frames, err
}

func explain(t testing.TB, file []byte, opts Options) (string, error) {
	var out strings.Builder
	totals, err := Explain(t.Context(), bytes.NewReader(file), &out, opts)
	if totals != nil && opts.Format == FormatText {
		out.WriteString(strings.Join(totals.Lines(), "\n"))
	}
	return out.String(), err
}

func packet(op roce.Opcode, psn roce.PSN, size int) *roce.Packet {
	return &roce.Packet{Opcode: op, PKey: roce.DefaultPKey, DestQP: 17, PSN: psn, Payload: bytes.Repeat([]byte{0xff}, size)}
}

func frame(h roce.Header, transport []byte) dissect.Frame {
	return dissect.Frame{Number: 1, Time: epoch, Link: dissect.LinkEthernet, Data: append(h.AppendFrame(nil, len(transport)), transport...)}
}

func sealed(h roce.Header, p *roce.Packet) dissect.Frame { return frame(h, p.Append(nil, &h)) }

func reversed(h roce.Header) roce.Header {
	h.Src, h.Dst = h.Dst, h.Src
	return h
}

func packetsOf(f dissect.Frame) (packets []dissect.Packet, kind dissect.Kind) {
	kind = dissect.Dissect(f, func(p *dissect.Packet) { packets = append(packets, *p) })
	return packets, kind
}

func words(order binary.AppendByteOrder, values ...uint32) (b []byte) {
	for _, v := range values {
		b = order.AppendUint32(b, v)
	}
	return b
}

func pcap(order binary.AppendByteOrder, nanos bool, link dissect.LinkType, frames ...dissect.Frame) []byte {
	magic, unit := uint32(0xa1b2c3d4), 1000
	if nanos {
		magic, unit = 0xa1b23c4d, 1
	}
	b := words(order, magic, 0, 0, 0, 0, uint32(link))
	for _, f := range frames {
		size := uint32(len(f.Data))
		b = append(append(b, words(order, uint32(f.Time.Unix()), uint32(f.Time.Nanosecond()/unit), size, max(size, uint32(f.Length)))...), f.Data...)
	}
	return b
}

func block(order binary.AppendByteOrder, kind uint32, parts ...[]byte) []byte {
	body := slices.Concat(parts...)
	body = append(body, make([]byte, -len(body)&3)...)
	length := uint32(len(body) + 12)
	return slices.Concat(words(order, kind, length), body, words(order, length))
}

func pcapng(order binary.AppendByteOrder, resolution byte, link dissect.LinkType, frames ...dissect.Frame) []byte {
	option := append(order.AppendUint16(order.AppendUint16(nil, optionResolution), 1), resolution)
	b := slices.Concat(
		block(order, blockSection, words(order, byteOrderMagic, 0, 0, 0)),
		block(order, 0xbad, []byte("unknown")),
		block(order, blockInterface, order.AppendUint16(nil, uint16(link)), make([]byte, 6), option))
	for _, f := range frames {
		ns, size := uint64(f.Time.UnixNano()), uint32(len(f.Data))
		b = append(b, block(order, blockPacket, words(order, 0, uint32(ns>>32), uint32(ns), size, size), f.Data)...)
	}
	return b
}
