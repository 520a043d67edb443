package roce_test

import (
	"encoding/hex"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gorxe/gorxe/roce"
)

// The layouts that no capture holds, written out from the specification.
func TestPacketLayouts(t *testing.T) {
	tests := []struct {
		wire string
		p    roce.Packet
	}{
		{"04 c3 8001 c0 123456 80 abcdef", roce.Packet{
			Opcode: roce.SendOnly, Solicited: true, MigReq: true, Version: 3, PKey: 0x8001,
			FECN: true, BECN: true, AckReq: true, DestQP: 0x123456, PSN: 0xabcdef,
		}},
		{"16 30 0000 00000000 00000000 11223344 aa000000", roce.Packet{
			Opcode: roce.SendLastInvalidate, RKey: 0x11223344, Payload: []byte{0xaa},
		}},
		{"1c 00 0000 00000000 00000000 00000012 0102030405060708 0a0b0c0d 00000040", roce.Packet{
			Opcode: roce.Flush, FlushType: 0x12, Addr: 0x0102030405060708, RKey: 0x0a0b0c0d, Length: 64,
		}},
		{"1d 00 0000 00000000 00000000 0102030405060708 0a0b0c0d 00000008 3132333435363738", roce.Packet{
			Opcode: roce.AtomicWrite, Addr: 0x0102030405060708, RKey: 0x0a0b0c0d, Length: 8, Payload: []byte("12345678"),
		}},
		{"81 00 ffff 40 000011 00000000" + strings.Repeat("00", 16), roce.Packet{
			Opcode: roce.CNP, PKey: 0xffff, BECN: true, DestQP: 17, Payload: make([]byte, 16),
		}},
	}
	for _, tt := range tests {
		b := tt.p.Append(nil, &v4)
		if got, want := hex.EncodeToString(b[:len(b)-roce.ICRCLen]), strings.ReplaceAll(tt.wire, " ", ""); got != want {
			t.Errorf("%v is\n%s, want\n%s", tt.p.Opcode, got, want)
		}
		var got roce.Packet
		if err := got.Parse(b); err != nil || !cmp.Equal(got, tt.p, cmpopts.EquateEmpty()) {
			t.Errorf("got %+v, %v, want %+v", got, err, tt.p)
		}
	}
}

func TestEveryOpcode(t *testing.T) {
	valid := map[string]int{}
	names := map[string]bool{}
	for i := range 256 {
		op := roce.Opcode(i)
		names[op.String()] = true
		b := (&roce.Packet{Opcode: op, DestQP: 17, PSN: 5}).Append(nil, &v6)
		var p roce.Packet
		err := p.Parse(b)
		if p.Opcode != op || p.DestQP != 17 || p.PSN != 5 || len(b) != op.HeaderLen()+roce.ICRCLen {
			t.Errorf("%v: %x parses as %+v", op, b, p)
		}
		if !op.Valid() {
			if !errors.Is(err, roce.ErrOpcode) {
				t.Errorf("%v: got %v", op, err)
			}
			continue
		}
		valid[op.Service().String()]++
		if err != nil {
			t.Errorf("%v: %v", op, err)
		}
		if op.Traits().Any(roce.HasPayload) && len(b)+roce.MaxPayload > roce.MaxTransportLen {
			t.Errorf("%v can exceed MaxTransportLen", op)
		}
		for n := range b {
			if err := p.Parse(b[:n]); !errors.Is(err, roce.ErrTruncated) {
				t.Errorf("%v cut to %d: got %v", op, n, err)
			}
		}
		b[1] |= 0x10
		if err := p.Parse(b); !errors.Is(err, roce.ErrTruncated) {
			t.Errorf("%v with padding but no payload: got %v", op, err)
		}
	}
	if diff := cmp.Diff(map[string]int{"RC": 25, "UC": 12, "UD": 2, "CNP": 1}, valid); diff != "" || len(names) != 256 {
		t.Errorf("%d names; valid opcodes by service: %s", len(names), diff)
	}
}

func TestAppendOverwritesStaleBytes(t *testing.T) {
	dirty := []byte(strings.Repeat("x", 64))
	b := (&roce.Packet{Opcode: roce.SendOnly, Payload: []byte{1}}).Append(dirty[:2], &v4)
	if string(b[:2]) != "xx" || string(b[14:18]) != "\x01\x00\x00\x00" || !roce.Verify(&v4, b[2:]) {
		t.Errorf("got %x", b)
	}
}

func FuzzPacket(f *testing.F) {
	for i := range 256 {
		if op := roce.Opcode(i); op.Valid() {
			f.Add((&roce.Packet{Opcode: op, Payload: []byte("seed.")}).Append(nil, &v4))
		}
	}
	f.Fuzz(func(t *testing.T, transport []byte) {
		var p, again roce.Packet
		roce.Verify(&v4, transport)
		if p.Parse(transport) != nil {
			return
		}
		b := p.Append(nil, &v4)
		if err := again.Parse(b); err != nil || !roce.Verify(&v4, b) || !cmp.Equal(p, again) {
			t.Fatalf("%+v came back as %+v, %v", p, again, err)
		}
	})
}

// Huawei adapters set bit 4 of the BTH's fifth byte.
func TestReservedBitsSurvive(t *testing.T) {
	wire := []byte{0x04, 0, 0xff, 0xff, 0x10, 0, 0, 17, 0, 0, 0, 1, 0, 0, 0, 0}
	var p roce.Packet
	if err := p.Parse(wire); err != nil || p.DestQP != 17 || p.AppendHeaders(nil, 0)[4] != 0x10 {
		t.Errorf("parsed %+v (%v)", p, err)
	}
}
