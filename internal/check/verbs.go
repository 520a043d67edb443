package check

import (
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

// moved notes an SRQ's buffer that a reset discards. Other requests are not
// missed, since discarding them is what a reset is for.
func (s *scope) moved(e *trace.Event) {
	if e.Recvs > 0 && e.Other.Kind == trace.KindSRQ {
		s.discarded(s.subject(e), e, "reset")
	}
}

// discarded handles the requests that a QP had when it was destroyed or reset.
func (s *scope) discarded(qp *object, e *trace.Event, how string) {
	if qp.blameless() || e.Sends+e.Recvs == 0 {
		return
	}
	var work []string
	if e.Sends > 0 {
		work = append(work, plural.Count(e.Sends, "send"))
	}
	switch srq := s.open[e.Other]; {
	case e.Recvs == 0:
	case srq == nil:
		work = append(work, plural.Count(e.Recvs, "receive"))
	default:
		work = append(work, plural.Count(e.Recvs, "receive")+" of its SRQ")
		if srq.loss == nil {
			srq.loss = &loss{first: fmt.Sprintf("%v, which was %s%s", qp, how, at(e.Site))}
		}
		srq.loss.buffers += e.Recvs
	}
	s.report(WorkOutstanding, qp, e, fmt.Sprintf("was %s%s with %s outstanding", how, at(e.Site), strings.Join(work, " and ")))
}

func (s *scope) srqUsed(e *trace.Event) { s.runsShort(s.open[e.Object], e) }

// runsShort reports the buffers that an SRQ lacks, now that it is used again.
// An SRQ that is destroyed right after its QPs has come to no harm.
func (s *scope) runsShort(srq *object, e *trace.Event) {
	if srq == nil || srq.loss == nil {
		return
	}
	s.report(SRQBuffersLost, srq, e, fmt.Sprintf("goes on without %s, taken by %s before Last WQE Reached",
		plural.Count(srq.loss.buffers, "buffer"), srq.loss.first))
	srq.loss = nil
}

func (s *scope) lateCompletion(e *trace.Event) {
	if qp := s.subject(e); !qp.blameless() {
		s.report(CompletionAfterDestroy, qp, e, fmt.Sprintf("was destroyed%s, and then its completion (%s %d, %s) was consumed%s",
			at(qp.endSite), strings.TrimSpace(e.Detail+" request"), e.WRID, e.Status, at(e.Site)))
	}
}

func (s *scope) lateModify(e *trace.Event) {
	switch qp := s.subject(e); {
	case qp.blameless():
	case qp.managed:
		s.report(CMModifiedDestroyedQP, qp, e, fmt.Sprintf("was destroyed%s, and then modified as the QP of its ID%s", at(qp.endSite), at(e.Site)))
	default: // the call has told its caller
		s.report(ModifyAfterDestroy, qp, e, fmt.Sprintf("was destroyed%s, and then modified%s", at(qp.endSite), at(e.Site)))
	}
}

func (s *scope) mrClosed(mr *object, e *trace.Event) {
	if mr.key = e.Key; mr.blameless() {
		return
	}
	key := number{e.Device, e.Key}
	s.closedMRs.Put(key, mr)
	if qp, ok := s.keyErrors.Get(key); ok {
		s.keyErrors.Remove(key)
		s.usedAfterClose(mr, qp, e)
	}
}

func (s *scope) unknownKey(e *trace.Event) {
	qp, key := s.subject(e), number{e.Device, e.Key}
	if qp.blameless() {
		return
	}
	if mr, ok := s.closedMRs.Get(key); ok {
		s.usedAfterClose(mr, qp, e)
	} else {
		s.keyErrors.Put(key, qp)
	}
}

func (s *scope) usedAfterClose(mr, qp *object, e *trace.Event) {
	s.report(MRClosedInUse, mr, e, fmt.Sprintf("was closed%s, and then used by a request of %v", at(mr.endSite), qp))
}

func (s *scope) staleMemory(e *trace.Event) {
	s.report(StaleRegistration, s.subject(e), e, "was used, but "+e.Detail)
}
