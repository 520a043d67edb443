// Package fault injects faults between a device and its link: lost, late, repeated
// and damaged packets, and simulated outages that never touch the real interface.
// On the hosts of gorxe and of package rxetest, rules can also fail calls and QPs.
//
// [Wrap] a link, give the result to the device, and add rules at any time. A
// [Rule] is written in Go, or as text for [Parse]:
//
//	drop op=dreq count=1
//	drop rate=1% seed=7
//	link-down after=2s for=500ms
package fault

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Action is what a rule does.
type Action uint8

// The actions on a packet.
const (
	Drop      Action = iota + 1
	Delay            // hold it for Rule.Delay
	Duplicate        // pass it twice
	Reorder          // let Rule.Behind later packets overtake it
	Corrupt          // flip one bit, so that its ICRC is wrong
	MarkECN          // mark it "congestion experienced"
	Watch            // only count it
)

// The actions on a program. A [Link] takes them on the hosts of gorxe and of package rxetest.
const (
	// Fail makes Rule.Call of libibverbs or librdmacm fail with Rule.Errno.
	Fail Action = iota + 16
	// QPError moves QPs to the error state, with a fatal event. If the rule has no selector but
	// Peer, Port, QP and Count, those are all that it selects when it starts. Otherwise, or if there
	// are none then, it is the QP that sends or receives a selected packet, which is lost.
	QPError
)

// The outages. When one ends, the addresses that it took come back, as new GID entries.
const (
	LinkDown     Action = iota + 32 // like "ip link set down": sends fail, and IPv6 addresses go
	CarrierLoss                     // like a pulled cable: packets vanish
	RemoveAddr                      // like "ip address del", or "flush"
	IfDown                          // like ifdown: every address goes, and then the link
	RemoveDevice                    // like "ip link del"; it never ends
)

var actions = []struct {
	Action
	name string
}{
	{Drop, "drop"}, {Delay, "delay"}, {Duplicate, "duplicate"}, {Reorder, "reorder"}, {Corrupt, "corrupt"},
	{MarkECN, "ecn"}, {Watch, "watch"}, {Fail, "fail"}, {QPError, "qp-error"},
	{LinkDown, "link-down"}, {CarrierLoss, "carrier-loss"},
	{RemoveAddr, "addr-remove"}, {IfDown, "ifdown"}, {RemoveDevice, "device-remove"},
}

func (a Action) name() (string, bool) {
	for _, known := range actions {
		if known.Action == a {
			return known.name, true
		}
	}
	return fmt.Sprintf("Action(%d)", uint8(a)), false
}

// String returns the action's word in a rule's text, such as "link-down".
func (a Action) String() string {
	name, _ := a.name()
	return name
}

func (a Action) isOutage() bool { return a >= LinkDown }

// Rule is an action and the packets that it applies to. The selectors are the
// fields from Direction to Rate; one that is zero selects every packet.
//
// An outage without selectors starts by itself. With any, it is started by a
// selected packet, which is the first to suffer from it.
//
// A Rule is a plain value, which a [Link] copies. The zero Rule is wrong, for it has no Action.
//
//	rule, err := fault.Parse("drop op=dreq nth=2")
type Rule struct {
	Action Action

	Direction link.Direction
	// Peer is the destination of a sent packet, and the source of a received one.
	// A loopback address means any of the device's own.
	Peer netip.Addr
	// Port is the RDMA CM port at either end of the packet's connection. On a link that is
	// not part of a host, the connection must be made after the rule is added.
	Port uint16
	// QP is the packet's destination QP.
	QP uint32
	// Op lists kinds of packet, with commas between: CM messages such as "dreq",
	// opcodes such as "rc_write_first" or "write_first", "ack", "nak" and "rnr", and
	// groups such as "write" and "cm". [OpOf] gives the name for a packet.
	Op string
	// PSN, if HasPSN is set, is the distance from the QP's first PSN. A response
	// counts from the first PSN of the requests that it answers. A QP that is already
	// in use when the link gets a rule with PSN or Round counts from its next packet.
	PSN    int
	HasPSN bool
	// Round is the transmission round. It starts at 1, and grows each time that
	// the PSNs towards a QP fail to advance.
	Round int
	// Skip spares that many of the packets that the fields above select.
	// The Nth is Skip N-1 and Count 1.
	Skip int
	// Count ends the rule after that many hits. For an outage and QPError, 0 means 1.
	Count int
	// Rate is the chance, up to 1, that a selected packet is hit. Like every zero
	// selector, 0 hits them all.
	Rate float64
	// Seed seeds Rate and Corrupt. Each direction has its own generator, so the
	// same packets in a direction meet the same faults.
	Seed uint64

	// After is the time from Add until the rule starts to apply, or from the
	// selected packet until its outage starts.
	After time.Duration
	// For is how long the rule applies or the outage lasts; 0 is until it is removed.
	For time.Duration

	// Delay is how long Delay holds a packet, and the longest that Reorder does,
	// for which 0 means 1 ms. A packet that both select is only delayed.
	Delay time.Duration
	// Behind is how many packets Reorder lets by; 0 means 1.
	Behind int
	// Addr is the address that RemoveAddr removes. If it is zero, all those of the
	// link's own interface go.
	Addr netip.Addr
	// Call names the function that Fail acts on, such as "ibv_reg_mr", and Errno is its error.
	Call  string
	Errno syscall.Errno
}

