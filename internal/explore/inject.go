package explore

import (
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// longestDelay is how long a delayed packet is held if none overtakes it.
const longestDelay = 10 * time.Second

// Sender is a host whose packets a plan counts and mistreats.
type Sender struct {
	Name string
	Port *fabric.Port
	// Before is called ahead of each fault with the packet's destination, which it must
	// crash if that is the fault. It runs under a device's locks, so it must call none.
	Before func(s Step, to roce.MAC)
}

// injector is the link that applies a plan, directly above a host's fault rules.
type injector struct {
	link.Link
	Sender
	plan   *Plan
	faults *fault.Link
	mu     sync.Mutex  // keeps a packet's number and its fate together
	late   *time.Timer // sends a delayed packet that has yet to be overtaken, with Plan.Lag
}

// Intercept returns what puts the plan into the sender's stack; see host.Config.
func (p *Plan) Intercept(s Sender) func(*fault.Link) link.Link {
	return func(faults *fault.Link) link.Link { return &injector{Link: faults, Sender: s, plan: p, faults: faults} }
}

func (in *injector) Unwrap() link.Link { return in.Link }

func (in *injector) Send(packets []link.Packet) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for i := range packets {
		if in.plan.keepAlives.Match(&packets[i].Header, packets[i].Data) {
			if _, err := in.Link.Send(packets[i : i+1]); err != nil {
				return i, err
			}
			continue
		}
		s := stream{in.Name, fault.OpOf(packets[i].Data)}
		if in.late != nil && in.late.Stop() {
			in.late.Reset(in.plan.Lag)
		}
		in.late = nil
		var err error
		if due, ok := in.plan.take(s); ok {
			err = in.inject(due, packets[i:i+1])
		} else if _, err = in.Link.Send(packets[i : i+1]); err == nil {
			in.plan.sent(s)
		}
		if err != nil {
			return i, err
		}
	}
	return len(packets), nil
}

// inject sends one packet with a fault.
func (in *injector) inject(s Step, packet []link.Packet) (err error) {
	in.Before(s, packet[0].Header.DstMAC)
	switch s.Fault.action() {
	case fault.Drop:
		return nil
	case fault.Duplicate:
		_, err = in.Link.Send(packet)
	case fault.Delay:
		if in.plan.Lag > 0 {
			held := packet[0]
			held.Data = slices.Clone(held.Data)
			in.late = time.AfterFunc(longestDelay, func() { _, _ = in.Link.Send([]link.Packet{held}) }) // the link may have closed
			return nil
		}
		_, err = in.faults.Add(fault.Rule{Action: fault.Reorder, Direction: link.Sent, Count: 1, Delay: longestDelay})
	case fault.LinkDown:
		err = in.Port.LinkDown()
	case fault.CarrierLoss:
		err = in.Port.SetCarrier(false)
	case fault.IfDown:
		err = in.Port.IfDown()
	case fault.RemoveDevice:
		err = in.Port.Remove()
	}
	if err == nil {
		_, err = in.Link.Send(packet)
	}
	return err
}
