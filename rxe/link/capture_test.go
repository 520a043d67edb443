package link

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
)

func TestCaptureContract(t *testing.T) {
	testContract(t, func(t testing.TB) pair {
		p, pcap := memoryPair(t, NewNetwork()), NewPcapWriter(io.Discard)
		for _, e := range []*end{&p.a, &p.b} {
			c := NewCapture(e.Link)
			c.Attach(pcap.Record)
			e.Link = c
		}
		return p
	})
}

func TestTaps(t *testing.T) {
	inBubble(t, func(t *testing.T, n *Network, p pair) {
		n.SetLatency(time.Second)
		capture, start := NewCapture(p.a.Link), time.Now()
		p.a.Link = capture
		var seen []string
		others := 0
		detach := capture.Attach(func(r Record) {
			seen = append(seen, fmt.Sprint(r.Time.Sub(start), r.Direction, r.Packet.Header.Dst, len(r.Packet.Data)))
		})
		capture.Attach(func(Record) { others++ })

		_, err := p.a.Send(p.a.packetsTo(t, addrB4, 4, 4096))
		wantError(t, err, ErrTooBig)
		exchange(t, p.a, p.a, p.a.packetsTo(t, addrA4, 8))
		exchange(t, p.b, p.a, p.b.packetsTo(t, addrA4, 12))
		detach()
		detach()
		exchange(t, p.b, p.a, p.b.packetsTo(t, addrA4, 16))

		want := []string{"0s sent 192.0.2.2 20", "0s sent 192.0.2.1 24", "1s received 192.0.2.1 28"}
		if !slices.Equal(seen, want) || others != 4 {
			t.Errorf("one tap saw %q, want %q; the other saw %d packets, want 4", seen, want, others)
		}
	})
}

func TestDetachWhileSending(t *testing.T) {
	p := memoryPair(t, NewNetwork())
	capture, packets := NewCapture(p.a.Link), p.a.packetsTo(t, addrB4, 4)
	var wg sync.WaitGroup
	defer wg.Wait()
	stop := make(chan struct{})
	defer close(stop)
	wg.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				capture.Send(packets)
			}
		}
	})
	for range 20 {
		seen := make(chan struct{}, 1)
		detach := capture.Attach(func(Record) {
			select {
			case seen <- struct{}{}:
			default:
			}
		})
		<-seen
		detach()
		close(seen) // a late call of the tap would panic
	}
}

func TestPcapWriter(t *testing.T) {
	packets := makePackets(roce.Header{Src: addrA4, Dst: addrB4, VLAN: 100, HopLimit: 64}, 1, 64, 64)
	wantIDs := []uint16{packets[0].Header.ID, packets[1].Header.ID}
	packets[0].HasAltID, packets[0].AltID = true, 9
	packets[1].HasAltID, packets[1].AltID, packets[1].Header.ID = true, packets[1].Header.ID, 9

	var file bytes.Buffer
	w, when := NewPcapWriter(&file), time.Unix(1700000000, 123456789)
	for _, p := range packets {
		w.Record(Record{Time: when, Direction: Received, Packet: p})
	}
	check(t, w.Flush())

	r, err := pcapgo.NewReader(&file)
	check(t, err)
	for i, want := range packets {
		data, info, err := r.ReadPacketData()
		check(t, err)
		frame := gopacket.NewPacket(data, r.LinkType(), gopacket.Default)
		ip, udp := frame.NetworkLayer().(*layers.IPv4), frame.TransportLayer().(*layers.UDP)
		tag := frame.Layer(layers.LayerTypeDot1Q).(*layers.Dot1Q)
		if !info.Timestamp.Equal(when) || tag.VLANIdentifier != 100 || ip.Id != wantIDs[i] ||
			udp.DstPort != roce.Port || !bytes.Equal(udp.Payload, want.Data) {
			t.Errorf("packet %d at %v is %v", i, info.Timestamp, frame)
		}
	}
}

func TestPcapWriterKeepsItsError(t *testing.T) {
	full := errors.New("disk full")
	for _, count := range []int{0, 200} {
		r, file := io.Pipe()
		r.CloseWithError(full)
		w := NewPcapWriter(file)
		for _, p := range makePackets(roce.Header{Src: addrA4, Dst: addrB4}, 1, repeat(1024, count)...) {
			w.Record(Record{Time: time.Now(), Direction: Sent, Packet: p})
		}
		wantError(t, w.Flush(), full)
		wantError(t, w.Flush(), full)
	}
}
