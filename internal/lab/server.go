package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ctlsock"
)

// The calls of the control socket, which begin as [ctlsock] says. The answer of one that
// has any follows its outcome, as a line of JSON.
const (
	callHosts   = "hosts"
	callCrash   = "crash"
	callRestart = "restart"
	callNetwork = "network"
	callTCP     = "tcp"
	callJoin    = "join"
	callAccount = "account"
	callKeep    = "keep"
)

const (
	requestTimeout = time.Minute
	maxAccount     = 64 << 20
)

func (l *Lab) serve() {
	for l.ctx.Err() == nil {
		conn, err := l.listener.AcceptUnix()
		if err != nil {
			_ = chans.Sleep(l.ctx, 10*time.Millisecond) // it has closed, or lacks descriptors
			continue
		}
		l.workers.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(l.ctx, func() { _ = conn.Close() })()
			if err := l.serveCall(conn); err != nil {
				accept(conn, err)
			}
		})
	}
}

// accept sends the outcome of a call. A client that has gone needs none.
func accept(conn net.Conn, refusal error) {
	_ = json.NewEncoder(conn).Encode(ctlsock.OutcomeOf(refusal))
}

// serveCall returns an error only if it has sent no outcome.
func (l *Lab) serveCall(conn *net.UnixConn) error {
	peer, err := ctlsock.PeerOf(conn)
	if err != nil {
		return err
	}
	var req ctlsock.Request
	line, err := ctlsock.ReadLine(conn, requestTimeout)
	if err == nil {
		err = json.Unmarshal(line, &req)
	}
	if err != nil {
		return fmt.Errorf("reading the request: %w", err)
	}
	switch req.Call {
	case callHosts:
		return answer(conn, req, func(struct{}) ([]Host, error) { return l.Hosts(), nil })
	case callCrash:
		return answer(conn, req, func(host string) (struct{}, error) { return struct{}{}, l.Crash(host) })
	case callRestart:
		return answer(conn, req, func(host string) (struct{}, error) { return struct{}{}, l.Restart(host) })
	case callNetwork:
		return answer(conn, req, func(n Network) (struct{}, error) { return struct{}{}, l.Change(n) })
	case callTCP:
		return answer(conn, req, func(host string) ([]uint16, error) { return l.tcpListeners(host), nil })
	case callJoin:
		var args joinArgs
		if err := json.Unmarshal(req.Args, &args); err != nil {
			return err
		}
		serve, err := l.join(conn, peer.PID, args)
		if err == nil {
			serve()
		}
		return err
	case callAccount:
		var account Program
		if accept(conn, nil); json.NewDecoder(io.LimitReader(conn, maxAccount)).Decode(&account) == nil {
			l.programs.takeAccount(peer.PID, account)
		}
		return nil
	case callKeep:
		select {
		case l.keepers <- conn:
			<-l.ctx.Done() // Run has the connection
			return nil
		case <-l.ctx.Done():
			return errEnded
		}
	}
	return errors.New("the lab does not serve " + req.Call + "; use one version of gorxe inside and outside it")
}

func answer[Args, Result any](conn net.Conn, req ctlsock.Request, f func(Args) (Result, error)) error {
	var args Args
	if err := json.Unmarshal(req.Args, &args); err != nil {
		return fmt.Errorf("bad arguments for %s: %w", req.Call, err)
	}
	result, err := f(args)
	if err == nil {
		accept(conn, nil)
		_ = json.NewEncoder(conn).Encode(result) // nor does it need an answer
	}
	return err
}
