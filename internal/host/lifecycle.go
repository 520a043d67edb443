package host

import "sync/atomic"

// Incarnation is what runs on a machine from one start: a [Host], and its programs.
type Incarnation interface {
	// Crash is as for [Host.Crash].
	Crash()
	// End kills the programs and closes the host. It is called once.
	End(crashed bool) error
}

// Lifecycle follows a machine through starts, crashes and restarts. The caller's lock
// must cover Begin, Crash, Restart and Stop. The others take no lock, and may be called
// from a packet path. The zero value has not started.
type Lifecycle[I Incarnation] struct{ latest atomic.Pointer[run[I]] }

type run[I Incarnation] struct {
	in            I
	cutOff, ended atomic.Bool
}

// Begin makes in the running incarnation. An earlier one must have ended.
func (l *Lifecycle[I]) Begin(in I) { l.latest.Store(&run[I]{in: in}) }

// Latest returns the last incarnation to begin, or the zero I.
func (l *Lifecycle[I]) Latest() (in I) {
	if r := l.latest.Load(); r != nil {
		return r.in
	}
	return in
}

// Running is Latest until that begins to end.
func (l *Lifecycle[I]) Running() (in I) {
	if r := l.latest.Load(); r != nil && !r.ended.Load() {
		return r.in
	}
	return in
}

// CutOff is the part of a crash that needs no lock. It returns the rest, to be called under
// the lock, which spares an incarnation that has begun since. If none is running, or it was
// cut off before, the result is nil.
func (l *Lifecycle[I]) CutOff() (end func() error) {
	if r := l.latest.Load(); r != nil && !r.ended.Load() && !r.cutOff.Swap(true) {
		r.in.Crash()
		return r.end
	}
	return nil
}

// Crash ends the running incarnation, if there is one, without a word to any peer.
func (l *Lifecycle[I]) Crash() error {
	if r := l.latest.Load(); r != nil && !r.ended.Load() {
		r.cutOff.Store(true)
		r.in.Crash() // again, since a CutOff may not have got so far
	}
	return l.Stop()
}

// Restart is Crash and then start, which calls Begin.
func (l *Lifecycle[I]) Restart(start func() error) error {
	if err := l.Crash(); err != nil {
		return err
	}
	return start()
}

// Stop ends the running incarnation, if there is one, and lets it tell its peers.
func (l *Lifecycle[I]) Stop() error {
	if r := l.latest.Load(); r != nil {
		return r.end()
	}
	return nil
}

func (r *run[I]) end() error {
	if r.ended.Swap(true) {
		return nil
	}
	return r.in.End(r.cutOff.Load())
}
