package fabric

import (
	"net/netip"

	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/rxe/link"
)

type memorySwitch struct{ *link.Network }

func (f memorySwitch) plug(p *Port, _ nic) (nic, error) {
	m := f.AddHost(p.Name)
	if m.Interface().MAC != p.MAC {
		m.SetUp(false) // so that the link-local address follows the MAC
		m.SetMAC(p.MAC)
	}
	return memoryNIC{m}, nil
}

func (f memorySwitch) isolate(nics []nic) error {
	side := make([]*link.Memory, len(nics))
	for i, p := range nics {
		side[i] = p.(memoryNIC).Memory
	}
	f.Partition(side...)
	return nil
}

func (f memorySwitch) setShape(s shaping.Shape) {
	f.SetLatency(s.Latency)
	f.SetBandwidth(s.Bandwidth)
	f.SetSwitchMTU(s.MTU)
}

func (memorySwitch) close() error { return nil }

type memoryNIC struct{ *link.Memory }

func (p memoryNIC) open(link.Config) (link.Link, error) { return p.Reopen(), nil }
func (p memoryNIC) within(f func() error) error         { return f() }
func (memoryNIC) namespace() string                     { return "" }
func (memoryNIC) detach() error                         { return nil }
func (p memoryNIC) setUp(up bool) error                 { p.SetUp(up); return nil }
func (p memoryNIC) setCarrier(on bool) error            { p.SetCarrier(on); return nil }
func (p memoryNIC) setMTU(mtu int) error                { p.SetMTU(mtu); return nil }
func (p memoryNIC) addAddr(a netip.Prefix) error        { p.AddAddr(a); return nil }
func (p memoryNIC) removeAddr(a netip.Prefix) error     { p.RemoveAddr(a); return nil }
func (p memoryNIC) flush() error                        { p.FlushAddrs(); return nil }
func (p memoryNIC) remove() error                       { p.Remove(); return nil }
