package decode

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

func TestLinkLayers(t *testing.T) {
	for _, h := range []roce.Header{v4, v6} {
		whole := sealed(h, packet(roce.SendOnly, 1, 5)).Data
		macs, etherType, ip := whole[:12], whole[12:14], whole[14:]
		tests := []struct {
			link  dissect.LinkType
			data  []byte
			vlans []uint16
		}{
			{dissect.LinkEthernet, slices.Concat(whole, []byte{1, 2, 3, 4}), nil}, // an FCS
			{dissect.LinkEthernet, slices.Concat(macs, []byte{0x88, 0xa8, 0, 5, 0x81, 0, 0x60, 100}, etherType, ip), []uint16{5, 100}},
			{dissect.LinkCooked, slices.Concat(make([]byte, 14), []byte{0x81, 0, 0, 7}, etherType, ip), []uint16{7}},
			{dissect.LinkCooked2, slices.Concat(etherType, make([]byte, 18), ip), nil},
			{dissect.LinkNull, slices.Concat(make([]byte, 4), ip), nil},
			{dissect.LinkRaw, ip, nil},
			{dissect.LinkERF, slices.Concat(make([]byte, 8), []byte{0x82}, make([]byte, 7+8+2), whole), nil},
		}
		for _, tt := range tests {
			got, _ := packetsOf(dissect.Frame{Link: tt.link, Data: tt.data})
			if len(got) != 1 || got[0].ICRC != dissect.ICRCGood || got[0].Size != 5 || !slices.Equal(got[0].VLANs, tt.vlans) {
				t.Errorf("link type %d: got %+v", tt.link, got)
			}
		}
	}
}

func TestOtherTrafficIsNamed(t *testing.T) {
	roceV1 := append(make([]byte, 12), 0x89, 0x15, 0x60)
	tests := []struct {
		link dissect.LinkType
		data []byte
		want string
	}{
		{dissect.LinkEthernet, roceV1, "1 frame not decoded: RoCEv1"},
		{dissect.LinkInfiniBand, nil, "native InfiniBand"},
		{dissect.LinkERF, append(make([]byte, 8), 21, 0, 0, 0, 0, 0, 0, 0), "native InfiniBand"},
		{dissect.LinkEthernet, sealed(v4, packet(roce.Ack, 1, 0)).Data[:38], "larger snap length"},
		{105, nil, "link type 105"},
	}
	for _, tt := range tests {
		if out, err := explain(t, pcap(le, false, tt.link, dissect.Frame{Time: epoch, Data: tt.data}), Options{}); err != nil || !strings.Contains(out, tt.want) {
			t.Errorf("got %q, %v, want %q", out, err, tt.want)
		}
	}
}

func TestSnapLength(t *testing.T) {
	whole := sealed(v4, packet(roce.WriteOnly, 9, 101))
	for n := 42; n < len(whole.Data); n++ {
		got, _ := packetsOf(dissect.Frame{Link: dissect.LinkEthernet, Data: whole.Data[:n], Length: len(whole.Data)})
		p := got[0]
		if p.ICRC != dissect.ICRCUnchecked || p.Malformed != "" || p.HasBTH != (n >= 54) || p.HasHeaders != (n >= 70) ||
			p.HasBTH && (p.PSN != 9 || p.Size != 101) {
			t.Fatalf("cut to %d: %+v", n, p)
		}
	}
}

func TestVendorOptions(t *testing.T) {
	p := packet(roce.SendOnly.In(roce.ServiceUD), 1, 0)
	p.DestQP, p.QKey = roce.GSIQPN, roce.GSIQKey
	p.Payload = mad.MAD{Modifier: 0x30000001, Message: &mad.REP{VendorID: 0x15b3}}.Append(nil)
	file := pcap(binary.LittleEndian, false, dissect.LinkEthernet, sealed(v4, p))
	for opts, want := range map[Options]string{
		{}:                   " ECE vendor=0x0015b3 options=0x30000001\n",
		{Format: FormatJSON}: `"cm":"REP","ece_vendor":5555,"ece_options":805306369,`,
	} {
		if got, err := explain(t, file, opts); err != nil || !strings.Contains(got, want) {
			t.Errorf("got %s, %v, want %s", got, err, want)
		}
	}
}

