package rxetest

import (
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// fabric is what a network is made of: memory, or Linux's interfaces.
type fabric interface {
	// plug makes an interface without addresses.
	plug(name string, mac roce.MAC) (port, error)
	// isolate puts ports on a switch of their own.
	isolate(ports []port) error
	reshape(shape)
	close() error
}

// shape is what the switch does to every packet. Zero means no delay or no limit.
type shape struct {
	latency   time.Duration
	bandwidth int64
	mtu       int
}

// port is a host's interface. A change that has been made already is no error.
type port interface {
	// open returns a link to the interface. The one before it has been closed.
	open(link.Config) (link.Link, error)
	// within runs f where the processes that it starts have the interface, if they can.
	within(f func() error) error
	setUp(bool) error
	setCarrier(bool) error
	setMTU(int) error
	addAddr(netip.Prefix) error
	removeAddr(netip.Prefix) error
	flush() error
	remove() error
}

type memoryFabric struct{ *link.Network }

func newMemoryFabric() fabric { return memoryFabric{link.NewNetwork()} }

func (f memoryFabric) plug(name string, mac roce.MAC) (port, error) {
	m := f.AddHost(name)
	if m.Interface().MAC != mac {
		m.SetUp(false) // so that the link-local address follows the MAC
		m.SetMAC(mac)
	}
	return memoryPort{m}, nil
}

func (f memoryFabric) isolate(ports []port) error {
	side := make([]*link.Memory, len(ports))
	for i, p := range ports {
		side[i] = p.(memoryPort).Memory
	}
	f.Partition(side...)
	return nil
}

func (f memoryFabric) reshape(s shape) {
	f.SetLatency(s.latency)
	f.SetBandwidth(s.bandwidth)
	f.SetSwitchMTU(s.mtu)
}

func (memoryFabric) close() error { return nil }

type memoryPort struct{ *link.Memory }

func (p memoryPort) open(link.Config) (link.Link, error) { return p.Reopen(), nil }
func (p memoryPort) within(f func() error) error         { return f() }
func (p memoryPort) setUp(up bool) error                 { p.SetUp(up); return nil }
func (p memoryPort) setCarrier(on bool) error            { p.SetCarrier(on); return nil }
func (p memoryPort) setMTU(mtu int) error                { p.SetMTU(mtu); return nil }
func (p memoryPort) addAddr(a netip.Prefix) error        { p.AddAddr(a); return nil }
func (p memoryPort) removeAddr(a netip.Prefix) error     { p.RemoveAddr(a); return nil }
func (p memoryPort) flush() error                        { p.FlushAddrs(); return nil }
func (p memoryPort) remove() error                       { p.Remove(); return nil }
