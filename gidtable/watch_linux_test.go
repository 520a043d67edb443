package gidtable_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/roce"
)

func TestMain(m *testing.M) {
	netnstest.Main()
	goleak.VerifyTestMain(m)
}

// patience is how long a test waits for what should happen at once.
const patience = 30 * time.Second

// watched is a veth, v0, with its peer v1 up, and what a watcher says about it.
type watched struct {
	*netns.Namespace
	t       *testing.T
	watcher *gidtable.Watcher
	table   *gidtable.Table
	calls   atomic.Int64 // deliveries begun

	mu      sync.Mutex // holding it stalls the watcher
	mirror  gidtable.Model
	biggest int // the most events in one delivery
}

func newVeth(t *testing.T) *watched {
	w := &watched{Namespace: netnstest.Namespace(t, "gid"), t: t, table: gidtable.New()}
	w.must(w.Sysctl("ipv4/conf/all/promote_secondaries", "0"), w.Sysctl("ipv4/conf/default/promote_secondaries", "0"),
		w.AddVeth("v0", w.Namespace, "v1"), w.SetMAC("v0", baseMAC), w.SetUp("v1", true))
	return w
}

func (w *watched) must(errs ...error) {
	w.t.Helper()
	netnstest.Must(w.t, errors.Join(errs...))
}

func (w *watched) watch() *watched {
	var err error
	w.watcher, err = gidtable.Watch(gidtable.WatchConfig{Interface: "v0", Namespace: w.Path()}, func(events []gidtable.Event) {
		w.calls.Add(1)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.biggest = max(w.biggest, len(events))
		for _, e := range events {
			w.mirror.Apply(e)
			w.table.Apply(e)
		}
	})
	w.must(err)
	w.t.Cleanup(func() { w.must(w.watcher.Close()) })
	return w
}

// await waits for the kernel's own background work to make got() equal want.
func (w *watched) await(want string, got func() string) {
	w.t.Helper()
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		w.must(w.watcher.Sync(w.t.Context()))
		w.mu.Lock()
		s := got()
		w.mu.Unlock()
		if s == want {
			return
		}
		if time.Since(start) > patience {
			w.t.Fatalf("got  %s\nwant %s", s, want)
		}
	}
}

func (w *watched) expect(want string, errs ...error) {
	w.t.Helper()
	w.must(errs...)
	w.await(want, func() string { return describe(w.table) })
}

func TestWatchStartsWithTheStateInListOrder(t *testing.T) {
	w := newVeth(t)
	w.must(w.AddAddr("v0", prefix("fd00::1/64"), prefix("fd00::2/64"), prefix("10.0.0.1/24"), prefix("10.0.0.2/24"), prefix("10.0.1.1/24")))
	const addrs = " 1:10.0.0.1 2:10.0.1.1 3:10.0.0.2 4:fd00::2 5:fd00::1"
	if got := describe(w.watch().table); got != "Disabled 0:LL"+addrs {
		t.Fatalf("when Watch returns, the table is %s", got)
	}
	w.expect("Disabled 0:LL2"+addrs, w.SetMAC("v0", otherMAC))
}

func TestSyncCoversEarlierChanges(t *testing.T) {
	w := newVeth(t).watch()
	for i := range 200 {
		w.must(w.AddAddr("v0", numbered(i)), w.watcher.Sync(t.Context()))
		if _, ok := w.table.Lookup(numbered(i).Addr(), 0); !ok {
			t.Fatalf("address %d is missing after Sync", i)
		}
	}
}

func TestWatchAndSyncNeedNoPrivilege(t *testing.T) {
	w := newVeth(t)
	w.must(w.Do(func() error {
		// Capabilities belong to the thread, which Do has locked.
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		w.must(unix.Capget(&header, &all[0]))
		none := all
		none[0].Effective, none[1].Effective = 0, 0
		w.must(unix.Capset(&header, &none[0]))
		defer unix.Capset(&header, &all[0])
		watcher, err := gidtable.Watch(gidtable.WatchConfig{Interface: "v0"}, func([]gidtable.Event) {})
		if err != nil {
			return err
		}
		return errors.Join(watcher.Sync(t.Context()), watcher.Close())
	}))
}

func TestWatchFollowsUppers(t *testing.T) {
	w := newVeth(t).watch()
	// Neither the peer nor a bridge is an upper, until v0 is the bridge's port.
	w.expect("Disabled 0:LL", w.AddAddr("v1", prefix("10.9.0.1/24")), w.AddBridge("br"), w.SetUp("br", false),
		w.SetMAC("br", otherMAC), w.AddAddr("br", prefix("10.1.0.1/24")), w.AddMacvlan("top", "br"), w.AddAddr("top", prefix("10.2.0.1/24")))
	w.expect("Disabled 0:LL 1:10.1.0.1@br 2:10.2.0.1@top", w.SetMaster("v0", "br"))
	w.expect("Disabled 0:LL 1:10.0.0.1", w.SetMaster("v0", ""), w.AddAddr("v0", prefix("10.0.0.1/24")))
	w.expect("Disabled 0:LL 1:10.0.0.1 2:10.0.0.1@mv", w.Rename("v0", "w0"), w.AddMacvlan("mv", "w0"), w.AddAddr("mv", prefix("10.0.0.1/24")))
	w.expect("Disabled", w.Remove("w0"), w.AddVeth("v0", w.Namespace, "v1"))
}

