package runsize_test

import (
	"testing"

	"github.com/gorxe/gorxe/internal/runsize"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestMeasureStopsWithinARun(t *testing.T) {
	batch := []link.Packet{{Data: make([]byte, 20)}, {Data: make([]byte, 250), Segment: 100}}
	for limit, want := range []int{0, 20, 120, 220, 270, 270} {
		if packets, bytes := runsize.Measure(batch, limit); packets != min(limit, 4) || bytes != want {
			t.Errorf("up to %d: %d packets of %d bytes, want %d bytes", limit, packets, bytes, want)
		}
	}
}
