package transport

import "sync/atomic"

// Peer is what the QPs to one address know together.
//
// It learns whether the address takes super-frames, which some receivers and
// some NICs on the way silently lose. Until a packed packet is known to have
// arrived, whatever is sent again goes in single frames. If that keeps working
// where packing did not, packing stops. It is safe for concurrent use.
type Peer struct {
	strikes atomic.Int32 // negative once packing has worked
	heardAt atomic.Int64
}

func (p *Peer) lastHeard() Time { return Time(p.heardAt.Load()) }

func (p *Peer) heard(now Time) {
	if p.lastHeard() != now { // the same for a whole batch
		p.heardAt.Store(int64(now))
	}
}

const maxStrikes = 3

func (p *Peer) takesPacking() bool   { return p.strikes.Load() < 0 }
func (p *Peer) refusesPacking() bool { return p.strikes.Load() >= maxStrikes }

// judgePacking records whether packed packets arrived, or only single ones did.
func (q *QP) judgePacking(arrived bool) {
	p := q.Peer
	n := p.strikes.Load()
	switch {
	case n < 0 || n >= maxStrikes:
	case arrived:
		p.strikes.Store(-1)
	case p.strikes.CompareAndSwap(n, n+1) && n+1 == maxStrikes:
		q.Host.Raise(PackingRefused, nil)
	}
}

// witness is a request packet that was packed, and whose fate will tell.
type witness uint8

const (
	noWitness witness = iota
	witnessPacked
	witnessResent
)
