// Package ctlsock is what both ends know of a daemon's control socket: its name, who may
// answer on it, and how a call begins.
//
// A client sends one [Request], as a line of JSON, and reads replies, a line each: at once
// an [Outcome] that refuses or accepts the call, and then whatever the call has to say.
// A daemon refuses arguments that it does not know, since it would do something other
// than what was asked.
package ctlsock

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"
)

// Env is the environment variable that names a control socket.
const Env = "GORXE_SOCKET"

// InterfaceEnv is the environment variable that names the interface which a program
// attaches to if it names none.
const InterfaceEnv = "GORXE_INTERFACE"

// SharedError means that a gorxe exec has the device from the default daemon, which
// knows it as Device.
type SharedError struct{ Device string }

func (e *SharedError) Error() string { return "the device is the default daemon's " + e.Device }

// ErrNotOwned means that the daemon does not have the interface that a call needs.
var ErrNotOwned = errors.New("not an interface of this daemon")

// Request begins a call.
type Request struct {
	Call      string          `json:"call"`
	Interface string          `json:"interface,omitzero"`
	Host      netip.Addr      `json:"host,omitzero"`
	Args      json.RawMessage `json:"args,omitzero"`
}

// Outcome is the error in a reply, if any.
type Outcome struct {
	Error string `json:"error,omitzero"`
	// NotOwned says that Error is [ErrNotOwned].
	NotOwned bool `json:"not_owned,omitzero"`
	// Shared is the device of a [SharedError].
	Shared string `json:"shared,omitzero"`
}

// OutcomeOf returns err, which may be nil, for a reply.
func OutcomeOf(err error) Outcome {
	if err == nil {
		return Outcome{}
	}
	r := Outcome{Error: err.Error(), NotOwned: errors.Is(err, ErrNotOwned)}
	if shared, ok := errors.AsType[*SharedError](err); ok {
		r.Shared = shared.Device
	}
	return r
}

// Err returns the error, or nil.
func (r Outcome) Err() error {
	switch {
	case r.NotOwned:
		return &remoteError{r.Error, ErrNotOwned}
	case r.Shared != "":
		return &SharedError{r.Shared}
	case r.Error != "":
		return &remoteError{text: r.Error}
	}
	return nil
}

// Default is the control socket unless another is named. It is an abstract
// name, so each network namespace has its own, and it goes with its process.
const Default = "@gorxe/control"

const (
	// maxSocketName is the room in Linux's sockaddr_un.
	maxSocketName = 107
	maxRequest    = 16 << 10

	// AccessRemedy is for a user whom a daemon does not admit.
	AccessRemedy = "run as the daemon's user, or start the daemon with --group and a group that you are in"
)

// CheckName returns an error if a socket cannot have that name.
func CheckName(socket string) error {
	if len(socket) > maxSocketName {
		return fmt.Errorf("the path of the control socket has %d bytes; choose one of at most %d", len(socket), maxSocketName)
	}
	return nil
}

// remoteError is an error that a daemon sent.
type remoteError struct {
	text string
	kind error
}

func (e *remoteError) Error() string { return e.text }
func (e *remoteError) Unwrap() error { return e.kind }

// ReadLine reads a line of at most maxRequest bytes, and nothing after it.
func ReadLine(conn net.Conn, timeout time.Duration) ([]byte, error) {
	if err := conn.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	var line []byte
	for b := make([]byte, 1); len(line) < maxRequest; line = append(line, b[0]) {
		if _, err := io.ReadFull(conn, b); err != nil {
			return nil, err
		}
		if b[0] == '\n' {
			return line, conn.SetReadDeadline(time.Time{})
		}
	}
	return nil, fmt.Errorf("the line is longer than %d bytes", maxRequest)
}
