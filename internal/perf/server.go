package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// What all the clients of a server may hold at once.
	serverMemory = 512 << 20
	serverConns  = 2 * MaxQPs
	maxSessions  = 256

	// A client that was killed says nothing, so the server asks this often.
	keepAlive = 5 * time.Second
	// acceptTimeout outlasts a few lost replies, which are repeated every 4 s.
	acceptTimeout = 20 * time.Second
	sinkReceives  = 4096
)

type sessionKey struct {
	dev    *rxe.Device
	client netip.Addr
	request
}

type server struct {
	log *slog.Logger

	mu       sync.Mutex
	sessions map[sessionKey]*session
	memory   int
	conns    int
}

// Serve answers the clients that come to a listener until ctx ends. It then
// disconnects them and closes the listener. log may be nil.
func Serve(ctx context.Context, listener *cm.Listener, log *slog.Logger) error {
	s := &server{log: cmp.Or(log, slog.New(slog.DiscardHandler)), sessions: map[sessionKey]*session{}}
	var conns sync.WaitGroup
	defer listener.Close()
	defer conns.Wait()
	serving, stop := context.WithCancel(ctx)
	defer stop()
	for {
		req, err := listener.Next(ctx)
		if errors.Is(err, cm.ErrNoDevice) && listener.Addr().Addr().IsUnspecified() {
			continue // one may come back
		}
		if err != nil {
			return ignore(err, ctx.Err())
		}
		sess, err := s.join(req)
		if err != nil {
			s.log.Info("perf client refused", "client", req.RemoteAddr(), "reason", err)
			_ = req.Reject([]byte(err.Error()[:min(len(err.Error()), cm.MaxRejectData)])) // the client may be gone
			continue
		}
		conns.Go(func() {
			defer s.leave(sess)
			sess.serve(serving, req)
		})
	}
}

// join finds or starts the session that a connection belongs to.
func (s *server) join(req *cm.Request) (*session, error) {
	r, err := parseRequest(req.PrivateData())
	if err != nil {
		return nil, err
	}
	key := sessionKey{req.Device(), req.RemoteAddr().Addr(), r}
	s.mu.Lock()
	defer s.mu.Unlock()
	sess := s.sessions[key]
	switch {
	case s.conns == serverConns || sess == nil && len(s.sessions) == maxSessions:
		return nil, errors.New("the server has too many clients: try again later")
	case sess == nil && s.memory+r.memory() > serverMemory:
		return nil, fmt.Errorf("the server has only %d MiB free: use a smaller size or try again later", (serverMemory-s.memory)>>20)
	case sess == nil:
		if sess, err = startSession(key); err != nil {
			return nil, err
		}
		s.sessions[key], s.memory = sess, s.memory+r.memory()
		s.log.Info("perf client connected", "client", key.client, "op", r.Op, "size", r.Size, "qps", r.QPs)
	}
	sess.conns++
	s.conns++
	return sess, nil
}

func (s *server) leave(sess *session) {
	s.mu.Lock()
	s.conns--
	sess.conns--
	last := sess.conns == 0
	if last {
		delete(s.sessions, sess.key)
		s.memory -= sess.key.memory()
	}
	s.mu.Unlock()
	if last {
		sess.close()
		<-sess.done
	}
}
