package daemon

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"
)

// answerTimeout is how long a client waits for an answer that is due at once.
const answerTimeout = 10 * time.Second

// ErrNoDaemon means that nothing listens on the control socket.
var ErrNoDaemon = errors.New("no daemon")

// Target says where a call runs. The zero value means every device of this
// network namespace's daemon.
type Target struct {
	// Socket is the control socket, by default [DefaultSocket].
	Socket string
	// Interface picks an interface, or a daemon's device, by name.
	Interface string
	// Host picks the interface that has the route to it, unless Interface is set.
	Host netip.Addr

	patience time.Duration // in place of answerTimeout
}

// Ask runs c in a daemon. It calls report, unless that is nil, for one event at
// a time. When ctx ends, the call is told to stop and Ask still returns its result,
// unless the daemon has yet to accept the call.
func (c Call[Args, Event, Result]) Ask(ctx context.Context, t Target, args Args, report func(Event)) (result Result, err error) {
	text, err := json.Marshal(args)
	if err != nil {
		return result, err
	}
	conn, err := dial(t.Socket)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	if err := t.begin(ctx, conn, c.Name, text); err != nil {
		return result, err
	}
	defer context.AfterFunc(ctx, func() {
		_ = conn.CloseWrite() // If it fails, so does the read.
		_ = conn.SetReadDeadline(time.Now().Add(answerTimeout))
	})()

	in := bufio.NewReader(conn)
	for r := (reply{}); ; {
		if r, err = readReply(in, maxReply, r.bulk); err != nil {
			return result, lostDaemon(err)
		}
		if r.End {
			return result, cmp.Or(decode(r.Result, &result), r.err())
		}
		var e Event
		if err := decode(r.Event, &e); err != nil {
			return result, lostDaemon(err)
		}
		if *bulkOf(&e) = r.bulk; report != nil {
			report(e)
		}
	}
}

// readReply reads a reply whose line has at most limit bytes. Its bulk goes in
// spare if that has room.
func readReply(in *bufio.Reader, limit int, spare []byte) (r reply, err error) {
	var line []byte
	for more := true; more; {
		part, err := in.ReadSlice('\n')
		if more = errors.Is(err, bufio.ErrBufferFull); err != nil && !more {
			return r, err
		}
		if len(line)+len(part) > limit {
			return r, fmt.Errorf("a line is longer than %d bytes", limit)
		}
		line = append(line, part...)
	}
	if err := json.Unmarshal(line, &r); err != nil {
		return r, err
	}
	if r.BulkLen < 0 || r.BulkLen > maxBulk {
		return r, fmt.Errorf("it announces %d bytes", r.BulkLen)
	}
	r.bulk = slices.Grow(spare[:0], r.BulkLen)[:r.BulkLen]
	_, err = io.ReadFull(in, r.bulk)
	return r, err
}

// DialHandover connects to a [Handover] handler.
func DialHandover(ctx context.Context, t Target, name string) (*net.UnixConn, error) {
	conn, err := dial(t.Socket)
	if err != nil {
		return nil, err
	}
	if err := t.begin(ctx, conn, name, nil); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// begin sends the request and waits for the daemon to accept it. One that refuses
// a client hangs up without reading, so it is the reply that tells what went wrong.
func (t Target) begin(ctx context.Context, conn *net.UnixConn, name string, args json.RawMessage) error {
	stopWatching := context.AfterFunc(ctx, func() { _ = conn.Close() })
	_ = json.NewEncoder(conn).Encode(request{Call: name, Interface: t.Interface, Host: t.Host, Args: args})
	var r reply
	line, err := readLine(conn, cmp.Or(t.patience, answerTimeout))
	if !stopWatching() {
		return errors.New("interrupted before the daemon answered")
	}
	if err == nil {
		err = json.Unmarshal(line, &r)
	}
	if err != nil {
		return lostDaemon(err)
	}
	return r.err()
}

// dial connects to a daemon that [checkDaemon] accepts.
func dial(socket string) (*net.UnixConn, error) {
	conn, err := dialAnyone(cmp.Or(socket, DefaultSocket))
	if err != nil {
		return nil, err
	}
	peer, err := peerOf(conn)
	if err == nil {
		err = checkDaemon(socket, peer)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func dialAnyone(socket string) (*net.UnixConn, error) {
	if err := checkSocketName(socket); err != nil {
		return nil, err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("%s is closed to this user; %s", socket, accessRemedy)
	case !errors.Is(err, os.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("cannot reach the daemon: %w", err)
	case socket == DefaultSocket:
		return nil, fmt.Errorf("%w in this network namespace; start one with `gorxe daemon -i IFACE`, or name its --socket", ErrNoDaemon)
	}
	return nil, fmt.Errorf("%w at %s; start one with `gorxe daemon -i IFACE --socket %[2]s`", ErrNoDaemon, socket)
}

func lostDaemon(err error) error {
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET):
		return errors.New("the daemon went away before it had answered; see its log")
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the daemon did not answer in %v; check that it is not stopped", answerTimeout)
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

func (r reply) err() error {
	switch {
	case r.NotOwned:
		return &remoteError{r.Error, ErrNotOwned}
	case r.Error != "":
		return &remoteError{text: r.Error}
	}
	return nil
}