// ErrRule is wrapped by every error about a wrong rule.
var ErrRule = errors.New("bad fault rule")

const (
	maxQP   = 1<<24 - 1
	maxTime = 10000 * time.Hour // keeps sums of times from overflowing
)

// Validate returns why the rule is wrong, or nil.
func (r Rule) Validate() error {
	if _, known := r.Action.name(); !known {
		return fmt.Errorf("%w: it has no action; choose one of %s", ErrRule, actionNames())
	}
	if _, err := parseOps(r.Op); err != nil {
		return fmt.Errorf("%w: op: %w", ErrRule, err)
	}
	if err := r.checkFail(); err != nil {
		return fmt.Errorf("%w: %w", ErrRule, err)
	}
	badTime := func(d time.Duration) bool { return d < 0 || d > maxTime }
	for _, check := range []struct {
		wrong bool
		why   string
	}{
		{r.Direction > link.Received, "dir must be out or in"},
		{r.QP > maxQP, "qp must be at most 0xffffff"},
		{r.PSN < 0 || r.PSN > int(roce.MaxPSN), "psn must be from 0 to 0xffffff"},
		{r.PSN != 0 && !r.HasPSN, "PSN needs HasPSN"},
		{min(r.Round, r.Skip, r.Count, r.Behind) < 0, "round, skip, count and behind must not be negative"},
		{!(r.Rate >= 0 && r.Rate <= 1), "rate must be from 0 to 1"},
		{badTime(r.After) || badTime(r.For) || badTime(r.Delay), "after, for and by must be from 0 to 10000h"},
		{r.Action == Delay && r.Delay == 0, "delay needs a time, as in by=10ms"},
		{r.Delay != 0 && r.Action != Delay && r.Action != Reorder, "by is only for delay and reorder; to time a rule, use after and for"},
		{r.Behind != 0 && r.Action != Reorder, "behind is only for reorder"},
		{r.Addr.IsValid() && r.Action != RemoveAddr, "addr is only for addr-remove; to select packets, use peer"},
		{r.Action == QPError && (r.QP == roce.GSIQPN || !selectsData(r.Op)), "qp-error spares QP1, so it cannot select CM messages or malformed packets"},
		{r.Action == RemoveDevice && r.For != 0, "for does not go with device-remove, which never ends; use link-down"},
		{r.Action.isOutage() && r.Count > 1 && r.For == 0, "count above 1 needs for, as an outage must end to start again"},
	} {
		if check.wrong {
			return fmt.Errorf("%w: %s", ErrRule, check.why)
		}
	}
	return nil
}

// selects reports whether the rule has a selector.
func (r Rule) selects() bool {
	return r.selectsTraffic() || r.Peer.IsValid() || r.Port != 0 || r.QP != 0 || r.Skip != 0 || r.Count != 0 || r.Rate != 0
}

// selectsTraffic reports whether the rule has a selector that tells a QP's packets apart.
func (r Rule) selectsTraffic() bool {
	return r.Direction != 0 || r.Op != "" || r.HasPSN || r.Round != 0
}

// selectsData reports whether a list of kinds has any packet of an ordinary QP.
func selectsData(list string) bool {
	ops, _ := parseOps(list)
	return ops == nil || slices.Contains(ops[:kindMalformed], true)
}
