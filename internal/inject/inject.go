// Package inject is what the fault rules of a device and the engines on it ask of each other.
// The rules are in one process, and each program's engine may be in another.
package inject

import (
	"context"
	"net/netip"
	"syscall"
)

// Call is a program's call of libibverbs or librdmacm.
type Call struct {
	Name string
	// Peer and Ports are those of the call's CM ID, as far as it has any.
	Peer  netip.Addr `json:",omitzero"`
	Ports [2]uint16
}

// Failure is the error that a rule gives a call. The zero value is none.
type Failure struct {
	Errno syscall.Errno
	Rule  string
}

// Calls is the rules that make calls fail.
type Calls interface {
	// Watches reports, without waiting, whether a rule names the call.
	Watches(name string) bool
	// Judge shows the call to the rules. It may wait for a daemon.
	Judge(Call) Failure
}

// Interceptor is a link above the fault rules that makes calls fail too.
type Interceptor interface {
	Watches(name string) bool
	Judge(Call) Failure
	// Calls returns those that it watches, which never change.
	Calls() []string
}

// QPs selects among the QPs that are ready to receive, other than QP1. A zero field selects all.
type QPs struct {
	Numbers []uint32 `json:",omitzero"`
	// Peer and RemoteQPN are the other end of a connected QP. A loopback address means any of the device's own.
	Peer      netip.Addr `json:",omitzero"`
	RemoteQPN uint32     `json:",omitzero"`
	// Most limits their number.
	Most int
	// Rule is the one that fails them.
	Rule string
}

// Conn is a CM ID with a QP.
type Conn struct {
	Local, Remote  netip.AddrPort
	QPN, RemoteQPN uint32
}

// Engines is all those of one device. Its methods take their locks, and wait a
// bounded time for other processes.
type Engines interface {
	Conns(context.Context) []Conn
	// FailQPs moves QPs to the error state, and returns how many.
	FailQPs(context.Context, QPs) int
	// WatchCalls says which calls must be judged from now on.
	WatchCalls(ctx context.Context, names []string)
}
