package transport

import "sync/atomic"

// gsoSupport learns whether a peer takes super-frames, which some receivers and
// some NICs on the way silently lose. Until one is known to have arrived,
// retransmissions go in single frames. If those keep arriving where super-frames
// did not, the peer gets no more super-frames. It is safe for concurrent use.
type gsoSupport struct {
	failures atomic.Int32 // negative once a super-frame has arrived
}

const maxGSOFailures = 3

func (p *gsoSupport) confirmed() bool { return p.failures.Load() < 0 }
func (p *gsoSupport) refused() bool   { return p.failures.Load() >= maxGSOFailures }

// recordGSO records whether a super-frame arrived, or only its retransmission in single frames.
func (q *QP) recordGSO(arrived bool) {
	p := &q.share.peer.gso
	n := p.failures.Load()
	switch {
	case n < 0 || n >= maxGSOFailures:
	case arrived:
		p.failures.Store(-1)
	case p.failures.CompareAndSwap(n, n+1) && n+1 == maxGSOFailures:
		q.Host.Raise(GSORefused, nil)
	}
}

// gsoProbe is the state of one request packet that left in a super-frame. If it is
// acknowledged without having been sent again, the peer takes super-frames.
type gsoProbe uint8

const (
	noGSOProbe gsoProbe = iota
	gsoProbeSent
	gsoProbeResent
)
