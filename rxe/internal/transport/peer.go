package transport

import (
	"sync"
	"time"

	"github.com/gorxe/gorxe/rxe/internal/ring"
)

const (
	// Waiting QPs take turns of a quarter of the window, up to maxQuantum.
	turnsPerWindow = 4
	maxQuantum     = 248 << 10
	smallMessage   = 8 << 10
	// A peer that answers nothing for deadAfter is no longer protected by the window.
	// Every waiting QP then sends a packet, so that its own timeout can run.
	deadAfter = 512 * time.Millisecond
	// Other senders take over what an idle window leaves. So that halves for each
	// idleHalfLife or probe timeout, and starts afresh after restartAfter.
	idleHalfLife = 16 * time.Millisecond
	restartAfter = time.Second
)

// Peer is the congestion control of all RC QPs that are connected to one address.
//
// They have one [window], which counts their requests and the answers that those ask
// for. QPs that find it full wait their turn, with no timer running. Batches are
// numbered in the order of sending, so an answer tells what else should have been
// answered by then: later batches are still queued, and earlier ones are lost.
//
// The zero value is ready, and safe for concurrent use.
type Peer struct {
	// Ingress, if set, is shared with the other peers of the device.
	Ingress *Ingress

	gso     gsoSupport
	repairs repairSupport

	mu       sync.Mutex
	window   window
	inFlight int
	granted  int // to QPs that have yet to use it
	active   int // QPs with bytes in flight, granted or wanted

	// The queue for small messages takes turns with the other, so that they pass
	// bulk transfers.
	waiting  [2]ring.Ring[*share]
	lastTurn int

	// Numbers of batches: the latest sent and answered, and the latest that was sent
	// before the current round began, and before the window was last cut.
	sent, answered, beforeRound, beforeCut uint64

	usedAt      Time // when a batch last left or was answered
	heardAt     Time
	silentSince Time
	dead        bool
	// While the peer is silent, one QP at a time may ask it, at doubling intervals.
	probes      int
	nextProbeAt Time
	// backoffRTT stands in for the round trip while retransmissions hide that.
	backoffRTT time.Duration
}

// share is a QP's part in a [Peer], guarded by its lock.
type share struct {
	peer   *Peer
	driver Driver

	packet           int // what a full packet of the QP costs
	charged, granted int
	waiting          bool
	active           bool
	// urged says that the grant is for asking a silent peer, so waiting brings no more.
	urged bool
}

// feedback is what a QP has heard since it last told the [Peer].
type feedback struct {
	batch uint64 // the latest that was answered, or 0 for none
	// If measured, firstRTT is the least time that a batch took to draw any response.
	// If flight is not 0, rtt is the time that the latest took to be answered in full.
	measured      bool
	firstRTT, rtt time.Duration
	flight        int
	// waited is how long a batch took that was sent more than once.
	waited time.Duration
}

// allowance is what a [Peer] tells a QP.
type allowance struct {
	credit  int // bytes that it may add
	window  int
	senders int  // QPs that share the window, this one included
	alone   bool // nothing else is in flight, so waiting brings no more credit
	lossy   bool

	longestRTT, probeTimeout, backoffRTT time.Duration
}

// demand is what a QP waits for.
type demand uint8

const (
	wantsNothing demand = iota
	wantsLink           // it keeps its credit meanwhile
	wantsLittle         // all that it has to send is one small message
	wantsWindow
)

func quantum(window int) int { return min(window/turnsPerWindow, maxQuantum) }

// open starts a burst of a QP that has flight bytes in flight, with packets of that cost.
func (s *share) open(now Time, heard *feedback, flight, packet int) allowance {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.window.size == 0 || p.inFlight == 0 && now-p.usedAt > restartAfter {
		p.window.restart()
		p.usedAt, p.backoffRTT = now, 0
		p.endSilenceLocked(now)
	} else if p.active == 0 && !p.dead {
		p.endSilenceLocked(now) // nobody has been asking
		halfLife := max(idleHalfLife, p.window.longestRTT())
		if idle := (now - p.usedAt) / halfLife; idle > 0 {
			p.window.decay(int(idle))
			p.usedAt += idle * halfLife
		}
	}
	s.packet = packet
	p.learnLocked(now, heard, packet)
	s.chargeLocked(flight)
	p.grantLocked(s)
	a := p.allowanceLocked(now)
	a.credit, a.alone = s.granted, s.urged
	switch {
	case p.dead && flight == 0:
		a.credit, a.alone = 1, true
	case !p.dead && p.waitersLocked() == 0:
		a.credit += max(p.freeLocked(), 0)
	}
	if a.alone = a.alone || p.inFlight == 0; !s.active {
		a.senders++
	}
	return a
}

func (p *Peer) allowanceLocked(now Time) allowance {
	w := &p.window
	return allowance{
		window: w.size, senders: p.active, lossy: w.lossy(),
		longestRTT: w.longestRTT(), probeTimeout: max(w.probeTimeout(), p.backoffRTT),
		backoffRTT: max(p.backoffRTT, 2*p.Ingress.roundTrip(now)),
	}
}

