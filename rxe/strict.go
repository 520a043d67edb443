package rxe

import (
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// A QP's first send waits for firstHold before its buffer is read, so that even a program
	// that loses its processor gets to change it. Each release halves that, down to leastHold.
	firstHold = 64 * time.Millisecond
	leastHold = 250 * time.Microsecond

	// A send that has waited longWait for a receive when its QP ends would have waited for ever.
	// One that is still waiting after veryLongWait is logged, as its program may never end.
	longWait     = 250 * time.Millisecond
	veryLongWait = 5 * time.Second
)

// strictQP stands between the protocol and a QP of a device with [Config.Strict].
// Its methods run under QP.mu.
type strictQP struct {
	*qpHost
	// sends has an entry for each request that has not completed. The protocol takes them
	// all as signalled.
	sends ring.Ring[strictSend]
	slots private.SendSlots
	hold  time.Duration
}

type strictSend struct {
	id       uint64
	signaled bool
	due      transport.Time // when it may start
	buffers  []fingerprint
	// notReady is when the peer first had no receive for it, if waiting is set.
	notReady        transport.Time
	waiting, logged bool
}

func (qp *QP) makeStrict() {
	qp.strict = &strictQP{qpHost: (*qpHost)(qp), hold: firstHold}
	qp.proto.Host, qp.proto.Memory = qp.strict, loggedMemory{(*qpMemory)(qp)}
}

func (s *strictQP) qp() *QP { return (*QP)(s.qpHost) }

// posted follows the filling of a request.
func (s *strictQP) posted(w *transport.Send, ah *AH) {
	if ah != nil {
		ah.held.Store(true)
	}
	entry, now := s.sends.Push(), s.dev.now()
	*entry = strictSend{id: w.ID, signaled: w.Signaled, due: now, buffers: entry.buffers[:0]}
	s.slots.Post(w.Signaled)
	w.Signaled = true
	readsMemory := w.Length > 0 && !w.IsInline && !w.Op.Fills() && s.proto.State() <= transport.SQD
	if readsMemory {
		entry.due += s.hold
		for _, sge := range w.SGL {
			if f, ok := (*qpMemory)(s.qpHost).fingerprint(sge); ok {
				entry.buffers = append(entry.buffers, f)
			}
		}
	}
	if held := s.proto.Held(); readsMemory || held > 0 {
		s.proto.Hold(held + 1)
		s.dev.schedule.by(s.qp(), s.oldestHeld().due, now)
	}
}

func (s *strictQP) oldestHeld() *strictSend {
	return s.sends.At(s.sends.Tail() - uint32(s.proto.Held()))
}

// release lets the requests start whose time has come. It runs under Device.rx, as every store does.
func (s *strictQP) release(now transport.Time) {
	before := s.proto.Held()
	for s.proto.Held() > 0 {
		entry := s.oldestHeld()
		if entry.due > now {
			s.dev.schedule.by(s.qp(), entry.due, now)
			break
		}
		for _, f := range entry.buffers {
			if (*qpMemory)(s.qpHost).changed(f) {
				detail := fmt.Sprintf("%d bytes at %#x", f.sge.Length, f.sge.Addr)
				s.qp().trace(trace.Event{Name: trace.BufferChanged, WRID: entry.id, Key: f.sge.LKey, Detail: detail})
				break
			}
		}
		s.proto.Hold(s.proto.Held() - 1)
	}
	if s.proto.Held() < before {
		s.hold = max(s.hold/2, leastHold)
	}
}

// startHeld precedes a call that may end the QP's sends. Any adapter would have begun them by
// then, and programs such as mckey wait for nothing else.
func (qp *QP) startHeld() {
	if qp.strict == nil {
		return
	}
	qp.mu.Lock()
	qp.beginBurstLocked()
	qp.proto.Hold(0)
	qp.finishBurst(qp.dev.now())
}

// startHeldDatagrams is startHeld for the closing of an AH.
func (d *Device) startHeldDatagrams() {
	for _, qp := range d.QPs() {
		if qp.cfg.Type == UD {
			qp.startHeld()
		}
	}
}

func (s *strictQP) Complete(c *transport.Completion) {
	if !c.IsRecv {
		if c.Status == transport.Flushed {
			s.abandonOldest()
		}
		shown := s.sends.Pop().signaled || c.Status != transport.Success
		if s.slots.Retire(shown); !shown {
			return
		}
	}
	s.qpHost.Complete(c)
}

func (s *strictQP) Raise(e transport.Event, err error) {
	if errors.Is(err, transport.ErrNotReady) && s.sends.Len() > 0 {
		switch oldest, now := s.sends.At(s.sends.Head()), s.dev.now(); {
		case !oldest.waiting:
			oldest.waiting, oldest.notReady = true, now
		case !oldest.logged && now-oldest.notReady >= veryLongWait:
			oldest.logged = true
			s.dev.cfg.Logger.Warn(fmt.Sprintf("receiver-not-ready: request %d of QP %d %s", oldest.id, s.num, s.describeWait(veryLongWait)))
		}
	}
	s.qpHost.Raise(e, err)
}

func (s *strictQP) describeWait(d time.Duration) string {
	return fmt.Sprintf("has waited %v for a receive to be posted to QP %d at %v", d.Round(time.Millisecond), s.attr.DestQP, s.attr.AH.Dest)
}

// abandonOldest reports the oldest request if it ends while it waits for a receive.
func (s *strictQP) abandonOldest() {
	oldest := s.sends.At(s.sends.Head())
	if waited := s.dev.now() - oldest.notReady; oldest.waiting && waited >= longWait {
		s.qp().trace(trace.Event{Name: trace.ReceiverNotReady, WRID: oldest.id, Detail: s.describeWait(waited)})
	}
}

// reset precedes the discarding of the QP's requests.
func (s *strictQP) reset() {
	if s.sends.Len() > 0 {
		s.abandonOldest()
	}
	s.sends.Clear()
	s.slots = private.SendSlots{}
}

// checkRoom refuses a request if the slots that are kept fill the queue.
func (s *strictQP) checkRoom() error {
	switch depth := s.cfg.SendDepth; {
	case s.slots.Stuck(depth):
		(*privateQP)(s.qpHost).TraceStuck(depth)
		return fmt.Errorf("the send %w at SendDepth %d, and none of its requests is signalled: only a completion frees slots", ErrQueueFull, depth)
	case s.slots.Full(depth):
		return errSendQueueFull(depth)
	}
	return nil
}

// TraceStuck records a post that was refused because all the queue's requests are unsignalled.
func (qp *privateQP) TraceStuck(depth int) {
	(*QP)(qp).trace(trace.Event{Name: trace.SendQueueStuck, Sends: depth})
}

// Strict reports whether the device has [Config.Strict].
func (d *privateDevice) Strict() bool { return d.cfg.Strict }
