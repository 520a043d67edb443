package rxe

import (
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// All RC QPs to one address fill the same receive buffer there, so besides their
// own windows they share one. When it is full they queue for it, and each gets a
// quantum in turn. A QP that is not in that queue may always have a little in
// flight, so small messages pass bulk transfers.
const (
	peerWindow = 2 << 20
	quantum    = 248 << 10
	allowance  = 8 << 10
	// After stallTime without a grant, the bytes in flight are taken for lost.
	// Otherwise QPs whose other ends have died would hold the window shut.
	stallTime = 20 * time.Millisecond
)

// peerKey names a host. The same address on another VLAN may be another one.
type peerKey struct {
	addr  netip.Addr
	iface int
}

// peer is what the RC QPs to one address have in common.
type peer struct {
	transport.Peer
	peerKey
	dev   *Device
	users int // guarded by dev.mu

	mu       sync.Mutex
	inFlight int // charged to shares of the current era, grants included
	era      int
	waiting  ring.Ring[*share]
	stall    *time.Timer // set while QPs wait
	moved    bool        // there was a grant since the timer started

	mac        roce.MAC
	checking   bool
	resolveErr error
}

// share is a QP's part in a peer, guarded by peer.mu.
type share struct {
	peer    *peer
	qp      *QP
	charged int
	era     int
	waiting bool
	granted bool
	left    bool
}

func (d *Device) joinPeer(qp *QP, path *transport.Path) *share {
	key := peerKey{path.Header.Dst, path.Interface}
	d.mu.Lock()
	p := d.peers[key]
	if p == nil {
		p = &peer{dev: d, peerKey: key}
		d.peers[key] = p
	}
	p.users++
	d.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mac = path.Header.DstMAC
	return &share{peer: p, qp: qp}
}

func (s *share) leave() {
	p := s.peer
	p.mu.Lock()
	s.left = true
	s.chargeLocked(0)
	p.grantLocked()
	p.mu.Unlock()
	p.dev.mu.Lock()
	defer p.dev.mu.Unlock()
	if p.users--; p.users == 0 {
		delete(p.dev.peers, p.peerKey)
	}
}

// limit returns how many bytes the QP may have in flight.
func (s *share) limit() int {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	own := s.chargedLocked()
	switch {
	case s.granted:
		s.granted = false
		return max(own, quantum)
	case s.waiting:
		return 0
	case p.waiting.Len() > 0:
		return allowance
	}
	return max(peerWindow-p.inFlight+own, allowance)
}

// settle records what the QP has in flight, and whether it wants more.
func (s *share) settle(inFlight int, wants bool) {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.granted { // since the QP asked for its limit
		inFlight += quantum
	} else if wants && !s.waiting {
		s.waiting = true
		*p.waiting.Push() = s
	}
	s.chargeLocked(inFlight)
	p.grantLocked()
}

func (s *share) chargedLocked() int {
	if s.era != s.peer.era {
		return 0
	}
	return s.charged
}

func (s *share) chargeLocked(n int) {
	s.peer.inFlight += n - s.chargedLocked()
	s.charged, s.era = n, s.peer.era
}

// grantLocked lets waiting QPs send while the window has room.
func (p *peer) grantLocked() {
	for p.waiting.Len() > 0 && p.inFlight+quantum <= peerWindow {
		slot := p.waiting.Pop()
		s := *slot
		if *slot = nil; !s.left {
			s.waiting, s.granted, p.moved = false, true, true
			s.chargeLocked(s.chargedLocked() + quantum)
			p.dev.schedule.soon(s.qp)
		}
	}
	switch waiting := p.waiting.Len() > 0; {
	case waiting && p.stall == nil:
		p.moved, p.stall = false, time.AfterFunc(stallTime, p.checkStall)
	case !waiting && p.stall != nil && p.inFlight == 0:
		p.stall.Stop()
		p.stall = nil
	}
}

func (p *peer) checkStall() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stall = nil; !p.moved && p.waiting.Len() > 0 {
		p.era++
		p.inFlight = 0
	}
	p.grantLocked()
}

// checkNeighbour returns the latest MAC of the next hop, and has it resolved
// again, as the peer may have moved. It runs under Device.rx.
func (p *peer) checkNeighbour(source *gidtable.Ref) roce.MAC {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.checking {
		p.checking = true
		p.dev.workers.Go(func() {
			mac, err := p.dev.nextHop(p.dev.ctx, source, p.addr)
			p.mu.Lock()
			defer p.mu.Unlock()
			if p.checking, p.resolveErr = false, err; err == nil {
				p.mac = mac
			}
		})
	}
	return p.mac
}

// suspicion returns a clause on why the neighbour cannot be reached, or "".
func (p *peer) suspicion() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.resolveErr == nil || !p.dev.Port().Active {
		return ""
	}
	return "; " + p.resolveErr.Error()
}
