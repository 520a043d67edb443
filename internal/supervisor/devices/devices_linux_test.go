package devices

import (
	"bytes"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The sandbox has its own interfaces, and its own default socket.
func TestMain(m *testing.M) {
	netnstest.Main()
	m.Run()
}

func open(t *testing.T, o Options) (*Set, error) {
	o.Logger = slog.New(slog.DiscardHandler)
	set, err := Open(t.Context(), o)
	if err == nil {
		t.Cleanup(func() { netnstest.Must(t, errors.Join(set.Close(), set.Close())) })
	}
	return set, err
}

// devicesOf returns what a program would see at first.
func devicesOf(t *testing.T, set *Set) (devices []uverbs.Device) {
	t.Helper()
	var first sync.Once
	backend, err := set.Connect(func(n uverbs.Notice) { first.Do(func() { devices = n.Devices }) })
	netnstest.Must(t, err)
	backend.Close()
	return devices
}

func startDaemon(t *testing.T, cfg daemon.Config) error {
	d, err := daemon.Start(cfg)
	if err == nil {
		t.Cleanup(func() { d.Close() })
	}
	return err
}

func TestPrivateDeviceTakesAfterTheHostsInterface(t *testing.T) {
	host := netnstest.Pair(t, 1500).A
	var set *Set
	netnstest.Must(t, host.Do(func() (err error) {
		set, err = open(t, Options{})
		return err
	}))
	d := devicesOf(t, set)[0]
	has := func(a netip.Addr) bool {
		return slices.ContainsFunc(d.GIDs, func(g uverbs.GID) bool { return g.Value == a.As16() })
	}
	if d.Interface != host.Link || !d.Active || d.GIDs[1].Value != host.IPv4.Addr().As16() || !has(host.IPv6.Addr()) {
		t.Errorf("got %+v", d)
	}
}

func TestPrivateDeviceServesItsOwnSocket(t *testing.T) {
	netnstest.Require(t)
	rule, err := fault.Parse("drop op=dreq count=1")
	netnstest.Must(t, err)
	// The socket is that of an enclosing gorxe exec.
	set, err := open(t, Options{Socket: ownSocketPrefix + "outer", Faults: []fault.Rule{rule}})
	netnstest.Must(t, err)
	if gid := devicesOf(t, set)[0].GIDs[1].Value; netip.AddrFrom16(gid).Unmap().String() != "127.0.0.1" {
		t.Errorf("without interfaces GID 1 is %x", gid)
	}
	faults, err := daemon.FaultListCall().Ask(t.Context(), daemon.Target{Socket: set.Socket}, daemon.None{}, nil)
	if err != nil || len(faults) != 1 {
		t.Errorf("the faults are %v (%v)", faults, err)
	}
}

func TestTraceEndsBeforeTheDeviceIsClosed(t *testing.T) {
	netnstest.Require(t)
	var made, destroyed atomic.Int32
	set, err := open(t, Options{Trace: trace.RecorderFunc(func(e trace.Event) {
		switch e.Name {
		case trace.ObjectCreate:
			made.Add(1)
		case trace.ObjectDestroy:
			destroyed.Add(1)
		}
	})})
	netnstest.Must(t, err)
	_, err = set.host.Manager().Devices()[0].AllocPD()
	netnstest.Must(t, errors.Join(err, set.Close()))
	if made.Load() != 1 || destroyed.Load() != 0 {
		t.Errorf("the trace has %d objects made and %d destroyed", made.Load(), destroyed.Load())
	}
}

// attachUnder returns the interface that a Go program would get by that name.
func attachUnder(t *testing.T, set *Set, name string) (string, error) {
	for _, v := range set.Environ([]string{ctlsock.InterfaceEnv + "=outer"}) {
		key, value, _ := strings.Cut(v, "=")
		t.Setenv(key, value)
		defer os.Unsetenv(key)
	}
	dev, err := rxe.Attach(name, rxe.Config{})
	if err != nil {
		return "", err
	}
	defer dev.Close()
	return dev.Port().Interface.Name, nil
}

func TestGoProgramReachesOwnAndSharedDevices(t *testing.T) {
	netnstest.Must(t, netnstest.Pair(t, 1500).A.Do(func() error {
		veth := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "own"}, PeerName: "shared"}
		if err := errors.Join(netlink.LinkAdd(veth), startDaemon(t, daemon.Config{Socket: ctlsock.Default, Interfaces: []string{"shared"}})); err != nil {
			return err
		}
		set, err := open(t, Options{Interfaces: []string{"own", "shared"}})
		if err != nil {
			return err
		}
		for name, want := range map[string]string{"": "own", "rxe0": "own", "rxe1": "shared", "shared": "shared"} {
			if got, err := attachUnder(t, set, name); got != want {
				t.Errorf("%q gives %q (%v)", name, got, err)
			}
		}
		return nil
	}))
}

