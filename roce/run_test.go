package roce_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gorxe/gorxe/roce"
)

func TestRunHasTheICRCsOfItsPackets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := drawHeader(t)
		if rapid.Bool().Draw(t, "the ID wraps") {
			h.ID = 0xfff0
		}
		segment := rapid.OneOf(rapid.IntRange(16, 300), rapid.SampledFrom([]int{1040, 1056, 4112})).Draw(t, "segment")
		count, last := rapid.IntRange(1, 40).Draw(t, "count"), rapid.OneOf(rapid.Just(segment), rapid.IntRange(16, segment)).Draw(t, "last")
		run := roce.Run{Data: make([]byte, (count-1)*segment+last), Segment: segment}
		rand.NewChaCha8([32]byte{byte(count)}).Read(run.Data)
		if run.Seal(&h); run.Len() != count || run.Verify(&h) != count {
			t.Fatalf("%d of %d packets verify, want %d", run.Verify(&h), run.Len(), count)
		}
		for i, own := 0, h; i < count; i, own.ID = i+1, own.ID+1 {
			_, rest := run.Cut(i)
			packet := append(own.AppendIP(nil, len(rest.First())), rest.First()...)
			if want := plainICRC(packet); storedICRC(packet) != want {
				t.Fatalf("packet %d has the ICRC %08x, want %08x", i, storedICRC(packet), want)
			}
		}
		at := rapid.IntRange(0, len(run.Data)-1).Draw(t, "damage")
		want := at / segment
		if run.Data[at] ^= 0x10; at%segment == 4 { // the BTH's congestion byte
			want = count
		}
		if got := run.Verify(&h); got != want {
			t.Fatalf("with byte %d damaged %d packets verify, want %d", at, got, want)
		}
	})
}

func TestFillIsCopyAndSeal(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	for _, n := range []int{4, 64, 128, 192, 256, 1024, 4096} {
		for _, count := range []int{1, 2, 17, 40} {
			payload, got := make([]byte, count*n), roce.Run{Data: make([]byte, count*(n+16)), Segment: n + 16}
			random.Read(payload)
			random.Read(got.Data)
			want := roce.Run{Data: slices.Clone(got.Data), Segment: got.Segment}
			for i := range count {
				copy(want.Data[i*want.Segment+12:][:n], payload[i*n:])
			}
			want.Seal(&v4)
			if got.Fill(&v4, payload); !slices.Equal(got.Data, want.Data) {
				t.Errorf("%d packets of %d bytes differ", count, n)
			}
		}
	}
}

func TestRunThatEndsInAFragment(t *testing.T) {
	for tail := 1; tail < 16; tail++ {
		run := roce.Run{Data: make([]byte, 2*100+tail), Segment: 100}
		if run.Seal(&v4); run.Len() != 3 || run.Verify(&v4) != 2 {
			t.Errorf("with a tail of %d bytes, %d of %d packets verify, want 2 of 3", tail, run.Verify(&v4), run.Len())
		}
	}
}

func BenchmarkSealRun(b *testing.B) {
	for _, segment := range []int{96, 1040, 4112} {
		run := roce.Run{Data: make([]byte, min(65000/segment, 64)*segment), Segment: segment}
		b.Run(fmt.Sprint(segment, "/run"), func(b *testing.B) {
			b.SetBytes(int64(len(run.Data)))
			for b.Loop() {
				run.Seal(&v4)
			}
		})
		b.Run(fmt.Sprint(segment, "/packets"), func(b *testing.B) {
			b.SetBytes(int64(len(run.Data)))
			for b.Loop() {
				for data := run.Data; len(data) > 0; data = data[segment:] {
					roce.Seal(&v4, data[:segment])
				}
			}
		})
	}
}