func TestTentativeLinkLocalAddressTakesItsSlotAtOnce(t *testing.T) {
	w := newVeth(t).watch()
	// With this many probes the kernel does not announce the address during the test.
	w.must(w.SetUp("v0", true), w.AddMacvlan("mv", "v0"), w.SetMAC("mv", otherMAC),
		w.Sysctl("ipv6/conf/mv/accept_dad", "1"), w.Sysctl("ipv6/conf/mv/dad_transmits", "200"))
	w.expect("LinkUp 0:LL 1:LL2@mv", w.SetUp("mv", true))
	w.expect("LinkUp 0:LL", w.SetUp("mv", false))
}

func TestPeerAddressAndPromotion(t *testing.T) {
	w := newVeth(t).watch()
	link, err := w.Netlink().LinkByName("v0")
	w.must(err)
	addr := &netlink.Addr{IPNet: netlink.NewIPNet(net.IP{10, 5, 0, 1}), Peer: netlink.NewIPNet(net.IP{10, 5, 0, 2})}
	w.expect("Disabled 0:LL 1:10.5.0.2", w.Netlink().AddrAdd(link, addr))
	w.expect("Disabled 0:LL2 1:10.0.0.2 2:10.0.1.1 3:10.0.0.3", w.Flush("v0"), w.Sysctl("ipv4/conf/v0/promote_secondaries", "1"),
		w.AddAddr("v0", prefix("10.0.0.1/24"), prefix("10.0.0.2/24"), prefix("10.0.0.3/24")), w.RemoveAddr("v0", prefix("10.0.0.1/24")),
		w.AddAddr("v0", prefix("10.0.1.1/24")), w.SetMAC("v0", otherMAC))
}

func TestWatchRecoversFromOverflow(t *testing.T) {
	w := newVeth(t)
	w.must(w.AddAddr("v0", prefix("10.0.0.1/24"), prefix("10.0.1.1/24")))
	w.watch()
	kept, err := w.table.Hold(1)
	w.must(err)

	const added = 1500
	w.mu.Lock()
	calls := w.calls.Load()
	errs := []error{w.AddAddr("v0", numbered(0))}
	for start := time.Now(); w.calls.Load() == calls && time.Since(start) < patience; {
		time.Sleep(time.Millisecond) // until the watcher has stalled
	}
	for i := 1; i < added; i++ {
		errs = append(errs, w.AddAddr("v0", numbered(i)))
	}
	// The addition of the second is still queued, and its removal is lost.
	errs = append(errs, w.RemoveAddr("v0", prefix("10.0.1.1/24")), w.RemoveAddr("v0", numbered(1)), w.SetMTU("v0", 9000))
	stalled, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	syncErr := w.watcher.Sync(stalled)
	w.mu.Unlock()
	w.must(append(errs, w.watcher.Sync(t.Context()))...)

	w.mu.Lock()
	defer w.mu.Unlock()
	iface, _ := w.mirror.Base()
	addrs := w.mirror.Addrs(iface.Index)
	if len(addrs) != added || slices.Contains(addrs, numbered(1)) || slices.Contains(addrs, prefix("10.0.1.1/24")) || iface.MTU != 9000 {
		t.Errorf("after recovery there are %d addresses, want %d, and the MTU is %d", len(addrs), added, iface.MTU)
	}
	if !kept.Valid() || len(w.table.Entries()) != gidtable.Size {
		t.Errorf("the untouched entry is valid: %v; there are %d entries", kept.Valid(), len(w.table.Entries()))
	}
	if w.biggest < 100 || !errors.Is(syncErr, context.DeadlineExceeded) {
		t.Errorf("no overflow: the biggest delivery had %d events, and the stalled Sync gave %v", w.biggest, syncErr)
	}
}

func TestWatchErrorsAndClose(t *testing.T) {
	w := newVeth(t).watch()
	for _, c := range []struct {
		cfg  gidtable.WatchConfig
		is   error
		says string
	}{
		{gidtable.WatchConfig{Interface: "eth9", Namespace: w.Path()}, gidtable.ErrNoInterface, "v0, v1"},
		{gidtable.WatchConfig{Interface: "lo"}, gidtable.ErrNotEthernet, "interface lo"},
		{gidtable.WatchConfig{Interface: "v0", Namespace: "/no/such"}, os.ErrNotExist, "/no/such"},
	} {
		if _, err := gidtable.Watch(c.cfg, nil); !errors.Is(err, c.is) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("Watch(%+v) = %v", c.cfg, err)
		}
	}
	w.must(w.watcher.Close())
	if err := w.watcher.Sync(t.Context()); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Sync after Close = %v", err)
	}
}

