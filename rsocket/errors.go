package rsocket

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

// network is the Net of every [net.OpError].
const network = "rsocket"

var (
	errWriteClosed = &failure{syscall.EPIPE, errors.New("CloseWrite was called")}
	errPeerClosed  = &failure{syscall.EPIPE, errors.New("the peer has closed the connection")}
)

// failure is the error number that TCP would give, and the cause in words.
type failure struct {
	errno syscall.Errno
	cause error
}

func (f *failure) Error() string   { return f.errno.Error() + ": " + f.cause.Error() }
func (f *failure) Unwrap() []error { return []error{f.errno, f.cause} }
func (f *failure) Timeout() bool   { return f.errno == syscall.ETIMEDOUT }

// Temporary makes servers such as that of net/http call Accept again.
func (f *failure) Temporary() bool { return f.errno == syscall.ENOBUFS }

func violation(format string, args ...any) error {
	return &failure{syscall.EPROTO, fmt.Errorf(format, args...)}
}

// ended translates the reason for which a [cm.Conn] has ended.
func ended(err error) error {
	var status rxe.Status
	if c, ok := errors.AsType[*rxe.CompletionError](err); ok {
		status = c.Status
	}
	switch {
	case errors.Is(err, cm.ErrDisconnected):
		return &failure{syscall.ECONNRESET, fmt.Errorf("%w without closing the stream", err)}
	case status == rxe.StatusRemoteAccess, status == rxe.StatusRemoteInvalid, status == rxe.StatusRemoteOperation:
		return &failure{syscall.ECONNRESET, err}
	case status == rxe.StatusRetryExceeded, errors.Is(err, syscall.ETIMEDOUT):
		return &failure{syscall.ETIMEDOUT, err}
	}
	return &failure{syscall.ECONNABORTED, err}
}
