package gsi

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// errBusy refuses a message without an owner while the overflow list is long.
var errBusy = errors.New("QP1's send queue is full")

// Owner gets its messages back.
type Owner interface {
	// SendDone is called once for each posted message, after its last completion
	// and the end of its wait for an answer.
	SendDone(*Send, Result)
}

// Result is how a message ended. It is zero after success, cancellation or a flush.
type Result struct {
	// Status is the completion status, or "RESP_TIMEOUT_ERR" if no answer came.
	Status string
	// Err says why the message could not leave. It is nil after a timeout.
	Err error
}

// Failed reports whether the message could not leave or got no answer.
func (r Result) Failed() bool { return r.Status != "" }

// Send is one outgoing message. The exported fields are set before Post.
type Send struct {
	// Owner is nil for a reply that may be dropped.
	Owner Owner
	// Timeout is how long to wait for an answer to each try, or 0 if none is due.
	Timeout time.Duration
	Retries int

	agent     *Agent
	data      [mad.Size]byte
	attribute mad.Attribute
	ah        *rxe.AH
	entry     *list.Element // in agent.all
	posted    time.Time
	tries     int
	timer     timer.Timer

	queued   bool // in the send queue or the overflow list, from where nothing can withdraw it
	repost   bool // a flush will be due to another message's failure
	extended bool
}

// Attribute returns the message's type.
func (s *Send) Attribute() mad.Attribute { return s.attribute }

// Posted returns the time of Post.
func (s *Send) Posted() time.Time { return s.posted }

// Tries returns how often the message has left.
func (s *Send) Tries() int { return s.tries }

// Extended reports whether the peer has asked for more time.
func (s *Send) Extended() bool { return s.extended }

// Prepare builds a message, which must then be posted. It fails if the path's
// source address is gone.
func (a *Agent) Prepare(path Path, m mad.MAD) (*Send, error) {
	ah, err := a.pd.CreateAH(context.Background(), path)
	if err != nil {
		return nil, err
	}
	s := &Send{agent: a, ah: ah, attribute: m.Message.Attribute()}
	m.Append(s.data[:0])
	return s, nil
}

// Post sends a message or queues it. It never calls the owner, who gets the
// message back unless Post fails.
func (a *Agent) Post(s *Send) error {
	err := errBusy
	if s.Owner != nil || len(a.overflow) < maxOverflow {
		err = a.enqueue(s)
	}
	if err != nil {
		_ = s.ah.Close()
		return err
	}
	s.entry, s.posted = a.all.PushBack(s), time.Now()
	return nil
}

func (a *Agent) enqueue(s *Send) error {
	if len(a.ring) == sendDepth || len(a.overflow) > 0 {
		s.queued, a.overflow = true, append(a.overflow, s)
		return nil
	}
	return a.postToQP(s)
}

func (a *Agent) postToQP(s *Send) error {
	err := a.qp.PostSend(rxe.SendWR{
		Op: rxe.OpSend, Inline: s.data[:], AH: s.ah, DestQP: roce.GSIQPN, QKey: roce.GSIQKey,
	})
	if err == nil {
		s.queued, s.repost, a.ring = true, false, append(a.ring, s)
	}
	return err
}

// Cancel ends the wait for an answer. The message is handed back at once,
// unless it is still in the send queue: then only when its completion arrives.
func (a *Agent) Cancel(s *Send) {
	s.Timeout = 0
	if !s.queued {
		a.handBack(s, Result{})
	}
}

// Extend gives this and each remaining try a new timeout, counted from now.
func (a *Agent) Extend(s *Send, timeout time.Duration) {
	s.Timeout, s.extended = timeout, true
	if !s.queued {
		a.timers.Start(&s.timer, time.Now().Add(timeout), s)
	}
}

// Expire sends the same bytes again, or gives up.
func (s *Send) Expire() {
	if s.tries > s.Retries {
		s.agent.handBack(s, Result{Status: "RESP_TIMEOUT_ERR"})
	} else {
		s.agent.check(s, s.agent.enqueue(s))
	}
}

// check hands back a message that QP1 would not take.
func (a *Agent) check(s *Send, err error) {
	if err != nil {
		a.handBack(s, Result{Status: "GENERAL_ERR", Err: err})
	}
}

// sent handles the completion of the oldest message in the send queue. Only now
// does the wait for its answer begin.
func (a *Agent) sent(c completion) {
	s := a.ring[0]
	a.ring[0], a.ring, s.queued = nil, a.ring[1:], false
	if c.status == rxe.StatusSuccess {
		a.Sent.Count(s.attribute)
		if s.tries++; s.tries > 1 {
			a.Repeated.Count(s.attribute)
		}
	}
	switch {
	case c.status == rxe.StatusSuccess && s.Timeout > 0:
		a.timers.Start(&s.timer, time.Now().Add(s.Timeout), s)
	case c.status == rxe.StatusFlushed && s.repost:
		a.check(s, a.postToQP(s))
	case c.status == rxe.StatusSuccess || c.status == rxe.StatusFlushed:
		a.handBack(s, Result{})
	default:
		a.resume()
		a.handBack(s, Result{Status: c.status.String(), Err: c.err})
	}
	for len(a.overflow) > 0 && len(a.ring) < sendDepth {
		next := a.overflow[0]
		a.overflow[0], a.overflow = nil, a.overflow[1:]
		a.check(next, a.postToQP(next))
	}
}

// resume takes QP1 from SQE, where a failed send has put it, back to RTS. What
// was posted meanwhile has been flushed through no fault of its own.
func (a *Agent) resume() {
	if _, err := a.qp.Query(); err != nil {
		return // the device has closed it
	}
	if a.qp.Modify(context.Background(), rxe.QPAttr{State: rxe.StateRTS}, rxe.AttrState) == nil {
		for _, s := range a.ring {
			s.repost = true
		}
	}
}

func (a *Agent) handBack(s *Send, r Result) {
	a.timers.Stop(&s.timer)
	a.all.Remove(s.entry)
	_ = s.ah.Close()
	if s.Owner != nil {
		s.Owner.SendDone(s, r)
	}
}

// Describe says why a message has not been handed back.
func (a *Agent) Describe(s *Send) string {
	what := fmt.Sprintf("a %v posted %v ago", s.attribute, time.Since(s.posted).Round(time.Millisecond))
	if !s.queued {
		return what + ", which awaits its answer"
	}
	return fmt.Sprintf("%s, which has had no completion and so can neither time out nor be cancelled (QP1's send queue holds %d)",
		what, len(a.ring)+len(a.overflow))
}