func TestFlush(t *testing.T) {
	for feth, want := range map[uint32]string{
		0x01: "placement=global level=range", 0x12: "placement=persistent level=region",
		0x03: "placement=global,persistent level=range", 0x24: "placement=0x4 level=0x2",
	} {
		p := packet(roce.Flush, 1, 0)
		p.FlushType, p.Addr, p.RKey, p.Length = feth, 0x1000, 0x77, 64
		got, _ := packetsOf(sealed(v4, p))
		if want = "RC_FLUSH qp=0x11 psn=0x1 addr=0x1000 rkey=0x77 length=64 " + want; got[0].String() != want {
			t.Errorf("got %q, want %q", &got[0], want)
		}
	}
}

func TestMalformed(t *testing.T) {
	short, fragment := sealed(v4, packet(roce.SendOnly, 1, 8)), v4
	short.Data = short.Data[:len(short.Data)-2]
	fragment.IPFlags = 1
	damaged := sealed(v4, packet(roce.SendOnly, 1, 8))
	damaged.Data[14+10] ^= 1
	version, notMAD := packet(roce.SendOnly, 1, 0), packet(roce.SendOnly.In(roce.ServiceUD), 1, 8)
	version.Version, notMAD.DestQP = 1, roce.GSIQPN
	for want, f := range map[string]dissect.Frame{
		"lacks 2 of the bytes": short,
		"IPv4 header checksum": damaged,
		"fragment":             sealed(fragment, packet(roce.SendOnly, 1, 8)),
		"shorter than":         frame(v4, []byte{1, 2, 3}),
		"unknown opcode":       sealed(v4, packet(0x1f, 1, 0)),
		"transport version":    sealed(v4, version),
		"not padded":           frame(v4, make([]byte, 17)),
		"larger than any":      sealed(v4, packet(roce.SendOnly, 1, 5000)),
		"carries no payload":   sealed(v4, packet(roce.Ack, 1, 4)),
		"256 bytes":            sealed(v4, notMAD),
	} {
		if got, _ := packetsOf(f); len(got) != 1 || !strings.Contains(got[0].String(), want) {
			t.Errorf("got %v, want %q", got, want)
		}
	}
}

func TestICRCMistakes(t *testing.T) {
	// wrong computes an IPv4 ICRC from the definition, with only some offsets masked.
	wrong := func(ip []byte, masked ...int) uint32 {
		b := slices.Clone(ip)
		for _, i := range masked {
			b[i] = 0xff
		}
		return crc32.ChecksumIEEE(append(slices.Repeat([]byte{0xff}, 8), b...))
	}
	f := sealed(v4, packet(roce.SendOnly, 1, 5))
	ip, icrc := f.Data[14:len(f.Data)-4], f.Data[len(f.Data)-4:]
	all, good := []int{1, 8, 10, 11, 26, 27, 32}, le.Uint32(icrc)
	zeroID := slices.Concat(ip[:4], []byte{0, 0}, ip[6:])
	for want, crc := range map[string]uint32{
		"its bytes are in the wrong order":   bits.ReverseBytes32(good),
		"the padding was left out":           wrong(ip[:len(ip)-3], all...),
		"no mask was put on the TTL]":        wrong(ip, 1, 10, 11, 26, 27, 32),
		"on the TOS byte or the BTH's":       wrong(ip, 8, 10, 11, 26, 27),
		"the IP checksum, and its bytes are": bits.ReverseBytes32(wrong(ip, 1, 8, 26, 27, 32)),
		"IP ID of 0":                         wrong(zeroID, all...),
		"not inverted":                       ^good,
		"left as zero":                       0,
		"no usual mistake":                   good + 1,
	} {
		le.PutUint32(icrc, crc)
		if got, _ := packetsOf(f); got[0].ICRC != dissect.ICRCBad || !strings.Contains(got[0].String(), want) {
			t.Errorf("got %v, want %q", &got[0], want)
		}
	}

	f = sealed(v4, packet(roce.Flush, 1, 0))
	roce.SealRxeFlush(&v4, f.Data[42:])
	if got, _ := packetsOf(f); !strings.Contains(got[0].Mistake, "Linux's rxe") {
		t.Errorf("got %v", &got[0])
	}

	f = sealed(v6, packet(roce.SendOnly, 1, 4))
	ip = slices.Clone(f.Data[14 : len(f.Data)-4])
	ip[0], ip[1] = 0x6f, ip[1]|0xf0
	le.PutUint32(f.Data[len(f.Data)-4:], wrong(ip, 7, 46, 47, 52))
	if got, _ := packetsOf(f); got[0].Mistake != "no mask was put on the flow label" {
		t.Errorf("got %v", &got[0])
	}
}

