package vswitch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
)

const (
	// A client that does not answer within reportTimeout is silent, and is not waited for again
	// until it does. One that has answered gets listTimeout for a list.
	reportTimeout = 250 * time.Millisecond
	listTimeout   = 3 * time.Second
	// maxListed bounds the bytes that the clients of one user add to a list.
	maxListed = 32 << 20
	rowBytes  = 256
)

// Program is a client of the switch.
type Program struct {
	attach.Owner
	UID int `json:"uid"`
	// Silent says that it does not answer, so that lists lack its QPs and connections.
	Silent bool `json:"silent,omitzero"`
}

// ask puts a question to every client at once, unless it is silent.
func (s *Switch) ask(ctx context.Context, question func(i int, m *member) error) []Program {
	clients := s.members()
	programs := make([]Program, len(clients))
	var asking sync.WaitGroup
	for i, m := range clients {
		asking.Go(func() {
			reply, err := m.channel.Call(ctx, reportTimeout, attach.Message{Op: attach.OpCounters}, nil)
			if err == nil {
				m.record(reply)
				err = question(i, m)
			}
			programs[i] = Program{m.Owner, m.UID, errors.Is(err, attach.ErrSilent)}
		})
	}
	asking.Wait()
	return programs
}

// Programs lists the clients, and brings [Switch.Counters] up to date.
func (s *Switch) Programs(ctx context.Context) []Program {
	return s.ask(ctx, func(int, *member) error { return nil })
}

// collect gathers the rows that the clients send for op. pick returns a part's row, if it
// has one, and the length of its texts.
func collect[Row any](ctx context.Context, s *Switch, op attach.Op, pick func(*attach.Message, *member) (*Row, int)) ([]Row, []Program) {
	var mu sync.Mutex
	var parts [][]Row
	sizes := map[*user]int{}
	programs := s.ask(ctx, func(i int, m *member) error {
		var rows []Row
		_, err := m.channel.Call(ctx, listTimeout, attach.Message{Op: op}, func(part *attach.Message) {
			row, text := pick(part, m)
			mu.Lock()
			defer mu.Unlock()
			if sizes[m.user] += rowBytes + text; row != nil && sizes[m.user] <= maxListed {
				rows = append(rows, *row)
			}
		})
		mu.Lock()
		defer mu.Unlock()
		parts = append(parts, make([][]Row, max(i+1-len(parts), 0))...)
		parts[i] = rows
		return err
	})
	return slices.Concat(parts...), programs
}

// QPs lists the queue pairs of every engine. Each client's QP1 is left out, as peers see only one.
// Sequence numbers, with which a program could send into a connection, are 0 unless showPSNs
// says otherwise for the QP's user.
func (s *Switch) QPs(ctx context.Context, showPSNs func(uid int) bool) ([]attach.QP, []Program) {
	device := s.device.Load()
	qps, programs := collect(ctx, s, attach.OpQPs, func(m *attach.Message, from *member) (*attach.QP, int) {
		if m.QP == nil || m.QP.QPN == 1 {
			return nil, 0
		}
		if m.QP.Device, m.QP.Owner = device.Name, from.Owner; !showPSNs(from.UID) {
			m.QP.SendPSN, m.QP.RecvPSN = 0, 0
		}
		return m.QP, len(m.QP.Type) + len(m.QP.State) + len(m.QP.Error) + len(m.QP.Local.Zone()) + len(m.QP.Remote.Zone())
	})
	own := device.QPs()
	for i := range own {
		if !showPSNs(s.own.user.uid) {
			own[i].SendPSN, own[i].RecvPSN = 0, 0
		}
	}
	return append(own, qps...), programs
}

// Conns lists the connections and listeners of every engine.
func (s *Switch) Conns(ctx context.Context) ([]attach.Conn, []Program) {
	conns, programs := collect(ctx, s, attach.OpConns, func(m *attach.Message, from *member) (*attach.Conn, int) {
		if m.Conn == nil {
			return nil, 0
		}
		m.Conn.Device, m.Conn.Owner, m.Conn.BuiltIn = s.device.Load().Name, from.Owner, false
		return m.Conn, len(m.Conn.State) + len(m.Conn.Error) + len(m.Conn.Local.Addr().Zone()) + len(m.Conn.Remote.Addr().Zone())
	})
	if own := s.manager.Load(); own != nil {
		conns = append(own.Conns(), conns...)
	}
	return conns, programs
}

// Trace has the clients send their events until stop is called.
func (s *Switch) Trace(ctx context.Context) (stop func()) {
	s.mu.Lock()
	if s.tracing++; s.tracing == 1 {
		s.tellTracingLocked()
	}
	s.mu.Unlock()
	s.Programs(ctx) // a client that has answered this has begun
	return func() {
		s.Programs(context.WithoutCancel(ctx)) // and has sent its events so far
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.tracing--; s.tracing == 0 {
			s.tellTracingLocked()
		}
	}
}

func (s *Switch) tellTracingLocked() {
	for m := range s.clients {
		m.tell(attach.Message{Op: attach.OpTrace, Flag: s.tracing > 0 || m.Traced})
	}
}
