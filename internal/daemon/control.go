package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/osmem"
)

// The limits of the control socket.
const (
	requestTimeout = 5 * time.Second
	// How long a client may take over each reply that is left, once it has
	// stopped its call, and once the daemon is stopping.
	stoppedCallGrace   = 5 * time.Second
	stoppedDaemonGrace = 500 * time.Millisecond
)

// control serves the control socket.
type control struct {
	*Daemon
	listeners []*net.UnixListener
	gid       int
	handlers  map[string]Handler
	quotas    quotas
}

func (d *Daemon) listenControl() (*control, error) {
	c := &control{Daemon: d, handlers: map[string]Handler{}}
	builtIn := []Handler{
		StatusCall().Handler(), GIDsCall().Handler(), QPsCall().Handler(), ConnsCall().Handler(), StatsCall().Handler(),
		FaultAddCall().Handler(), FaultListCall().Handler(), FaultClearCall().Handler(),
		TraceCall().Handler(), CaptureCall().Handler(), attachHandler(),
	}
	for _, h := range append(builtIn, d.cfg.Handlers...) {
		c.handlers[h.name] = h
	}
	var err error
	if c.gid, err = lookupGroup(d.cfg.Group); err != nil {
		return nil, err
	}
	return c, c.listenAll()
}

func (c *control) serve() {
	for _, l := range c.listeners {
		c.workers.Go(func() { c.accept(l) })
	}
}

func (c *control) accept(l *net.UnixListener) {
	for {
		conn, err := l.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			c.log.Warn("cannot accept a client", "error", err)
			_ = chans.Sleep(c.ctx, 100*time.Millisecond)
			continue
		}
		peer, err := ctlsock.PeerOf(conn)
		if err == nil {
			err = c.admit(peer)
		}
		if err != nil {
			c.log.Warn("client refused", "uid", peer.UID, "pid", peer.PID, "error", err)
			newReplier(conn).end(nil, err) // An empty socket buffer takes this at once.
			conn.Close()
			continue
		}
		c.workers.Go(func() {
			defer conn.Close()
			defer c.quotas.removeClient(peer)
			c.serveClient(conn, peer)
		})
	}
}

func (c *control) admit(p ctlsock.Peer) error {
	if !p.IsOwner() && (c.gid == noGroup || !slices.Contains(p.Groups, c.gid)) {
		return fmt.Errorf("the daemon is closed to uid %d; %s", p.UID, ctlsock.AccessRemedy)
	}
	return c.quotas.addClient(p)
}

func (c *control) serveClient(conn *net.UnixConn, peer ctlsock.Peer) {
	out := newReplier(conn)
	stopWatching := context.AfterFunc(c.ctx, func() { _ = conn.CloseRead() })
	line, err := ctlsock.ReadLine(conn, requestTimeout)
	stopWatching()
	if err != nil {
		out.end(nil, fmt.Errorf("reading the request: %w", err))
		return
	}
	req, h, err := c.route(line, peer)
	var env Env
	if err == nil {
		env, err = c.env(req.Interface, req.Host, peer)
	}
	memory := 0
	if err == nil && h.memory != nil {
		memory = h.memory(req.Args)
		err = c.quotas.addMemory(peer, memory)
	}
	if memory > 0 {
		defer osmem.Trim()
	}
	if c.cfg.LogCalls {
		c.log.Debug("call", "name", req.Call, "uid", peer.UID, "pid", peer.PID, "error", err)
	}
	switch {
	case err != nil:
		out.end(nil, err)
	case h.takeOver != nil:
		defer c.quotas.removeMemory(peer, memory)
		serve, err := h.takeOver(env)
		if out.end(nil, err); err != nil {
			return
		}
		if err := serve(c.ctx, conn); err != nil {
			c.log.Warn("client failed", "call", h.name, "uid", peer.UID, "pid", peer.PID, "error", err)
		}
	default:
		defer context.AfterFunc(c.ctx, func() { out.hurry(stoppedDaemonGrace) })()
		if out.send(reply{}); h.lists {
			defer c.quotas.awaitTurn(peer)() // until the client has read the result
		}
		result, err := c.run(h, env, req.Args, out)
		c.quotas.removeMemory(peer, memory) // before the client can ask again
		out.end(result, err)
	}
}

// route finds the handler for a request, if peer may use it.
func (c *control) route(line []byte, peer ctlsock.Peer) (req ctlsock.Request, h Handler, err error) {
	if err := json.Unmarshal(line, &req); err != nil {
		return req, h, fmt.Errorf("the request is not a line of JSON: %w", err)
	}
	h, ok := c.handlers[req.Call]
	switch {
	case !ok:
		err = fmt.Errorf("this daemon (%s) does not serve %q; %s", c.cfg.Version, req.Call, versionRemedy)
	case h.ownerOnly && !peer.IsOwner():
		err = fmt.Errorf("only root and the daemon's own user may use %s; run it as one of them", h.name)
	}
	return req, h, err
}

// run runs a call until it is done, the client hangs up or the daemon stops.
func (c *control) run(h Handler, env Env, args json.RawMessage, out *replier) (json.RawMessage, error) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	if h.hasInput {
		var err error
		if env.input, err = readInput(ctx, out.conn); err != nil {
			return nil, fmt.Errorf("reading the input of %s: %w", h.name, err)
		}
	}
	c.workers.Go(func() {
		_, _ = out.conn.Read(make([]byte, 1)) // Anything at all means stop.
		if c.ctx.Err() == nil {
			out.hurry(stoppedCallGrace)
		}
		cancel()
	})

	result, err := h.serve(ctx, env, args, out.send)
	if c.ctx.Err() != nil {
		err = context.Cause(c.ctx)
	}
	return result, err
}
