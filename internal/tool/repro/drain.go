package repro

import (
	"fmt"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

func rejectNoDrain() Scenario {
	return Scenario{
		Name: "reject-no-drain", Origin: "iSER target, 2017",
		Summary: "a flushed receive is handled after its connection was freed",
		Cause: "On a REJ the CM moves the QP to the error state, which flushes the login receive. The target frees the " +
			"connection without draining the QP, and the worker of the shared CQ then follows the completion into freed memory.",
		Fix:      "Drain the QP before destroying it on REJECTED, UNREACHABLE and CONNECT_ERROR, as on any other teardown.",
		Inferred: "The report does not say why the connection was stale. Here the target has restarted and reuses its QP number.",

		affected: "target", peer: "initiator", lowestQPN: true, program: rejectedLogin,
	}
}

func rejectedLogin(s *stage) outcome {
	target, initiator := s.affected, s.peer
	listener := target.listen()
	old := initiator.dial(target, rxe.QPConfig{})
	oldQPN := listener.accept(old, rxe.QPConfig{}).qp.Num()
	target.crashAndRestart()
	listener = target.listen()

	// The worker of a CQ that all connections share finds each by its QP.
	shared := must(target.dev.CreateCQ(0))
	live := map[*rxe.QP]bool{}
	var inTime, late int
	work := func() {
		for _, wc := range pollAll(shared) {
			if live[wc.QP] {
				inTime++
				target.note("CQ worker: login receive, %v, for a live connection", wc.Status)
			} else {
				late++
				target.note("CQ worker: login receive, %v, for a FREED connection", wc.Status)
			}
		}
	}

	s.begin("the target has restarted; the initiator is still connected to its QP %d", oldQPN)
	initiator.dial(target, rxe.QPConfig{})
	c := listener.request()
	c.createQP(rxe.QPConfig{SendCQ: shared, RecvCQ: shared})
	live[c.qp] = true
	do(c.qp.PostRecv(target.recv(0)))
	target.note("create QP %d, post the login receive, accept", c.qp.Num())
	do(c.Accept(nil))
	reject := c.expect(cm.EventRejected)
	old.expect(cm.EventDisconnected)

	if s.fixed {
		target.note("drain the QP")
		do(c.qp.Drain(s.ctx))
		work()
	}
	target.note("free the connection")
	delete(live, c.qp)
	c.destroy()
	work()

	return outcome{late > 0, fmt.Sprintf("The login was rejected with reason %d. Completions handled before the connection was freed: %d; after: %d.",
		reject.Status, inTime, late)}
}

func undrainedSendQueue() Scenario {
	return Scenario{
		Name: "undrained-send-queue", Origin: "SRP initiator, 2017",
		Summary: "only the receive queue is drained, so sends complete for a dead QP",
		Cause: "The initiator polls its send CQ only when it needs a buffer, and its teardown drains only the receive queue. " +
			"Sends that have succeeded or were flushed are still in the CQ when the QP goes, and their buffers with them.",
		Fix:      "Drain both queues, and empty the send CQ too, before destroying the QP.",
		Inferred: "The report is a patch without a crash. The harm shown here is what that patch prevents.",

		affected: "initiator", peer: "target", program: halfDrain,
	}
}

func halfDrain(s *stage) outcome {
	const commands, commandSize = 3, 64
	initiator, target := s.affected, s.peer
	listener := target.listen()
	c := initiator.dial(target, rxe.QPConfig{})
	do(listener.accept(c, rxe.QPConfig{}).qp.PostRecv(target.recv(0)))
	sendCQ, recvCQ := c.qp.Config().SendCQ, c.qp.Config().RecvCQ
	do(c.qp.PostRecv(initiator.recv(commands)))

	s.begin("connected; the initiator has one receive posted")
	initiator.note("send command 0; its completion stays in the send CQ")
	do(sendCQ.Arm(false))
	do(c.qp.PostSend(initiator.send(0, commandSize)))
	s.await("the first command's completion", sendCQ.Notified())
	initiator.note("the path fails; send commands 1 and 2")
	initiator.fault("drop dir=out op=send")
	for id := uint64(1); id < commands; id++ {
		do(c.qp.PostSend(initiator.send(id, commandSize)))
	}

	reap := func(name string, cq *rxe.CQ) int {
		wcs := pollAll(cq)
		for _, wc := range wcs {
			initiator.note("%s CQ: request %d, %v", name, wc.ID, wc.Status)
		}
		return len(wcs)
	}
	initiator.note("move the QP to the error state")
	do(c.qp.Modify(s.ctx, rxe.QPAttr{State: rxe.StateError}, rxe.AttrState))
	s.await("the flushed receive", recvCQ.Ready())
	reap("receive", recvCQ)
	back := 0
	if s.fixed {
		do(c.qp.Drain(s.ctx))
		back = reap("send", sendCQ)
	}
	do(c.DestroyQP())
	late := reap("send", sendCQ)

	return outcome{back < commands, fmt.Sprintf("%d of %d sends had come back when the QP was destroyed, and %d completed afterwards.",
		back, commands, late)}
}

func srqLeak() Scenario {
	return Scenario{
		Name: "srq-leak", Origin: "the specification's rule, quoted in the SRP patch of 2017",
		Summary: "a QP destroyed before Last WQE Reached takes an SRQ's buffer with it",
		Cause: "A QP takes a buffer from its SRQ with the first packet of a message, and gives it back only in a completion. " +
			"Destroying the QP in the middle of a message makes none, so the SRQ shrinks with each such connection.",
		Fix:      "Move the QP to the error state, wait for Last WQE Reached, empty the CQ, and only then destroy the QP.",
		Inferred: "Nobody reported this failure: the SRP initiator has no SRQ. The scenario breaks the rule that the patch quotes.",

		affected: "target", peer: "initiator", program: halfMessage,
	}
}

func halfMessage(s *stage) outcome {
	const buffers, threePackets = 4, 3000
	target, initiator := s.affected, s.peer
	srq := must(target.pd.CreateSRQ(rxe.SRQConfig{Depth: buffers}))
	for id := range uint64(buffers) {
		do(srq.PostRecv(target.recv(id)))
	}
	posted := func() int { return must(srq.Query()).Posted }
	events := target.dev.NewEventQueue()
	defer events.Close()
	listener := target.listen()
	sender := initiator.dial(target, rxe.QPConfig{})
	c := listener.accept(sender, rxe.QPConfig{SRQ: srq})

	s.begin("connected; the target's SRQ has %d buffers", posted())
	do(srq.Arm(buffers))
	initiator.fault("drop dir=out op=send_last")
	do(sender.qp.PostSend(initiator.send(0, threePackets)))
	target.awaitEvent(events, rxe.EventSRQLimitReached)
	target.note("QP %d has taken a buffer; the SRQ has %d", c.qp.Num(), posted())
	do(sender.Disconnect())
	c.expect(cm.EventDisconnected)

	if s.fixed {
		target.note("move the QP to the error state")
		do(c.qp.Modify(s.ctx, rxe.QPAttr{State: rxe.StateError}, rxe.AttrState))
		target.awaitEvent(events, rxe.EventLastWQEReached)
		target.note("Last WQE Reached")
	}
	repost := func() {
		for _, wc := range pollAll(c.qp.Config().RecvCQ) {
			target.note("CQ: buffer %d, %v; post it again", wc.ID, wc.Status)
			do(srq.PostRecv(target.recv(wc.ID)))
		}
	}
	repost()
	c.destroy()
	repost()
	sender.expect(cm.EventDisconnected)

	listener.accept(initiator.dial(target, rxe.QPConfig{}), rxe.QPConfig{SRQ: srq})
	left := posted()
	target.note("the next connection finds %d buffers in the SRQ", left)
	return outcome{left < buffers, fmt.Sprintf("After one connection the SRQ has %d of its %d buffers.", left, buffers)}
}

// awaitEvent skips a device's events up to one of that type.
func (h *node) awaitEvent(events *rxe.EventQueue, want rxe.EventType) {
	for {
		e, err := events.Get(h.ctx)
		if err != nil && h.ctx.Err() != nil {
			h.giveUp(fmt.Sprintf("%v at %s", want, h.name))
		}
		if do(err); e.Type == want {
			return
		}
	}
}
