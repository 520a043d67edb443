package gidtable_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

const base = 2

var (
	baseMAC  = roce.MAC{2, 0, 0, 0, 1, 1}
	otherMAC = roce.MAC{2, 0, 0, 0, 1, 0x99}
	prefix   = netip.MustParsePrefix
	// short abbreviates the link-local addresses of baseMAC and otherMAC.
	short = strings.NewReplacer("fe80::ff:fe00:101", "LL", "fe80::ff:fe00:199", "LL2")
)

// port is a table fed by a model.
type port struct {
	*gidtable.Table
	m *gidtable.Model
}

func newPort(up bool) port {
	p := port{gidtable.New(), gidtable.NewModel(gidtable.Interface{Index: base, Name: "v0", MAC: baseMAC, Up: up, Carrier: true})}
	p.do(p.m.Events())
	return p
}

func (p port) do(events ...[]gidtable.Event) (changes []gidtable.Change) {
	for _, e := range slices.Concat(events...) {
		changes = append(changes, p.Apply(e)...)
	}
	return changes
}

func (p port) add(addr string) []gidtable.Event { return p.m.AddAddr(base, prefix(addr)) }
func (p port) del(addr string) []gidtable.Event { return p.m.RemoveAddr(base, prefix(addr)) }

// describe shows a table as "LinkUp 0:LL 1:192.0.2.1 2:LL@upper 3:192.0.2.2(pending_del)".
func describe(table *gidtable.Table) string {
	s := table.Port().Physical.String()
	for _, e := range table.Entries() {
		s += fmt.Sprintf(" %d:%v", e.Index, e.GID)
		if e.Interface.Upper {
			s += "@" + e.Interface.Name
		}
		if e.State != gidtable.StateValid {
			s += "(" + e.State.String() + ")"
		}
	}
	return short.Replace(s)
}

func (p port) expect(t *testing.T, want string, events ...[]gidtable.Event) {
	t.Helper()
	if p.do(events...); describe(p.Table) != want {
		t.Fatalf("got  %s\nwant %s", describe(p.Table), want)
	}
}

// The expected tables are those of Linux 6.12's rxe after the same commands.
func TestFollowsTheKernel(t *testing.T) {
	const vlan, macvlan = 3, 4
	p := newPort(false)
	m := p.m
	p.expect(t, "Disabled 0:LL")
	p.expect(t, "LinkUp 0:LL", m.SetUp(base, true))
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1 2:fd00::1", p.add("10.0.0.1/24"), p.add("fd00::1/64"))
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1 2:fd00::1 4:10.0.2.1", p.add("10.0.1.1/24"), p.add("10.0.2.1/24"), p.del("10.0.1.1/24"))
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1 2:fd00::1 3:10.0.3.1", p.add("10.0.3.1/24"), p.del("10.0.2.1/24"))
	p.expect(t, "Disabled 0:LL 1:10.0.0.1", p.del("10.0.3.1/24"), m.SetUp(base, false))
	p.expect(t, "Polling 0:LL 1:10.0.0.1 2:fd00::1", m.SetUp(base, true), p.add("fd00::1/64"), m.SetCarrier(base, false))
	p.expect(t, "LinkUp 0:LL", m.SetCarrier(base, true), m.FlushAddrs(base))
	p.expect(t, "Disabled 0:LL 1:10.0.0.1", m.SetUp(base, false), p.add("10.0.0.1/24"))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1 2:LL", m.SetUp(base, true), m.SetMAC(base, otherMAC))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1", m.SetMTU(base, 1279), p.add("fd00::1/64"), m.SetMTU(base, 1500))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1", m.AddUpper(gidtable.Interface{Index: vlan, Name: "vl", VLAN: 100}))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1 2:LL2@vl 3:10.1.0.1@vl", m.SetUp(vlan, true), m.AddAddr(vlan, prefix("10.1.0.1/24")))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1 3:10.1.0.1@w", m.SetUp(vlan, false), m.Rename(vlan, "w"))
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1 2:LL@mv", m.Remove(vlan), m.AddUpper(gidtable.Interface{Index: macvlan, Name: "mv", MAC: baseMAC, Up: true}))
	p.expect(t, "Disabled", m.Remove(base))
}

func TestOddities(t *testing.T) {
	p := newPort(false)
	// One address under two prefix lengths has one entry, which the first removal deletes.
	p.expect(t, "Disabled 0:LL 1:10.0.0.1", p.add("10.0.0.1/24"), p.add("10.0.0.1/16"))
	p.expect(t, "Disabled 0:LL", p.del("10.0.0.1/24"))
	// Setting the link up brings it back, and makes the port active without carrier.
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1", p.m.SetCarrier(base, false), p.m.SetUp(base, true))
	// A new MAC renumbers in the order of the address lists.
	p.expect(t, "LinkUp 0:LL2 1:10.0.0.1 2:10.9.0.1 3:10.0.0.2 4:fd00::2 5:fd00::1 6:fe80::5",
		p.add("fd00::1/64"), p.add("fe80::5/64"), p.add("fd00::2/64"), p.add("10.0.0.2/16"), p.add("10.9.0.1/16"), p.m.SetMAC(base, otherMAC))
	// A point-to-point address gives its peer's GID.
	peer := gidtable.Event{Kind: gidtable.AddrAdded, Interface: gidtable.Interface{Index: base}, Addr: prefix("10.5.0.1/32"), Peer: netip.MustParseAddr("10.5.0.2")}
	p.expect(t, "LinkUp 0:LL2 1:10.5.0.2", p.m.FlushAddrs(base), []gidtable.Event{peer})
}

