package fabric

import (
	"os"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestMain(m *testing.M) {
	netnstest.Main()
	os.Exit(m.Run())
}

// slowPair is two links whose packets take too long to arrive within a test.
type slowPair struct {
	from, to link.Link
	packet   []link.Packet
}

func onBothKinds(t *testing.T, shape shaping.Shape, body func(*testing.T, slowPair)) {
	for _, kind := range []Kind{Memory, Veth} {
		t.Run(string(kind), func(t *testing.T) {
			if kind == Veth {
				netnstest.Require(t)
			}
			f, a, b, err := NewPair(kind)
			netnstest.Must(t, err)
			defer f.Close()
			netnstest.Must(t, f.Reshape(func(s *shaping.Shape) { *s = shape }))
			from, err := a.Open(link.Config{})
			netnstest.Must(t, err)
			defer from.Close()
			to, err := b.Open(link.Config{})
			netnstest.Must(t, err)
			defer to.Close()

			h := roce.Header{SrcMAC: a.MAC, DstMAC: b.MAC, Src: a.Addr, Dst: b.Addr, HopLimit: 64, SrcPort: 0xc001}
			write := roce.Packet{Opcode: roce.SendOnly, PKey: roce.DefaultPKey, DestQP: 17, Payload: make([]byte, 1024)}
			body(t, slowPair{from, to, []link.Packet{{Header: h, Data: write.Append(nil, &h), Interface: from.Events()[0].Interface.Index}}})
		})
	}
}

// send sends up to limit bytes, while more says so, and returns how many.
func (p slowPair) send(t *testing.T, limit int, more func() bool) (sent int) {
	for ; sent < limit && more(); sent += len(p.packet[0].Data) {
		_, err := p.from.Send(p.packet)
		netnstest.Must(t, err)
		p.to.Receive()
	}
	return sent
}

func (p slowPair) hasRoom() bool {
	pacer, _ := link.Find[link.Pacer](p.from)
	bytes, _ := pacer.Room(p.packet[0].Header)
	return bytes > 0
}

func (p slowPair) dropped() uint64 {
	counter, _ := link.Find[link.DropCounter](p.to)
	return counter.Drops().ReceiveFull
}

func TestALongCableHoldsItsSenderBack(t *testing.T) {
	onBothKinds(t, shaping.Shape{Latency: time.Hour}, func(t *testing.T, p slowPair) {
		if sent := p.send(t, maxHeld, p.hasRoom); sent < maxHeld/4 || sent >= maxHeld || p.dropped() != 0 {
			t.Fatalf("the sender stopped after %d bytes, and %d packets were dropped", sent, p.dropped())
		}
		if p.send(t, maxHeld*3/4, func() bool { return true }); p.dropped() == 0 {
			t.Error("a sender that does not stop loses nothing, or the loss is not counted")
		}
	})
}

func TestBandwidthHoldsTheSenderBack(t *testing.T) {
	onBothKinds(t, shaping.Shape{Bandwidth: 8}, func(t *testing.T, p slowPair) {
		if sent := p.send(t, 1<<20, p.hasRoom); sent != len(p.packet[0].Data) {
			t.Errorf("a cable of one byte a second took %d bytes", sent)
		}
	})
}
