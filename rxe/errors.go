package rxe

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// Kinds of failure, for [errors.Is]. The errors that wrap them say more.
var (
	// ErrClosed means that an object, or one that it needs, was closed. It is also [net.ErrClosed].
	ErrClosed = private.ErrorKind("closed", net.ErrClosed)
	// ErrInvalid means that an argument or the object's state forbids the call.
	// It is also [syscall.EINVAL].
	ErrInvalid = private.ErrorKind("invalid argument", syscall.EINVAL)
	// ErrBusy means that an object cannot be closed or changed while others use it.
	// It is also [syscall.EBUSY].
	ErrBusy = private.ErrorKind("in use", syscall.EBUSY)
	// ErrQueueFull means that a work queue holds as many requests as it may.
	ErrQueueFull = errors.New("queue is full")
	// ErrLimit means that the device has as many objects of a kind, multicast groups
	// or members of a group as it may.
	ErrLimit = errors.New("device limit reached")
	// ErrOverflow means that a completion queue was full and lost completions.
	ErrOverflow = errors.New("completion queue overflowed")
	// ErrOwnerGone is for a [Memory] to wrap once the program that registered it has
	// ended. A QP that needs the memory then fails without a NAK, as if it had been
	// destroyed along with the program.
	ErrOwnerGone = transport.ErrOwnerGone
)

// kindError is of a kind without saying so in its message.
type kindError struct{ kind, err error }

func (e *kindError) Error() string   { return e.err.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.err} }

func errorOf(kind, err error) error { return &kindError{kind, err} }

func invalid(err error) error { return errorOf(ErrInvalid, err) }

func closedError(what string) error { return fmt.Errorf("%s is %w", what, ErrClosed) }

// PostError says which request of a list was refused. Those before it were
// posted and will complete; it and those after it were not.
type PostError struct {
	// Posted is the number of requests that were posted, and so the index of the refused one.
	Posted int
	Err    error
}

func (e *PostError) Error() string {
	if e.Posted == 0 {
		return e.Err.Error()
	}
	return fmt.Sprintf("request %d of the list: %v", e.Posted, e.Err)
}

// Unwrap returns the reason for the refusal.
func (e *PostError) Unwrap() error { return e.Err }

// CompletionError is the type of [WC.Err]. If the peer stopped answering, it is also
// [syscall.ETIMEDOUT], and [errors.As] finds a [net.Error] that is a timeout.
type CompletionError struct {
	Status Status
	// Cause says what happened. For a flushed request it is why the QP stopped.
	Cause error
}

func (e *CompletionError) Error() string { return e.Status.words() + ": " + e.Cause.Error() }

// Unwrap returns the cause.
func (e *CompletionError) Unwrap() error { return e.Cause }
