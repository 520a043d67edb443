package link

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

var macB = roce.MAC{2, 0, 0, 0, 0, 2}

func TestPack(t *testing.T) {
	for name, c := range map[string]struct {
		sizes  []int
		ipv6   bool
		change func(third *Packet)
		want   []int
	}{
		"a shorter packet ends the frame": {sizes: []int{1024, 1024, 8, 8}, want: []int{3, 1}},
		"a longer one starts the next":    {sizes: []int{1024, 1024, 1028, 1028}, want: []int{2, 2}},
		"WRITE":                           {sizes: []int{1040, 1024, 1024, 1024, 100}, want: []int{2, 3}},
		"at most 64 packets":              {sizes: repeat(64, 130), want: []int{64, 64, 2}},
		"under 64 KiB of 1024":            {sizes: repeat(1024, 63), want: []int{62, 1}},
		"under 64 KiB of 4096":            {sizes: repeat(4096, 16), want: []int{15, 1}},
		"IPv6 has no ID":                  {sizes: repeat(64, 5), ipv6: true, change: func(p *Packet) { p.Header.ID = 77 }, want: []int{5}},
		"gap in the IDs":                  {sizes: repeat(64, 5), change: func(p *Packet) { p.Header.ID = 77 }, want: []int{2, 1, 2}},
		"another flow":                    {sizes: repeat(64, 5), change: func(p *Packet) { p.Header.SrcPort++ }, want: []int{2, 1, 2}},
		"alone":                           {sizes: repeat(64, 5), change: func(p *Packet) { p.Alone = true }, want: []int{2, 1, 2}},
		"another service":                 {sizes: repeat(64, 5), change: func(p *Packet) { p.Data[0] |= byte(roce.ServiceUC) }, want: []int{2, 1, 2}},
		"empty":                           {sizes: repeat(64, 5), change: func(p *Packet) { p.Data = nil }, want: []int{2, 1, 2}},
	} {
		h := roce.Header{Src: addrA4, Dst: addrB4}
		if c.ipv6 {
			h = roce.Header{Src: addrA6, Dst: addrB6}
		}
		packets := makePackets(h, 1, c.sizes...)
		if c.change != nil {
			c.change(&packets[2])
		}
		var got []int
		for len(packets) > 0 {
			count, _ := pack(packets)
			got, packets = append(got, count), packets[count:]
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: frames of %v packets, want %v", name, got, c.want)
		}
	}
}

// superFrame returns what a packet socket would carry for these packets.
func superFrame(packets []Packet) []byte {
	var data []byte
	for _, p := range packets {
		data = append(data, p.Data...)
	}
	return append(appendHeaders(nil, &packets[0].Header, len(packets[0].Data), len(data), false), data...)
}

func unpackOnB(raw []byte, tag uint16) *core {
	c := new(core)
	c.init(false)
	c.report([]gidtable.Event{{Kind: gidtable.LinkChanged, Interface: gidtable.Interface{Index: 1, MAC: macB, Up: true}}})
	c.report([]gidtable.Event{{Kind: gidtable.AddrAdded, Interface: gidtable.Interface{Index: 1}, Addr: netip.PrefixFrom(addrB4, 24)}})
	c.unpack(c.view.Load(), raw, 1, tag)
	return c
}

func TestUnpackOffersBothIDs(t *testing.T) {
	packets := makePackets(roce.Header{Src: addrA4, Dst: addrB4, DstMAC: macB}, 1, 64, 64, 8)
	runs := unpackOnB(superFrame(packets), 0).batch
	got := Split(nil, runs)
	if len(runs) != 1 || len(got) != len(packets) {
		t.Fatalf("got %d packets in %d runs", len(got), len(runs))
	}
	for i, p := range got {
		if p.Header != packets[i].Header || !bytes.Equal(p.Data, packets[i].Data) ||
			p.HasAltID != (i > 0) || i > 0 && p.AltID != packets[0].Header.ID {
			t.Errorf("packet %d is %+v", i, p)
		}
	}
}

