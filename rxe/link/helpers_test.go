package link

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// patience is how long a test waits for what should happen at once.
const patience = 30 * time.Second

var (
	addrA4, addrB4 = addr("192.0.2.1"), addr("192.0.2.2")
	addrA6, addrB6 = addr("2001:db8::1"), addr("2001:db8::2")
	prefixesA      = []netip.Prefix{netip.PrefixFrom(addrA4, 24), netip.PrefixFrom(addrA6, 64)}
	prefixesB      = []netip.Prefix{netip.PrefixFrom(addrB4, 24), netip.PrefixFrom(addrB6, 64)}
)

func addr(s string) netip.Addr     { return netip.MustParseAddr(s) }
func prefix(s string) netip.Prefix { return netip.MustParsePrefix(s) }

func check(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

// wantError checks that err is target and is one line that has all the words.
func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got error %v, want one line that is %v", err, target)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("error %q does not say %q", err, w)
		}
	}
}

// end is one host of a test.
type end struct {
	Link
	iface gidtable.Interface
	// viaStack says that a host's IP stack is on the way here, which chooses or hides some fields.
	viaStack bool
}

// remedy returns the words of an error. Only those about a real interface name a command.
func (e end) remedy(words, command string) string {
	if _, simulated := Find[*Memory](e.Link); simulated {
		return words
	}
	return words + command
}

func newEnd(t testing.TB, l Link) end {
	t.Helper()
	t.Cleanup(func() { check(t, l.Close()) })
	events := l.Events()
	if len(events) == 0 || events[0].Kind != gidtable.LinkChanged || events[0].Interface.Upper {
		t.Fatalf("the first events are %v, want the link's own interface first", events)
	}
	return end{Link: l, iface: events[0].Interface}
}

func (e end) resolve(t testing.TB, dst netip.Addr) Route {
	t.Helper()
	r, err := e.Resolve(context.Background(), netip.Addr{}, dst)
	check(t, err)
	return r
}

// resolveBriefly returns the error of a Resolve whose context ends while it waits for
// the neighbour. If the context ended before it got that far, it allows more time.
func (e end) resolveBriefly(t testing.TB, dst netip.Addr) (err error) {
	for limit := 10 * time.Millisecond; limit < patience && !errors.Is(err, ErrNoNeighbor); limit *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		_, err = e.Resolve(ctx, netip.Addr{}, dst)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) {
			break
		}
	}
	return err
}

// packetsTo returns RC packets for dst with these payload sizes.
func (e end) packetsTo(t testing.TB, dst netip.Addr, sizes ...int) []Packet {
	t.Helper()
	r := e.resolve(t, dst)
	h := roce.Header{Src: r.Src, Dst: dst.WithZone(""), SrcMAC: e.iface.MAC, DstMAC: r.MAC, HopLimit: 64, TrafficClass: 0x68, SrcPort: 0xc123}
	return makePackets(h, r.Interface, sizes...)
}

// makePackets lays packets back to back, with IPv4 IDs that soon wrap.
func makePackets(h roce.Header, iface int, sizes ...int) []Packet {
	if h.Dst.Is4() {
		h.ID, h.IPFlags = 65530, roce.DontFragment
	}
	total := 0
	for _, size := range sizes {
		total += size + 32
	}
	buffer := make([]byte, 0, total)
	var packets []Packet
	for i, size := range sizes {
		p := roce.Packet{Opcode: roce.SendMiddle, DestQP: 17, PSN: roce.PSN(i), Payload: bytes.Repeat([]byte{byte(i + 1)}, size)}
		start := len(buffer)
		buffer = p.Append(buffer, &h)
		packets = append(packets, Packet{Header: h, Data: buffer[start:], Interface: iface})
		if h.Dst.Is4() {
			h.ID++
		}
	}
	return packets
}

func repeat(size, count int) []int { return slices.Repeat([]int{size}, count) }

func (e end) send(t testing.TB, packets []Packet) {
	if n, err := e.Send(packets); n != len(packets) || err != nil {
		t.Helper()
		t.Fatalf("Send took %d of %d packets: %v", n, len(packets), err)
	}
}

// until calls done after each Wait. If the link fails to wake, it is closed and the test fails.
func (e end) until(t testing.TB, what string, done func() bool) {
	t.Helper()
	defer time.AfterFunc(patience, func() { e.Close() }).Stop()
	for !done() {
		if e.Wait() != nil {
			t.Fatalf("still waiting for %s after %v", what, patience)
		}
	}
}

// receive returns copies of the next count packets, and of any in the same batch.
func (e end) receive(t testing.TB, count int) (got []Packet) {
	t.Helper()
	e.until(t, "packets", func() bool {
		e.Events()
		for _, p := range e.Receive() {
			p.Data = bytes.Clone(p.Data)
			got = append(got, p)
		}
		return len(got) >= count
	})
	return got
}

// expect receives exactly these packets, each with a good ICRC.
func (e end) expect(t testing.TB, want []Packet) []Packet {
	t.Helper()
	got := e.receive(t, len(want))
	if len(got) != len(want) {
		t.Fatalf("received %d packets, want %d", len(got), len(want))
	}
	for i, p := range got {
		h, same := &p.Header, len(p.Data)
		intact := roce.Verify(h, p.Data)
		if h.Checksum = 0; e.viaStack && !p.Looped {
			w := want[i].Header
			h.SrcMAC, h.DstMAC, h.SrcPort, h.ID, same = w.SrcMAC, w.DstMAC, w.SrcPort, w.ID, same-roce.ICRCLen
		}
		if *h != want[i].Header || len(p.Data) != len(want[i].Data) || !bytes.Equal(p.Data[:same], want[i].Data[:same]) || !intact {
			t.Fatalf("packet %d is %+v with %d bytes, want %+v with %d", i, p.Header, len(p.Data), want[i].Header, len(want[i].Data))
		}
	}
	return got
}

func (e end) awaitEvent(t testing.TB, what string, match func(gidtable.Event) bool) {
	t.Helper()
	e.until(t, what, func() bool { return slices.ContainsFunc(e.Events(), match) })
}

func (e end) drops(t testing.TB) Drops {
	t.Helper()
	counter, ok := Find[DropCounter](e.Link)
	if !ok {
		t.Fatal("the link counts no drops")
	}
	return counter.Drops()
}