func superFrame(h roce.Header, idStep int, packets ...*roce.Packet) dissect.Frame {
	var transport []byte
	own := h
	for _, p := range packets {
		transport = p.Append(transport, &own)
		own.ID += uint16(idStep)
	}
	return frame(h, transport)
}

func TestSuperFrames(t *testing.T) {
	write := []*roce.Packet{packet(roce.WriteMiddle, 7, 1024), packet(roce.WriteMiddle, 8, 1024), packet(roce.WriteLast, 9, 3)}
	acks := []*roce.Packet{packet(roce.Ack, 7, 0), packet(roce.Ack, 70, 0), packet(roce.Ack, 700, 0)}
	corrupt, cut := superFrame(v4, 1, write...), superFrame(v4, 1, write...)
	corrupt.Data[100] ^= 1
	cut.Data, cut.Length = cut.Data[:1200], len(cut.Data)
	tests := []struct {
		name    string
		f       dissect.Frame
		packets []*roce.Packet
		want    []dissect.Verdict
	}{
		{"IDs that wrap", superFrame(v4, 1, write...), write, []dissect.Verdict{dissect.ICRCGood, dissect.ICRCGood, dissect.ICRCGood}},
		{"one ID", superFrame(v4, 0, write...), write, []dissect.Verdict{dissect.ICRCGood, dissect.ICRCGood, dissect.ICRCGood}},
		{"ACKs over IPv6", superFrame(v6, 0, acks...), acks, []dissect.Verdict{dissect.ICRCGood, dissect.ICRCGood, dissect.ICRCGood}},
		{"first one corrupt", corrupt, write, []dissect.Verdict{dissect.ICRCBad, dissect.ICRCGood, dissect.ICRCGood}},
		{"cut", cut, write, []dissect.Verdict{dissect.ICRCGood, dissect.ICRCUnchecked}},
	}
	for _, tt := range tests {
		got, _ := packetsOf(tt.f)
		if len(got) != len(tt.want) {
			t.Fatalf("%s: %d packets", tt.name, len(got))
		}
		for i, p := range got {
			if p.ICRC != tt.want[i] || p.Segment != i+1 || p.PSN != tt.packets[i].PSN || p.Size != len(tt.packets[i].Payload) {
				t.Errorf("%s: packet %d is %v, ICRC %s", tt.name, p.Segment, &p, p.ICRC)
			}
		}
	}
}

// Where addresses are rewritten, every packet of a capture is tried for every mistake.
func BenchmarkDissect(b *testing.B) {
	good, bad := sealed(v4, packet(roce.SendOnly, 1, 4096)), sealed(v4, packet(roce.SendOnly, 1, 4096))
	bad.Data[len(bad.Data)-1]++
	for name, f := range map[string]dissect.Frame{"good ICRC": good, "bad ICRC": bad} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				dissect.Dissect(f, func(*dissect.Packet) {})
			}
		})
	}
}