// The firewall's guard and a daemon's switch look only at the first packet of a run.
func TestUnpackKeepsOnlyLikePacketsTogether(t *testing.T) {
	for name, change := range map[string]func(packets []Packet){
		"a datagram behind RC": func(p []Packet) { p[2].Data[0] |= byte(roce.ServiceUD) },
		"another QP":           func(p []Packet) { p[1].Data[7]++ },
		"a fragment":           func(p []Packet) { p[2].Data = p[2].Data[:5] },
		"only datagrams": func(packets []Packet) {
			for _, p := range packets {
				p.Data[0] |= byte(roce.ServiceUD)
			}
		},
	} {
		packets := makePackets(roce.Header{Src: addrA4, Dst: addrB4, DstMAC: macB}, 1, 64, 64, 64)
		change(packets)
		if got := unpackOnB(superFrame(packets), 0).batch; len(got) != 3 || Count(got) != 3 {
			t.Errorf("%s: %d packets in %d runs, want 3 single ones", name, Count(got), len(got))
		}
	}
}

func TestUnpackCountsDrops(t *testing.T) {
	h := roce.Header{Src: addrA4, Dst: addrB4, DstMAC: macB}
	good := superFrame(makePackets(h, 1, 64, 64))
	tiny := bytes.Clone(good)
	tiny[vnetSegmentSize], tiny[vnetSegmentSize+1] = 0, 0
	const checksumAt = vnetLen + 14 + 10
	badSuper, badSingle := bytes.Clone(good), superFrame(makePackets(h, 1, 64))
	badSuper[checksumAt]++
	badSingle[checksumAt], badSingle[checksumAt+1] = 0, 0
	h.DstMAC[5]++
	for name, c := range map[string]struct {
		raw  []byte
		tag  uint16
		want Drops
	}{
		"cut short":         {raw: good[:len(good)-1], want: Drops{Malformed: 1}},
		"no headers":        {raw: good[:3], want: Drops{Malformed: 1}},
		"zero segment size": {raw: tiny, want: Drops{Malformed: 1}},
		"bad IP checksum":   {raw: badSuper, want: Drops{Malformed: 1}},
		"zero IP checksum":  {raw: badSingle, want: Drops{Malformed: 1}},
		"unknown VLAN":      {raw: good, tag: 5, want: Drops{Foreign: 2}},
		"another MAC":       {raw: superFrame(makePackets(h, 1, 64)), want: Drops{Foreign: 1}},
	} {
		if got := unpackOnB(c.raw, c.tag); got.Drops() != c.want || len(got.batch) != 0 {
			t.Errorf("%s: %d packets and %+v, want none and %+v", name, len(got.batch), got.Drops(), c.want)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(superFrame(makePackets(roce.Header{Src: addrA4, Dst: addrB4, DstMAC: macB}, 1, 64, 64, 4)), uint16(0))
	f.Add(superFrame(makePackets(roce.Header{Src: addrA6, Dst: addrB6, DstMAC: macB}, 1, 8)), uint16(3<<13))
	f.Fuzz(func(t *testing.T, raw []byte, tag uint16) {
		batch, size := Split(nil, unpackOnB(raw, tag).batch), 0
		for _, p := range batch {
			size += cap(p.Data)
		}
		if size > len(raw) || len(batch) > len(raw)/minSegment {
			t.Errorf("%d bytes gave %d packets with %d bytes", len(raw), len(batch), size)
		}
	})
}

func TestSuperFramesText(t *testing.T) {
	for want, text := range map[SuperFrames]string{SuperFramesAuto: "auto", SuperFramesOn: "on", SuperFramesOff: "off"} {
		var got SuperFrames
		check(t, got.UnmarshalText([]byte(text)))
		if back, _ := got.MarshalText(); got != want || string(back) != text {
			t.Errorf("%q is %d, and %q again", text, got, back)
		}
	}
	wantError(t, new(SuperFrames).UnmarshalText([]byte("yes")), nil, "auto, on or off")
}
