package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// Errors that calls and events wrap, in words that name the cause.
var (
	// ErrClosed means that the manager, queue, ID, listener or connection was closed.
	ErrClosed = rxe.ErrClosed
	// ErrState means that a call came too early or too late.
	ErrState = ibcm.ErrState
	// ErrInvalid means that an argument is wrong.
	ErrInvalid = rxe.ErrInvalid
	// ErrAddrInUse means that another ID is bound to the address and port,
	// or that the ID has already joined the group.
	ErrAddrInUse = cmports.ErrInUse
	// ErrAddrNotAvailable means that no device has the local address, or that
	// the ID has not joined the group.
	ErrAddrNotAvailable = errors.New("address is not available")
	// ErrNoDevice means that the manager has no device, or that the ID's was removed.
	ErrNoDevice = errors.New("no device")
	// ErrDisconnected means that a connection was ended in order, by either side.
	ErrDisconnected = errors.New("disconnected")
	// ErrQPFailed means that a connection's QP stopped working. The error also wraps
	// the cause, which is a [*rxe.CompletionError] if a request failed.
	ErrQPFailed = errors.New("the QP failed")
	// ErrEvicted means that a handshake was given up to make room for newer
	// ones; see [Config.MaxHalfOpen].
	ErrEvicted = errors.New("too many half-open connections")
)

// RejectError is the peer's refusal.
type RejectError struct {
	Peer   netip.AddrPort
	Reason mad.RejectReason
	// PrivateData is the whole field, padded with zeros. Every holder of this error
	// shares it, so copy it before changing it.
	PrivateData []byte
}

func (e *RejectError) Error() string {
	s := fmt.Sprintf("rejected by %v: %v (reason %d)", e.Peer, e.Reason, uint16(e.Reason))
	switch e.Reason {
	case mad.RejectStaleConnection:
		s += "; the peer still has an old connection to this QP number, so try again"
	case mad.RejectInvalidMTU:
		s += "; the peer takes none from this side's down to 256"
	}
	return s
}

// TimeoutError means that a message to the peer was never answered.
type TimeoutError struct {
	Peer    netip.AddrPort
	Message mad.Attribute
	// Tries counts the times that the message left.
	Tries   int
	Elapsed time.Duration
	// Detail is what else is known, such as a lost carrier.
	Detail string
	// Err is the context's error if that ended the wait, and nil if the tries ran out.
	Err error
}

func (e *TimeoutError) Error() string {
	tries := "tries"
	if e.Tries == 1 {
		tries = "try"
	}
	s := fmt.Sprintf("no answer from %v to the %s: %d %s in %v",
		e.Peer, messageInWords(e.Message), e.Tries, tries, e.Elapsed.Round(time.Millisecond))
	if e.Detail != "" {
		s += "; " + e.Detail
	}
	return s
}

// Timeout reports true, as timeouts of package net do.
func (e *TimeoutError) Timeout() bool { return true }

// Unwrap returns Err.
func (e *TimeoutError) Unwrap() error { return e.Err }

func messageInWords(a mad.Attribute) string {
	switch a {
	case mad.AttrREQ:
		return "connection request"
	case mad.AttrREP:
		return "connection reply"
	case mad.AttrDREQ:
		return "disconnection request"
	case mad.AttrSIDRREQ:
		return "service lookup"
	}
	return a.String()
}

// StuckError means that [ID.Close] gave up waiting for the ID's references.
// Only a device with a quirk causes it. The ID is closed all the same.
type StuckError struct {
	Local, Peer netip.AddrPort
	Waited      time.Duration
	// Holders describes each message that has not come back from QP1.
	Holders []string
}

func (e *StuckError) Error() string {
	return fmt.Sprintf("closing the ID from %v to %v: after %v it is still held by %s",
		e.Local, e.Peer, e.Waited, strings.Join(e.Holders, ", and by "))
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// closedError is [ErrClosed] for the object that it names.
type closedError string

func (e closedError) Error() string { return string(e) + " is closed" }
func (e closedError) Unwrap() error { return ErrClosed }
