// Package fabric is an Ethernet switch and the interfaces that are plugged into it,
// either in memory or made of Linux's network namespaces. It knows nothing of RDMA
// devices and calls none, so its methods may be called from a device's packet path.
package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"sync"

	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Kind is what a fabric is made of.
type Kind string

// The kinds. Veth needs the sandbox of package netns, or root.
const (
	Veth   Kind = "veth"
	Memory Kind = "memory"
)

// An interface with less than minMTU would lose IPv6.
const minMTU, maxMTU = 1280, 9216

// Check reports why no fabric of this kind can be built here, or nil if one can.
func (k Kind) Check() error {
	f, _, _, err := NewPair(k)
	if err != nil {
		return err
	}
	return f.Close()
}

// medium is the switch of one kind of fabric.
type medium interface {
	// plug makes the port's interface, without addresses. beside is another of its machine, or nil.
	plug(p *Port, beside nic) (nic, error)
	// isolate puts interfaces on a switch of their own.
	isolate([]nic) error
	setShape(shaping.Shape)
	close() error
}

// Fabric is a switch. It and its ports are safe for concurrent use.
type Fabric struct {
	medium medium

	mu    sync.Mutex // also guards the ports
	ports []*Port
	mtu   int
	shape shaping.Shape
	sides int // how many partitions were made

	machines map[string]*Machine
	several  bool // one of them has several interfaces
}

// New returns a fabric without ports, delay or loss, with an MTU of 1500.
func New(k Kind) (f *Fabric, err error) {
	f = &Fabric{mtu: 1500, machines: map[string]*Machine{}}
	switch k {
	case Memory:
		f.medium = memorySwitch{link.NewNetwork()}
	case Veth:
		f.medium, err = newVethSwitch()
	default:
		err = fmt.Errorf("there is no lab %q: choose %s or %s", k, Veth, Memory)
	}
	return f, err
}

// NewPair returns a fabric with two ports named eth0, at 192.0.2.1/24 and 192.0.2.2/24.
func NewPair(k Kind) (f *Fabric, a, b *Port, err error) {
	if f, err = New(k); err != nil {
		return nil, nil, nil, err
	}
	if a, err = f.Plug("eth0", netip.MustParsePrefix("192.0.2.1/24")); err == nil {
		b, err = f.Plug("eth0", netip.MustParsePrefix("192.0.2.2/24"))
	}
	if err != nil {
		return nil, nil, nil, errors.Join(err, f.Close())
	}
	return f, a, b, nil
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,14}$`)

// CheckName fails for a host's name that an interface or the name of a case cannot have.
func CheckName(name string) error {
	switch {
	case !validName.MatchString(name):
		return fmt.Errorf("%q is no host name: use 1 to 15 letters, digits, - and _, starting with a letter or digit", name)
	case name == "lo" || name == "all" || name == "default":
		return fmt.Errorf("%q is no host name: Linux does not let a new interface have it", name)
	}
	return nil
}

// Plug adds an interface, up, with that name and those addresses. Its MAC follows
// from the number of ports before it.
func (f *Fabric) Plug(name string, first netip.Prefix, more ...netip.Prefix) (*Port, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.newPortLocked(name, append([]netip.Prefix{first}, more...))
	return p, p.plugLocked()
}

func (f *Fabric) newPortLocked(name string, addrs []netip.Prefix) *Port {
	n := len(f.ports) + 1
	p := &Port{
		Name: name, MAC: roce.MAC{2, 0, 0, byte(n >> 16), byte(n >> 8), byte(n)}, Addr: addrs[0].Addr(),
		fabric: f, addrs: addrs, mtu: f.mtu,
	}
	f.ports = append(f.ports, p)
	return p
}

// Reshape lets change set the latency, the bandwidth or the switch's MTU.
func (f *Fabric) Reshape(change func(*shaping.Shape)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.shape
	if change(&s); s.Latency < 0 || s.Bandwidth < 0 || s.MTU < 0 {
		return errors.New("it must not be negative")
	}
	f.shape = s
	f.medium.setShape(s)
	return nil
}

// Shape returns what Reshape has set.
func (f *Fabric) Shape() shaping.Shape {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.shape
}

// SetMTU sets the MTU of every port, and of later ones.
func (f *Fabric) SetMTU(mtu int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := CheckMTU(mtu)
	if err != nil {
		return err
	}
	f.mtu = mtu
	for _, p := range f.ports {
		if p.mtu = mtu; p.plugged {
			err = errors.Join(err, p.nic.setMTU(mtu))
		}
	}
	return err
}

// CheckMTU fails for an MTU that no port can have.
func CheckMTU(mtu int) error {
	if mtu < minMTU || mtu > maxMTU {
		return fmt.Errorf("an MTU is from %d to %d", minMTU, maxMTU)
	}
	return nil
}

// Partition cuts ports off from all others. They still reach each other.
func (f *Fabric) Partition(side []*Port) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sides++
	for _, p := range side {
		p.side = f.sides
	}
	return f.isolateLocked(f.sides)
}

// Heal undoes every Partition.
func (f *Fabric) Heal() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.ports {
		p.side = 0
	}
	return f.isolateLocked(0)
}

func (f *Fabric) isolateLocked(side int) error {
	var nics []nic
	for _, p := range f.ports {
		if p.side == side && p.plugged {
			nics = append(nics, p.nic)
		}
	}
	return f.medium.isolate(nics)
}

// Close removes the switch and its interfaces. It must come last.
func (f *Fabric) Close() error { return f.medium.close() }
