package link

import (
	"bytes"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/mdlayher/packet"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/diagnose/diagnosetest"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/roce"
)

var (
	macA = roce.MAC{2, 0, 0, 0, 0, 0xa}
	toB4 = roce.Header{Src: addrA4, Dst: addrB4, SrcMAC: macA, DstMAC: macB, HopLimit: 64, IPFlags: roce.DontFragment, SrcPort: 49152}
	toB6 = roce.Header{Src: addrA6, Dst: addrB6, SrcMAC: macA, DstMAC: macB, HopLimit: 64, SrcPort: 49152}
)

// linkMistakes adds to the mistakes of the IP and UDP headers those that only a link can judge.
func linkMistakes() []diagnosetest.Mistake {
	with := func(change func(*roce.Header)) []byte {
		h := toB4
		change(&h)
		return diagnosetest.Write(h)
	}
	etherType := func(high, low byte) []byte { return slices.Replace(diagnosetest.Write(toB4), 12, 14, high, low) }
	return append(diagnosetest.Headers(toB4, toB6), []diagnosetest.Mistake{
		{Name: "wrong MAC", Frame: with(func(h *roce.Header) { h.DstMAC[5] = 0x99 }), Reason: drop.WrongMAC, Words: ":99, and should be " + macB.String()},
		{Name: "broadcast", Frame: with(func(h *roce.Header) { h.DstMAC = roce.MAC(bytes.Repeat([]byte{0xff}, 6)) }), Reason: drop.BroadcastMAC, Words: "ff:ff:ff:ff:ff:ff, and should be"},
		{Name: "VLAN", Frame: with(func(h *roce.Header) { h.VLAN = 3<<13 | 5 }), Reason: drop.UnknownVLAN, Words: "on VLAN 5, and should be on no VLAN"},
		{Name: "RoCEv1", Frame: etherType(0x89, 0x15), Reason: drop.WrongEtherType, Words: "from " + macA.String() + " is RoCEv1"},
		{Name: "swapped EtherType", Frame: etherType(0, 8), Reason: drop.WrongEtherType, Words: "0x0008, and should be 0x0800: its bytes are in the wrong order"},
		{Name: "another host's", Frame: with(func(h *roce.Header) { h.DstMAC[5], h.Dst = 0x99, addrB4.Next() }), Reason: drop.ForeignFrame, Words: "which is not this device"},
	}...)
}

// Each mistake comes between two good packets, and all of them in as few batches as the link likes.
func TestRefusedFramesAreShownInTheirPlace(t *testing.T) {
	forEachReceiver(t, func(t *testing.T, buffer int) {
		hosts := netnstest.Pair(t, 0)
		b := openEnd(t, hosts.B.Namespace, hosts.B.Link, SuperFramesOff, buffer)
		var wire *packet.Conn
		check(t, hosts.A.Do(func() error {
			iface, err := net.InterfaceByName(hosts.A.Link)
			if err == nil {
				wire, err = packet.Listen(iface, packet.Raw, 0, nil)
			}
			return err
		}))
		defer wire.Close()

		capture := NewCapture(b.Link)
		var captured, want [][]byte
		var reasons []drop.Reason
		var words []string
		var packets int
		capture.refusals.Watch(func(r *diagnose.Refusal) { reasons, words = append(reasons, r.Reason), append(words, r.Explain()) })
		capture.Attach(func(Record) { packets++ })
		capture.AttachWithRefused(func(r Record) {
			if r.Frame == nil {
				r.Frame = append(r.Packet.Header.AppendFrame(nil, len(r.Packet.Data)), r.Packet.Data...)
			}
			captured = append(captured, slices.Clone(r.Frame))
		})

		mistakes, good := linkMistakes(), toB4
		notRoCE := slices.Replace(slices.Clone(mistakes[0].Frame), 42, 43, 0x1f)
		for _, m := range mistakes {
			good.ID++
			for _, frame := range [][]byte{m.Frame, notRoCE, diagnosetest.Write(good)} {
				_, err := wire.WriteTo(frame, &packet.Addr{HardwareAddr: macB[:]})
				check(t, err)
			}
			if m.Reason != drop.ForeignFrame {
				want = append(want, m.Frame)
			}
			want = append(want, diagnosetest.Write(good))
		}
		b.Link = capture
		if b.receive(t, len(mistakes)); len(reasons) != len(mistakes) || packets != len(mistakes) {
			t.Fatalf("%d mistakes gave the reasons %v, and a plain tap saw %d packets", len(mistakes), reasons, packets)
		}
		for i, m := range mistakes {
			if reasons[i] != m.Reason || !strings.Contains(words[i], m.Words) {
				t.Errorf("%s: %v, %q; want %v, %q", m.Name, reasons[i], words[i], m.Reason, m.Words)
			}
		}
		if !slices.EqualFunc(captured, want, bytes.Equal) {
			t.Errorf("the capture has\n%x\nwant\n%x", captured, want)
		}
	})
}

// BenchmarkUnpack compares the cost of each mistake with that of a good frame.
func BenchmarkUnpack(b *testing.B) {
	for _, m := range append([]diagnosetest.Mistake{{Name: "good", Frame: diagnosetest.Write(toB4)}}, linkMistakes()...) {
		b.Run(m.Name, func(b *testing.B) {
			raw := append(make([]byte, vnetLen), m.Frame...)
			c := unpackOnB(raw, 0)
			b.ReportAllocs()
			for v := c.view.Load(); b.Loop(); c.batch = c.batch[:0] {
				c.unpack(v, raw, 1, 0)
			}
		})
	}
}
