package repro

import (
	"fmt"
	"slices"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

func rejectAfterDestroyQP() Scenario {
	return Scenario{
		Name: "reject-after-destroy-qp", Origin: "RDS, 2007",
		Summary: "a REJ between destroying the QP and the ID makes the CM modify the dead QP",
		Cause: "Two nodes connect to each other at once, and each refuses the other and gives up its own attempt. The ID still " +
			"points to its destroyed QP when the peer's REJ arrives, and on a REJ the CM moves that QP to the error state.",
		Fix: "The CM forgets the QP as it is destroyed, under the lock that its event handlers take. " +
			"Here that is the quirk keep-destroyed-qp, turned off.",
		Inferred: "The crash and the race are the report's. It adds that clearing the pointer without a lock did not help; that narrower race is not shown.",

		affected: "node-a", peer: "node-b", quirk: rxe.QuirkKeepDestroyedQP, program: crossingConnects,
	}
}

// crossingConnects is the same in both variants.
func crossingConnects(s *stage) outcome {
	a, b := s.affected, s.peer
	aListens, bListens := a.listen(), b.listen()

	s.begin("both nodes listen, and both connect")
	aDials, bDials := a.dial(b, rxe.QPConfig{}), b.dial(a, rxe.QPConfig{})
	atA, atB := aListens.request(), bListens.request()

	a.note("refuse node-b's request, and give up our own")
	do(atA.Reject(nil))
	bDials.expect(cm.EventRejected)
	do(aDials.DestroyQP())
	b.note("refuse node-a's request")
	do(atB.Reject(nil))
	reject := aDials.expect(cm.EventRejected)
	do(aDials.Close())

	if a.modifiedDestroyedQP() {
		return outcome{true, fmt.Sprintf("On the REJ with reason %d, the CM modified QP %d, which had been destroyed.", reject.Status, aDials.qp.Num())}
	}
	return outcome{false, fmt.Sprintf("REJECTED arrived with reason %d, and nothing was modified.", reject.Status)}
}

// modifiedDestroyedQP reports whether the host did what crashed the kernel. Its
// device refuses the call, and traces it.
func (h *node) modifiedDestroyedQP() bool {
	return slices.ContainsFunc(h.events.Events(), func(e trace.Event) bool { return e.Name == trace.ModifyAfterDestroy })
}

func timewaitStale() Scenario {
	return Scenario{
		Name: "timewait-stale", Origin: "iSER, 2014",
		Summary: "an ID destroyed early gets no TIMEWAIT_EXIT, and the reconnect is rejected as stale",
		Cause: "Destroying the ID cancels the retries of its DREQ and every later event. That DREQ was lost, so the peer stays " +
			"connected to the old QP number, and takes the next request that names it for a stale connection.",
		Fix: "Keep the ID and the QP through DISCONNECTED until TIMEWAIT_EXIT. Limit that wait: the event never comes " +
			"after a reject, or when the DREQ could not be built.",
		Inferred: "The report is a discussion without a trace. The lost DREQ is inferred: after a DREQ and its DREP, Linux never rejects a reused number.",

		affected: "initiator", peer: "target", lowestQPN: true, program: earlyReconnect,
	}
}

func earlyReconnect(s *stage) outcome {
	initiator, target := s.affected, s.peer
	listener := target.listen()
	first := initiator.dial(target, rxe.QPConfig{})
	served := listener.accept(first, rxe.QPConfig{})

	s.begin("QP %d is connected; the initiator's device hands out the lowest free number", first.qp.Num())
	initiator.fault("drop dir=out op=dreq count=1")
	initiator.note("disconnect")
	do(first.Disconnect())
	if s.fixed {
		served.expect(cm.EventDisconnected)
		do(served.Disconnect())
		first.expect(cm.EventDisconnected)
		first.expect(cm.EventTimewaitExit)
	}
	first.destroy()

	initiator.note("connect again")
	second := initiator.dial(target, rxe.QPConfig{})
	select {
	case <-listener.queue.Ready():
		listener.accept(second, rxe.QPConfig{})
	case <-second.queue.Ready():
		reject := second.expect(cm.EventRejected)
		served.expect(cm.EventDisconnected)
		return outcome{reject.Status == int(mad.RejectStaleConnection), fmt.Sprintf("%s, and the reconnect from QP %d failed: %v.",
			timewaitExit(initiator), second.qp.Num(), reject.Err)}
	case <-s.ctx.Done():
		s.giveUp("an answer to the second REQ")
	}
	return outcome{false, fmt.Sprintf("%s, and the reconnect from QP %d was accepted.", timewaitExit(initiator), second.qp.Num())}
}

// timewaitExit says whether any ID of the host has had that event.
func timewaitExit(h *node) string {
	if slices.ContainsFunc(h.events.Events(), func(e trace.Event) bool {
		return e.Name == trace.CMEventHandler && e.Status == cm.EventTimewaitExit.String()
	}) {
		return "TIMEWAIT_EXIT came"
	}
	return "TIMEWAIT_EXIT never came"
}
