package perf

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/listen"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// What all the clients of a server may hold at once.
	maxServerBuffers = 512 << 20
	serverConns      = 2 * maxQPs
	maxSessions      = 256
	maxServerHeap    = 192 << 20
	// ServerMemory is about the most that [Serve] takes.
	ServerMemory = maxServerBuffers + maxServerHeap
	// receiveMemory is what a posted receive takes, counted like serverQPMemory.
	receiveMemory = 256

	// A client that was killed says nothing, so the server asks this often.
	keepAlive = 5 * time.Second
	// acceptTimeout outlasts a few lost replies, which are repeated every 4 s.
	acceptTimeout = 20 * time.Second
	sinkReceives  = 4096
)

// ServerEvent is a step of [Serve].
type ServerEvent struct {
	// Type is "listening", "refused", or for a whole run "connected" or "disconnected".
	Type string `json:"type"`
	Port uint16 `json:"port"`
	// Client is that of the run's first connection.
	Client netip.AddrPort `json:"client,omitzero"`
	Op     Op             `json:"op,omitzero"`
	Size   int            `json:"size,omitzero"`
	QPs    int            `json:"qps,omitzero"`
	// Error says why a client was refused.
	Error string `json:"error,omitzero"`
}

// ServerSummary is what [Serve] did.
type ServerSummary struct {
	// Clients counts the runs.
	Clients int `json:"clients"`
}

type sessionKey struct {
	dev    *rxe.Device
	client netip.Addr
	request
}

type server struct {
	listen.Config
	report  func(ServerEvent)
	summary ServerSummary

	mu       sync.Mutex
	sessions map[sessionKey]*session
	memory   int // of the buffers
	receives int
	conns    int
}

// Serve answers clients until ctx ends, which is no error, and then disconnects
// them. It calls report from several goroutines.
func Serve(ctx context.Context, m *cm.Manager, cfg listen.Config, report func(ServerEvent)) (ServerSummary, error) {
	listener, err := cfg.Listen(m, cm.ConnConfig{})
	if err != nil {
		return ServerSummary{}, err
	}
	cfg.Port = listener.Addr().Port()
	s := &server{Config: cfg, report: report, sessions: map[sessionKey]*session{}}
	report(ServerEvent{Type: "listening", Port: s.Port})
	err = s.accept(ctx, listener)
	return s.summary, errors.Join(err, listener.Close())
}

func (s *server) accept(ctx context.Context, listener *cm.Listener) error {
	var conns sync.WaitGroup
	defer conns.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for {
		req, err := listener.Next(ctx)
		if errors.Is(err, cm.ErrNoDevice) {
			continue // one may come back
		}
		if err != nil {
			return ignore(err, ctx.Err())
		}
		client := req.RemoteAddr()
		sess, isNew, err := s.join(req)
		if err != nil {
			reason := err.Error()
			_ = req.Reject([]byte(reason[:min(len(reason), cm.MaxRejectData)])) // the client may be gone
			s.report(ServerEvent{Type: "refused", Port: s.Port, Client: client, Error: reason})
			continue
		}
		if isNew {
			s.summary.Clients++
			sess.client = client
			s.reportRun("connected", sess)
		}
		conns.Go(func() {
			defer s.leave(sess)
			sess.serve(ctx, req)
		})
	}
}

func (s *server) reportRun(what string, sess *session) {
	s.report(ServerEvent{Type: what, Port: s.Port, Client: sess.client, Op: sess.key.Op, Size: sess.key.Size, QPs: sess.key.QPs})
}

// join finds or starts the session that a connection belongs to.
func (s *server) join(req *cm.Request) (sess *session, isNew bool, err error) {
	r, err := parseRequest(req.PrivateData())
	if err != nil {
		return nil, false, err
	}
	key := sessionKey{req.Device(), req.RemoteAddr().Addr(), r}
	s.mu.Lock()
	defer s.mu.Unlock()
	sess = s.sessions[key]
	isNew = sess == nil
	receives := s.receives
	if isNew {
		receives += r.receives()
	}
	switch heap := (s.conns+1)*serverQPMemory + receives*receiveMemory; {
	case s.conns == serverConns || heap > maxServerHeap || isNew && len(s.sessions) == maxSessions:
		return nil, false, errors.New("the server has too many clients: try again later")
	case isNew && s.memory+r.memory() > maxServerBuffers:
		return nil, false, fmt.Errorf("the server has only %d MiB free: use a smaller size or try again later", (maxServerBuffers-s.memory)>>20)
	case isNew:
		if sess, err = startSession(key); err != nil {
			return nil, false, err
		}
		s.sessions[key], s.memory, s.receives = sess, s.memory+r.memory(), receives
	}
	sess.conns++
	s.conns++
	return sess, isNew, nil
}

// leave ends the session with its last connection. It counts until that is
// reported, so that a report that is held up cannot make them pile up.
func (s *server) leave(sess *session) {
	s.mu.Lock()
	sess.conns--
	last := sess.conns == 0
	if last {
		delete(s.sessions, sess.key)
	}
	s.mu.Unlock()
	if last {
		sess.close()
		<-sess.done
		s.reportRun("disconnected", sess)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns--; last {
		s.memory -= sess.key.memory()
		s.receives -= sess.key.receives()
	}
}
