package rxe

import (
	"errors"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

func (qp *QP) notifyStopLocked() {
	if f := qp.onStop; f != nil {
		qp.onStop = nil
		f()
	}
}

// checkOverflowLocked fails the QP if one of its completions was lost.
func (qp *QP) checkOverflowLocked() {
	if qp.overflowed == nil {
		return
	}
	if qp.proto.State() != transport.Error {
		qp.failFatallyLocked(qp.overflowed)
	}
	qp.overflowed = nil
}

func (qp *QP) failFatallyLocked(cause error) {
	qp.dev.raise(Event{Type: EventQPFatal, QP: qp, Err: cause})
	qp.setCauseLocked(cause)
	qp.proto.Fail()
}

// fail moves a QP that is in use to the error state.
func (qp *QP) fail(cause error) {
	qp.mu.Lock()
	qp.beginBurstLocked()
	if !qp.closed.Load() && qp.proto.State() != transport.Reset {
		qp.setCauseLocked(cause)
		qp.proto.Fail()
	}
	qp.finishBurst(qp.dev.now())
}

// setCauseLocked records why the QP stops, unless that is known already.
func (qp *QP) setCauseLocked(cause error) {
	qp.dev.counters.changed() // the last timeout sends nothing
	if qp.flushErr == nil {
		qp.flushErr = &CompletionError{StatusFlushed, cause}
	}
}

var errMovedToError = errors.New("the QP was moved to the error state")
