package ping

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/osmem"
	"github.com/gorxe/gorxe/internal/tool/listen"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// maxClients is how many clients are served at once, each with at most
	// maxSize bytes. One more ends the one that has been quiet longest.
	maxClients = 1024
	// ServerMemory is the most that [Serve] takes for its clients' data.
	ServerMemory = 2 * maxClients * maxSize
)

var errEvicted = fmt.Errorf("it was the quietest of %d clients, and another came", maxClients)

// ServerEvent is a step of [Serve].
type ServerEvent struct {
	// Type is "listening", "connected" or "disconnected".
	Type   string         `json:"type"`
	Port   uint16         `json:"port"`
	Client netip.AddrPort `json:"client,omitzero"`
	Pings  int            `json:"pings,omitzero"`
	// Error says why a connection ended, unless the client ended it.
	Error string `json:"error,omitzero"`
}

// ServerSummary is what [Serve] did.
type ServerSummary struct {
	Clients int `json:"clients"`
	Pings   int `json:"pings"`
}

type server struct {
	port   uint16
	report func(ServerEvent)

	mu       sync.Mutex
	sessions list.List // of *session, the quietest first
	summary  ServerSummary
}

// Serve answers pings until ctx ends, which is no error, and then disconnects
// its clients. It calls report from several goroutines.
func Serve(ctx context.Context, m *cm.Manager, cfg listen.Config, report func(ServerEvent)) (ServerSummary, error) {
	listener, err := cfg.Listen(m, connConfig())
	if err != nil {
		return ServerSummary{}, err
	}
	s := &server{port: listener.Addr().Port(), report: report}
	report(ServerEvent{Type: "listening", Port: s.port})
	err = s.accept(ctx, listener)
	return s.summary, errors.Join(err, listener.Close())
}

func (s *server) accept(ctx context.Context, listener *cm.Listener) error {
	var sessions sync.WaitGroup
	defer sessions.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// Sessions that were evicted count until they have ended.
	room := make(chan struct{}, 2*maxClients)
	for {
		conn, err := listener.Accept(ctx)
		switch {
		case err == nil:
			room <- struct{}{}
			ctx, end := context.WithCancelCause(ctx)
			c := s.admit(conn, end)
			sessions.Go(func() {
				s.serve(ctx, c)
				<-room
			})
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, cm.ErrClosed):
			return err
		}
		// Any other failure concerns one request, or a device that may come back.
	}
}

type session struct {
	channel
	end    context.CancelCauseFunc
	place  *list.Element
	data   *rxe.MR
	memory *osmem.Buffer // under data
}

func (s *server) admit(conn *cm.Conn, end context.CancelCauseFunc) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions.Len() >= maxClients {
		s.sessions.Remove(s.sessions.Front()).(*session).end(errEvicted)
	}
	c := &session{channel: newChannel(conn), end: end}
	c.place = s.sessions.PushBack(c)
	s.summary.Clients++
	return c
}

func (s *server) serve(ctx context.Context, c *session) {
	event := ServerEvent{Type: "connected", Port: s.port, Client: c.conn.RemoteAddr()}
	s.report(event)
	err := c.answer(ctx)
	for ; err == nil; err = c.answer(ctx) {
		event.Pings++
		s.mu.Lock()
		s.summary.Pings++
		s.sessions.MoveToBack(c.place)
		s.mu.Unlock()
	}
	if errors.Is(context.Cause(ctx), errEvicted) {
		event.Error = errEvicted.Error()
	} else if ctx.Err() == nil && !errors.Is(err, cm.ErrDisconnected) {
		event.Error = err.Error()
	}
	c.end(nil)
	s.mu.Lock()
	s.sessions.Remove(c.place)
	s.mu.Unlock()
	c.dropData()
	_ = c.conn.Close() // There is nobody left to tell.
	osmem.Trim()
	event.Type = "disconnected"
	s.report(event)
}

// answer answers one ping.
func (c *session) answer(ctx context.Context) error {
	source, err := c.receive(ctx)
	if err != nil {
		return err
	}
	if err := c.reserve(source.size); err != nil {
		return err
	}
	if err := c.move(ctx, rxe.OpRead, rxe.WCRead, source); err != nil {
		return err
	}
	sink, err := c.receive(ctx)
	if err != nil {
		return err
	}
	sink.size = min(sink.size, source.size)
	return c.move(ctx, rxe.OpWrite, rxe.WCWrite, sink)
}

func (c *session) reserve(size uint32) (err error) {
	if size == 0 || size > maxSize {
		return fmt.Errorf("it offered %d bytes, and a ping has 1 to %d", size, maxSize)
	}
	if c.data != nil && c.data.Len() >= int(size) {
		return nil
	}
	c.dropData()
	if c.memory, err = osmem.Alloc(int(size)); err == nil {
		c.data, err = c.conn.PD().RegisterMR(c.memory.Bytes, rxe.AccessLocalWrite)
	}
	return err
}

func (c *session) dropData() {
	if c.data != nil {
		_ = c.data.Close() // It has no windows, so it cannot be busy.
	}
	if c.memory != nil {
		_ = c.memory.Close()
	}
	c.data, c.memory = nil, nil
}

// move reads or writes the client's buffer, and then tells it to go ahead.
func (c *session) move(ctx context.Context, op rxe.Op, done rxe.WCOp, a advert) error {
	if err := c.conn.QP().PostSend(rxe.SendWR{Op: op, Remote: a.Remote, SGL: []rxe.SGE{c.data.SGE(0, int(a.size))}}); err != nil {
		return err
	}
	if _, err := c.wait(ctx, done); err != nil {
		return err
	}
	return c.send(advert{})
}
