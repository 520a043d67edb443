package verdict

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// maxListed bounds a process's waits of each kind, its live objects, its ended QPs and its ended IDs.
const maxListed = 64

// Owner is a process on a host.
type Owner struct {
	Host    string `json:"host,omitzero"`
	Program string `json:"program"`
	PID     int    `json:"pid"`
}

func (o Owner) name() string { return timeline.ProcessName(o.Program, o.PID) }

// String returns the process, and its host if it has one.
func (o Owner) String() string { return escape.Line(o.name() + on(o.Host)) }

func on(host string) string {
	if host == "" {
		return ""
	}
	return " on " + host
}

// Process is the state of a process at the end of a run, or when it last closed a device.
type Process struct {
	Owner
	Time time.Time `json:"time"`
	// Running says that it still has a device open.
	Running bool   `json:"running"`
	Waits   []Wait `json:"waits,omitzero"`
	// Holds has its QPs, and its IDs that have had a peer.
	Holds []Object `json:"holds,omitzero"`
	// MoreWaits and MoreHolds count what is not listed.
	MoreWaits int `json:"more_waits,omitzero"`
	MoreHolds int `json:"more_holds,omitzero"`
	// EndedQPs and EndedIDs count what it holds that has [Object.Ended], listed or not.
	EndedQPs int `json:"ended_qps,omitzero"`
	EndedIDs int `json:"ended_ids,omitzero"`
	// Blocked has the calls in which the threads of a running process sleep.
	Blocked []callstack.Call `json:"blocked,omitzero"`
}

// Object is a QP, an SRQ, a CQ or an ID of a process.
type Object struct {
	Kind   trace.Kind `json:"kind,omitzero"`
	Device string     `json:"device,omitzero"`
	// QPN is that of a QP, or of an ID's QP.
	QPN   uint32 `json:"qpn,omitzero"`
	State string `json:"state,omitzero"`
	// The addresses of a QP have no port.
	Local  netip.AddrPort `json:"local,omitzero"`
	Remote netip.AddrPort `json:"remote,omitzero"`
	// Told is the last event that the program has read of an ID, or of the ID that a QP
	// had, such as "DISCONNECTED".
	Told string `json:"told,omitzero"`
}

// endings are the events that tell a program of the end of a connection.
var endings = []string{"DISCONNECTED", "TIMEWAIT_EXIT", "REJECTED", "UNREACHABLE", "CONNECT_ERROR", "DEVICE_REMOVAL"}

// Ended reports whether the object is left of a connection whose end its program was told.
// A QP that has been reset is kept for another connection.
func (o Object) Ended() bool {
	return slices.Contains(endings, o.Told) && (o.Kind != trace.KindQP || o.State != rxe.StateReset.String())
}

// AwaitsAnswer reports whether an ID in that state is sure to get an event.
func AwaitsAnswer(state string) bool {
	return slices.Contains([]string{"ADDR_QUERY", "REQ_SENT", "MRA_REQ_RCVD", "REP_SENT", "MRA_REP_RCVD", "DREQ_SENT", "SIDR_REQ_SENT"}, state)
}

// WaitKind is the kind of a [Wait].
type WaitKind string

// The kinds of wait.
const (
	// Listener is an ID that listens.
	Listener WaitKind = "listener"
	// CMEvent is an ID that awaits its peer's answer, or whose channel was asked for an event in vain.
	// It has no object if that channel has no ID.
	CMEvent WaitKind = "cm-event"
	// CompletionEvent is a CQ that is armed.
	CompletionEvent WaitKind = "completion-event"
	// Requests is a QP or an SRQ with requests that have not completed.
	Requests WaitKind = "requests"
)

// Wait is something that a process has asked for and not got.
type Wait struct {
	For WaitKind `json:"for"`
	Object
	Sends int `json:"sends,omitzero"`
	Recvs int `json:"recvs,omitzero"`
	// PeerNotReady is as in [rxe.QPInfo].
	PeerNotReady bool `json:"peer_not_ready,omitzero"`
}

