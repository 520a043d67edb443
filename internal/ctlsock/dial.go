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
	timeout := cmp.Or(t.Patience, AnswerTimeout)
	line, err := ReadLine(conn, timeout)
	if !stopWatching() {
		return errors.New("interrupted before the daemon answered")
	}
	if err == nil {
		err = json.Unmarshal(line, &r)
	}
	if err != nil {
		return lost(err, timeout)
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
func Lost(err error) error { return lost(err, AnswerTimeout) }

func lost(err error, timeout time.Duration) error {
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET):
		return errors.New("the daemon went away before it had answered; see its log")
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the daemon did not answer in %v; check that it is not stopped", timeout)
	}
	return fmt.Errorf("the daemon's answer makes no sense (%w); check the socket, and that both are the same version of gorxe", err)
}
