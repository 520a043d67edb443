package netns

import (
	"cmp"
	"errors"
	"net/netip"
)

// Host is a namespace with one Ethernet interface.
type Host struct {
	*Namespace
	// Link is the name of the interface.
	Link string
	MAC  [6]byte
	// IPv4 and IPv6 are its addresses, besides the link-local one.
	IPv4, IPv6 netip.Prefix
}

// Restore sets the host's interface up and gives it back the addresses that it has
// lost, as a network manager would after an outage.
func (h *Host) Restore() error {
	if err := h.SetUp(h.Link, true); err != nil {
		return err
	}
	return errors.Join(h.RestoreAddr(h.Link, h.IPv4), h.RestoreAddr(h.Link, h.IPv6))
}

// Pair is two hosts on a veth pair.
type Pair struct {
	A, B *Host
}

// NewPair returns hosts "a" and "b", ready to talk over interfaces named eth0. They
// have 192.0.2.1/24 and .2, 2001:db8::1/64 and ::2, and the MACs 02:00:00:00:00:01
// and :02. An mtu of 0 means 1500. It fails as [NewNamespace] does.
func NewPair(mtu int) (*Pair, error) {
	a, err := newHost("a", 1)
	if err != nil {
		return nil, err
	}
	b, err := newHost("b", 2)
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	p := &Pair{A: a, B: b}
	if err := p.connect(cmp.Or(mtu, 1500)); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func newHost(name string, number byte) (*Host, error) {
	n, err := NewNamespace(name)
	if err != nil {
		return nil, err
	}
	return &Host{
		Namespace: n,
		Link:      "eth0",
		MAC:       [6]byte{2, 0, 0, 0, 0, number},
		IPv4:      netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, number}), 24),
		IPv6:      netip.PrefixFrom(netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: number}), 64),
	}, nil
}

func (p *Pair) connect(mtu int) error {
	if err := p.A.AddVeth(p.A.Link, p.B.Namespace, p.B.Link); err != nil {
		return err
	}
	for _, h := range []*Host{p.A, p.B} {
		if err := errors.Join(h.SetMAC(h.Link, h.MAC), h.Restore(), h.SetMTU(h.Link, mtu)); err != nil {
			return err
		}
	}
	return errors.Join(p.A.WaitRunning(p.A.Link), p.B.WaitRunning(p.B.Link))
}

// Close closes both hosts' namespaces.
func (p *Pair) Close() error { return errors.Join(p.A.Close(), p.B.Close()) }
