package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// vethSwitch has a namespace for each host, and one for the switch, in which each
// side of a partition is a bridge.
type vethSwitch struct {
	hub     *netns.Namespace
	hosts   []*netns.Namespace
	bridges int
	outlets int
	shape   atomic.Pointer[shaping.Shape]
	shapers sync.Map // the latest *shaper of each MAC
}

func newVethSwitch() (medium, error) {
	hub, err := netns.NewNamespace("switch")
	if err != nil {
		return nil, err
	}
	f := &vethSwitch{hub: hub}
	f.setShape(shaping.Shape{})
	if err := f.isolate(nil); err != nil {
		return nil, errors.Join(err, hub.Close())
	}
	return f, nil
}

func bridgeName(number int) string { return fmt.Sprint("br", number) }

func (f *vethSwitch) plug(port *Port, beside nic) (nic, error) {
	name, mac, several := port.Name, port.MAC, len(port.machine) > 1
	ns, err := f.namespaceFor(name, beside, several)
	if err != nil {
		return nil, err
	}
	f.outlets++
	p := &vethNIC{sw: f, ns: ns, name: name, mac: mac, outlet: fmt.Sprint("port", f.outlets), several: several, carrier: true}
	if err := f.hub.AddVeth(p.outlet, ns, name); err != nil {
		return nil, err
	}
	return p, errors.Join(ns.SetMAC(name, mac), f.hub.SetMTU(p.outlet, maxMTU),
		f.hub.SetMaster(p.outlet, bridgeName(1)), f.hub.SetUp(p.outlet, true))
}

func (f *vethSwitch) namespaceFor(name string, beside nic, several bool) (*netns.Namespace, error) {
	if beside != nil {
		return beside.(*vethNIC).ns, nil
	}
	ns, err := netns.NewNamespace(name)
	if err != nil {
		return nil, err
	}
	if f.hosts = append(f.hosts, ns); several {
		err = ns.SeparateInterfaces()
	}
	return ns, err
}

func (f *vethSwitch) isolate(nics []nic) error {
	f.bridges++
	bridge := bridgeName(f.bridges)
	err := f.hub.AddBridge(bridge)
	for _, p := range nics {
		err = errors.Join(err, f.hub.SetMaster(p.(*vethNIC).outlet, bridge))
	}
	return err
}

func (f *vethSwitch) setShape(s shaping.Shape) { f.shape.Store(&s) }

func (f *vethSwitch) close() error {
	err := f.hub.Close()
	for _, ns := range f.hosts {
		err = errors.Join(err, ns.Close())
	}
	return err
}

// vethNIC is a veth pair. Its outlet is the end in the switch.
type vethNIC struct {
	sw           *vethSwitch
	ns           *netns.Namespace
	name, outlet string
	mac          roce.MAC
	several      bool // its namespace has other interfaces
	up, carrier  bool
}

func (p *vethNIC) open(cfg link.Config) (link.Link, error) {
	cfg.Namespace = p.ns.Path()
	socket, err := link.Open(p.name, cfg)
	if err != nil {
		return nil, err
	}
	return newShaper(socket, p.sw, p.mac), nil
}

func (p *vethNIC) within(f func() error) error { return p.ns.Do(f) }
func (p *vethNIC) namespace() string           { return p.ns.Path() }
func (p *vethNIC) detach() error               { return p.sw.hub.SetMaster(p.outlet, "") }

func (p *vethNIC) setUp(up bool) error {
	p.up = up
	return errors.Join(p.ns.SetUp(p.name, up), p.settle())
}

func (p *vethNIC) setCarrier(carrier bool) error {
	p.carrier = carrier
	return errors.Join(p.sw.hub.SetUp(p.outlet, carrier), p.settle())
}

// settle waits until the kernel, which does so in the background, has noticed the carrier.
func (p *vethNIC) settle() error {
	if p.up && p.carrier {
		return errors.Join(p.ns.WaitRunning(p.name), p.sw.hub.WaitRunning(p.outlet))
	}
	return p.ns.WaitStopped(p.name)
}

func (p *vethNIC) addAddr(addr netip.Prefix) error {
	err := p.ns.RestoreAddr(p.name, addr)
	if err != nil || !p.several || !p.up {
		return err
	}
	// The kernel may lack policy routing. RDMA keeps to its interface without.
	if err = p.ns.RouteFrom(p.name, addr); errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EAFNOSUPPORT) {
		return nil
	}
	return err
}

func (p *vethNIC) setMTU(mtu int) error { return p.ns.SetMTU(p.name, mtu) }
func (p *vethNIC) flush() error         { return p.ns.Flush(p.name) }
func (p *vethNIC) remove() error        { return p.ns.Remove(p.name) }

func (p *vethNIC) removeAddr(addr netip.Prefix) error {
	if err := p.ns.RemoveAddr(p.name, addr); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return err
	}
	return nil
}
