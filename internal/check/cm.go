package check

import (
	"fmt"

	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

func (s *scope) qpAdopted(e *trace.Event) {
	if qp, ok := s.numbered.Get(number{e.Device, e.QPN}); ok {
		qp.managed = true
	}
}

func (s *scope) offered(e *trace.Event) { s.subject(e).qpn = e.QPN }

func (s *scope) cmEvent(e *trace.Event) {
	id := s.subject(e)
	if id.qpn == 0 {
		return // not a connection, or not yet
	}
	conn := connection{number{id.device, id.qpn}, id.dst.Addr()}
	old, known := s.unsettled.Get(conn)
	switch {
	case e.Status == "ESTABLISHED" || e.Status == "CONNECT_RESPONSE":
		s.unsettled.Put(conn, id)
	case e.Status == "TIMEWAIT_EXIT" && old == id:
		s.unsettled.Remove(conn)
	case e.Status != "REJECTED" || e.Code != int(mad.RejectStaleConnection):
	case known && old != id:
		fate := "is still open"
		if old.endState != "" {
			fate = fmt.Sprintf("was destroyed in %s%s", old.endState, at(old.endSite))
		}
		s.report(EarlyQPNReuse, id, e, fmt.Sprintf("was rejected as stale: it reused QP number %d before the end of timewait of %v, which %s",
			id.qpn, old, fate))
	default:
		s.report(StaleReject, id, e, fmt.Sprintf("was rejected as stale: the peer never heard that a connection to QP number %d had ended, as after a restart", id.qpn))
	}
}

func (s *scope) idDestroyed(id *object, e *trace.Event) {
	switch {
	case id.blameless():
	case e.State == "TIMEWAIT":
		s.report(DestroyInTimewait, id, e, fmt.Sprintf("was destroyed%s in timewait, so its QP number may be reused while packets are on their way", at(e.Site)))
	case e.State == "ESTABLISHED" || e.State == "DREQ_SENT":
		s.report(DestroyConnected, id, e, fmt.Sprintf("was destroyed%s in %s, so the peer stays connected if one DREQ is lost", at(e.Site), e.State))
	}
}
