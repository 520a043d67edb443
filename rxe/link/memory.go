package link

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
)

// Memory is the link of a host on a [Network], and the handle by which a test changes
// that host's interfaces. The changes follow the rules of [gidtable.Model], which
// ignores what Linux would refuse. They belong to the host, so they also work
// through a link that has been closed.
//
// A Memory comes from [Network.AddHost] or [NewLoopback]. It may be used concurrently
// as [Link] says, and the changes may be made from any goroutine at any time.
type Memory struct {
	memoryMethods
	core
	host   *host
	wire   queue
	woken  chan struct{}
	timer  *time.Timer // of Wait; made when first needed
	polled atomic.Bool
}

var (
	_ Multicaster = (*Memory)(nil)
	_ DropCounter = (*Memory)(nil)
	_ RunCarrier  = (*Memory)(nil)
)

func newMemory(h *host, events []gidtable.Event) *Memory {
	m := &Memory{host: h, woken: make(chan struct{}, 1)}
	private.Set(m, privateMemory{m})
	m.init(true)
	m.report(events)
	return m
}

// Send implements [Link].
func (m *Memory) Send(packets []Packet) (int, error) {
	if m.closed.Load() {
		return 0, net.ErrClosed
	}
	v, taken := m.view.Load(), 0
	for len(packets) > 0 {
		n, via, err := v.nextRun(packets)
		if err != nil {
			return taken, err
		}
		run := packets[:n]
		looped, onWire := m.loopBack(v, via, run)
		if looped && !m.polled.Load() {
			m.Wake()
		}
		if onWire {
			m.host.network.forward(m.host, via, run)
		}
		packets, taken = packets[n:], taken+Count(run)
	}
	return taken, nil
}

// Receive implements [Link].
func (m *Memory) Receive() []Packet { return split(&m.single, m.ReceiveRuns()) }

// Self implements [RunCarrier].
func (m *Memory) Self() Link { return m }

// ReceiveRuns implements [RunCarrier].
func (m *Memory) ReceiveRuns() []Packet {
	if m.closed.Load() {
		return nil
	}
	m.batch = m.wire.take(m.loop.take(m.batch[:0]))
	return m.batch
}

// Wait implements [Link].
func (m *Memory) Wait() error {
	if m.closed.Load() {
		return net.ErrClosed
	}
	var arrival <-chan time.Time
	due, queued := m.wire.nextDue()
	if m.pending() || queued && (due.IsZero() || !due.After(time.Now())) {
		chans.Poll(m.woken)
		return nil
	}
	if queued {
		if m.timer == nil {
			m.timer = time.NewTimer(time.Hour)
		}
		m.timer.Reset(time.Until(due))
		defer m.timer.Stop()
		arrival = m.timer.C
	}
	select {
	case <-m.woken:
	case <-arrival:
	case <-m.done:
		return net.ErrClosed
	}
	return nil
}

// Wake implements [Link].
func (m *Memory) Wake() { chans.Signal(m.woken) }

// SetPolled says whether a goroutine is calling Receive in a loop. Meanwhile packets
// that the link sends to itself do not end a Wait.
func (m privateMemory) SetPolled(polled bool) {
	if m.polled.Store(polled); !polled && m.pending() {
		m.Wake()
	}
}

// Sync implements [Link]. Changes to a host are reported as they are made.
func (m *Memory) Sync(context.Context) error {
	if m.closed.Load() {
		return net.ErrClosed
	}
	return nil
}

// Join implements [Multicaster].
func (m *Memory) Join(group netip.Addr, iface int) error { return m.join(group, iface, nil) }

// Close implements [Link]. The host stays on the network and still answers
// neighbour discovery, like a machine whose RoCE process has ended.
func (m *Memory) Close() error {
	m.shut()
	return nil
}
