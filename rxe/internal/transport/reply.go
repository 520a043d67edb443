package transport

import (
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
)

const (
	// cnpInterval is the least time between congestion notifications, as in DCQCN.
	cnpInterval = 50 * time.Microsecond
	cnpPayload  = 16
)

// replier is what the responder owes the peer. Answers leave in the order of
// their requests, and one acknowledgement stands for all of a batch.
type replier struct {
	ack acknowledgement
	// answers holds the latest READs and atomics, to be answered again if need
	// be. Nothing before position serve has packets left to send.
	answers ring.Ring[answer]
	serve   uint32
	// told is the latest message that an acknowledgement or an answer has covered.
	told     uint32
	gsoProbe gsoProbe

	cnpDue  bool
	nextCNP Time
}

type acknowledgement struct {
	due      bool
	syndrome roce.Syndrome
	psn      roce.PSN
}

// answer is a READ or atomic that was accepted.
type answer struct {
	request  roce.Opcode
	psn      roce.PSN
	packets  int
	msn      uint32
	addr     uint64
	rkey     uint32
	length   int
	original uint64

	// This round sends packets [from, to), of which next is the first still to go.
	from, next, to int
	repeated       bool // the peer asked again
}

func (r *responder) nak(s roce.Syndrome) {
	r.nakSent, r.inGap, r.ack = true, s == roce.NakSequence, acknowledgement{due: true, syndrome: s, psn: r.psn}
}

func (r *replier) abandonReplies() { r.serve, r.cnpDue = r.answers.Tail(), false }

func (r *replier) noteCongestion(now Time) {
	if now >= r.nextCNP {
		r.cnpDue, r.nextCNP = true, now+cnpInterval
	}
}

// freeResource makes room for one more answer by forgetting the oldest.
func (q *QP) freeResource() error {
	r := &q.resp
	if q.MaxDestRdAtomic == 0 {
		return errors.New("READs and atomics need a QP whose MaxDestRdAtomic is at least 1")
	}
	// rxe rounds its own depth up to a power of two, and so may use that many.
	for depth := 1 << bits.Len(uint(q.MaxDestRdAtomic-1)); r.answers.Len() >= depth; {
		oldest := r.answers.At(r.answers.Head())
		if oldest.next < oldest.to && !oldest.repeated {
			return fmt.Errorf("more than MaxDestRdAtomic (%d) READs and atomics at once", q.MaxDestRdAtomic)
		}
		r.gsoProbe.received(q, oldest)
		if r.serve == r.answers.Head() {
			r.serve++
		}
		r.answers.Pop()
	}
	return nil
}

// answerAgain handles a request that was executed before.
func (q *QP) answerAgain(p *roce.Packet, out *Batch) drop.Reason {
	r := &q.resp
	if p.Opcode.Traits().Any(roce.IsSend | roce.IsWrite) {
		if !r.ack.due || r.ack.syndrome.IsAck() {
			r.ack = acknowledgement{due: true, syndrome: roce.SyndromeAck, psn: r.executed}
		}
		if p.IsKeepAlive() {
			return drop.None
		}
		return drop.DuplicateRequest
	}
	// Newest first: an old answer's sequence numbers may have come round again.
	for position := r.answers.Tail(); position != r.answers.Head(); {
		position--
		a := r.answers.At(position)
		index, offset := p.PSN.Since(a.psn), p.PSN.Since(a.psn)*q.MTU
		if index >= a.packets {
			continue
		}
		// Kernel rxe repeats a FLUSH with the address 0.
		if p.Opcode != a.request || p.RKey != a.rkey || p.Addr != a.addr+uint64(offset) && p.Opcode != roce.Flush ||
			p.Opcode == roce.ReadRequest && int64(p.Length) > int64(a.length-offset) {
			break
		}
		count := 1
		if p.Opcode == roce.ReadRequest {
			count = q.packetsFor(int(p.Length))
		}
		r.gsoProbe.askedAgain(q, a, p.PSN)
		if count == 1 && index < a.next && int32(position-r.serve) <= 0 {
			// It may be a probe that has crossed the answer, so what is under way goes on.
			one := *a
			one.from, one.next, one.to, one.repeated = index, index, index+1, true
			q.sendAnswer(&one, out)
			break
		}
		r.repeat(position, index, count)
		q.sendAnswers(out)
		break
	}
	return drop.DuplicateRequest
}

// repeat has count packets of an answer sent, from index on.
func (r *replier) repeat(position uint32, index, count int) {
	a := r.answers.At(position)
	if a.next < a.to && index >= a.next { // they have yet to leave
		if a.to = max(a.to, index+count); index == a.next {
			a.from = index
		}
		return
	}
	a.from, a.next, a.to = index, index, index+count
	a.repeated = true
	// The requester discards what follows a gap, and asks for it again.
	for later := position + 1; later != r.answers.Tail(); later++ {
		r.answers.At(later).next = r.answers.At(later).to
	}
	if int32(position-r.serve) < 0 {
		r.serve = position
	}
}

