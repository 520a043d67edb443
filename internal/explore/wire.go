package explore

import (
	"slices"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// The senders on a real interface, of which only one is gorxe.
const (
	Local = "local"
	Peer  = "peer"
)

// AddRules puts a plan's faults on the packets of a real interface, in both directions.
// Outages happen to that interface, whoever has sent the packet. before is as in [Sender],
// and must crash the local host if that is the fault. The plan must also get [Plan.Tap].
func (p *Plan) AddRules(faults *fault.Link, before func(Step)) error {
	for _, s := range p.Case {
		rule := fault.Rule{Action: s.Fault.action(), Direction: link.Sent, Op: s.at.op, Skip: s.at.nth - 1, Count: 1}
		if s.at.sender == Peer {
			rule.Direction = link.Received
		}
		if s.Fault == Crash {
			rule.Action = fault.Drop
		} else if rule.Action == fault.Delay {
			rule.Action, rule.Delay = fault.Reorder, longestDelay
		}
		if _, err := faults.AddFunc(rule, func() { p.hit(s); before(s) }); err != nil {
			return err
		}
	}
	return nil
}

func (p *Plan) hit(s Step) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.pending, s); i >= 0 && !p.over {
		p.beginLocked(i)
	}
}

// Tap counts the packets of a real interface.
func (p *Plan) Tap(r link.Record) {
	s := stream{Local, fault.OpOf(r.Packet.Data)}
	if r.Direction == link.Received {
		s.sender = Peer
	}
	p.mu.Lock()
	p.triedLocked(s.sender)
	p.mu.Unlock()
	p.sent(s)
}