func show(m *gidtable.Model) (s string) {
	for _, iface := range m.Interfaces() {
		s += fmt.Sprintf("\n\t%+v %v", iface, m.Addrs(iface.Index))
	}
	return s
}

// kernelOrder is show's list of addresses, straight from the kernel.
func (w *watched) kernelOrder(name string) []netip.Prefix {
	link, err := w.Netlink().LinkByName(name)
	w.must(err)
	addrs, err := w.Netlink().AddrList(link, netlink.FAMILY_ALL)
	w.must(err)
	var all []netip.Prefix
	for _, a := range addrs {
		all = append(all, prefix(a.IPNet.String()))
	}
	return all
}

// randomChange makes one change to the kernel and the model. Both may refuse it.
func (w *watched) randomChange(rng *rand.Rand, m *gidtable.Model, serial int) (string, []gidtable.Event, error) {
	pool := strings.Fields("10.0.0.1/24 10.0.0.2/24 10.0.0.3/24 10.0.0.1/16 10.0.1.1/24 fd00::1/64 fd00::2/64 fec0::1/64 fe80::5/64")
	all := m.Interfaces()
	i := all[rng.IntN(len(all))]
	on, addr, name := rng.IntN(3) > 0, prefix(pool[rng.IntN(len(pool))]), fmt.Sprint("n", serial)
	mac := roce.MAC{2, 0, 0, 9, byte(serial >> 8), byte(serial)}
	switch n := rng.IntN(20); {
	case n < 6:
		return fmt.Sprint("add ", addr, " to ", i.Name), m.AddAddr(i.Index, addr), w.AddAddr(i.Name, addr)
	case n < 9:
		return fmt.Sprint("remove ", addr, " from ", i.Name), m.RemoveAddr(i.Index, addr), w.RemoveAddr(i.Name, addr)
	case n < 13:
		return fmt.Sprint(i.Name, " up ", on), m.SetUp(i.Index, on), w.SetUp(i.Name, on)
	case n == 13:
		return fmt.Sprint("carrier ", on), m.SetCarrier(all[0].Index, on), w.SetUp("v1", on)
	case n == 14:
		return "flush " + i.Name, m.FlushAddrs(i.Index), w.Flush(i.Name)
	case n == 15:
		mtu := []int{1279, 1280, 1500, 9000}[rng.IntN(4)]
		return fmt.Sprint(i.Name, " mtu ", mtu), m.SetMTU(i.Index, mtu), w.SetMTU(i.Name, mtu)
	case n == 16:
		return i.Name + " new MAC", m.SetMAC(i.Index, mac), w.SetMAC(i.Name, mac)
	case n == 17 && !i.Up:
		return "rename " + i.Name, m.Rename(i.Index, name), w.Rename(i.Name, name)
	case i.Upper:
		return "delete " + i.Name, m.Remove(i.Index), w.Remove(i.Name)
	}
	w.must(w.AddMacvlan(name, i.Name), w.SetMAC(name, mac))
	upper, err := w.Interface(name)
	return "macvlan " + name, m.AddUpper(gidtable.Interface{Index: upper.Index, Name: name, MAC: mac}), err
}

// settle makes the kernel act on changes of carrier now, lowest interface first.
func (w *watched) settle(m *gidtable.Model) {
	for _, iface := range m.Interfaces() {
		_, err := w.Interface(iface.Name)
		w.must(err)
	}
}

func TestModelAgreesWithTheKernel(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			t.Parallel()
			w, rng := newVeth(t).watch(), rand.New(rand.NewPCG(seed, 0))
			v0, err := w.Interface("v0")
			w.must(err)
			p := port{gidtable.New(), gidtable.NewModel(gidtable.Interface{Index: v0.Index, Name: "v0", MAC: baseMAC, Carrier: true})}
			p.do(p.m.Events())
			var history []string
			defer func() {
				if t.Failed() {
					t.Log("after:\n" + strings.Join(history, "\n"))
				}
			}()
			for step := range 250 {
				what, events, err := w.randomChange(rng, p.m, step)
				history = append(history, fmt.Sprint(what, ": ", err))
				p.do(events)
				w.settle(p.m)
				w.await(describe(p.Table)+show(p.m), func() string { return describe(w.table) + show(&w.mirror) })
				for _, iface := range p.m.Interfaces() {
					if got, want := p.m.Addrs(iface.Index), w.kernelOrder(iface.Name); !slices.Equal(got, want) {
						t.Fatalf("%s has %v in the model and %v in the kernel", iface.Name, got, want)
					}
				}
			}
		})
	}
}
