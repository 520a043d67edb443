package diagnose_test

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/diagnose/diagnosetest"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

var (
	v4 = roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), HopLimit: 64, IPFlags: roce.DontFragment, SrcPort: 49152}
	v6 = roce.Header{Src: netip.MustParseAddr("2001:db8::1"), Dst: netip.MustParseAddr("2001:db8::2"), HopLimit: 64, SrcPort: 49152}
)

func dissected(frame []byte, length int) (packets []dissect.Packet) {
	dissect.Dissect(dissect.Frame{Link: dissect.LinkEthernet, Data: frame, Length: length}, func(p *dissect.Packet) { packets = append(packets, *p) })
	return packets
}

func TestADeviceAndDecodeAgree(t *testing.T) {
	for _, m := range diagnosetest.Headers(v4, v6) {
		r := diagnose.Refusal{Frame: m.Frame}
		if !r.Check() || r.Reason != m.Reason || !strings.Contains(r.Explain(), m.Words) || r.DestQP() != 17 || !r.Header.Src.IsValid() {
			t.Errorf("%s: %v from %v for QP %d, %q; want %v, %q", m.Name, r.Reason, r.Header.Src, r.DestQP(), r.Explain(), m.Reason, m.Words)
		}
		if got := dissected(m.Frame, 0); len(got) != 1 || got[0].Reason != m.Reason || got[0].Malformed != r.Explain() || got[0].DestQP != 17 {
			t.Errorf("%s: decode says %+v", m.Name, got)
		}
	}
}

func TestTheEtherTypeMustBeThatOfTheIPVersion(t *testing.T) {
	for words, frame := range map[string][]byte{
		"the EtherType is 0x86dd, and should be 0x0800": slices.Replace(diagnosetest.Write(v4), 12, 14, 0x86, 0xdd),
		"the EtherType is 0x0800, and should be 0x86dd": slices.Replace(diagnosetest.Write(v6), 12, 14, 0x08, 0x00),
	} {
		if r := (diagnose.Refusal{Frame: frame}); !r.Check() || r.Reason != drop.WrongEtherType || r.Explain() != words {
			t.Errorf("%v, %q; want %q", r.Reason, r.Explain(), words)
		}
	}
}

func TestDecodeNamesTheBroadcastMAC(t *testing.T) {
	h := v4
	h.DstMAC = diagnose.Broadcast
	if got := dissected(diagnosetest.Write(h), 0); got[0].Reason != drop.BroadcastMAC || !strings.Contains(got[0].Malformed, "should be that of 192.0.2.2") {
		t.Errorf("decode says %v", &got[0])
	}
}

func TestRightFramesPass(t *testing.T) {
	surplus := v4
	surplus.Surplus = 4
	for name, frame := range map[string][]byte{
		"IPv4": diagnosetest.Write(v4), "IPv6": diagnosetest.Write(v6),
		"with an FCS":                   append(diagnosetest.Write(v4), 1, 2, 3, 4),
		"a surplus that the ICRC knows": append(diagnosetest.Write(surplus), 1, 2, 3, 4),
	} {
		if r := (diagnose.Refusal{Frame: frame}); !r.Check() || r.Reason != drop.None {
			t.Errorf("%s: %v", name, r.Reason)
		}
		for n := 62; n <= len(frame); n++ {
			if got := dissected(frame[:n], len(frame)); len(got) != 1 || got[0].Reason != drop.None {
				t.Errorf("%s, cut to %d: %+v", name, n, got)
			}
		}
	}
}

// 46866 is a port that the kernel hands out to any program.
func TestOtherTrafficOnTheSwappedPortIsNoMistake(t *testing.T) {
	random, frame := rand.NewChaCha8([32]byte{}), diagnosetest.Headers(v4, v6)[0].Frame
	for range 100_000 {
		random.Read(frame[42:])
		if r := (diagnose.Refusal{Frame: frame}); r.Check() {
			t.Fatalf("% x passes for RoCE", frame[42:])
		}
	}
}

func TestTransportMistakes(t *testing.T) {
	for words, c := range map[string]struct {
		reason drop.Reason
		spoil  func(transport []byte) []byte
	}{
		"unknown opcode 0x1f":                  {drop.BadOpcode, func(b []byte) []byte { b[0] = 0x1f; return b }},
		"version is 1, and should be 0":        {drop.BadVersion, func(b []byte) []byte { b[1] = 1; return b }},
		"28 bytes is shorter than the 32 that": {drop.Truncated, func(b []byte) []byte { return b[:28] }},
		"P_Key is 0x0000, and should be":       {drop.BadPKey, func(b []byte) []byte { b[2], b[3] = 0, 0; roce.Seal(&v4, b); return b }},
		"its bytes are in the wrong order":     {drop.BadICRC, func(b []byte) []byte { slices.Reverse(b[36:]); return b }},
		"it is missing":                        {drop.BadICRC, func(b []byte) []byte { return b[:36] }},
	} {
		transport := c.spoil(diagnosetest.Write(v4)[42:])
		if got := diagnose.Transport(c.reason, &v4, transport); !strings.Contains(got, words) {
			t.Errorf("a device says %q, want %q", got, words)
		}
		if got := dissected(append(v4.AppendFrame(nil, len(transport)), transport...), 0); got[0].Reason != c.reason || !strings.Contains(got[0].String(), words) {
			t.Errorf("decode says %v, %q, want %v, %q", got[0].Reason, &got[0], c.reason, words)
		}
	}
}

func FuzzExplain(f *testing.F) {
	for _, m := range diagnosetest.Headers(v4, v6) {
		f.Add(m.Frame)
	}
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, frame []byte) {
		if r := (diagnose.Refusal{Frame: frame}); r.Check() && r.Reason != drop.None && r.Explain() == "" {
			t.Errorf("%v has no words", r.Reason)
		}
		dissected(frame, len(frame)+len(frame)%3)
	})
}
