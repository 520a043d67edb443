// Package ctlsock is what both ends know of a daemon's control socket: its name, who may
// answer on it, and how a call begins.
//
// A client sends one [Request], as a line of JSON, and reads replies, a line each: at once
// an [Outcome] that refuses or accepts the call, and then whatever the call has to say.
// A daemon refuses arguments that it does not know, since it would do something other
// than what was asked.
package ctlsock

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/rundir"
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

// AnswerTimeout is how long a client waits for an answer that is due at once.
const AnswerTimeout = 10 * time.Second

// ErrNoDaemon means that nothing listens on the control socket.
var ErrNoDaemon = errors.New("no daemon")

// NotServed reports whether err says that there is no daemon, or none for that interface.
func NotServed(err error) bool { return errors.Is(err, ErrNoDaemon) || errors.Is(err, ErrNotOwned) }

// Target says where a call runs. The zero value means every device of this
// network namespace's daemon.
type Target struct {
	// Socket is the control socket, by default [Default].
	Socket string
	// Interface picks an interface, or a daemon's device, by name.
	Interface string
	// Host picks the interface that has the route to it, unless Interface is set.
	Host netip.Addr

	Patience time.Duration // in place of AnswerTimeout
}

// Peer is the process at the other end of a control socket, when it connected.
type Peer struct {
	// PID is 0 for a process that is not in this one's PID namespace.
	PID, UID int
	// Groups has its primary and supplementary groups.
	Groups []int
}

// Dial makes a call, and returns the connection once the daemon has accepted that.
func (t Target) Dial(ctx context.Context, call string, args json.RawMessage) (*net.UnixConn, error) {
	conn, err := Dial(t.Socket)
	if err != nil {
		return nil, err
	}
	if err := t.begin(ctx, conn, call, args); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// begin sends the request and waits for the daemon to accept it. One that refuses
// a client hangs up without reading, so it is the reply that tells what went wrong.
func (t Target) begin(ctx context.Context, conn *net.UnixConn, name string, args json.RawMessage) error {
	stopWatching := context.AfterFunc(ctx, func() { _ = conn.Close() })
	_ = json.NewEncoder(conn).Encode(Request{Call: name, Interface: t.Interface, Host: t.Host, Args: args})
	var r Outcome
	line, err := ReadLine(conn, cmp.Or(t.Patience, AnswerTimeout))
	if !stopWatching() {
		return errors.New("interrupted before the daemon answered")
	}
	if err == nil {
		err = json.Unmarshal(line, &r)
	}
	if err != nil {
		return Lost(err)
	}
	return r.Err()
}

// Dial connects to a daemon that [checkDaemon] accepts.
func Dial(socket string) (*net.UnixConn, error) {
	if socket == "" || socket == Default {
		if conn, err := DialService(); !errors.Is(err, ErrNoDaemon) {
			return conn, err
		}
	}
	conn, err := dialAnyone(cmp.Or(socket, Default))
	if err != nil {
		return nil, err
	}
	peer, err := PeerOf(conn)
	if err == nil {
		err = checkDaemon(socket, peer)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// DialService connects to the packaged service, which has [Default] whoever took that name.
func DialService() (*net.UnixConn, error) {
	socket := rundir.Socket(Default)
	if _, err := os.Stat(socket); err != nil {
		return nil, ErrNoDaemon
	}
	return Dial(socket)
}

func dialAnyone(socket string) (*net.UnixConn, error) {
	if err := CheckName(socket); err != nil {
		return nil, err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("%s is closed to this user; %s", socket, AccessRemedy)
	case !errors.Is(err, os.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("cannot reach the daemon: %w", err)
	case socket == Default:
		return nil, fmt.Errorf("%w in this network namespace; start one with `gorxe daemon -i IFACE`, or name its --socket", ErrNoDaemon)
	}
	return nil, fmt.Errorf("%w at %s; start one with `gorxe daemon -i IFACE --socket %[2]s`", ErrNoDaemon, socket)
}

// Lost explains an error in reading a daemon's answer.
func Lost(err error) error {
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET):
		return errors.New("the daemon went away before it had answered; see its log")
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the daemon did not answer in %v; check that it is not stopped", AnswerTimeout)
	}
	return fmt.Errorf("the daemon's answer makes no sense (%w); check the socket, and that both are the same version of gorxe", err)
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

// IsOwner reports whether the process is root's, or this process's user's.
func (p Peer) IsOwner() bool { return p.UID == 0 || p.UID == os.Geteuid() }
