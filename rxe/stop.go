package rxe

// NotifyStop has f called once, when the QP next fails, enters [StateSQE], or is
// moved to the error state, reset or closed. It replaces an earlier f. Verbs raise
// no event for most of these, since a completion reports them.
//
// The QP is locked meanwhile, so f must be quick and must not call this package.
func (qp *QP) NotifyStop(f func()) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	qp.onStop = f
}

func (qp *QP) notifyStopLocked() {
	if f := qp.onStop; f != nil {
		qp.onStop = nil
		f()
	}
}
