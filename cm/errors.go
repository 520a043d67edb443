package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// Errors that calls and events wrap, in words that name the cause. Where package net has an
// error for the same thing, such as [net.ErrClosed] or [syscall.EADDRINUSE], they are that too.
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
	ErrAddrNotAvailable = private.ErrorKind("address is not available", syscall.EADDRNOTAVAIL)
	// ErrNoDevice means that the manager has no device, or that the ID's was removed.
	ErrNoDevice = private.ErrorKind("no device", syscall.ENODEV)
	// ErrDisconnected means that a connection was ended in order, by either side.
	ErrDisconnected = errors.New("disconnected")
	// ErrQPFailed means that a connection's QP stopped working. The error also wraps
	// the cause, which is a [*rxe.CompletionError] if a request failed.
	ErrQPFailed = errors.New("the QP failed")
	// ErrEvicted means that a handshake was given up to make room for newer
	// ones; see [Config.MaxHalfOpen].
	ErrEvicted = private.ErrorKind("too many half-open connections", syscall.ECONNABORTED)
)

// RejectError is the peer's refusal. It is a [net.Error], and [syscall.ECONNREFUSED].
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

// Is reports whether target is [syscall.ECONNREFUSED].
func (e *RejectError) Is(target error) bool { return target == syscall.ECONNREFUSED }

// Timeout reports false.
func (e *RejectError) Timeout() bool { return false }

// Temporary reports false. It is there for [net.Error].
func (e *RejectError) Temporary() bool { return false }

// TimeoutError means that a message to the peer was never answered. It is a [net.Error]
// and [syscall.ETIMEDOUT], and [os.ErrDeadlineExceeded] too if a deadline ended the wait.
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

// Temporary reports true, as timeouts of package net do.
func (e *TimeoutError) Temporary() bool { return true }

// Is reports whether target is one of the standard library's errors for this timeout.
func (e *TimeoutError) Is(target error) bool {
	return target == syscall.ETIMEDOUT || isDeadline(e.Err, target)
}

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

// isDeadline makes a context's deadline [os.ErrDeadlineExceeded] too.
func isDeadline(err, target error) bool {
	return errors.Is(target, os.ErrDeadlineExceeded) && errors.Is(err, context.DeadlineExceeded)
}

// netError makes any error a [net.Error].
type netError struct{ err error }

// asNetError leaves this package's own types as they are, for those who assert them.
func asNetError(err error) error {
	switch err.(type) { //nolint:errorlint // what the error wraps does not make it a net.Error
	case nil, *RejectError, *TimeoutError:
		return err
	}
	return netError{err}
}

func (e netError) Error() string        { return e.err.Error() }
func (e netError) Unwrap() error        { return e.err }
func (e netError) Is(target error) bool { return isDeadline(e.err, target) }
func (e netError) Temporary() bool      { return e.Timeout() }

func (e netError) Timeout() bool {
	inner, ok := errors.AsType[net.Error](e.err)
	return ok && inner.Timeout() || errors.Is(e.err, context.DeadlineExceeded)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// closedError is [ErrClosed] for the object that it names.
type closedError string

func (e closedError) Error() string { return string(e) + " is closed" }
func (e closedError) Unwrap() error { return ErrClosed }
