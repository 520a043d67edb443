package roce_test

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/roce"
)

func TestHeaderRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := drawHeader(t)
		transport := rapid.SliceOfN(rapid.Byte(), 0, 64).Draw(t, "transport")
		trailer := rapid.SliceOfN(rapid.Byte(), 0, 8).Draw(t, "Ethernet padding")
		h.Surplus = rapid.Uint16Max(uint16(len(trailer))).Draw(t, "surplus")
		var got roce.Header
		b, err := got.ParseFrame(slices.Concat(h.AppendFrame(nil, len(transport)), transport, trailer))
		if err != nil || got != h || !bytes.Equal(b, transport) {
			t.Fatalf("got %+v, %x, %v", got, b, err)
		}
		ip := h.AppendIP([]byte{0xaa}, len(transport))[1:]
		if len(ip) != h.IPLen() {
			t.Fatalf("IPLen is %d of %d", h.IPLen(), len(ip))
		}
		sum := 0
		for i := 0; i < 20; i += 2 {
			sum += int(ip[i])<<8 | int(ip[i+1])
		}
		if h.Dst.Is4() && sum%0xffff != 0 {
			t.Fatalf("bad IPv4 checksum in %x", ip)
		}
	})
}

func TestParseFrameErrors(t *testing.T) {
	set := func(i int, v byte) func([]byte) []byte {
		return func(b []byte) []byte { b[i] = v; return b }
	}
	tests := []struct {
		name   string
		h      roce.Header
		change func([]byte) []byte
		want   error
	}{
		{"ARP", v4, set(13, 0x06), roce.ErrNotRoCE},
		{"TCP", v4, set(14+9, 6), roce.ErrNotRoCE},
		{"IPv6 extension header", v6, set(14+6, 44), roce.ErrNotRoCE},
		{"wrong version", v4, set(14, 0x65), roce.ErrNotRoCE},
		{"short IHL", v4, set(14, 0x44), roce.ErrNotRoCE},
		{"other port", v4, set(14+20+3, 0), roce.ErrNotRoCE},
		{"first fragment", v4, set(14+6, 0x20), roce.ErrFragment},
		{"later fragment", v4, set(14+7, 1), roce.ErrNotRoCE},
		{"UDP length", v4, set(14+20+5, 200), roce.ErrLength},
		{"UDP length below its header", v4, set(14+20+5, 7), roce.ErrLength},
		{"IP length", v4, set(14+3, 0), roce.ErrLength},
		{"IPv6 length", v6, set(14+5, 9), roce.ErrLength},
		{"options", v4, func(b []byte) []byte {
			b[14], b[17] = 0x46, b[17]+4
			return slices.Insert(b, 34, 1, 1, 1, 1)
		}, roce.ErrIPOptions},
	}
	for _, tt := range tests {
		frame := tt.change(encode(&tt.h, &roce.Packet{Opcode: roce.SendOnly}))
		if _, err := new(roce.Header).ParseFrame(frame); !errors.Is(err, tt.want) {
			t.Errorf("%s: got %v, want %v", tt.name, err, tt.want)
		}
	}
}

func TestParseFrameTruncated(t *testing.T) {
	for _, h := range []roce.Header{v4, v6} {
		h.VLAN = 7
		frame := encode(&h, &roce.Packet{Opcode: roce.SendOnly, Payload: []byte("data")})
		for n := range frame {
			got, err := new(roce.Header).ParseFrame(frame[:n])
			if want := frame[min(n, 18+h.IPLen()):n]; !errors.Is(err, roce.ErrTruncated) || !bytes.Equal(got, want) {
				t.Errorf("%v cut to %d: got %x, %v", h.Dst, n, got, err)
			}
		}
	}
}

func TestStackedVLANs(t *testing.T) {
	h := v4
	h.VLAN = 100
	frame := slices.Insert(encode(&h, &roce.Packet{}), 12, 0x88, 0xa8, 0, 5)
	if got, _, _ := parse(t, frame); got != h {
		t.Errorf("got %+v, want %+v", got, h)
	}
}

func TestGRH(t *testing.T) {
	for _, frame := range frames(t, "ud-*") {
		h, _, transport := parse(t, frame)
		ip := frame[14 : 14+h.IPLen()-8]
		grh := h.AppendGRH(nil, len(transport))
		if want := append(make([]byte, roce.GRHLen-len(ip)), ip...); !bytes.Equal(grh, want) {
			t.Errorf("GRH is %x, want %x", grh, want)
		}
		var got roce.Header
		h.SrcMAC, h.DstMAC, h.SrcPort = roce.MAC{}, roce.MAC{}, 0
		if err := got.ParseGRH(grh); err != nil || got != h {
			t.Errorf("got %+v, %v, want %+v", got, err, h)
		}
	}
	for size, want := range map[int]error{39: roce.ErrTruncated, 40: roce.ErrNotRoCE} {
		if err := new(roce.Header).ParseGRH(make([]byte, size)); !errors.Is(err, want) {
			t.Errorf("%d zeros: got %v, want %v", size, err, want)
		}
	}
}

func TestMulticastMAC(t *testing.T) {
	for group, want := range map[string]string{
		"239.129.2.3":       "01:00:5e:01:02:03",
		"::ffff:239.1.2.3":  "01:00:5e:01:02:03",
		"ff0e::1:89ab:cdef": "33:33:89:ab:cd:ef",
	} {
		if got := roce.MulticastMAC(netip.MustParseAddr(group)).String(); got != want {
			t.Errorf("%s: got %s, want %s", group, got, want)
		}
	}
}

func FuzzParseFrame(f *testing.F) {
	for _, frame := range append(frames(f, "rping-vlan"), frames(f, "ud-*")...) {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var h, again roce.Header
		_ = h.ParseGRH(frame)
		_, _ = h.ParseIP(frame)
		transport, err := h.ParseFrame(frame)
		if err != nil {
			return
		}
		got, err := again.ParseFrame(slices.Concat(h.AppendFrame(nil, len(transport)), transport, make([]byte, h.Surplus)))
		if err != nil || again != h || !bytes.Equal(got, transport) {
			t.Fatalf("%+v came back as %+v, %v", h, again, err)
		}
		packet := append(h.AppendIP(nil, len(transport)), transport...)
		if len(transport) >= 16 && roce.ICRC(&h, transport) != plainICRC(packet) {
			t.Fatal("the ICRC differs from its definition")
		}
	})
}

func TestMACAsText(t *testing.T) {
	want := roce.MAC{2, 0, 0, 0xab, 0, 1}
	text, _ := want.MarshalText()
	var got roce.MAC
	if err := got.UnmarshalText(text); err != nil || got != want || string(text) != "02:00:00:ab:00:01" {
		t.Errorf("%s was read back as %v: %v", text, got, err)
	}
	for _, bad := range []string{"", "02:00", "02:00:00:00:00:00:00:01"} {
		if err := got.UnmarshalText([]byte(bad)); err == nil || got != want {
			t.Errorf("%q gave %v: %v", bad, got, err)
		}
	}
}
