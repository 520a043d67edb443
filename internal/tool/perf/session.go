package perf

import (
	"context"
	"errors"
	"math"
	"net/netip"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe"
)

// session is the server's end of a run.
type session struct {
	buffers
	key    sessionKey
	client netip.AddrPort // of its first connection
	srq    *rxe.SRQ
	slots  []rxe.SGE // for SENDs; a receive's ID is the index of its slot
	conns  int       // guarded by server.mu
	done   chan struct{}
}

func startSession(key sessionKey) (*session, error) {
	s := &session{key: key, done: make(chan struct{})}
	err := s.open(key.dev, key.memory(), rxe.AccessLocalWrite|rxe.AccessRemote)
	if err == nil && key.receives() > 0 {
		err = s.postReceives()
	}
	if err != nil {
		s.close()
		return nil, err
	}
	go s.run()
	return s, nil
}

// receives returns how many the server keeps posted.
func (r request) receives() int {
	switch {
	case r.Op != Send:
		return 0
	case r.RoundTrips:
		return 2 * r.QPs
	}
	return sinkReceives
}

func (s *session) postReceives() (err error) {
	n := s.key.receives()
	if s.srq, err = s.pd.CreateSRQ(rxe.SRQConfig{Depth: n}); err != nil {
		return err
	}
	s.closers = append(s.closers, s.srq)
	s.slots = make([]rxe.SGE, n)
	for i := range s.slots {
		s.slots[i] = s.mr.SGE(i*s.key.Size%len(s.buf), s.key.Size)
		err = errors.Join(err, s.repost(uint64(i)))
	}
	return err
}

func (s *session) repost(slot uint64) error {
	return s.srq.PostRecv(rxe.RecvWR{ID: slot, SGL: s.slots[slot : slot+1]})
}

// run echoes or discards SENDs until the CQ is closed.
func (s *session) run() {
	defer close(s.done)
	for wcs := make([]rxe.WC, 64); ; {
		n, err := s.cq.Wait(context.Background(), wcs)
		if err != nil {
			return
		}
		for i := range wcs[:n] {
			wc := &wcs[i]
			if wc.Op == rxe.WCWrite || wc.ID == inlineEcho { // a keep-alive or an echo that failed
				continue
			}
			echo := s.key.RoundTrips && wc.Op.IsRecv() && wc.Err == nil
			if !echo || !s.echo(wc) {
				_ = s.repost(wc.ID) // it fails only once the session is over
			}
		}
	}
}

// echo sends a message back, and reports whether a completion will free its slot.
func (s *session) echo(wc *rxe.WC) bool {
	wr := rxe.SendWR{ID: wc.ID, Op: rxe.OpSend, SGL: s.slots[wc.ID : wc.ID+1]}
	if s.key.Unsignalled && s.key.Size <= rxe.MaxInline {
		wr = rxe.SendWR{ID: inlineEcho, Op: rxe.OpSend, Flags: rxe.SendUnsignaled, Inline: s.buf[wr.SGL[0].Addr-s.mr.Addr():][:s.key.Size]}
	}
	return wc.QP.PostSend(wr) == nil && wr.ID != inlineEcho
}

// inlineEcho is the ID of an echo that holds no slot.
const inlineEcho = math.MaxUint64

// serve keeps one connection for as long as its client is there.
func (s *session) serve(ctx context.Context, req *cm.Request) {
	accepting, cancel := context.WithTimeout(ctx, acceptTimeout)
	conn, err := req.Accept(accepting, cm.ConnConfig{
		PrivateData: encodeAcceptance(s.mr.Remote(0)), PD: s.pd, MinRNRTimer: 1, KeepAlive: keepAlive,
		QP: rxe.QPConfig{SendCQ: s.cq, RecvCQ: s.cq, SRQ: s.srq, LateAcks: true},
	})
	if cancel(); err != nil {
		return
	}
	defer conn.Close()
	chans.Wait(ctx, conn.Done())
}
