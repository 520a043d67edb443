package transport

import "sync/atomic"

// gsoSupport learns whether a peer takes super-frames, which some receivers and
// some NICs on the way silently lose. Until a packed packet is known to have
// arrived, whatever is sent again goes in single frames. If that keeps working
// where packing did not, packing stops. It is safe for concurrent use.
type gsoSupport struct {
	strikes atomic.Int32 // negative once packing has worked
}

const maxStrikes = 3

func (p *gsoSupport) takesPacking() bool   { return p.strikes.Load() < 0 }
func (p *gsoSupport) refusesPacking() bool { return p.strikes.Load() >= maxStrikes }

// judgePacking records whether packed packets arrived, or only single ones did.
func (q *QP) judgePacking(arrived bool) {
	p := &q.share.peer.gso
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
