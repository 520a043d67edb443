package fault_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

var (
	addrA = netip.MustParseAddr("192.0.2.1")
	addrB = netip.MustParseAddr("192.0.2.2")
)

// end is a host with a fault link, and the table that a device would keep.
type end struct {
	*fault.Link
	host  *link.Memory
	addr  netip.Addr
	table *gidtable.Table
}

// wire is hosts a and b. Tests put their rules on a.
type wire struct {
	t    testing.TB
	a, b *end
}

func newWire(t testing.TB) *wire {
	network := link.NewNetwork()
	add := func(name string, addr netip.Addr, more ...netip.Prefix) *end {
		host := network.AddHost(name, append([]netip.Prefix{netip.PrefixFrom(addr, 24)}, more...)...)
		e := &end{fault.Wrap(host), host, addr, gidtable.New()}
		t.Cleanup(func() { e.Close() })
		e.state()
		return e
	}
	return &wire{t, add("a", addrA, netip.MustParsePrefix("2001:db8::1/64")), add("b", addrB)}
}

// inBubble runs f as a subtest in virtual time.
func inBubble(t *testing.T, name string, f func(*testing.T, *wire)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { f(t, newWire(t)) }) })
}

func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// state returns the port's state and the GIDs besides the default one.
func (e *end) state() string {
	for _, event := range e.Events() {
		e.table.Apply(event)
	}
	s := e.table.Port().Physical.String()
	for _, entry := range e.table.Entries() {
		if entry.Index > 0 && entry.State == gidtable.StateValid {
			s += " " + entry.GID.String()
		}
	}
	return s
}

// add adds rules, with semicolons between, to a and returns the last one's ID.
func (w *wire) add(rules string) (id fault.ID) {
	w.t.Helper()
	for text := range strings.SplitSeq(rules, ";") {
		r, err := fault.Parse(text)
		if err == nil {
			id, err = w.a.Add(r)
		}
		if err != nil {
			w.t.Fatal(err)
		}
	}
	return id
}

func (e *end) packets(to *end, packets ...roce.Packet) (out []link.Packet) {
	for _, p := range packets {
		h := roce.Header{Src: e.addr, Dst: to.addr, SrcMAC: e.host.Interface().MAC, DstMAC: to.host.Interface().MAC, HopLimit: 64}
		out = append(out, link.Packet{Header: h, Data: p.Append(nil, &h), Interface: e.host.Interface().Index})
	}
	return out
}

func writes(psns ...roce.PSN) (packets []roce.Packet) {
	for _, psn := range psns {
		packets = append(packets, roce.Packet{Opcode: roce.WriteMiddle, DestQP: 17, PSN: psn, Payload: make([]byte, 256)})
	}
	return packets
}

func cm(m mad.Message) roce.Packet {
	return roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), DestQP: roce.GSIQPN, Payload: mad.MAD{Message: m}.Append(nil)}
}

// pass sends packets, and returns what has then arrived.
func (w *wire) pass(from, to *end, packets ...roce.Packet) string {
	w.t.Helper()
	batch := from.packets(to, packets...)
	if n, err := from.Send(batch); n != len(batch) || err != nil {
		w.t.Fatalf("Send = %d, %v", n, err)
	}
	for _, p := range batch {
		if !roce.Verify(&p.Header, p.Data) || p.Header.TrafficClass != 0 {
			w.t.Fatal("Send changed a packet")
		}
		clear(p.Data)
	}
	return to.arrived()
}

// arrived returns the PSNs of the waiting packets, with ! for a bad ICRC and * for ECN.
func (e *end) arrived() string {
	var words []string
	for batch := e.Receive(); len(batch) > 0; batch = e.Receive() {
		for _, p := range batch {
			var parsed roce.Packet
			parsed.Parse(p.Data)
			word := fmt.Sprint(uint32(parsed.PSN))
			if !roce.Verify(&p.Header, p.Data) {
				word += "!"
			}
			if p.Header.TrafficClass == roce.ECNCongested {
				word += "*"
			}
			words = append(words, word)
			clear(p.Data)
		}
	}
	return strings.Join(words, " ")
}

func expect[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