// String completes "it waits for".
func (w Wait) String() string {
	switch {
	case w.For == Listener:
		return fmt.Sprintf("a connection request at %v", w.Local)
	case w.For == CompletionEvent:
		return "an event of an armed CQ" + on(w.Device)
	case w.For == CMEvent && w.Kind == "":
		return "a CM event, on a channel that has no ID"
	case w.For == CMEvent && w.Remote.IsValid():
		return fmt.Sprintf("a CM event of its ID to %v, in %s", w.Remote, w.State)
	case w.For == CMEvent:
		return "a CM event of an ID in " + w.State
	case w.Kind == trace.KindSRQ:
		return plural.Count(w.Recvs, "receive") + " of an SRQ" + on(w.Device)
	}
	var work []string
	if w.Sends > 0 {
		work = append(work, plural.Count(w.Sends, "send"))
	}
	if w.Recvs > 0 {
		work = append(work, plural.Count(w.Recvs, "receive"))
	}
	text := fmt.Sprintf("%s of QP %d%s", strings.Join(work, " and "), w.QPN, on(w.Device))
	if w.Remote.IsValid() {
		text += " to " + w.Remote.Addr().String()
	}
	if text += ", in " + w.State; w.PeerNotReady {
		text += "; the peer has no receive posted"
	}
	return text
}

// Wait adds a wait.
func (p *Process) Wait(w Wait) {
	same := 0
	for i := range p.Waits {
		if p.Waits[i].For == w.For {
			same++
		}
	}
	if same < maxListed {
		p.Waits = append(p.Waits, w)
	} else {
		p.MoreWaits++
	}
}

// Hold adds an object that the process holds. Those that have ended are listed apart from
// the others, so that live connections cannot hide a leak.
func (p *Process) Hold(o Object) {
	listed := len(p.Holds) - min(p.EndedQPs, maxListed) - min(p.EndedIDs, maxListed)
	if o.Ended() {
		count := &p.EndedIDs
		if o.Kind == trace.KindQP {
			count = &p.EndedQPs
		}
		listed = *count
		*count++
	}
	if listed < maxListed {
		p.Holds = append(p.Holds, o)
	} else {
		p.MoreHolds++
	}
}

// Lines says what the process waits for: at most three lines of each kind, and where its threads sleep.
func (p *Process) Lines() (lines []string) {
	const mostOfAKind, mostThreads = 3, 8
	rest, ofKind := p.MoreWaits, map[WaitKind]int{}
	for _, w := range p.Waits {
		switch line := "for " + w.String(); {
		case slices.Contains(lines, line):
		case ofKind[w.For] == mostOfAKind:
			rest++
		default:
			ofKind[w.For]++
			lines = append(lines, line)
		}
	}
	if rest > 0 {
		lines = append(lines, fmt.Sprintf("for %d more of these", rest))
	}
	most := len(lines) + mostThreads
	for _, call := range p.Blocked {
		if line := "in " + call.Place(); len(lines) < most && !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (p *Process) heading() string {
	if p.Running {
		return "is still running, and waits"
	}
	return "was waiting when it ended"
}

// Completion is one that failed.
type Completion struct {
	Owner
	Time   time.Time `json:"time"`
	Device string    `json:"device"`
	QPN    uint32    `json:"qpn"`
	WRID   uint64    `json:"wr_id"`
	Status string    `json:"status"`
	Cause  string    `json:"cause"`
	// Flushed says that the request only suffered from its QP's state, as in any teardown.
	Flushed bool `json:"flushed,omitzero"`
}

// Before reports whether c is a better first failure than other, which may be nil.
func (c *Completion) Before(other *Completion) bool {
	if other == nil || c.Flushed != other.Flushed {
		return other == nil || other.Flushed
	}
	return c.Time.Before(other.Time)
}

// String returns the completion and its cause on one line.
func (c *Completion) String() string {
	return c.Owner.String() + escape.Line(fmt.Sprintf(": request %d of QP %d on %s got %s: %s", c.WRID, c.QPN, c.Device, c.Status, c.Cause))
}
