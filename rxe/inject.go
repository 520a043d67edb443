package rxe

import (
	"fmt"

	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/loopback"
)

// FailQPs gives QPs a fatal error for a fault rule, and returns how many.
func (d *privateDevice) FailQPs(selected inject.QPs) (failed int) {
	var qps []*QP
	if selected.Numbers == nil {
		qps = (*Device)(d).QPs()
	}
	for _, number := range selected.Numbers {
		if qp := d.QP(number); qp != nil {
			qps = append(qps, qp)
		}
	}
	cause := fmt.Errorf("the fault rule %q moved the QP to the error state", selected.Rule)
	for _, qp := range qps {
		if (selected.Most == 0 || failed < selected.Most) && qp.failIfSelected(&selected, cause) {
			failed++
		}
	}
	return failed
}

func (qp *QP) failIfSelected(s *inject.QPs, cause error) bool {
	qp.mu.Lock()
	qp.beginBurstLocked()
	defer qp.finishBurst(qp.dev.now())
	state, peer := qp.stateLocked(), qp.proto.Path.Header.Dst
	if qp.cfg.Type == GSI || state < StateRTR || state == StateError || s.RemoteQPN != 0 && s.RemoteQPN != qp.attr.DestQP {
		return false
	}
	if s.Peer.IsValid() && s.Peer != peer {
		if _, err := qp.dev.FindGID(peer); err != nil || !loopback.Is(s.Peer) {
			return false
		}
	}
	qp.failFatallyLocked(cause)
	return true
}
