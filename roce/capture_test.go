package roce_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
)

// frames returns the RoCEv2 frames of the captures that match a pattern.
func frames(t testing.TB, pattern string) [][]byte {
	t.Helper()
	names, err := filepath.Glob(filepath.Join("testdata", pattern+".pcap"))
	if err != nil || len(names) == 0 {
		t.Fatalf("no capture matches %s: %v", pattern, err)
	}
	var all [][]byte
	for _, name := range names {
		file, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		r, err := pcapgo.NewReader(bytes.NewReader(file))
		for err == nil {
			var frame []byte
			if frame, _, err = r.ReadPacketData(); err == nil {
				if _, err := new(roce.Header).ParseFrame(frame); !errors.Is(err, roce.ErrNotRoCE) {
					all = append(all, frame)
				}
			}
		}
		if !errors.Is(err, io.EOF) {
			t.Fatalf("%s: %v", name, err)
		}
	}
	return all
}

func parse(t testing.TB, frame []byte) (h roce.Header, p roce.Packet, transport []byte) {
	t.Helper()
	transport, err := h.ParseFrame(frame)
	if err == nil {
		err = p.Parse(transport)
	}
	if err != nil {
		t.Fatalf("%v: %x", err, frame)
	}
	return h, p, transport
}

func encode(h *roce.Header, p *roce.Packet) []byte {
	transport := p.Append(nil, h)
	return append(h.AppendFrame(nil, len(transport)), transport...)
}

func TestCapturesRoundTrip(t *testing.T) {
	all := frames(t, "*")
	if len(all) != 1315 {
		t.Errorf("found %d RoCEv2 frames, want 1315", len(all))
	}
	for _, frame := range all {
		h, p, transport := parse(t, frame)
		if !roce.Verify(&h, transport) {
			t.Errorf("bad ICRC: %x", frame)
		}
		if got := encode(&h, &p); !bytes.Equal(got, frame) {
			t.Errorf("%v encodes to\n%x, want\n%x", p.Opcode, got, frame)
		}
	}
}

// A round trip would not notice two fields that changed places, so these are
// checked against what the programs that made the captures asked for.
func TestCapturedFields(t *testing.T) {
	tests := []struct {
		capture string
		op      roce.Opcode
		ok      func(h roce.Header, p roce.Packet) bool
	}{
		{"rc-send", roce.SendOnly, func(h roce.Header, p roce.Packet) bool {
			return p.PSN == 0x1000 && p.AckReq && p.PKey == roce.DefaultPKey && len(p.Payload) == 0 &&
				h.Src.String() == "192.0.2.1" && h.Dst.String() == "192.0.2.2" && h.HopLimit == 64 &&
				h.SrcMAC.String() == "02:00:00:00:00:01" && h.IPFlags == roce.DontFragment
		}},
		{"rc-send", roce.SendOnly, func(_ roce.Header, p roce.Packet) bool { return p.Solicited && len(p.Payload) == 16 }},
		{"rc-send", roce.SendOnlyImm, func(_ roce.Header, p roce.Packet) bool {
			return p.Imm == 0xdeadbeef && bytes.Equal(p.Payload, []byte{0, 1, 2, 3, 4})
		}},
		{"rc-send", roce.Ack, func(_ roce.Header, p roce.Packet) bool { return p.Syndrome == roce.SyndromeAck && p.MSN == 1 }},
		{"rc-write", roce.WriteFirst, func(_ roce.Header, p roce.Packet) bool { return p.Addr == 0x10040000 && p.Length == 3002 }},
		{"rc-write", roce.WriteOnlyImm, func(_ roce.Header, p roce.Packet) bool { return p.Length == 7 && p.Imm == 0xdeadbeef }},
		{"rc-read", roce.ReadRequest, func(_ roce.Header, p roce.Packet) bool { return p.Addr == 0x10000000 && p.Length == 4099 }},
		{"rc-atomic", roce.CompareSwap, func(_ roce.Header, p roce.Packet) bool {
			return p.Addr == 0x10080000 && p.Compare == 0x0102030405060709 && p.SwapAdd == 0x1122334455667788
		}},
		{"rc-atomic", roce.AtomicAck, func(_ roce.Header, p roce.Packet) bool { return p.Original == 0x0102030405060708 }},
		{"rc-rnr-nak", roce.Ack, func(_ roce.Header, p roce.Packet) bool { return p.Syndrome == roce.RNRNak(28) }},
		{"rc-nak-remote-access", roce.Ack, func(_ roce.Header, p roce.Packet) bool { return p.Syndrome == roce.NakRemoteAccess }},
		{"rc-tos-flowlabel", roce.SendOnly, func(h roce.Header, _ roce.Packet) bool { return h.TrafficClass == 0x68 }},
		{"ud-send-ipv6", roce.SendOnly.In(roce.ServiceUD), func(h roce.Header, p roce.Packet) bool {
			return h.TrafficClass == 0x68 && h.Dst.String() == "2001:db8::2" && p.QKey == 0x11111111
		}},
		{"ud-multicast", roce.SendOnlyImm.In(roce.ServiceUD), func(h roce.Header, p roce.Packet) bool {
			return p.DestQP == roce.MulticastQPN && h.DstMAC == roce.MulticastMAC(h.Dst)
		}},
		{"rping-vlan", roce.SendOnly.In(roce.ServiceUD), func(h roce.Header, p roce.Packet) bool {
			return h.VLAN == 100 && p.SrcQP == roce.GSIQPN && p.QKey == roce.GSIQKey && h.SrcPort == 55410
		}},
	}
	for i, tt := range tests {
		found := false
		for _, frame := range frames(t, tt.capture) {
			h, p, _ := parse(t, frame)
			found = found || p.Opcode == tt.op && tt.ok(h, p)
		}
		if !found {
			t.Errorf("row %d: no %v in %s has the expected fields", i, tt.op, tt.capture)
		}
	}
}

func TestNoAllocations(t *testing.T) {
	all := append(frames(t, "rc-*"), frames(t, "rping-*")...)
	buf := make([]byte, 0, 8192)
	allocs := testing.AllocsPerRun(3, func() {
		for _, frame := range all {
			var h roce.Header
			var p roce.Packet
			_, _ = h.ParseFrame(frame[:len(frame)-1])
			transport, _ := h.ParseFrame(frame)
			if p.Parse(transport) != nil || !roce.Verify(&h, transport) {
				t.Fatal("a captured packet is bad")
			}
			h.AppendGRH(p.Append(h.AppendFrame(buf, len(transport)), &h), len(transport))
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations for %d packets, want none", allocs, len(all))
	}
}

func BenchmarkParseAndVerify(b *testing.B) {
	frame := encode(&v4, &roce.Packet{Opcode: roce.WriteMiddle, Payload: make([]byte, 1024)})
	b.SetBytes(1024)
	b.ReportAllocs()
	var h roce.Header
	var p roce.Packet
	for b.Loop() {
		transport, err := h.ParseFrame(frame)
		if err != nil || p.Parse(transport) != nil || !roce.Verify(&h, transport) {
			b.Fatal("bad packet")
		}
	}
}
