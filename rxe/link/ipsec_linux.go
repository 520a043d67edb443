package link

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

// Packet sockets pass by the host's IPsec policies, and gorxe cannot apply one. So a
// link neither sends to a peer that a policy covers, nor admits its RC and UC packets.
// The guard does the same for UD. A flow is checked at its first packet, and again once
// the answer is too old: by a probe, and with CAP_NET_ADMIN also against the policies
// themselves. Then nothing is checked as long as there are none.

// ipsecCheck is what a link knows of the host's IPsec policies.
type ipsecCheck struct {
	policies atomic.Pointer[netdev.Policies] // nil if they cannot be read
	monitor  monitor
	reading  sync.Mutex  // keeps an older listing from replacing a newer one
	none     atomic.Bool // the host is known to have no policy
	seen     atomic.Bool // a flow has been refused
	// answers are by the flow from the peer. Received packets may add up to maxSenders.
	answers answers[error]
}

// watchPolicies follows the policies of the current thread's namespace, if it may.
func (s *Socket) watchPolicies() {
	c := &s.sys.ipsec
	// The privilege is tried first, as a Subscribe that is refused closes its descriptor twice.
	_, err := netdev.ReadPolicies()
	var socket *nl.NetlinkSocket
	if err == nil {
		socket, err = nl.Subscribe(unix.NETLINK_XFRM, nl.XFRMNLGRP_POLICY, nl.XFRMNLGRP_EXPIRE)
	}
	if err != nil {
		s.sys.log.Debug("cannot read the IPsec policies", "error", err)
		return
	}
	s.readPolicies()
	c.monitor.start(socket, func([]syscall.NetlinkMessage) { s.readPolicies() })
}

func (s *Socket) readPolicies() {
	c := &s.sys.ipsec
	c.reading.Lock()
	defer c.reading.Unlock()
	var policies *netdev.Policies
	if err := s.sys.ns.do(func() (err error) { policies, err = netdev.ReadPolicies(); return err }); err != nil {
		s.sys.log.Debug("cannot read the IPsec policies", "error", err)
	}
	c.policies.Store(policies)
	c.none.Store(policies != nil && policies.Empty())
	c.answers.forget()
}

func (c *ipsecCheck) close() {
	c.monitor.close()
	c.answers.forget()
}

// countUnprotected returns how many packets at the front may leave without IPsec, and why the next may not.
func (s *Socket) countUnprotected(packets []Packet) (int, error) {
	if s.sys.ipsec.none.Load() {
		return len(packets), nil
	}
	var last flow
	for i := range packets {
		p := &packets[i]
		if f := (flow{p.Header.Dst, p.Header.Src, p.Interface}); f != last && !p.LoopOnly {
			if err := s.ipsecError(f, maxAnswers); err != nil {
				return i, err
			}
			last = f
		}
	}
	return len(packets), nil
}

// screenConnected gives the RC and UC packets of a batch their verdict.
func (s *Socket) screenConnected(batch []Packet) {
	if s.sys.ipsec.none.Load() {
		return
	}
	var last flow
	var refused bool
	for i := range batch {
		p := &batch[i]
		if p.Looped || isDatagram(p) {
			continue
		}
		if f := (flow{p.Header.Src, p.Header.Dst, p.Interface}); f != last {
			last, refused = f, s.ipsecError(f, maxSenders) != nil
		}
		if refused {
			p.Verdict = VerdictNeedsIPsec
		}
	}
}

// ipsecError says why a flow and its reverse must not travel without IPsec, from a recent answer if
// there is one. Beyond limit answers it does not probe, so that forged senders cost little.
func (s *Socket) ipsecError(f flow, limit int) error {
	c := &s.sys.ipsec
	v := s.view.Load()
	n := v.find(f.iface)
	if n == nil || f.src.Is4() != f.dst.Is4() || v.loopTarget(n, f.src) != nil {
		return nil
	}
	refusal, known, count := c.answers.get(f)
	switch {
	case known:
		return refusal
	case count > limit:
		return s.listedPolicyError(f, n)
	}
	refusal = s.checkFlow(f, n)
	// A lack of descriptors must not end the connections of a host that has shown no policy.
	if !errors.Is(refusal, ErrIPsec) && !c.seen.Load() {
		refusal = nil
	}
	c.answers.remember(f, refusal)
	return refusal
}

