package check

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Severity says whether harm was done.
type Severity string

// The severities. Errors sort first.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Rule names a kind of mistake.
type Rule string

// Harm that happened.
const (
	CompletionAfterDestroy Rule = "completion-after-destroy"
	SRQBuffersLost         Rule = "srq-buffers-lost"
	MRClosedInUse          Rule = "mr-closed-in-use"
	StaleRegistration      Rule = "stale-registration"
	CMModifiedDestroyedQP  Rule = "cm-modified-destroyed-qp"
	EarlyQPNReuse          Rule = "early-qpn-reuse"
	BufferChangedInFlight  Rule = "buffer-changed-in-flight"
	ReceiverNotReady       Rule = "receiver-not-ready"
	SendQueueStuck         Rule = "send-queue-stuck"
)

// Risks. An object that is LeftOpen draws no other finding for how it ended. A cm.Conn is
// exempt from DestroyConnected, since its manager goes on repeating the DREQ. StaleReject
// is reported even if Dial then gets through.
const (
	WorkOutstanding    Rule = "work-outstanding"
	DestroyInTimewait  Rule = "destroy-in-timewait"
	DestroyConnected   Rule = "destroy-connected"
	LeftOpen           Rule = "left-open"
	ModifyAfterDestroy Rule = "modify-after-destroy"
	StaleReject        Rule = "stale-reject"
	MemlockExceeded    Rule = "memlock-exceeded"
)

const (
	drainFirst   = "move the QP to the error state (Drain), consume every completion, and only then destroy it"
	waitTimewait = "disconnect, and keep the ID and its QP until TIMEWAIT_EXIT, with a time limit since that event may never come"
)

var rules = map[Rule]struct {
	severity Severity
	fix      string
}{
	CompletionAfterDestroy: {Error, drainFirst},
	SRQBuffersLost:         {Error, "move the QP to the error state, wait for Last WQE Reached (Drain does both), empty the CQ, and only then destroy it"},
	MRClosedInUse:          {Error, "close an MR only after the requests that name it have completed, or after their QP is drained"},
	StaleRegistration:      {Error, "deregister memory before it is freed, moved or unmapped, and drop it from any registration cache"},
	CMModifiedDestroyedQP:  {Error, "destroy the QP through its ID (DestroyQP), which must forget it under the lock that its events take"},
	EarlyQPNReuse:          {Error, waitTimewait},
	BufferChangedInFlight:  {Error, "leave a send buffer alone until its request, or a later one on the QP, has completed; or send it inline"},
	ReceiverNotReady:       {Error, "post a receive before the peer can send, and set rnr_retry below 7 so that such a send fails"},
	SendQueueStuck:         {Error, "signal at least one request in every max_send_wr, and poll its completion"},

	WorkOutstanding:    {Warning, drainFirst + "; this is harmless if nothing waits for those requests"},
	DestroyInTimewait:  {Warning, "keep the ID and its QP until TIMEWAIT_EXIT if the QP number may be reused soon"},
	DestroyConnected:   {Warning, waitTimewait},
	LeftOpen:           {Warning, "close it before its device or connection manager"},
	ModifyAfterDestroy: {Warning, "stop whatever else uses the QP before destroying it"},
	StaleReject:        {Warning, "connect again: with its reject the peer ended the old connection"},
	MemlockExceeded:    {Warning, "register less at a time, or raise the limit wherever the program runs"},
}

// Finding is one mistake, however often it was made. Its details are those of the first time.
type Finding struct {
	Severity Severity     `json:"severity"`
	Rule     Rule         `json:"rule"`
	Time     time.Time    `json:"time"`
	Host     string       `json:"host,omitzero"`
	Device   string       `json:"device,omitzero"`
	Object   trace.Object `json:"object"`
	// Site is where the object was made, if that is known.
	Site string `json:"site,omitzero"`
	// Made and Destroyed are the calls of a program under gorxe exec that did so to the object.
	Made      *callstack.Call `json:"made,omitzero"`
	Destroyed *callstack.Call `json:"destroyed,omitzero"`
	// Status and Opcode are those of a completion.
	Status string `json:"status,omitzero"`
	Opcode string `json:"opcode,omitzero"`
	// Message names the object and where it was made, and says what happened.
	Message string `json:"message"`
	Fix     string `json:"fix"`
	Count   int    `json:"count"`
}

// String returns two lines: what happened, and the fix.
func (f Finding) String() string { return f.text("") }

func (f Finding) text(more string) string {
	if f.Host != "" {
		f.Message = f.Host + ": " + f.Message
	}
	times := ""
	if f.Count > 1 {
		times = fmt.Sprintf(" (%d times)", f.Count)
	}
	return fmt.Sprintf("%s: %s: %s%s%s\n    fix: %s", f.Severity, f.Rule, f.Message, times, more, f.Fix)
}

// at words a site, which may be unknown.
func at(site string) string {
	if site == "" {
		return ""
	}
	return " at " + site
}
