package decode

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func ether(etherType uint16, parts ...[]byte) []byte {
	return slices.Concat(be.AppendUint16([]byte{1, 0x80, 0xc2, 0, 0, 1, 2, 0, 0, 0, 0, 9}, etherType), slices.Concat(parts...))
}

func inIPv4(protocol byte, parts ...[]byte) []byte {
	payload := slices.Concat(parts...)
	return ether(dissect.EtherIPv4, words(be, 0x45<<24|uint32(20+len(payload)), 0, 64<<24|uint32(protocol)<<16, 10<<24|1, 10<<24|2), payload)
}

func inIPv6(protocol byte, parts ...[]byte) []byte {
	payload, addr := slices.Concat(parts...), netip.MustParseAddr("fd00::1").AsSlice()
	return ether(dissect.EtherIPv6, words(be, 6<<28, uint32(len(payload))<<16|uint32(protocol)<<8|64), addr, addr, payload)
}

func inUDP(port uint32, parts ...[]byte) []byte {
	payload := slices.Concat(parts...)
	return inIPv4(17, words(be, 50000<<16|port, uint32(8+len(payload))<<16), payload)
}

func inERSPAN(seq uint32, frame []byte) []byte {
	return inIPv4(47, words(be, 0x100088be, seq, 1<<28|7, 0), frame)
}

// tunnels wrap an Ethernet frame. The interop tests have the kernel's own.
var tunnels = []struct {
	via  string
	wrap func(frame []byte) []byte
}{
	{"ERSPAN-I", func(f []byte) []byte { return inIPv4(47, words(be, 0x88be), f) }},
	{"ERSPAN-II:7", func(f []byte) []byte { return inERSPAN(1, f) }},
	{"ERSPAN-II", func(f []byte) []byte { return inIPv4(47, words(be, 0x100088be, 1, 3<<28|7, 0), f) }}, // an unknown version
	{"ERSPAN-III:8", func(f []byte) []byte { return inIPv4(47, words(be, 0x100022eb, 1, 2<<28|8, 0, 0), f) }},
	{"ERSPAN-III:8", func(f []byte) []byte { return inIPv4(47, words(be, 0x22eb, 2<<28|8, 0, 1, 3<<26, 0), f) }}, // a platform's header
	{"ERSPAN-III:8", func(f []byte) []byte { return inIPv4(47, words(be, 0x22eb, 2<<28|8, 0, 2<<10), f[14:]) }},
	{"GRE:5", func(f []byte) []byte { return inIPv4(47, words(be, 0xb0006558, 0, 5, 1), f) }},
	{"GRE", func(f []byte) []byte { return inIPv4(47, []byte{0, 0}, f[12:]) }},
	{"GRE", func(f []byte) []byte { return inIPv6(60, words(be, 47<<24, 0), words(be, 0x6558), f) }},
	{"GRE", func(f []byte) []byte { return inIPv4(47, words(be, 0x8949), make([]byte, 22), f) }}, // a vendor's
	{"VXLAN:42", func(f []byte) []byte { return inUDP(4789, words(be, 8<<24, 42<<8), f) }},
	{"VXLAN:42", func(f []byte) []byte { return inERSPAN(1, inUDP(8472, words(be, 8<<24, 42<<8), f)) }},
	{"Geneve:44", func(f []byte) []byte { return inUDP(6081, words(be, 17<<24|0x6558, 44<<8, 16), make([]byte, 64), f) }},
	{"UDP:9999", func(f []byte) []byte { return inUDP(9999, words(be, 8<<24, 42<<8), f) }},
	{"IP-in-IP", func(f []byte) []byte { return inIPv6(4, f[14:]) }},
	{"EtherType-0x8847", func(f []byte) []byte { return ether(0x8847, words(be, 16<<12|0x140), f[14:]) }},
}

func textOf(t testing.TB, frames ...[]byte) string {
	t.Helper()
	var all []dissect.Frame
	for _, b := range frames {
		all = append(all, dissect.Frame{Time: epoch, Data: b})
	}
	out, err := explain(t, fileOf(all...), Options{})
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func wantText(t testing.TB, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if not, ok := strings.CutPrefix(part, "!"); strings.Contains(got, not) == ok {
			t.Errorf("want %q in\n%s", part, got)
		}
	}
}

