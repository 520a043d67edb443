package cm

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// stoppedConns passes connections whose QP has stopped to their device's goroutine.
type stoppedConns struct {
	ready chan struct{}

	mu    sync.Mutex
	conns []*Conn
}

func (s *stoppedConns) add(c *Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = append(s.conns, c)
	chans.Signal(s.ready)
}

func (s *stoppedConns) take() []*Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	conns := s.conns
	s.conns = nil
	return conns
}

// watchQP makes the connection end when its QP stops.
func (c *Conn) watchQP() {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	stopped := &c.id.dev.stopped
	c.id.watched = c.qp
	private.Of(c.qp).NotifyStop(func() { stopped.add(c) })
	if c.id.noteFailure(); c.id.qpErr != nil {
		stopped.add(c)
	}
}

// noteFailure records why the watched QP has stopped, if it has.
func (id *ID) noteFailure() {
	if id.watched == nil {
		return
	}
	info, err := id.watched.Query()
	switch {
	case errors.Is(info.Err, link.ErrRemoved), err != nil && isClosing(id.dev.Device):
		id.qpErr = id.dev.removedError()
	case err != nil:
		id.qpErr = fmt.Errorf("%w: QP %d was destroyed", ErrQPFailed, id.watched.Num())
	case info.Err != nil:
		id.qpErr = fmt.Errorf("%w: %w", ErrQPFailed, info.Err)
	case info.State == rxe.StateReset:
		id.qpErr = fmt.Errorf("%w: QP %d was reset", ErrQPFailed, id.watched.Num())
	default:
		return
	}
	id.watched = nil
}

// checkQP ends the connection and tells the peer, if the QP has failed.
func (c *Conn) checkQP() {
	id := c.id
	if c.err != nil {
		return
	}
	if id.noteFailure(); id.qpErr == nil {
		return
	}
	// The peer's data can overtake its confirmation, and what came before the failure is in the CQ.
	if id.state == idConnecting && id.conn.AwaitsRTU() && id.conn.Establish() == nil {
		id.leaveHalfOpen()
		c.established = true
	}
	c.stop(id.qpErr)
	if id.state == idConnecting {
		c.disconnect()
	}
}

// qpFailure says why the ID's QP, or the program's own that it named, cannot carry
// the connection.
func (id *ID) qpFailure() error {
	if id.noteFailure(); id.qpErr != nil || id.state != idConnecting || id.conn.State() != ibcm.Established {
		return id.qpErr
	}
	terms := &id.conn.Terms
	var info rxe.QPInfo
	err := ErrClosed
	if qp := private.Of(id.dev.Device).QP(terms.QPN); qp != nil {
		info, err = qp.Query()
	}
	switch {
	case err != nil:
		return fmt.Errorf("%w: %s has no QP %d", ErrQPFailed, id.dev.Name(), terms.QPN)
	case info.Err != nil:
		return fmt.Errorf("%w: %w", ErrQPFailed, info.Err)
	case info.State < rxe.StateRTR:
		return fmt.Errorf("%w: QP %d is in %v", ErrQPFailed, terms.QPN, info.State)
	case info.DestQP != terms.RemoteQPN:
		return fmt.Errorf("%w: QP %d now leads to QP %d, not %d", ErrQPFailed, terms.QPN, info.DestQP, terms.RemoteQPN)
	}
	return nil
}