// checkRoute refuses a route that a policy covers now, or on which the host would spoil the ICRC.
func (s *Socket) checkRoute(v *view, r Route, q query) error {
	f, n := flow{q.dst, r.Src, r.Interface}, v.find(r.Interface)
	if v.loopTarget(n, q.dst) != nil {
		return nil
	}
	if u := s.sys.udp; u != nil {
		return u.refusal(f)
	}
	if s.listedPolicyError(f, n) != nil {
		s.readPolicies() // in case a notification is on its way
	}
	err := s.checkFlow(f, n)
	if err == nil || errors.Is(err, ErrIPsec) {
		s.sys.ipsec.answers.remember(f, err)
	}
	if err != nil {
		return fmt.Errorf("%w to %v: %w", ErrNoRoute, q.dst, err)
	}
	return nil
}

func (s *Socket) checkFlow(f flow, n *netif) error {
	var demand netdev.Demand
	err := s.sys.ns.do(func() (err error) {
		demand, err = netdev.Probe(netdev.Flow{Src: f.dst, Dst: f.src, Port: roce.Port, Interface: n.Index}, n.MTU)
		return err
	})
	switch {
	case err != nil:
		return fmt.Errorf("cannot tell whether an IPsec policy covers %v: %w", f.src, err)
	case demand != netdev.Bare:
		return s.demandError(f, netdev.Out, demand)
	}
	return s.listedPolicyError(f, n)
}

// listedPolicyError checks a flow against the policies, if they can be read.
func (s *Socket) listedPolicyError(f flow, n *netif) error {
	policies := s.sys.ipsec.policies.Load()
	if policies == nil {
		return nil
	}
	out := policies.Demand(netdev.Out, netdev.Flow{Src: f.dst, Dst: f.src, Port: roce.Port, Interface: n.Index})
	if out != netdev.Bare && (f.src.Is6() || !s.isSet("ipv4/conf/"+n.Name+"/disable_xfrm")) {
		return s.demandError(f, netdev.Out, out)
	}
	in, family := policies.Demand(netdev.In, netdev.Flow{Src: f.src, Dst: f.dst, Port: roce.Port, Interface: n.Index}), "ipv6"
	if f.src.Is4() {
		family = "ipv4"
	}
	if in != netdev.Bare && !f.src.IsMulticast() && !s.isSet(family+"/conf/"+n.Name+"/disable_policy") {
		return s.demandError(f, netdev.In, in)
	}
	return nil
}

// isSet reports whether a switch under /proc/sys/net is known to be on.
func (s *Socket) isSet(name string) bool {
	value, err := s.sysctl(name)
	return err == nil && value != 0
}

func (s *Socket) sysctl(name string) (value int, err error) {
	err = s.sys.ns.do(func() (err error) { value, err = netdev.Sysctl(name); return err })
	return value, err
}

// demandError explains a policy's demand, and notes that the host has shown one.
func (s *Socket) demandError(f flow, dir netdev.Direction, demand netdev.Demand) error {
	s.sys.ipsec.seen.Store(true)
	from, to := f.dst, f.src
	if dir == netdev.In {
		from, to = to, from
	}
	what := fmt.Sprintf("demands ESP or AH from %v to %v, which gorxe cannot apply; exempt UDP port %d, or use a VXLAN interface over the protected path",
		from, to, roce.Port)
	if demand == netdev.Block {
		what = fmt.Sprintf("blocks packets from %v to %v; exempt UDP port %d", from, to, roce.Port)
	}
	return fmt.Errorf("%w %s (see `ip xfrm policy`)", ErrIPsec, what)
}

// unknownPolicies returns the clauses of [Socket.Unfiltered] on IPsec.
func (s *Socket) unknownPolicies() []string {
	if s.sys.ipsec.policies.Load() != nil || s.sys.udp != nil {
		return nil
	}
	drop, err := s.sysctl("core/xfrm_larval_drop")
	which := "covers only incoming packets"
	if err == nil && drop == 0 {
		which += ", or that still lacks its SA (net.core.xfrm_larval_drop is 0)"
	}
	return []string{"in the form of an IPsec policy that " + which + ", since reading those needs CAP_NET_ADMIN; grant that if the host has any"}
}
