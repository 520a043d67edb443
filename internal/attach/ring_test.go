package attach

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

func randomPackets(rng *rand.Rand) (packets []link.Packet) {
	for range 1 + rng.IntN(3) {
		addr := []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}[rng.IntN(2)]
		h := roce.Header{
			Src: addr, Dst: addr.Next(), SrcMAC: roce.MAC{2}, DstMAC: roce.MAC{4}, VLAN: 5, TrafficClass: uint8(rng.Uint32()),
			HopLimit: 7, FlowLabel: 8, IPFlags: 2, SrcPort: 9, Surplus: 10,
		}
		for range 1 + rng.IntN(200) {
			h.ID, h.Checksum = uint16(rng.Uint32()), uint16(rng.Uint32())
			packets = append(packets, link.Packet{
				Header: h, Interface: 3, Data: bytes.Repeat([]byte{byte(h.ID)}, 1+rng.IntN(roce.MaxTransportLen)), AltID: 12,
				Alone: rng.IntN(2) == 0, LoopOnly: rng.IntN(2) == 0, Looped: rng.IntN(2) == 0, HasAltID: rng.IntN(2) == 0,
			})
			private.Set(&packets[len(packets)-1], 11)
		}
	}
	return packets
}

func TestRingKeepsEveryFieldAndTheOrder(t *testing.T) {
	rng, mem := rand.New(rand.NewPCG(1, 2)), make([]byte, FileLen)
	writer, _ := Rings(mem)
	reader, _ := Rings(mem)
	writer.position, reader.position = 1<<32-sendRingLen, 1<<32-sendRingLen // so that the positions wrap too
	writer.shared.written.Store(writer.position)
	reader.Release()
	var queued []link.Packet
	wasFull := false
	for range 100 {
		packets := randomPackets(rng)
		n, _ := writer.Write(packets)
		queued, wasFull = append(queued, packets[:n]...), wasFull || n < len(packets)
		for range rng.IntN(8) {
			record, err := reader.Next()
			if err != nil || (record == nil) != (len(queued) == 0) {
				t.Fatalf("with %d packets queued, Next returns %d bytes and %v", len(queued), len(record), err)
			}
			if record == nil {
				break
			}
			got, err := Decode(nil, record)
			if err != nil || !reflect.DeepEqual(got, queued[:len(got)]) {
				t.Fatalf("a record changed on the way: %v", err)
			}
			queued = queued[len(got):]
			reader.Release()
		}
	}
	if !wasFull {
		t.Error("the ring never filled up")
	}
}

func TestOnlyASleepingReaderIsWoken(t *testing.T) {
	ring, _ := Rings(make([]byte, FileLen))
	packets := randomPackets(rand.New(rand.NewPCG(1, 2)))[:1]
	var wakes []bool
	for _, sleeps := range []bool{false, true, false} {
		if sleeps && (ring.Sleep(0) || !ring.Sleep(ring.Position())) {
			t.Error("Sleep must refuse exactly while something is unread")
		}
		_, wake := ring.Write(packets)
		wakes = append(wakes, wake)
	}
	if !slices.Equal(wakes, []bool{false, true, false}) {
		t.Errorf("the writes asked for the doorbell as %v", wakes)
	}
}

func TestARecordStaysWithinItsRingAndWhatWasWritten(t *testing.T) {
	mem := make([]byte, FileLen)
	for what, c := range map[string]struct {
		offset, length, queued uint32
		want                   error
	}{
		"up to the end":        {sendRingLen - 128, 128, 256, nil},
		"into the other ring":  {sendRingLen - 128, 136, 256, ErrCorrupt},
		"beyond what is there": {0, 136, 128, ErrCorrupt},
		"too long":             {0, MaxRecord + recordUnit, sendRingLen, ErrCorrupt},
		"unaligned":            {0, 129, 256, ErrCorrupt},
	} {
		ring, _ := Rings(mem)
		ring.position = c.offset
		ring.shared.written.Store(c.offset + c.queued)
		binary.NativeEndian.PutUint32(ring.data[c.offset:], c.length)
		if record, err := ring.Next(); !errors.Is(err, c.want) {
			t.Errorf("%s: a record of %d bytes and %v, want %v", what, len(record), err, c.want)
		}
	}
}

// FuzzRing has both ends of a ring meet any content of the shared memory.
func FuzzRing(f *testing.F) {
	mem, packets := make([]byte, FileLen), randomPackets(rand.New(rand.NewPCG(1, 2)))[:3]
	ring, _ := Rings(mem)
	ring.Write(packets)
	f.Add(ring.Position(), uint32(0), uint32(0), slices.Clone(ring.data[:ring.Position()]))
	f.Add(uint32(1<<31), uint32(1<<32-1), uint32(sendRingLen-8), []byte{0xff})
	f.Fuzz(func(t *testing.T, written, read, position uint32, content []byte) {
		ring, _ := Rings(mem)
		clear(ring.data[:MaxRecord])
		ring.position = position &^ (recordUnit - 1)
		ring.shared.written.Store(written)
		ring.shared.read.Store(read)
		copy(ring.data[ring.offset():], content)
		for total := 0; ; {
			record, err := ring.Next()
			if record != nil {
				_, err = Decode(nil, record)
			}
			if total += len(record); total > sendRingLen || len(record) > MaxRecord || err != nil && !errors.Is(err, ErrCorrupt) {
				t.Fatalf("a record of %d bytes, %d in all: %v", len(record), total, err)
			}
			if record == nil {
				break
			}
		}
		if ring.Write(packets); ring.Queued() > sendRingLen {
			t.Errorf("%d bytes are queued", ring.Queued())
		}
	})
}