func TestNamedDaemonIsShared(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	if _, err := open(t, Options{Socket: socket}); !errors.Is(err, ctlsock.ErrNoDaemon) {
		t.Errorf("without a daemon: %v", err)
	}
	newLink := func(name string, index int) link.Link {
		return link.NewLoopback(gidtable.Interface{Name: name, Index: index, MTU: 1500, MAC: [6]byte{2, 5: byte(index)}})
	}
	netnstest.Must(t, startDaemon(t, daemon.Config{Socket: socket, Links: []link.Link{newLink("one", 1), newLink("two", 2)}}))
	for name, want := range map[string][]string{"": {"one", "two"}, "two": {"two"}, "two one": {"two", "one"}} {
		set, err := open(t, Options{Socket: socket, Interfaces: strings.Fields(name)})
		netnstest.Must(t, err)
		var got []string
		for _, d := range devicesOf(t, set) {
			got = append(got, d.Interface)
		}
		if !slices.Equal(got, want) || set.Socket != socket {
			t.Errorf("interface %q gives %v behind %q", name, got, set.Socket)
		}
		if iface, err := attachUnder(t, set, ""); iface != want[0] {
			t.Errorf("with %q, a Go program attaches to %q (%v)", name, iface, err)
		}
	}

	// A program's rules are its own.
	rule, err := fault.Parse("link-down")
	netnstest.Must(t, err)
	set, err := open(t, Options{Socket: socket, Checker: new(check.Checker), Faults: []fault.Rule{rule}})
	netnstest.Must(t, err)
	status, err := daemon.StatusCall().Ask(t.Context(), daemon.Target{Socket: socket}, daemon.None{}, nil)
	if err != nil || status.Devices[0].State != "active" || devicesOf(t, set)[0].Active {
		t.Errorf("with a program's link down, the daemon's is %+v (%v)", status.Devices, err)
	}

	rule, err = fault.Parse("device-remove")
	netnstest.Must(t, err)
	_, err = daemon.FaultAddCall().Ask(t.Context(), daemon.Target{Socket: socket}, rule, nil)
	netnstest.Must(t, err)
	for err == nil || !strings.Contains(err.Error(), "no device now: a fault rule") {
		// The daemon sees each removal a moment later, and until then refuses in other words.
		if _, err = open(t, Options{Socket: socket}); err != nil && strings.Contains(err.Error(), "needs an interface") {
			t.Fatalf("without a device: %v", err)
		}
	}
}

func TestInterfaceIsOpenedOrSharedWithItsOwner(t *testing.T) {
	host := netnstest.Pair(t, 1500).A
	try := func(name string) (set *Set, err error) {
		netnstest.Must(t, host.Do(func() error {
			set, err = open(t, Options{Interfaces: strings.Fields(name)})
			return nil
		}))
		return set, err
	}
	own, err := try(host.Link)
	netnstest.Must(t, err)
	if _, err := try(host.Link); !errors.Is(err, link.ErrInUse) {
		t.Errorf("an interface that another program has: %v", err)
	}
	netnstest.Must(t, own.Close())

	netnstest.Must(t, host.Do(func() error {
		return startDaemon(t, daemon.Config{Socket: ctlsock.Default, Interfaces: []string{host.Link}})
	}))
	for _, name := range []string{host.Link, "rxe0"} {
		set, err := try(name)
		netnstest.Must(t, err)
		if devices := devicesOf(t, set); !set.host.OnlyShares() || devices[0].Interface != host.Link {
			t.Errorf("%s gives %+v", name, devices)
		}
	}
	if _, err := try("nosuch0"); !errors.Is(err, link.ErrNoInterface) {
		t.Errorf("a name that nobody has: %v", err)
	}
}

func TestDropsAreReportedEverLess(t *testing.T) {
	var log bytes.Buffer
	r := &dropReporter{log: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug})), counts: map[string]int{}}
	for range 100 {
		r.Record(trace.Event{Name: trace.PacketDrop, Status: "common"})
		r.Record(trace.Event{Name: trace.ObjectCreate, Status: "other"})
	}
	r.Record(trace.Event{Name: trace.PacketDrop, Status: "rare"})
	for reason, want := range map[string]int{"(common)": 7, "(rare)": 1, "(other)": 0} {
		if got := strings.Count(log.String(), reason); got != want {
			t.Errorf("%s is reported %d times, want %d", reason, got, want)
		}
	}
}
