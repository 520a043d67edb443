package uverbs

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// errnoError is a failure with the number that the program gets for it.
type errnoError struct {
	errno syscall.Errno
	text  string
}

func (e *errnoError) Error() string { return e.text }

func failf(errno syscall.Errno, format string, args ...any) error {
	return &errnoError{errno, fmt.Sprintf(format, args...)}
}

// errnos are the numbers that the kernel gives in the same situations. The first match counts.
var errnos = [...]struct {
	kind  error
	errno syscall.Errno
}{
	{abi.ErrMalformed, syscall.EINVAL},
	{shm.ErrFull, syscall.ENOMEM},
	{gidtable.ErrNoGID, syscall.ENODATA},
	{rxe.ErrInvalid, syscall.EINVAL},
	{rxe.ErrBusy, syscall.EBUSY},
	{rxe.ErrQueueFull, syscall.ENOMEM},
	{rxe.ErrLimit, syscall.ENOMEM},
	{rxe.ErrOverflow, syscall.EOVERFLOW},
	{rxe.ErrClosed, syscall.EIO},
	{cm.ErrInvalid, syscall.EINVAL},
	{cm.ErrState, syscall.EINVAL},
	{cmports.ErrAnyInUse, syscall.EADDRNOTAVAIL},
	{cm.ErrAddrInUse, syscall.EADDRINUSE},
	{cm.ErrAddrNotAvailable, syscall.EADDRNOTAVAIL},
	{cm.ErrNoDevice, syscall.ENODEV},
	{cm.ErrClosed, syscall.ENODEV},
	{link.ErrNoNeighbor, syscall.ETIMEDOUT},
	{link.ErrNoRoute, syscall.ENETUNREACH},
	{link.ErrDown, syscall.ENETUNREACH},
	{link.ErrNoAddress, syscall.EADDRNOTAVAIL},
	{link.ErrRemoved, syscall.ENODEV},
	{context.DeadlineExceeded, syscall.ETIMEDOUT},
}

func refusal(err error) Reply {
	reply := Reply{Errno: syscall.EIO, Why: err.Error()}
	if e, ok := errors.AsType[*errnoError](err); ok {
		reply.Errno = e.errno
		return reply
	}
	for _, e := range errnos {
		if errors.Is(err, e.kind) {
			reply.Errno = e.errno
			return reply
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		reply.Errno = errno
	}
	return reply
}
