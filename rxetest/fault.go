package rxetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// Fault is something that [Explore] does at a packet. Its value starts a case's name.
type Fault string

// The faults. An outage starts just before the packet would leave, and lasts unless
// the body ends it.
const (
	// Drop loses the packet.
	Drop Fault = "drop"
	// Duplicate delivers the packet twice.
	Duplicate Fault = "duplicate"
	// Delay holds the packet until its sender's next one has overtaken it, which may
	// be its own retransmission, or for 10 s if there is none.
	Delay Fault = "delay"
	// LinkDown is [Host.LinkDown] on the sender.
	LinkDown Fault = "link-down"
	// Crash is [Host.Crash] on the host that the packet is for.
	Crash Fault = "crash"

	// CarrierLoss pulls the sender's cable, as [Host.SetCarrier] does.
	CarrierLoss Fault = "carrier-loss"
	// IfDown is [Host.IfDown] on the sender.
	IfDown Fault = "ifdown"
	// RemoveDevice is [Host.RemoveDevice] on the sender.
	RemoveDevice Fault = "device-remove"
)

// longestDelay is how long Delay holds a packet that none overtakes.
const longestDelay = 10 * time.Second

func (f Fault) check() error {
	all := []Fault{Drop, Duplicate, Delay, LinkDown, Crash, CarrierLoss, IfDown, RemoveDevice}
	if !slices.Contains(all, f) {
		return fmt.Errorf("%q is no fault; choose from %v", string(f), all)
	}
	return nil
}

// inject sends one packet with a fault. It must not call any device.
func (l *life) inject(s step, packet []link.Packet) (err error) {
	n := l.host.net
	outage := func(start func(port) error) error {
		n.disrupted.Store(true)
		return start(l.port)
	}
	if s.fault != Drop && s.fault != Duplicate && s.fault != Delay {
		n.plan.outage.Store(true)
	}
	switch s.fault {
	case Drop:
		return nil
	case Duplicate:
		_, err = l.Link.Send(packet)
	case Delay:
		_, err = l.faults.Add(fault.Rule{Action: fault.Reorder, Direction: link.Sent, Count: 1, Delay: longestDelay})
	case LinkDown:
		err = outage(func(p port) error { return p.setUp(false) })
	case CarrierLoss:
		err = outage(func(p port) error { return p.setCarrier(false) })
	case IfDown:
		err = outage(ifDown)
	case RemoveDevice:
		err = outage(port.remove)
		go l.host.RemoveDevice()
	case Crash:
		if peer := n.hostAt(packet[0].Header.DstMAC); peer != nil {
			victim := peer.life.Load()
			victim.silence()
			go n.change(peer, "crash", victim.endLocked)
		}
	}
	if err == nil {
		_, err = l.Link.Send(packet)
	}
	return err
}
