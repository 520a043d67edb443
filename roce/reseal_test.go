package roce_test

import (
	"bytes"
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/roce"
)

func TestResealedIsSealedAfresh(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		from := drawHeader(t)
		to := from
		to.ID, to.SrcPort, to.IPFlags = rapid.Uint16().Draw(t, "id"), rapid.Uint16().Draw(t, "port"), roce.DontFragment
		segment, count := rapid.IntRange(16, 4200).Draw(t, "segment"), rapid.IntRange(0, 5).Draw(t, "count")
		run := roce.Run{Data: bytes.Repeat([]byte{1}, segment*count+rapid.IntRange(16, segment).Draw(t, "last")), Segment: segment}
		run.Seal(&to)
		var want []byte
		for rest := run; len(rest.Data) > 0; _, rest = rest.Cut(1) {
			want = append(want, rest.First()[len(rest.First())-roce.ICRCLen:]...)
		}
		run.Seal(&from)
		damage := rapid.Byte().Draw(t, "damage")
		run.Data[len(run.Data)-1] ^= damage
		want[len(want)-1] ^= damage
		if got := run.AppendResealed(nil, &from, &to); !bytes.Equal(got, want) {
			t.Fatalf("got %x, want %x", got, want)
		}
	})
}

func TestSolveIDFindsTheKernelsIDs(t *testing.T) {
	for _, frame := range frames(t, "r*") {
		want, _, transport := parse(t, frame)
		h := want
		h.ID = 0
		if solved := roce.SolveID(&h, transport); solved != want.Dst.Is4() || h != want {
			t.Fatalf("solved %v: %+v, want %+v", solved, h, want)
		}
	}
}

func TestKernelFlushIsResealedAndSolved(t *testing.T) {
	from := roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), ID: 700, SrcPort: 1}
	to := from
	to.ID, to.SrcPort = 9, 2
	flush := (&roce.Packet{Opcode: roce.Flush}).Append(nil, &from)
	roce.SealRxeFlush(&from, flush)
	copy(flush[len(flush)-roce.ICRCLen:], roce.Run{Data: flush}.AppendResealed(nil, &from, &to))
	h := to
	if h.ID = 0; !roce.VerifyRxeFlush(&to, flush) || !roce.SolveID(&h, flush) || h != to {
		t.Errorf("the FLUSH %x solves to %+v, want %+v", flush, h, to)
	}
}

// Solving for the DF bit too would let two of these bits pass.
func TestSolveIDDetectsEveryWrongBit(t *testing.T) {
	h := roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), IPFlags: roce.DontFragment}
	for size := 256; size <= 4096; size *= 2 {
		packet := (&roce.Packet{Opcode: roce.WriteOnlyImm, Payload: make([]byte, size)}).Append(nil, &h)
		for bit := range 8 * len(packet) {
			packet[bit/8] ^= 1 << (bit % 8)
			if solved := h; bit/8 != 4 && roce.SolveID(&solved, packet) { // No ICRC covers the congestion byte.
				t.Errorf("with %d bytes of payload, bit %d passes as the ID %d", size, bit, solved.ID)
			}
			packet[bit/8] ^= 1 << (bit % 8)
		}
	}
}