func TestTunnels(t *testing.T) {
	for _, h := range []roce.Header{v4, v6} {
		inner := sealed(h, packet(roce.SendOnly, 9, 40)).Data
		for _, tt := range tunnels {
			whole := tt.wrap(inner)
			line := h.Dst.String() + " via=" + tt.via + " icrc="
			wantText(t, textOf(t, append(whole, "FCS."...)), line+"ok RC_SEND_ONLY qp=0x11 psn=0x9 bytes=40\n")
			// The mirror has cut it short, and its FCS is not the packet's end.
			if !strings.HasPrefix(tt.via, "EtherType") {
				wantText(t, textOf(t, append(tt.wrap(inner[:len(inner)-4]), "FCS."...)), "psn=0x9 bytes=40\n", "!malformed")
			}
			for n := range whole {
				s := newStream(nil, newTotals())
				s.addFrame(dissect.Frame{Link: dissect.LinkEthernet, Data: whole[:n:n], Length: len(whole)})
				if it := s.pop(true); it != nil && (it.Malformed != "" || it.ICRC != dissect.ICRCUnchecked) || it == nil && n >= len(whole)-44 {
					t.Fatalf("%s cut to %d: %v", tt.via, n, it)
				}
			}
		}
	}
}

func TestFragmentsOfATunnel(t *testing.T) {
	whole := inERSPAN(1, sealed(v4, packet(roce.SendOnly, 9, 1024)).Data)[34:]
	first, second := inIPv4(47, whole[:600]), inIPv4(47, whole[600:])
	first[20], second[21] = 0x20, 600/8
	wantText(t, textOf(t, first, second), "icrc=unchecked RC_SEND_ONLY qp=0x11 psn=0x9 bytes=1024\n", "1 frame of later fragments of GRE")
}

func TestFramesThatATunnelHasLost(t *testing.T) {
	var frames [][]byte
	for _, seq := range []uint32{1<<32 - 1, 0, 2, 1, 3, 6} {
		frames = append(frames, inERSPAN(seq, ether(0x806)))
	}
	wantText(t, textOf(t, frames...), "the capture lacks 2 frames", "6 frames of ARP in ERSPAN-II")
}

func TestWhatIsFoundInsteadOfRoCE(t *testing.T) {
	send := sealed(v4, packet(roce.SendOnly, 9, 40)).Data
	tcp := func(port uint32, data string) []byte {
		return inIPv4(6, words(be, 50000<<16|port, 0, 0, 5<<28, 0), []byte(data))
	}
	for want, frame := range map[string][]byte{
		"2 frames of TCP port 4420\n":                 tcp(4420, ""),
		"TCP port 18515: perftest":                    tcp(18515, ""),
		"TCP port 7174: it starts iWARP":              tcp(7174, "MPA ID Req Frame"),
		"UDP port 53\n":                               inUDP(53, make([]byte, 40)),
		"UDP port 6343: sFlow":                        inUDP(6343, send),
		"ICMPv4: these answer RoCEv2":                 inIPv4(1, words(be, 3<<24|3<<16, 0), send[14:]),
		"it is encrypted":                             inIPv6(50, make([]byte, 40)),
		"IP protocol 253":                             inIPv4(253),
		"2 frames of LLDP\nan adapter's RoCE traffic": ether(0x88cc),
		"EtherType 0x1234":                            ether(0x1234),
		"2 frames not decoded: RoCEv1":                inERSPAN(1, ether(0x8915)),
	} {
		wantText(t, textOf(t, frame, frame), "2 frames, 0 RoCEv2 packets\n", want)
	}
	wantText(t, textOf(t, inUDP(4792, send[42:])), "RC_SEND_ONLY qp=0x11 psn=0x9 bytes=40", "port is 4792 (0x12b8), and should be 4791 (0x12b7)]")
	out, _ := explain(t, fileOf(dissect.Frame{Time: epoch, Data: inERSPAN(1, inUDP(4792, send[42:]))}), Options{Format: FormatJSON})
	wantText(t, out, `"tunnel":"ERSPAN-II","tunnel_id":7,`, `"reason":"wrong_port"`)
	wantText(t, textOf(t, send, tcp(22, "")), "!TCP", "!bypasses")
	var many [][]byte
	for port := range uint32(20) {
		many = append(many, tcp(1+port, ""))
	}
	wantText(t, textOf(t, many...), "TCP port 8\n12 frames of other kinds")
}
