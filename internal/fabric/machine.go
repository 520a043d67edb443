package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
)

const (
	// MaxInterfaces is how many interfaces a machine can have.
	MaxInterfaces = 8
	// An address has the number of its machine, and from interfaceShift up that of its interface.
	interfaceShift = 12
	maxMachines    = 1<<16 - 2
)

// Subnets are where machines get their addresses. IPv4 is a /16, and IPv6 a /64 or zero.
type Subnets struct{ IPv4, IPv6 netip.Prefix }

// Machine is a host's interfaces. On veth they share a network namespace.
type Machine struct {
	Name string
	// Number counts from 1.
	Number int
	Ports  []*Port
}

// AddMachine plugs in a machine with interfaces of those names. The first interface of the
// first machine ends in .0.1, its second in .16.1, and those of the next in .0.2 and .16.2.
func (f *Fabric) AddMachine(name string, in Subnets, interfaces ...string) (*Machine, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := &Machine{Name: name, Number: len(f.machines) + 1}
	several := f.several || len(interfaces) > 1
	switch err := CheckName(name); {
	case err != nil:
		return nil, err
	case f.machines[name] != nil:
		return nil, fmt.Errorf("there is already a host %q", name)
	case len(interfaces) < 1 || len(interfaces) > MaxInterfaces:
		return nil, fmt.Errorf("a host has from 1 to %d interfaces", MaxInterfaces)
	case m.Number > maxMachines:
		return nil, fmt.Errorf("a network has at most %d hosts", maxMachines)
	case several && m.Number >= 1<<interfaceShift:
		return nil, fmt.Errorf("a network in which a host has several interfaces has at most %d hosts", 1<<interfaceShift-1)
	}
	f.machines[name], f.several = m, several
	for i, iface := range interfaces {
		m.Ports = append(m.Ports, f.newPortLocked(iface, in.addresses(i<<interfaceShift|m.Number)))
	}
	for _, p := range m.Ports {
		p.machine = m.Ports
		if err := p.plugLocked(); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (s Subnets) addresses(number int) (all []netip.Prefix) {
	for _, subnet := range []netip.Prefix{s.IPv4, s.IPv6} {
		if b := subnet.Addr().AsSlice(); subnet.IsValid() {
			b[len(b)-2], b[len(b)-1] = byte(number>>8), byte(number)
			addr, _ := netip.AddrFromSlice(b)
			all = append(all, netip.PrefixFrom(addr, subnet.Bits()))
		}
	}
	return all
}

// Has reports whether one of the machine's interfaces has that MAC.
func (m *Machine) Has(mac roce.MAC) bool {
	return slices.ContainsFunc(m.Ports, func(p *Port) bool { return p.MAC == mac })
}

// Each calls f for each port, and joins the errors.
func (m *Machine) Each(f func(*Port) error) (err error) {
	for _, p := range m.Ports {
		err = errors.Join(err, f(p))
	}
	return err
}
