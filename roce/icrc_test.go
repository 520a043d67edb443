package roce_test

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/roce"
)

var (
	v4 = roce.Header{
		Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"),
		HopLimit: 64, ID: 0x1234, IPFlags: roce.DontFragment, SrcPort: 0xc001,
	}
	v6 = roce.Header{
		Src: netip.MustParseAddr("2001:db8::1"), Dst: netip.MustParseAddr("2001:db8::2"),
		HopLimit: 64, SrcPort: 0xc001,
	}
)

// variantBits returns the bits of an IP packet that the ICRC leaves out.
func variantBits(packet []byte) []byte {
	mask := make([]byte, len(packet))
	udp := 20
	if packet[0]>>4 == 6 {
		udp = 40
		mask[0], mask[1], mask[2], mask[3], mask[7] = 0x0f, 0xff, 0xff, 0xff, 0xff
	} else {
		mask[1], mask[8], mask[10], mask[11] = 0xff, 0xff, 0xff, 0xff
	}
	mask[udp+6], mask[udp+7], mask[udp+8+4] = 0xff, 0xff, 0xff
	return mask
}

// plainICRC follows the definition bit by bit and shares no code with the package.
func plainICRC(packet []byte) uint32 {
	data := slices.Repeat([]byte{0xff}, 8)
	for i, m := range variantBits(packet)[:len(packet)-4] {
		data = append(data, packet[i]|m)
	}
	crc := ^uint32(0)
	for _, b := range data {
		crc ^= uint32(b)
		for range 8 {
			crc = crc>>1 ^ crc&1*0xedb88320
		}
	}
	return ^crc
}

func storedICRC(b []byte) uint32 { return binary.LittleEndian.Uint32(b[len(b)-4:]) }

func TestPlainICRCAgreesWithKernel(t *testing.T) {
	for _, frame := range append(frames(t, "rping-ipv*"), frames(t, "rc-send")...) {
		if got := plainICRC(frame[14:]); got != storedICRC(frame) {
			t.Fatalf("got %08x for %x", got, frame)
		}
	}
}

func drawHeader(t *rapid.T) roce.Header {
	size := rapid.SampledFrom([]int{4, 16}).Draw(t, "address size")
	addr := func(name string) netip.Addr {
		b := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, name)
		b[0] |= 1 // never IPv4-mapped
		a, _ := netip.AddrFromSlice(b)
		return a
	}
	h := roce.Header{
		Src: addr("src"), Dst: addr("dst"), VLAN: rapid.Uint16().Draw(t, "vlan"),
		TrafficClass: rapid.Uint8().Draw(t, "class"), HopLimit: rapid.Uint8().Draw(t, "hops"),
		SrcPort: rapid.Uint16().Draw(t, "port"), Checksum: rapid.Uint16().Draw(t, "checksum"),
	}
	if size == 4 {
		h.ID, h.IPFlags = rapid.Uint16().Draw(t, "id"), rapid.Uint8Range(0, 3).Draw(t, "flags")<<1
	} else {
		h.FlowLabel = rapid.Uint32Range(0, 1<<20-1).Draw(t, "flow")
	}
	return h
}

func TestICRCMatchesDefinition(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := drawHeader(t)
		transport := rapid.SliceOfN(rapid.Byte(), 16, 300).Draw(t, "transport")
		h.Surplus = rapid.Uint16Max(9000).Draw(t, "surplus")
		roce.Seal(&h, transport)
		packet := append(h.AppendIP(nil, len(transport)), transport...)
		if want := plainICRC(packet); storedICRC(packet) != want {
			t.Fatalf("ICRC %08x, want %08x", storedICRC(packet), want)
		}
	})
}

// Flipping a bit that a router may change keeps a packet good. Flipping any
// other, the padding's too, does not.
func TestICRCMasks(t *testing.T) {
	for _, h := range []roce.Header{v4, v6} {
		packet := encode(&h, &roce.Packet{Opcode: roce.WriteOnlyImm, Payload: []byte("hello")})[14:]
		for i, mask := range variantBits(packet) {
			for bit := byte(1); bit != 0; bit <<= 1 {
				changed := slices.Clone(packet)
				changed[i] ^= bit
				var got roce.Header
				transport, err := got.ParseIP(changed)
				if good, want := err == nil && roce.Verify(&got, transport), mask&bit != 0; good != want {
					t.Errorf("%v: with bit %#02x of byte %d flipped, good is %v", h.Dst, bit, i, good)
				}
			}
		}
	}
}

func TestVerifyShort(t *testing.T) {
	for n := range 16 {
		if roce.Verify(&v4, make([]byte, n)) {
			t.Errorf("%d bytes verify", n)
		}
	}
}