// MSN returns the number of the latest message that the responder has executed.
func (q *QP) MSN() uint32 { return q.resp.msn }

// OwesAck reports whether the acknowledgement of the messages up to msn, or a fatal
// NAK, has yet to be put in a batch. The answer to a later request stands for the former.
func (q *QP) OwesAck(msn uint32) bool {
	return q.resp.ack.due && (q.state == Error || int32(msn-q.resp.told) > 0)
}

// reply adds what the responder owes to out, and reports whether some is left.
func (q *QP) reply(out *Batch) (more bool) {
	r := &q.resp
	if q.sendAnswers(out) || (r.ack.due || r.cnpDue) && !q.HasRoom(out) {
		return true
	}
	if r.ack.due {
		q.sendAck(out)
		return r.cnpDue
	}
	if r.cnpDue {
		r.cnpDue = false
		q.Counters.CNPsSent.Add(1)
		clear(out.stage(&roce.Packet{Opcode: roce.CNP, BECN: true, DestQP: q.DestQP}, 1, cnpPayload)[0])
		q.add(out, &q.Path, true)
	}
	return false
}

func (q *QP) sendAck(out *Batch) {
	r := &q.resp
	r.ack.due, r.told, q.exchange.ackAt = false, r.msn, 0
	copies := 1
	if r.repaired && r.ack.syndrome == roce.NakSequence {
		copies = repairCopies
	}
	for ; copies > 0 && q.HasRoom(out); copies-- {
		out.stage(&roce.Packet{Opcode: roce.Ack, DestQP: q.DestQP, PSN: r.ack.psn, Syndrome: r.ack.syndrome, MSN: r.msn}, 1, 0)
		q.add(out, &q.Path, q.gsoInDoubt())
	}
}

// sendAnswers adds the packets of READs and atomics to out, and reports whether
// some are left.
func (q *QP) sendAnswers(out *Batch) (more bool) {
	r := &q.resp
	for r.serve != r.answers.Tail() {
		a := r.answers.At(r.serve)
		switch {
		case a.next == a.to:
			r.serve++
		case r.ack.due && r.ack.psn.Sub(a.psn) < 0 && q.HasRoom(out):
			q.sendAck(out)
		case !q.linkTakes(out, &q.Path):
			return true
		default:
			q.sendAnswer(a, out)
		}
	}
	return false
}

// refuseAnswer gives up a READ whose memory has gone. A repeat may be a mere
// straggler from before the program took its memory back, so the QP lives on:
// the NAK is stale for a requester that has its data, and fatal for any other.
func (q *QP) refuseAnswer(why purpose, err error, out *Batch) {
	if !why.repeated || errors.Is(err, ErrOwnerGone) {
		q.resp.psn = why.psn
		q.refuse(denied(err))
		return
	}
	out.stage(&roce.Packet{Opcode: roce.Ack, DestQP: q.DestQP, PSN: why.psn, Syndrome: roce.NakRemoteAccess, MSN: why.msn}, 1, 0)
	q.add(out, &q.Path, true)
}

// sendAnswer adds the next packet of a to out, and any middle packets that can go with it.
func (q *QP) sendAnswer(a *answer, out *Batch) {
	p := roce.Packet{
		Opcode: segment(a.next == a.from, a.next+1 == a.to,
			roce.ReadResponseFirst, roce.ReadResponseMiddle, roce.ReadResponseLast, roce.ReadResponseOnly),
		DestQP: q.DestQP, PSN: a.psn.Add(a.next), Syndrome: roce.SyndromeAck, MSN: a.msn, Original: a.original,
	}
	count, offset := 1, a.next*q.MTU
	switch {
	case a.request.Traits().Any(roce.IsAtomic):
		p.Opcode = roce.AtomicAck
	case p.Opcode == roce.ReadResponseMiddle:
		count = min(a.to-1-a.next, q.packetsTaken(out))
	}
	if payloads := out.stage(&p, count, min(q.MTU, a.length-offset)); len(payloads[0]) > 0 {
		why := purpose{kind: loadAnswer, psn: p.PSN, msn: a.msn, repeated: a.repeated}
		if err := q.copyParts(why, payloads, a.rkey, a.addr+uint64(offset), RemoteRead, out); err != nil {
			if a.next = a.to; q.commit() {
				q.refuseAnswer(why, err, out)
			}
			return
		}
	}
	if a.next += count; int32(a.msn-q.resp.told) > 0 {
		q.resp.told = a.msn
	}
	q.add(out, &q.Path, a.repeated && q.gsoInDoubt())
	q.resp.gsoProbe.start(q, p.PSN, a.repeated, out)
}