func hold(t *testing.T, p port, index int) *gidtable.Ref {
	t.Helper()
	ref, err := p.Hold(index)
	if err != nil {
		t.Fatal(err)
	}
	return ref
}

func TestHeldSlotStaysPending(t *testing.T) {
	p := newPort(true)
	p.do(p.add("10.0.0.1/24"))
	ref := hold(t, p, 1)
	clone := ref.Clone()
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1(pending_del) 2:10.0.0.1", p.del("10.0.0.1/24"), p.add("10.0.0.1/24"), p.m.Rename(base, "w0"))
	if index, _ := p.Lookup(ref.GID(), 0); index != 2 || ref.Valid() || p.Entries()[1].Refs != 2 || ref.Interface().Name != "w0" {
		t.Errorf("Lookup gives %d, Valid %v, entry %+v", index, ref.Valid(), p.Entries()[1])
	}
	for index, want := range map[int]string{1: "was deleted from w0", 5: "GID index 5 is empty", -1: "outside", gidtable.Size: "outside"} {
		if _, err := p.Hold(index); !errors.Is(err, gidtable.ErrNoGID) || !strings.Contains(err.Error(), want) {
			t.Errorf("Hold(%d) = %v, want %q", index, err, want)
		}
	}
	ref.Release()
	ref.Release()
	p.expect(t, "LinkUp 0:LL 1:10.0.0.1(pending_del) 2:10.0.0.1")
	clone.Release()
	p.expect(t, "LinkUp 0:LL 1:10.0.1.1 2:10.0.0.1", p.add("10.0.1.1/24"))
	ref.Clone().Release() // must not free the slot's new entry
	p.expect(t, "LinkUp 0:LL 1:10.0.1.1 2:10.0.0.1")
}

func TestOwns(t *testing.T) {
	p := newPort(true)
	ref := hold(t, p, 0)
	if ref.Release(); !p.Owns(ref) {
		t.Error("the table disowns its released reference")
	}
	for name, r := range map[string]*gidtable.Ref{"nil": nil, "zero": {}, "another table's": hold(t, newPort(true), 0)} {
		if p.Owns(r) {
			t.Errorf("the table owns %s reference", name)
		}
	}
}

func TestHeldDefaultGIDBlocksTheNewOne(t *testing.T) {
	p := newPort(false)
	ref := hold(t, p, 0)
	p.expect(t, "Disabled 0:LL(pending_del)", p.m.SetMAC(base, otherMAC))
	ref.Release()
	p.expect(t, "Disabled")
	p.expect(t, "LinkUp 0:LL2", p.m.SetUp(base, true))
}

func TestChanges(t *testing.T) {
	p := newPort(true)
	ref := hold(t, p, 0)
	var got []string
	for _, e := range slices.Concat(p.add("fd00::1/64"), p.m.SetMTU(base, 9000), p.m.SetCarrier(base, false), p.m.Remove(base)) {
		for _, c := range p.Apply(e) {
			got = append(got, fmt.Sprint(c.Kind, " ", c.Entry.Index, " ", c.Port.Physical))
		}
		if again := p.Apply(e); again != nil {
			t.Errorf("repeating %+v gives %+v", e, again)
		}
	}
	want := []string{"GID added 1 LinkUp", "port changed 0 Polling", "port changed 0 Disabled", "GID deleted 1 Disabled", "GID deleted 0 Disabled", "removed 0 Disabled"}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
	if last := ref.Interface(); last.Name != "v0" || last.Up {
		t.Errorf("the last known interface is %+v", last)
	}
	p.expect(t, "Disabled 0:LL(pending_del)", newPort(true).m.Events())
}

func TestActiveMTU(t *testing.T) {
	p := newPort(true)
	for linkMTU, want := range map[int]roce.MTU{68: 256, 591: 256, 592: 512, 1103: 512, 1104: 1024, 2128: 2048, 4175: 2048, 4176: 4096, 65535: 4096} {
		if p.do(p.m.SetMTU(base, linkMTU)); p.Port().MTU != want {
			t.Errorf("link MTU %d gives %d, want %d", linkMTU, p.Port().MTU, want)
		}
	}
}

func numbered(i int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 7, byte(i >> 8), byte(i)}), 32)
}

