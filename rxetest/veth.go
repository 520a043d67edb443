package rxetest

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// vethFabric has a namespace for each host, and one for the switch, in which each
// side of a partition is a bridge.
type vethFabric struct {
	hub     *lab.Namespace
	hosts   []*lab.Namespace
	bridges int
	shape   atomic.Pointer[shape]
}

func newVethFabric(t T) fabric {
	t.Helper()
	if inBubble() {
		t.Fatalf("rxetest: Veth needs real time: leave it out, or make the network outside the synctest bubble")
	}
	if !lab.Inside() {
		if err := lab.Check(); err != nil {
			skip(t, err)
		}
		t.Fatalf("rxetest: Veth needs this line in the package's tests:\n\tfunc TestMain(m *testing.M) { rxetest.Main(m) }")
	}
	hub, err := lab.NewNamespace("switch")
	if err != nil {
		skip(t, err)
	}
	f := &vethFabric{hub: hub}
	f.shape.Store(new(shape))
	if err := f.isolate(nil); err != nil {
		skip(t, errors.Join(err, hub.Close()))
	}
	return f
}

func bridgeName(number int) string { return fmt.Sprint("br", number) }

func (f *vethFabric) plug(name string, mac roce.MAC) (port, error) {
	ns, err := lab.NewNamespace(name)
	if err != nil {
		return nil, err
	}
	f.hosts = append(f.hosts, ns)
	p := &vethPort{fabric: f, ns: ns, name: name, outlet: fmt.Sprint("port", len(f.hosts)), carrier: true}
	if err := f.hub.AddVeth(p.outlet, ns, name); err != nil {
		return nil, err
	}
	return p, errors.Join(ns.SetMAC(name, mac), f.hub.SetMTU(p.outlet, maxMTU),
		f.hub.SetMaster(p.outlet, bridgeName(1)), f.hub.SetUp(p.outlet, true))
}

func (f *vethFabric) isolate(ports []port) error {
	f.bridges++
	bridge := bridgeName(f.bridges)
	err := f.hub.AddBridge(bridge)
	for _, p := range ports {
		err = errors.Join(err, f.hub.SetMaster(p.(*vethPort).outlet, bridge))
	}
	return err
}

func (f *vethFabric) reshape(s shape) { f.shape.Store(&s) }

func (f *vethFabric) close() error {
	err := f.hub.Close()
	for _, ns := range f.hosts {
		err = errors.Join(err, ns.Close())
	}
	return err
}

// vethPort is a veth pair. Its outlet is the end in the switch.
type vethPort struct {
	fabric       *vethFabric
	ns           *lab.Namespace
	name, outlet string
	up, carrier  bool
}

func (p *vethPort) open(cfg link.Config) (link.Link, error) {
	cfg.Namespace = p.ns.Path()
	socket, err := link.Open(p.name, cfg)
	if err != nil {
		return nil, err
	}
	return newShaper(socket, &p.fabric.shape), nil
}

func (p *vethPort) within(f func() error) error { return p.ns.Do(f) }

func (p *vethPort) setUp(up bool) error {
	p.up = up
	return errors.Join(p.ns.SetUp(p.name, up), p.settle())
}

func (p *vethPort) setCarrier(carrier bool) error {
	p.carrier = carrier
	return errors.Join(p.fabric.hub.SetUp(p.outlet, carrier), p.settle())
}

// settle waits until the kernel, which does so in the background, has noticed the carrier.
func (p *vethPort) settle() error {
	if p.up && p.carrier {
		return errors.Join(p.ns.WaitRunning(p.name), p.fabric.hub.WaitRunning(p.outlet))
	}
	return p.ns.WaitStopped(p.name)
}

func (p *vethPort) addAddr(addr netip.Prefix) error { return p.ns.RestoreAddr(p.name, addr) }
func (p *vethPort) setMTU(mtu int) error            { return p.ns.SetMTU(p.name, mtu) }
func (p *vethPort) flush() error                    { return p.ns.Flush(p.name) }
func (p *vethPort) remove() error                   { return p.ns.Remove(p.name) }

func (p *vethPort) removeAddr(addr netip.Prefix) error {
	if err := p.ns.RemoveAddr(p.name, addr); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return err
	}
	return nil
}
