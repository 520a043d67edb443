// Package transport is the RC, UC and UD protocols, free of I/O.
//
// Requests, packets and the time go into a [QP]; packets, completions and a
// deadline come out. After any input its driver calls [QP.Transmit] until that
// has nothing more, and reports whether each batch left with [QP.Sent].
//
//	requester.go  posts requests and cuts them into packets
//	request.go    checks one, and builds its packets
//	batch.go      lays those out as runs, of which each fits a super-frame
//	stretch.go    finds the packets of a received run that can be handled as one
//	copy.go       lets the memory copy the payloads of a whole batch at once
//	flushicrc.go  repeats a FLUSH with the ICRC that kernel rxe wants
//	completer.go  matches responses to them and completes them
//	refusal.go    explains a fatal NAK
//	recovery.go   sends them again after a NAK or a timeout
//	repair.go     sends only the missing one, to a peer that keeps the rest
//	probe.go      repeats a tail that may be lost
//	keepalive.go  asks for a peer that is silent
//	read.go       asks for long READs in pieces
//	flight.go     accounts for a QP's packets in flight
//	peer.go       shares one window among the QPs to an address
//	ingress.go    tells each peer of the others' round trips
//	window.go     sizes that window
//	gso.go        learns whether the address takes super-frames
//	responder.go  checks and executes the peer's requests
//	reorder.go    keeps those that come after a gap
//	execute.go    executes those that need an answer
//	reply.go      acknowledges and answers those
//	exchange.go   saves acknowledgements in a quick exchange of messages
//	unreliable.go receives on UC and UD
//	expect.go     says what a dropped packet should have been
package transport

