package repro

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const linkDownOrigin = "RTRS and NVMe-oF targets on rxe, Linux 5.10 and 5.15, 2021"

func linkDownHang() Scenario {
	return Scenario{
		Name: "link-down-hang", Origin: linkDownOrigin,
		Summary: "after link down, destroying the second CM ID never returns",
		Cause: "Link down keeps the IPv4 address, so each DREQ is built, takes a reference on its ID and is posted to QP1. " +
			"The first cannot be sent, and rxe leaves its transmit cursor on that slot. The DREQs behind it are never sent " +
			"and never complete, so their timers never start and their references never come back.",
		Fix:      "Move the cursor past a request that failed, as Linux 6.0 does. Here that is the quirk stuck-cursor, turned off.",
		Inferred: "Only that Linux 6.0 is where the hang ends. A running 5.10 gives this trace, and tries the first DREQ's slot again for each later one.",

		affected: "target", peer: "client", quirk: rxe.QuirkStuckCursor, everyCMEvent: true,
		program: func(s *stage) outcome {
			return closePath(s, func(h *node) {
				h.note("ip link set eth0 down")
				do(h.port.LinkDown())
			})
		},
	}
}

func ifdown() Scenario {
	return Scenario{
		Name: "ifdown", Origin: linkDownOrigin,
		Summary: "the control case: with the address removed first, nothing hangs",
		Cause: "ifdown removes the address, and with it the GID. No DREQ can be built, so none takes a reference or reaches " +
			"QP1 and its stuck cursor. The IDs go straight to TIMEWAIT, and the fallback DREP is refused.",
		Fix:      "None is needed. But no DISCONNECTED follows and the client is never told, so a program must not wait for that event without a limit.",
		Inferred: "The trace is the report's, and a running 5.10 gives it too. That the missing GID is what stops the DREQ is read from the source.",

		affected: "target", peer: "client", quirk: rxe.QuirkStuckCursor, everyCMEvent: true, control: true,
		program: func(s *stage) outcome {
			return closePath(s, func(h *node) {
				h.note("ifdown eth0: ip addr flush, then ip link set down")
				do(h.port.IfDown())
			})
		},
	}
}

// pathConn is one of the connections that a storage target has to a client.
type pathConn struct {
	*endpoint
	label string
	// closing is set from a DREQ until its DISCONNECTED.
	closing bool
}

// closePath is a target that closes its three connections after an outage. It
// is the same in both variants.
func closePath(s *stage, outage func(*node)) outcome {
	target, client := s.affected, s.peer
	listener := target.listen()
	var conns []*pathConn
	for _, label := range []string{"A", "B", "C"} {
		c := &pathConn{endpoint: listener.accept(client.dial(target, rxe.QPConfig{}), rxe.QPConfig{}), label: label}
		s.labels[c.RemoteAddr()] = label
		conns = append(conns, c)
	}

	s.begin("connections A, B and C are established")
	outage(target)
	do(target.dev.Sync(s.ctx))
	target.note("the GID of %v is %s; disconnect all three, then destroy them", target.port.Addr, gidState(target))

	posted, finished := 0, 0
	for i, c := range conns {
		// Disconnect fails if it cannot build the DREQ, and then no event follows.
		if c.closing = c.Disconnect() == nil; c.closing {
			posted++
		}
		if i == 0 && c.closing { // as in the report, A's failure is handled before B's turn
			c.expect(cm.EventDisconnected)
			c.closing = false
			finished++
		}
	}
	for i, c := range conns {
		switch {
		case !c.closing:
		case c.gets(cm.EventDisconnected, target.patience()):
			finished++
		default:
			target.note("%s  no DISCONNECTED in %v, and no retry or error either", c.label, target.patience())
		}
		do(c.DestroyQP())
		err := c.Close()
		if stuck, ok := errors.AsType[*cm.StuckError](err); ok {
			target.note("%s  Close gives up after %v; the kernel waits for ever", c.label, stuck.Waited)
			return outcome{true, fmt.Sprintf("%d of %d DREQs completed, and closing %s gave up. Its ID is held by %s.%s",
				finished, posted, c.label, strings.Join(stuck.Holders, ", and by "), stillHeld(conns[i+1:]))}
		}
		do(err)
	}
	if posted == 0 {
		return outcome{false, "No DREQ could be built, and all three IDs were destroyed."}
	}
	return outcome{false, fmt.Sprintf("%d of %d DREQs completed, with an error, and all three IDs were destroyed.", finished, posted)}
}

// stillHeld describes the connections that have a message in flight.
func stillHeld(conns []*pathConn) (text string) {
	for _, c := range conns {
		if info := c.Info(); info.InFlight > 0 {
			text += fmt.Sprintf(" %s is held in the same way, in %s.", c.label, info.State)
		}
	}
	return text
}

// gidState says what has become of the GID of the host's address.
func gidState(h *node) string {
	for _, e := range h.dev.GIDs() {
		if e.GID.Unmap() == h.port.Addr {
			return e.State.String()
		}
	}
	return "gone"
}
