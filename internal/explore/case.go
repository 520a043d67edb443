// Package explore searches for the faults that a program does not survive. It names
// the cases, applies a case's faults to the packets of a run, and decides which cases
// to run. How a case runs is up to its caller.
package explore

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/fault"
)

// Fault is what is done at a packet: Crash, or the word for one of the actions.
type Fault string

// Crash crashes the host that the packet is for.
const Crash Fault = "crash"

var actions = []fault.Action{fault.Drop, fault.Duplicate, fault.Delay, fault.LinkDown, fault.CarrierLoss, fault.IfDown, fault.RemoveDevice}

// action returns 0 if the fault is no action of a rule.
func (f Fault) action() fault.Action {
	if i := slices.IndexFunc(actions, func(a fault.Action) bool { return a.String() == string(f) }); i >= 0 {
		return actions[i]
	}
	return 0
}

// Check fails if there is no such fault for a packet.
func (f Fault) Check() error {
	if f != Crash && f.action() == 0 {
		var names strings.Builder
		for _, a := range actions {
			fmt.Fprint(&names, a, ", ")
		}
		return fmt.Errorf("%q is no fault; choose from %s%s", string(f), &names, Crash)
	}
	return nil
}

// IsOutage reports whether the fault does more than lose, repeat or delay a packet.
func (f Fault) IsOutage() bool { return f == Crash || f == Fail || f.action() >= fault.LinkDown }

// baseline names the case without faults.
const baseline = "no-faults"

// stream is the packets of one kind from one host.
type stream struct{ sender, op string }

// isCM reports whether the packets are messages of the connection manager.
func (s stream) isCM() bool { return cmOps[s.op] }

var cmOps = func() map[string]bool {
	ops := map[string]bool{}
	for attr := mad.AttrREQ; attr <= mad.AttrAPR; attr++ {
		ops[strings.ToLower(attr.String())] = true
	}
	return ops
}()

// isPacket reports whether [fault.OpOf] has that name for some packet.
func (s stream) isPacket() bool {
	for op := range 256 {
		if op := roce.Opcode(op); op.Valid() && op != roce.Ack && strings.ToLower(op.String()) == s.op {
			return true
		}
	}
	return s.isCM() || slices.Contains([]string{"ack", "nak", "rnr", "malformed"}, s.op)
}

// point names a packet in a way that does not depend on how goroutines are scheduled.
type point struct {
	stream
	nth int
}

// Step is one fault at one packet.
type Step struct {
	Fault Fault
	at    point
}

func (s Step) String() string { return string(s.Fault) + ":" + s.Place() }

// Place names the packet or the call.
func (s Step) Place() string { return fmt.Sprintf("%s:%s:%d", s.at.sender, s.at.op, s.at.nth) }

// Host returns the packet's sender, or the caller's host.
func (s Step) Host() string { return s.at.sender }

// Case is the faults of one run.
type Case []Step

// String returns a name with no character that means anything to go test -run or to a shell.
func (c Case) String() string {
	if len(c) == 0 {
		return baseline
	}
	names := make([]string, len(c))
	for i, s := range c {
		names[i] = s.String()
	}
	return strings.Join(names, ",")
}

// ParseCase reads a case's name. Its result is not nil, unless there is an error.
func ParseCase(name string) (Case, error) {
	c := Case{}
	if name == baseline {
		return c, nil
	}
	for text := range strings.SplitSeq(name, ",") {
		words := append(strings.Split(text, ":"), "", "", "")
		nth, _ := strconv.Atoi(words[3])
		s := Step{Fault(words[0]), point{stream{words[1], words[2]}, nth}}
		if nth < 1 || s.String() != text || fabric.CheckName(s.at.sender) != nil {
			return nil, fmt.Errorf("%q is not a fault, a sender, a kind of packet and a number, such as drop:a:req:1", text)
		}
		if (s.Fault == Fail) != s.at.isCall() {
			return nil, fmt.Errorf("in %q: %s goes with one of these calls, and no other fault does: %s", text, Fail, strings.Join(failingCalls, ", "))
		}
		if err := s.Fault.Check(); err != nil && s.Fault != Fail {
			return nil, err
		}
		if s.Fault != Fail && !s.at.isPacket() {
			return nil, fmt.Errorf("in %q: %q is not one kind of packet in lower case, such as dreq, ack or rc_send_only", text, s.at.op)
		}
		if slices.ContainsFunc(c, func(earlier Step) bool { return earlier.at == s.at }) {
			return nil, fmt.Errorf("%s can have only one fault", s.Place())
		}
		c = append(c, s)
	}
	return c, nil
}
