package netdev

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	xfrmMsgGetDefault = 0x28
	xfrmDefaultBlock  = 1
	xfrmActionBlock   = 1
)

// Direction is that of the packets that an IPsec policy is for.
type Direction uint8

// The directions, with the kernel's numbers.
const (
	In  Direction = 0
	Out Direction = 1
)

// Demand is what the host's IPsec policies ask of a packet.
type Demand uint8

// The demands.
const (
	Bare    Demand = iota // it may travel as it is
	Protect               // it needs ESP or AH
	Block
)

// Flow is UDP from any dynamic port to one port, without a mark.
type Flow struct {
	Src, Dst  netip.Addr
	Port      uint16
	Interface int
}

// Policies is the IPsec policies of a network namespace that can apply to a [Flow].
type Policies struct {
	list     [Out + 1][]policy
	fallback [Out + 1]Demand
}

type policy struct {
	selector nl.XfrmSelector
	priority uint32
	demand   Demand
}

// ReadPolicies lists those of the current thread's namespace, which needs CAP_NET_ADMIN.
// Package netlink's own listing lacks port masks, and takes 2001:db8::/32 for IPv4.
func ReadPolicies() (*Policies, error) {
	request := nl.NewNetlinkRequest(nl.XFRM_MSG_GETPOLICY, unix.NLM_F_DUMP)
	messages, err := request.Execute(unix.NETLINK_XFRM, nl.XFRM_MSG_NEWPOLICY)
	if err != nil {
		return nil, fmt.Errorf("list IPsec policies: %w", err)
	}
	ps := new(Policies)
	for _, m := range messages {
		if err := ps.add(m); err != nil {
			return nil, fmt.Errorf("read an IPsec policy: %w", err)
		}
	}
	request = nl.NewNetlinkRequest(xfrmMsgGetDefault, 0)
	request.AddRawData(make([]byte, 4))
	// The answer has a byte each for in, forward and out. Before Linux 5.16 there is none.
	if messages, err = request.Execute(unix.NETLINK_XFRM, xfrmMsgGetDefault); err == nil && len(messages) == 1 && len(messages[0]) >= 3 {
		for dir, action := range [...]byte{In: messages[0][0], Out: messages[0][2]} {
			if action == xfrmDefaultBlock {
				ps.fallback[dir] = Block
			}
		}
	}
	return ps, nil
}

func (ps *Policies) add(message []byte) error {
	if len(message) < nl.SizeofXfrmUserpolicyInfo {
		return errors.New("the message is too short")
	}
	info := nl.DeserializeXfrmUserpolicyInfo(message)
	attrs, err := nl.ParseRouteAttr(message[nl.SizeofXfrmUserpolicyInfo:])
	if err != nil || Direction(info.Dir) > Out { // the rest are for forwarding, or for one socket
		return err
	}
	p := policy{selector: info.Sel, priority: info.Priority}
	for _, a := range attrs {
		switch b := a.Value; a.Attr.Type {
		case nl.XFRMA_MARK, nl.XFRMA_IF_ID:
			if len(b) >= 4 && [4]byte(b) != [4]byte{} {
				return nil
			}
		case nl.XFRMA_TMPL:
			for ; len(b) >= nl.SizeofXfrmUserTmpl; b = b[nl.SizeofXfrmUserTmpl:] {
				if nl.DeserializeXfrmUserTmpl(b).Optional == 0 {
					p.demand = Protect
				}
			}
		}
	}
	if info.Action == xfrmActionBlock {
		p.demand = Block
	}
	ps.list[info.Dir] = append(ps.list[info.Dir], p)
	return nil
}

// Empty reports whether no flow can meet a policy.
func (ps *Policies) Empty() bool {
	return len(ps.list[In])+len(ps.list[Out]) == 0 && ps.fallback == [Out + 1]Demand{}
}

// Demand returns that of the first policy for the flow. Of equal ones the stricter counts.
func (ps *Policies) Demand(dir Direction, f Flow) Demand {
	var best *policy
	for i := range ps.list[dir] {
		p := &ps.list[dir][i]
		if p.covers(f) && (best == nil || p.priority < best.priority || p.priority == best.priority && p.demand > best.demand) {
			best = p
		}
	}
	if best == nil {
		return ps.fallback[dir]
	}
	return best.demand
}

// covers is true of a restriction on some of the flow's source ports, and of an exemption for all.
func (p *policy) covers(f Flow) bool {
	const dynamicPorts = 0xc000
	s := &p.selector
	srcPort, srcMask := nl.Swap16(s.Sport), nl.Swap16(s.SportMask)
	return (s.Family == unix.AF_INET) == f.Dst.Is4() &&
		within(f.Src, s.Saddr, s.PrefixlenS) && within(f.Dst, s.Daddr, s.PrefixlenD) &&
		(s.Proto == 0 || s.Proto == unix.IPPROTO_UDP) && (s.Ifindex == 0 || int(s.Ifindex) == f.Interface) &&
		(nl.Swap16(f.Port)^s.Dport)&s.DportMask == 0 &&
		^srcPort&srcMask&dynamicPorts == 0 && (p.demand != Bare || srcMask&^dynamicPorts == 0)
}

func within(addr netip.Addr, network nl.XfrmAddress, bits uint8) bool {
	base, _ := netip.AddrFromSlice(network[:addr.BitLen()/8])
	return netip.PrefixFrom(base, int(bits)).Contains(addr)
}
