package decode

import (
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func TestSeconds(t *testing.T) {
	for d, want := range map[time.Duration]string{
		0: "0.000000", 1499: "0.000001", time.Second - 500: "1.000000", 61*time.Second + 20300*time.Microsecond: "61.020300", -1500 * time.Millisecond: "-1.500000",
	} {
		if got := string(appendSeconds(nil, d)); got != want {
			t.Errorf("%v is %s, want %s", d, got, want)
		}
	}
}

func TestPacketsCostNoAllocations(t *testing.T) {
	const packets = 5000
	frames := make([]dissect.Frame, packets)
	for i := range frames {
		frames[i] = sealed(v4, packet(roce.SendOnly, roce.PSN(i), 8))
	}
	file := fileOf(frames...)
	if n := testing.AllocsPerRun(1, func() { _, _ = explain(t, file, Options{}) }); n > packets/10 {
		t.Errorf("%v allocations for %d packets", n, packets)
	}
}