import (
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// Params are the attributes that the protocol reads. The driver may change
// them between calls, as far as the QP's state allows.
type Params struct {
	Path            Path
	MTU             int // the path's or, for datagrams, the port's
	DestQP          uint32
	QKey            uint32
	Access          Access
	Timeout         roce.Timeout
	RetryCount      int
	RNRRetry        int
	MinRNRTimer     roce.RNRTimer
	MaxRdAtomic     int
	MaxDestRdAtomic int
}

// Driver decides when a QP may send. Its methods must not call the QP.
type Driver interface {
	// LinkRoom returns how many bytes the link takes now for that path. If that is
	// none, the driver calls Transmit when there is room.
	LinkRoom(path *Path) int
	// Wake asks for a call of Transmit. It may be called while another QP is running.
	Wake()
}

// Config is what a QP keeps for life.
type Config struct {
	Service   roce.Service
	QPN       uint32
	SendDepth int
	Host      Host
	Driver    Driver
	Memory    Memory
	Counters  *Counters
	// Reorder lets an RC responder keep packets that come after a gap.
	Reorder *ReorderBudget
	// Wired says that packets for other hosts will need their ICRCs.
	Wired bool
	// Probes allows early retransmission of a lost tail.
	Probes bool
	// LateAcks allows the exchanges that save acknowledgements.
	LateAcks bool
	// NICSegments says that super-frames are cut apart by a NIC, which may spoil them.
	NICSegments bool
	// Forgiving has an RC responder go on after a request that it refuses.
	Forgiving bool
	// StuckCursor leaves the transmit cursor on a request that failed.
	StuckCursor bool
}

// QP is both ends of the protocol for one queue pair. It is not safe for
// concurrent use.
type QP struct {
	Config
	Params

	state    State
	share    *share // of a connected RC QP
	req      requester
	resp     responder
	exchange exchange
	ipID     uint16 // consecutive, as the ICRC covers it and the kernel numbers a super-frame's packets so
	packed   bool   // some may have been
	// queue is the batch that has the QP's queued copies, or nil if there are none.
	queue *Batch
	// answersFilled says that the last batch had no room left for requests.
	answersFilled bool
	flushICRC     flushICRC
	keepAlive     keepAlive
	dropCause     error // of the packet that Receive has just dropped

	wc      Completion
	scratch [roce.GRHLen]byte
}

// State returns the QP's state.
func (q *QP) State() State { return q.state }

// SetState makes a transition that the driver has found legal.
// Reset discards all requests, and Error flushes them.
func (q *QP) SetState(s State) {
	from := q.state
	q.state = s
	switch {
	case s == Reset:
		q.SetPeer(nil)
		q.discardKept()
		*q = QP{Config: q.Config, ipID: q.ipID}
	case s == Error:
		q.flush()
	case s == SQD && from == RTS:
		q.req.draining = true
		q.retire()
	case s == RTS && from != RTS:
		q.req.refill(&q.Params)
	}
}

// SetSendPSN sets the first sequence number to send.
func (q *QP) SetSendPSN(psn roce.PSN) {
	r := &q.req
	r.una, r.psn, r.end, r.reads.reached, r.repair.psn = psn, psn, psn, psn, psn
}

// SetRecvPSN sets the first sequence number to expect.
func (q *QP) SetRecvPSN(psn roce.PSN) { q.resp.psn, q.resp.executed = psn, psn.Add(-1) }

// Progress is a snapshot of what a QP is doing.
type Progress struct {
	SendPSN, RecvPSN roce.PSN
	HoldsRecv        bool // a receive has been taken and not completed
	Draining         bool
	PeerNotReady     bool // the last that was heard of the oldest request is an RNR NAK
	Retransmits      uint64
}

// Progress returns a snapshot.
func (q *QP) Progress() Progress {
	return Progress{q.req.end, q.resp.psn, q.resp.hasRecv, q.req.draining, q.req.notReady && !q.req.timedOut, q.req.retransmits}
}

// Receive handles packet p, which is addressed to the QP and is the first of a run with
// good ICRCs. It returns how many of the run's packets it has handled, and why if it
// dropped them. out must have room. The run must stay as it is until the next Transmit.
func (q *QP) Receive(now Time, h *roce.Header, p *roce.Packet, run roce.Run, out *Batch) (taken int, reason drop.Reason) {
	if q.queue != nil && q.copying() != copyFor(p.Opcode) {
		q.commit()
	}
	a := arrival{p, run, 1}
	reason = q.receive(now, h, &a, out)
	return a.taken, reason
}

func (q *QP) receive(now Time, h *roce.Header, p *arrival, out *Batch) drop.Reason {
	response := p.Opcode.Traits().Any(roce.IsResponse)
	if reason := q.admit(h, p.Packet, response); reason != drop.None {
		return reason
	}
	q.keepAlive.hear(now)
	switch {
	case p.Opcode == roce.CNP:
		q.Counters.CNPsReceived.Add(1)
		q.share.congested(q.req.flight.oldest())
		return drop.None
	case q.Service == roce.ServiceUD:
		return q.receiveDatagram(h, p.Packet, out)
	case !response && q.state == RTR && !q.resp.established:
		q.resp.established = true
		q.Host.Raise(Established, nil)
	}
	if q.Service == roce.ServiceUC {
		return q.receiveUnreliable(p, out)
	}
	if h.TrafficClass&roce.ECNMask == roce.ECNCongested {
		q.resp.noteCongestion(now)
	}
	if response {
		q.flushICRC.noteResponse(p.Packet)
		return q.receiveResponse(now, p, out)
	}
	if t := p.Opcode.Traits(); t.Any(roce.IsLast) && t.Any(roce.IsSend|roce.HasImm) && p.PSN == q.resp.psn {
		p.AckReq = q.owesAckFor(now, p.Packet)
	}
	return q.receiveRequest(now, p, out)
}

func (q *QP) admit(h *roce.Header, p *roce.Packet, response bool) drop.Reason {
	connected := q.Service != roce.ServiceUD
	switch {
	case p.Opcode.Service() != q.Service && (p.Opcode != roce.CNP || q.Service != roce.ServiceRC):
		return drop.WrongService
	case q.state < RTR || q.state == Error || response && q.state == RTR:
		return drop.WrongState
	case connected && (h.Src != q.Path.Header.Dst || h.Dst != q.Path.Header.Src):
		return drop.WrongAddress
	case p.PKey|0x8000 != roce.DefaultPKey:
		return drop.BadPKey
	case !connected && p.QKey != q.QKey:
		return drop.BadQKey
	}
	return drop.None
}

// Transmit adds to out what may be sent now, and reports whether to call again.
func (q *QP) Transmit(now Time, out *Batch) (more bool) {
	if q.commit(); q.share != nil {
		q.share.peer.gso.expire(now)
	}
	if q.keepAlive.due {
		q.sendKeepAlive(out)
	}
	// The sides take turns, or a long message of one would stop the other. A side
	// keeps its turn while the link takes nothing.
	if q.answersFilled {
		more = q.request(now, out)
		if q.answersFilled = out.held; more {
			return true
		}
	}
	// A failed copy leaves a NAK to send.
	if left := q.reply(out); (!q.commit() || left) && !out.held {
		q.answersFilled = true
		return true
	}
	if more = q.request(now, out); out.Len > 0 {
		q.SendLateAck(out)
	}
	return more
}

// Fail moves the QP to the error state, because of something outside it.
func (q *QP) Fail() {
	q.commit()
	q.enter(Error)
}

// enter moves to SQE or Error after a failure.
func (q *QP) enter(s State) {
	from := q.state
	if from == Error {
		return
	}
	q.state = s
	q.flush()
	q.Host.StateChanged(from)
}

// flush completes the send queue and, in the error state, the receive in hand.
func (q *QP) flush() {
	q.flushSends()
	if q.state == Error {
		q.resp.abandonReplies()
		q.discardKept()
		q.hastenAck()
		if q.resp.hasRecv {
			q.completeRecv(Completion{Status: Flushed})
		}
	}
}

func (q *QP) complete(c Completion) {
	q.wc = c
	q.Host.Complete(&q.wc)
}
