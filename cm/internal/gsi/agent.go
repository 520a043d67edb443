// Package gsi is the MAD layer: it sends and receives the connection manager's
// datagrams on QP1, and repeats those that get no answer.
//
// It keeps the rules of Linux's MAD layer that decide what happens when a link
// fails. A message's timer starts only with its send completion, a message in
// the send queue cannot be withdrawn, and after a failed send QP1 is moved back
// to RTS without a reset.
//
// An [Agent] has no goroutine, and its caller serialises all calls.
package gsi

import (
	"container/list"
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// sendDepth is the size of QP1's send queue. Further messages wait in a list,
	// which takes no replies without an owner once it holds maxOverflow.
	sendDepth   = 128
	maxOverflow = 1024
	// batch is how many received messages one Poll handles.
	batch = 32
)

// Path is the way to a peer's QP1. Its DestMAC is set, so that nothing waits.
type Path = rxe.AHAttr

// Origin is where a message came from.
type Origin struct {
	// Reply leads back to the frame's sender.
	Reply Path
	// Local is the address that the message was sent to.
	Local netip.Addr
}

// Counters count an agent's messages.
type Counters struct {
	Sent, Repeated, Received uint64
	// Malformed datagrams were no CM message, and Shed requests found the inbox crowded.
	Malformed, Shed uint64
}

// PerType has a count for each type of message, from [mad.AttrREQ] on.
type PerType [mad.AttrAPR - mad.AttrREQ + 1]uint64

// Count counts one message.
func (p *PerType) Count(a mad.Attribute) { p[a-mad.AttrREQ]++ }

func (p *PerType) total() (n uint64) {
	for _, count := range p {
		n += count
	}
	return n
}

// Agent owns a device's QP1.
type Agent struct {
	// Sent, Repeated and Received divide the [Counters] of those names by type.
	Sent, Repeated, Received PerType

	pd      *rxe.PD
	qp      *rxe.QP
	objects []io.Closer
	timers  *timer.Set
	inbox   inbox

	all      list.List // of every *Send that has not been handed back
	ring     []*Send   // in QP1's send queue, in order
	overflow []*Send
}

// Open makes the device's QP1. The timers of messages go into timers.
func Open(dev *rxe.Device, timers *timer.Set) (*Agent, error) {
	a := &Agent{timers: timers}
	a.inbox.ready = make(chan struct{}, 1)
	if err := a.open(dev); err != nil {
		return nil, errors.Join(err, a.closeObjects())
	}
	return a, nil
}

func (a *Agent) open(dev *rxe.Device) (err error) {
	if a.pd, err = dev.AllocPD(); err != nil {
		return err
	}
	a.objects = append(a.objects, a.pd)
	mr, err := a.pd.RegisterMR(a.inbox.landing[:], rxe.AccessLocalWrite)
	if err != nil {
		return err
	}
	a.objects, a.inbox.sge = append(a.objects, mr), mr.SGE(0, mr.Len())
	cq, err := dev.CreateCQEx(rxe.CQConfig{Sink: &a.inbox})
	if err != nil {
		return err
	}
	a.objects = append(a.objects, cq)
	a.qp, err = a.pd.CreateQP(rxe.QPConfig{Type: rxe.GSI, SendCQ: cq, RecvCQ: cq, SendDepth: sendDepth, RecvSource: &a.inbox})
	if err != nil {
		return err
	}
	a.objects = append(a.objects, a.qp)
	return a.qp.Activate(roce.GSIQKey)
}

// Ready returns a channel that holds a token when Poll has work.
func (a *Agent) Ready() <-chan struct{} { return a.inbox.ready }

// Poll handles the send completions, and passes some of the received messages to handle.
func (a *Agent) Poll(handle func(Origin, mad.MAD)) {
	a.completeSends()
	for range batch {
		var d datagram
		if !a.inbox.pop(&d) {
			return
		}
		if m, err := mad.Parse(d.data[:]); err == nil { // the inbox has checked it
			a.Received.Count(m.Message.Attribute())
			handle(d.from, m)
		}
	}
	chans.Signal(a.inbox.ready)
}

func (a *Agent) completeSends() (found bool) {
	results := a.inbox.takeResults()
	for _, r := range results {
		a.sent(r)
	}
	return len(results) > 0
}

// Waiting returns how many messages wait for room in the send queue.
func (a *Agent) Waiting() int { return len(a.overflow) }

// Flush handles the send completions, which lets as many waiting messages go. It
// returns how many had left, and whether another call would do anything.
func (a *Agent) Flush() (sent int, more bool) {
	before := a.Sent.total()
	more = a.completeSends()
	return int(a.Sent.total() - before), more
}

// Counters returns the counts so far.
func (a *Agent) Counters() Counters {
	c := Counters{Sent: a.Sent.total(), Repeated: a.Repeated.total(), Received: a.Received.total()}
	c.Malformed, c.Shed = a.inbox.losses()
	return c
}

// Close sends what it can without waiting, hands every message back, and frees QP1.
func (a *Agent) Close() error {
	for a.completeSends() {
	}
	_ = a.qp.Drain(context.Background()) // it fails only if the device has closed the QP
	a.ring, a.overflow = nil, nil
	for a.all.Len() > 0 {
		a.handBack(a.all.Front().Value.(*Send), Result{})
	}
	return a.closeObjects()
}

func (a *Agent) closeObjects() error {
	var errs []error
	for _, o := range slices.Backward(a.objects) {
		errs = append(errs, o.Close())
	}
	return errors.Join(errs...)
}