func TestFullTableAndLookup(t *testing.T) {
	p := newPort(true)
	p.do(p.m.AddUpper(gidtable.Interface{Index: 3, Name: "vl", VLAN: 7, Up: true}))
	for i := 2; i <= gidtable.Size; i++ {
		p.do(p.m.AddAddr(base, numbered(i)))
	}
	ll := gidtable.DefaultGID(baseMAC)
	for _, c := range []struct {
		gid         netip.Addr
		iface, want int
	}{
		{ll, 0, 0}, {ll.WithZone("vl"), 3, 1}, {ll, 9, -1}, {numbered(1023).Addr(), base, 1023}, {numbered(1024).Addr(), 0, -1},
		{netip.AddrFrom16(numbered(77).Addr().As16()), 0, 77}, {numbered(77).Addr(), 3, -1}, {netip.Addr{}, 0, -1},
	} {
		if got, ok := p.Lookup(c.gid, c.iface); ok != (c.want >= 0) || ok && got != c.want {
			t.Errorf("Lookup(%v, %d) = %d, %v, want %d", c.gid, c.iface, got, ok, c.want)
		}
	}
	if n := testing.AllocsPerRun(10, func() { p.Lookup(ll, 3) }); n != 0 {
		t.Errorf("Lookup allocates %v times", n)
	}
}

func TestConcurrentUse(t *testing.T) {
	p := newPort(true)
	var users sync.WaitGroup
	for range 3 {
		users.Go(func() {
			for range 2000 {
				index, _ := p.Lookup(numbered(1).Addr(), 0)
				if ref, err := p.Hold(index); err == nil {
					_, _ = ref.Valid(), ref.Interface()
					ref.Release()
				}
			}
		})
	}
	for i := range 500 {
		p.do(p.m.AddAddr(base, numbered(1)), p.m.SetMTU(base, 1500+i), p.m.RemoveAddr(base, numbered(1)))
	}
	users.Wait()
	p.expect(t, "LinkUp 0:LL")
}

func TestModelRefusesWhatTheKernelWould(t *testing.T) {
	m := newPort(false).m
	m.AddUpper(gidtable.Interface{Index: 3, Name: "vl", VLAN: 7})
	before := m.Clone()
	for i, events := range [][]gidtable.Event{
		m.SetUp(9, true), m.SetUp(3, true), m.SetCarrier(3, false), m.SetMTU(base, 67), m.SetMTU(3, 1501),
		m.SetMAC(base, roce.MAC{1}), m.Rename(3, "v0"), m.AddAddr(base, netip.Prefix{}), m.AddAddr(base, prefix("ff02::1/64")),
		m.RemoveAddr(base, prefix("10.0.0.1/8")), m.AddUpper(gidtable.Interface{Index: 4, Name: "x", VLAN: 7}),
		m.AddUpper(gidtable.Interface{Index: 4, Name: "x"}), new(gidtable.Model).AddUpper(gidtable.Interface{Index: 4, Name: "x", VLAN: 1}),
	} {
		if events != nil {
			t.Errorf("change %d gives %+v", i, events)
		}
	}
	if diff := before.Diff(m); diff != nil {
		t.Errorf("the model changed: %+v", diff)
	}
}

func ExampleTable() {
	eth0 := gidtable.NewModel(gidtable.Interface{Index: 2, Name: "eth0", MAC: roce.MAC{2, 0, 0, 0, 0, 1}, Up: true, Carrier: true})
	eth0.AddAddr(2, netip.MustParsePrefix("192.0.2.1/24"))
	eth0.AddAddr(2, netip.MustParsePrefix("2001:db8::1/64"))

	table := gidtable.New()
	for _, e := range append(eth0.Events(), eth0.SetUp(2, false)...) {
		table.Apply(e)
	}
	fmt.Println(table.Port().Physical)
	for _, e := range table.Entries() {
		fmt.Println(e.Index, e.GID, e.State)
	}
	// Output:
	// Disabled
	// 0 fe80::ff:fe00:1 valid
	// 1 192.0.2.1 valid
}

func TestMissingSaysWhy(t *testing.T) {
	p := newPort(true)
	pointToPoint := gidtable.Event{Kind: gidtable.AddrAdded, Interface: p.Port().Interface, Addr: prefix("192.0.2.9/32"), Peer: netip.MustParseAddr("192.0.2.10")}
	p.do(p.add("192.0.2.1/24"), p.add("192.0.2.1/16"), p.del("192.0.2.1/24"), []gidtable.Event{pointToPoint})
	for i := range gidtable.Size - 1 { // one too many, beside the default GID and the peer
		p.do(p.m.AddAddr(base, numbered(i)))
	}
	tunnel := gidtable.Exclusion{Name: "vx", Addrs: netdev.WithoutIPv6LinkLocal([]netip.Prefix{prefix("fe80::1/64"), prefix("2001:db8::1/64")}), Reason: "a tunnel"}
	want := []string{"192.0.2.1 on v0 has no GID: its netmask was changed", "point-to-point", "all 1024 slots", "2001:db8::1 on vx has no GID: a tunnel"}
	got := p.Missing([]gidtable.Exclusion{tunnel})
	if !slices.EqualFunc(got, want, func(m gidtable.Missing, words string) bool { return strings.Contains(m.String(), words) }) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}
