package roce_test

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/roce"
)

func TestPSN(t *testing.T) {
	tests := []struct {
		p, q       roce.PSN
		sub, since int
	}{
		{5, 5, 0, 0},
		{0, roce.MaxPSN, 1, 1},
		{roce.MaxPSN, 0, -1, 1<<24 - 1},
		{1<<23 - 1, 0, 1<<23 - 1, 1<<23 - 1},
		{1 << 23, 0, -1 << 23, 1 << 23},
	}
	for _, tt := range tests {
		if sub, since := tt.p.Sub(tt.q), tt.p.Since(tt.q); sub != tt.sub || since != tt.since {
			t.Errorf("%+v: got %d and %d", tt, sub, since)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		p := roce.PSN(rapid.Uint32Max(uint32(roce.MaxPSN)).Draw(t, "psn"))
		n := rapid.IntRange(-1<<23, 1<<23-1).Draw(t, "n")
		if q := p.Add(n); q > roce.MaxPSN || q.Sub(p) != n || p.Add(q.Since(p)) != q {
			t.Fatalf("the sum is %#x", q)
		}
	})
}

func TestMTU(t *testing.T) {
	for code, want := range []roce.MTU{0, 256, 512, 1024, 2048, 4096, 0} {
		got := roce.MTUFromCode(uint8(code))
		if got != want || got.Valid() != (want != 0) || want != 0 && got.Code() != uint8(code) {
			t.Errorf("code %d gives %d, and that code %d", code, got, got.Code())
		}
	}
	for n, want := range map[int]roce.MTU{-1: 256, 255: 256, 511: 256, 1420: 1024, 4095: 2048, 9000: 4096} {
		if got := roce.LargestMTU(n); got != want || roce.MTU(n).Valid() || roce.MTU(n).Code() != 0 {
			t.Errorf("LargestMTU(%d) is %d, want %d, and %[1]d itself is not valid", n, got, want)
		}
	}
}

func TestTimers(t *testing.T) {
	rnrMicroseconds := [32]int64{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	}
	for code, us := range rnrMicroseconds {
		if got := roce.RNRNak(roce.RNRTimer(code)).RNRTimer().Duration(); got != time.Duration(us)*time.Microsecond {
			t.Errorf("RNR timer %d is %v, want %d µs", code, got, us)
		}
	}
	for code, want := range map[roce.Timeout]time.Duration{0: 4096, 14: 67108864, 31: 8796093022208} {
		if got := code.Duration(); got != want {
			t.Errorf("timeout %d is %v, want %v", code, got, want)
		}
	}
}

func TestSyndrome(t *testing.T) {
	tests := []struct {
		s             roce.Syndrome
		ack, rnr, nak bool
		text          string
	}{
		{0x00, true, false, false, "ACK"}, // NICs send a credit count
		{0x1f, true, false, false, "ACK"},
		{0x2c, false, true, false, "RNR NAK (wait 640µs)"},
		{0x40, false, false, false, "reserved syndrome 0x40"},
		{0x60, false, false, true, "NAK sequence error"},
		{0x61, false, false, true, "NAK invalid request"},
		{0x62, false, false, true, "NAK remote access error"},
		{0x63, false, false, true, "NAK remote operational error"},
	}
	for _, tt := range tests {
		if s := tt.s; s.IsAck() != tt.ack || s.IsRNR() != tt.rnr || s.IsNak() != tt.nak || s.String() != tt.text {
			t.Errorf("%#x: ACK %v, RNR %v, NAK %v, %q", uint8(s), s.IsAck(), s.IsRNR(), s.IsNak(), s)
		}
	}
}
