package timeline

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Kind says what the Note of an entry is about.
type Kind string

// The kinds of note.
const (
	KindStep    Kind = ""         // something that the run did on purpose
	KindFault   Kind = "fault"    // a fault rule was added, or an outage began
	KindHit     Kind = "hit"      // a fault rule acted on a packet
	KindExit    Kind = "exit"     // a program ended well
	KindBadExit Kind = "bad-exit" // a program ended with an error or by a signal
	KindWaiting Kind = "waiting"  // what a process was waiting for when the run ended
	KindFailure Kind = "failure"  // anything else that fails the run
)

// Entry is a note, a trace event, a checker's finding or a packet. All but packets
// can travel as JSON: see [Sender].
type Entry struct {
	Time time.Time `json:"time"`
	// Host is empty for a note about the whole network, and for a packet from a host without a tap.
	Host string `json:"host,omitzero"`
	// Process is as from [ProcessName]. An event or a finding needs none if it, or an
	// earlier event about its object, has a PID.
	Process string `json:"process,omitzero"`

	Note    string         `json:"note,omitzero"`
	Kind    Kind           `json:"kind,omitzero"`
	Event   *trace.Event   `json:"event,omitzero"`
	Finding *check.Finding `json:"finding,omitzero"`

	Packet link.Packet `json:"-"`
	// To is the host with the packet's destination MAC, if there is one.
	To string `json:"-"`
	// Lost says that To should have received the packet, and has not.
	Lost bool `json:"-"`

	stream int // tells apart the tracers of a host, which number their objects alike
	twin   int // 1 more than the number of an equal, earlier packet that was still in flight
}

// IsPacket reports whether the entry is a packet.
func (e *Entry) IsPacket() bool { return len(e.Packet.Data) > 0 }

// ProcessName is what a timeline calls a process.
func ProcessName(name string, pid int) string { return fmt.Sprintf("%s[%d]", name, pid) }

// Exit returns the entry for the end of a program, which was just now.
func Exit(host, program string, status syscall.WaitStatus) Entry {
	e := Entry{Time: time.Now(), Host: host, Kind: KindBadExit, Note: program + " " + Fate(status)}
	if status.ExitStatus() == 0 {
		e.Kind = KindExit
	}
	return e
}

// Fate says how a program ended, as in "exited with status 1".
func Fate(status syscall.WaitStatus) string {
	if status.Signaled() {
		return fmt.Sprintf("was ended by a signal: %v", status.Signal())
	}
	return fmt.Sprintf("exited with status %d", status.ExitStatus())
}

// Findings returns an entry for each of a checker's findings on a host.
func Findings(host string, findings []check.Finding) []Entry {
	entries := make([]Entry, len(findings))
	for i, f := range findings {
		entries[i] = Entry{Time: f.Time, Host: host, Finding: &f}
	}
	return entries
}

// OnHit returns the hook for [fault.Link.AddFunc] that notes each hit of a rule on a host.
func (t *Timeline) OnHit(host string, rule fault.Rule) func() {
	e := Entry{Host: host, Kind: KindHit, Note: "the rule acts on a packet: " + rule.String()}
	switch {
	case rule.Action >= fault.LinkDown:
		e.Kind, e.Note = KindFault, "the outage begins: "+rule.String()
	case rule.Action == fault.Fail:
		e.Kind, e.Note = KindFault, "a call fails: "+rule.String()
	case rule.Action == fault.QPError:
		e.Kind, e.Note = KindFault, "a QP fails: "+rule.String()
	}
	return func() {
		hit := e
		hit.Time = time.Now()
		t.Add(hit)
	}
}

// Level says how much an entry matters to someone who looks for what went wrong.
type Level uint8

// The levels, from the least important.
const (
	Detail    Level = iota // an event that only a close reading needs
	Routine                // healthy traffic, and more of what the entries before have shown
	Handshake              // a connection's start and end
	Trouble                // a loss, a retransmission, a drop or a warning
	Milestone              // a step of the run, an injected fault, a change of the link, an exit
	Failure                // an error
	levels
)

// level rates an entry that is no packet.
func (e *Entry) level() Level {
	switch {
	case e.Event != nil:
		return eventLevel(e.Event)
	case e.Finding != nil && e.Finding.Severity == check.Error, e.Kind == KindBadExit, e.Kind == KindFailure:
		return Failure
	case e.Finding != nil, e.Kind == KindHit:
		return Trouble
	}
	return Milestone
}

func eventLevel(e *trace.Event) Level {
	is := func(statuses ...string) bool { return slices.Contains(statuses, e.Status) }
	switch e.Name {
	case trace.WCError:
		return Failure
	case trace.GIDAdd, trace.GIDDelete, trace.PortState, trace.DeviceRemoval:
		return Milestone
	case trace.QPRetry, trace.LocalKeyError, trace.WCAfterDestroy, trace.ModifyAfterDestroy, trace.StaleMemory,
		trace.BufferChanged, trace.ReceiverNotReady, trace.SendQueueStuck, trace.MemlockExceeded:
		return Trouble
	case trace.CMDisconnect, trace.CMIDDestroy:
		if e.Dst.Port() != 0 { // it has had a peer
			return Handshake
		}
	case trace.PacketDrop:
		if is("duplicate_request", "stale_response", "out_of_sequence", "foreign_frame") { // part of any recovery, or of any network
			return Detail
		}
		return Trouble
	case trace.AsyncEvent:
		if is("CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "DEVICE_FATAL") {
			return Failure
		}
	case trace.CMEventHandler:
		switch {
		case is("REJECTED", "UNREACHABLE", "DEVICE_REMOVAL") || strings.HasSuffix(e.Status, "_ERROR"):
			return Failure
		case is("ADDR_RESOLVED", "ROUTE_RESOLVED"):
			return Detail
		}
		return Handshake
	case trace.QPState:
		if e.QPN != roce.GSIQPN && e.Detail != "" {
			return Handshake
		}
	case trace.ObjectDestroy:
		if e.Object.Kind == trace.KindQP && e.QPN != roce.GSIQPN {
			return Handshake
		}
	}
	if strings.HasSuffix(string(e.Name), "_err") {
		return Trouble
	}
	return Detail
}
