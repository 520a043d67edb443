package decode

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// A router's capture has each packet coming in and going out. Over IPv6 a packet that
// is sent again has the very same bytes.
func TestCopiesOnOtherInterfacesAreNoRetransmissions(t *testing.T) {
	send, ack := sealed(v6, packet(roce.SendOnly, 7, 8)), sealed(reversed(v6), packet(roce.Ack, 7, 0))
	const incoming, outgoing = 0, 4
	order := binary.LittleEndian
	cooked := func(link dissect.LinkType, header func(side byte) []byte) func(...dissect.Frame) []byte {
		return func(frames ...dissect.Frame) []byte {
			var both []dissect.Frame
			for _, f := range frames {
				for side := range byte(2) {
					both = append(both, dissect.Frame{Time: f.Time, Data: append(header(side), f.Data[14:]...)})
				}
			}
			return pcap(order, false, link, both...)
		}
	}
	for name, file := range map[string]func(...dissect.Frame) []byte{
		"cooked":    cooked(dissect.LinkCooked, func(side byte) []byte { return []byte{1: []byte{incoming, outgoing}[side], 14: 0x86, 0xdd} }),
		"cooked v2": cooked(dissect.LinkCooked2, func(side byte) []byte { return []byte{0x86, 0xdd, 7: 2 + side, 19: 0} }),
		"pcapng": func(frames ...dissect.Frame) []byte {
			b := slices.Concat(pcapng(order, 9, dissect.LinkEthernet), block(order, blockInterface, words(order, uint32(dissect.LinkEthernet), 0)))
			for _, f := range frames {
				for side := range uint32(2) {
					size := uint32(len(f.Data))
					b = append(b, block(order, blockPacket, words(order, side, 0, 0, size, size), f.Data)...)
				}
			}
			return b
		},
	} {
		for want, frames := range map[string][]dissect.Frame{`"packets":2,"bytes":8,"retransmits":0`: {send, ack}, `"packets":3,"bytes":16,"retransmits":1`: {send, send, ack}} {
			if got, err := explain(t, file(frames...), Options{Format: FormatJSON, SummaryOnly: true}); err != nil || !strings.Contains(got, want) {
				t.Errorf("%s: got %s, %v, want %s", name, got, err, want)
			}
		}
	}
}

func TestLatestSightingIsFoundUntilItIsForgotten(t *testing.T) {
	c, latest, random := newCopies(), map[uint64]int{}, rand.New(rand.NewPCG(1, 2))
	for n := 1; n <= 3*maxRemembered; n++ {
		identity := random.Uint64N(maxRemembered/4) + random.Uint64N(4)<<32 // four to a bucket
		want := latest[identity]
		if n-want > maxRemembered {
			want = 0
		}
		if got := c.latest(identity); got != want {
			t.Fatalf("sighting %d follows %d, want %d", n, got, want)
		}
		c.push(&sighting{identity: identity})
		latest[identity] = n
	}
}