// close ends a burst, after which the QP has flight bytes in flight and credit left.
// If it sent a batch, close returns that one's number and all the bytes in flight.
// active says that the QP still has a part in the window, or waits for one.
func (s *share) close(now Time, flight, credit int, sent bool, wants demand) (batch uint64, total int, active bool) {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	kept := 0
	if wants == wantsLink {
		kept = max(min(credit, max(s.granted, quantum(p.window.size))), 0)
		if kept > 0 && !sent { // it will use a whole packet
			kept = max(kept, s.packet)
		}
	}
	p.granted += kept - s.granted
	s.granted, s.urged = kept, s.urged && kept > 0 && !sent
	if wants >= wantsLittle && !s.waiting && (!p.dead || flight == 0) {
		s.waiting = true
		*p.waiting[wants-wantsLittle].Push() = s
	}
	s.chargeLocked(flight)
	if sent {
		if p.window.baseRTT == unmeasured {
			p.beforeRound = p.sent // the first round is the whole first flight
		}
		p.sent++
		p.usedAt, p.window.peak = now, max(p.window.peak, p.inFlight)
	}
	p.grantLocked(nil)
	return p.sent, p.inFlight, s.active
}

// leave ends the share. Its place in a queue is skipped when it comes up.
func (s *share) leave() {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	p.granted -= s.granted
	s.granted, s.waiting, s.driver = 0, false, nil
	s.chargeLocked(0)
	p.grantLocked(nil)
}

func (s *share) chargeLocked(flight int) {
	p := s.peer
	p.inFlight += flight - s.charged
	s.charged = flight
	active := s.charged > 0 || s.granted > 0 || s.waiting
	switch {
	case active && !s.active:
		p.active++
	case !active && s.active:
		p.active--
	}
	s.active = active
}

func (p *Peer) freeLocked() int    { return p.window.size - p.inFlight - p.granted }
func (p *Peer) waitersLocked() int { return p.waiting[0].Len() + p.waiting[1].Len() }

// grantLocked lets waiting QPs send while the window has room. The one that is
// running needs no waking.
func (p *Peer) grantLocked(running *share) {
	for n := quantum(p.window.size); p.dead || p.freeLocked() >= n; {
		if !p.admitLocked(n, running) {
			return
		}
	}
}

// admitLocked grants n bytes, or a packet, to the next waiting QP, and reports whether there was one.
func (p *Peer) admitLocked(n int, running *share) bool {
	for p.waitersLocked() > 0 {
		if other := 1 - p.lastTurn; p.waiting[other].Len() > 0 {
			p.lastTurn = other
		}
		slot := p.waiting[p.lastTurn].Pop()
		s := *slot
		if *slot = nil; !s.waiting {
			continue
		}
		s.waiting, s.urged = false, n == 0
		n = max(n, s.packet)
		s.granted += n
		p.granted += n
		if s != running {
			s.driver.Wake()
		}
		return true
	}
	return false
}

func (p *Peer) learnLocked(now Time, f *feedback, packet int) {
	if f.batch == 0 {
		return
	}
	w := &p.window
	p.answered, p.heardAt, p.usedAt = max(p.answered, f.batch), now, now
	p.endSilenceLocked(now)
	if f.measured {
		w.baseRTT, p.backoffRTT = min(w.baseRTT, f.firstRTT), 0
	} else {
		p.backoffRTT = max(p.backoffRTT, 2*f.waited)
	}
	p.Ingress.note(now, max(f.rtt, f.waited))
	if f.flight != 0 {
		w.sample(f.rtt, f.flight)
	}
	// A round needs a whole batch, or a long READ would end it with its first packet.
	if f.batch > p.beforeRound && (f.flight != 0 || !f.measured && p.backoffRTT == 0) {
		w.endRound(packet)
		p.beforeRound = p.sent
	}
	*f = feedback{}
}

func (p *Peer) endSilenceLocked(now Time) {
	p.silentSince, p.dead, p.probes, p.nextProbeAt = now, false, 0, 0
}

// congested cuts the window for a batch that was lost or marked, unless that left
// before the last cut.
func (s *share) congested(batch uint64) {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if batch > p.beforeCut {
		p.window.cut(s.packet)
		p.beforeCut, p.beforeRound = p.sent, p.sent
	}
}

// batchStatus is what the answers to other batches say of one that has had none.
type batchStatus struct {
	allowance
	overtaken bool // a later one was answered
	heardAt   Time
}

func (s *share) statusOf(now Time, batch uint64) batchStatus {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	return batchStatus{p.allowanceLocked(now), p.answered > batch, p.heardAt}
}

// timedOut follows the ACK timeout of a batch that nothing has overtaken.
func (s *share) timedOut() {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	p.window.collapse()
	p.beforeCut, p.beforeRound = p.sent, p.sent
}

// silence is called by a QP whose answer is overdue, with nothing heard from the
// peer. It reports whether the QP should probe, and when to call again, which is 0
// once the peer counts as dead. If other QPs are waiting, some of them send a packet
// instead, since only this QP's other end may have gone.
func (s *share) silence(now Time) (probe bool, again Time) {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	timeout := p.allowanceLocked(now).probeTimeout
	deadAt := p.silentSince + max(deadAfter, 2*timeout)
	switch {
	case p.dead || now >= deadAt:
		p.dead = true
		p.grantLocked(nil)
		return true, 0
	case now >= p.nextProbeAt:
		p.probes++
		p.nextProbeAt = now + timeout<<p.probes
		probe = p.waitersLocked() == 0 || p.waitersLocked() == 1 && s.waiting
		for n := quantum(p.window.size); n > 0 && !probe && p.admitLocked(0, nil); {
			n -= s.packet
		}
	}
	return probe, min(p.nextProbeAt, deadAt)
}
