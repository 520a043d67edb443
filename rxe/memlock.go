package rxe

import (
	"os"

	"github.com/gorxe/gorxe/internal/memlock"
	"github.com/gorxe/gorxe/rxe/trace"
)

// pin counts a slice that is registered on a strict device against RLIMIT_MEMLOCK.
// Whose memory a [Memory] is, only its caller knows.
func (pd *PD) pin(e *extent) (err error) {
	d := pd.Device()
	if !d.cfg.Strict || len(e.bytes) == 0 {
		return nil
	}
	if e.unpin, err = d.pinned.Pin(d, e.programAddr(0), e.length, memlock.Limit(os.Getpid())); err != nil {
		return (*privateDevice)(d).RefusePin(pd, err)
	}
	return nil
}

func (e *extent) releasePin() {
	if e.unpin != nil {
		e.unpin()
	}
}

// RefusePin records a registration that passes RLIMIT_MEMLOCK, and returns its error.
func (d *privateDevice) RefusePin(pd *PD, cause error) error {
	// A program may try again for ever, and so never get to the checker's report.
	d.pinRefused.Do(func() { d.cfg.Logger.Warn("memlock-exceeded: a registration is refused, since " + cause.Error()) })
	pd.obj.traceCall(trace.Event{Name: trace.MemlockExceeded, Detail: cause.Error()})
	return errorOf(ErrLimit, cause)
}
