package fault

import (
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Send implements [link.Link]. A packet that a rule drops or delays counts as taken.
func (l *Link) Send(packets []link.Packet) (int, error) {
	return l.sendShowing(packets, func([]link.Packet) {})
}

var sendLists = sync.Pool{New: func() any { return new([]link.Packet) }}

// sendShowing is Send, but first passes to show the packets that it does not refuse.
func (l *Link) sendShowing(packets []link.Packet, show func([]link.Packet)) (taken int, err error) {
	if !l.busy.Load() {
		show(packets)
		return l.runs.Send(packets)
	}
	list, _ := sendLists.Get().(*[]link.Packet)
	defer sendLists.Put(list)
	*list = append((*list)[:0], packets...)
	for rest := *list; len(rest) > 0; taken++ {
		// Untouched packets stay in their runs and their batch.
		whole, part, v, refusal := l.judgeRuns(rest)
		clean, next := rest[:whole], link.Packet{}
		if rest = rest[whole:]; len(rest) > 0 {
			if next = rest[0]; part > 0 {
				clean = append(clean, next.Take(part))
			}
		}
		if len(clean) > 0 {
			show(clean)
			n, err := l.runs.Send(clean)
			if taken += n; err != nil {
				return taken, err
			}
		}
		if len(rest) == 0 {
			break
		}
		if run(v.calls); refusal != nil {
			return taken, refusal
		}
		rest[0] = next.Take(1)
		if err := l.sendTouched(rest[:1], v, show); err != nil {
			return taken, err
		}
		if rest[0] = next; len(next.Data) == 0 {
			rest = rest[1:]
		}
	}
	return taken, nil
}

// sendTouched sends what a verdict leaves of one packet.
func (l *Link) sendTouched(packet []link.Packet, v verdict, show func([]link.Packet)) error {
	packet[0].Seal()
	show(packet)
	l.mu.Lock()
	out := l.applyLocked(nil, link.Sent, packet[0], v)
	l.mu.Unlock()
	if len(out) == 0 {
		return nil
	}
	if n, err := l.inner.Send(out); n == 0 {
		return err
	}
	return nil
}

// judgeRuns shows the packets to the rules one by one, up to the first that does not leave as
// it is. That follows whole runs and part packets of the next, and v is what happens to it.
func (l *Link) judgeRuns(runs []link.Packet) (whole, part int, v verdict, refusal error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	for ; whole < len(runs); whole++ {
		p, rest := runs[whole], runs[whole].Run()
		for part = 0; part == 0 || len(rest.Data) > 0; part++ {
			p.Data = rest.First()
			rest.Data = rest.Data[len(p.Data):]
			if !l.stoppedLocked(link.Sent, &p) {
				v = l.judgeLocked(link.Sent, &p, now)
			}
			if l.stoppedLocked(link.Sent, &p) {
				v.drop = true
				return whole, part, v, l.refusalLocked()
			}
			if v.touched || len(l.queue(link.Sent).reordered) > 0 || l.confinedLocked(link.Sent, &p) {
				return whole, part, v, nil
			}
		}
	}
	return whole, 0, verdict{}, nil
}

// applyLocked carries out a verdict, and appends what goes on now.
// It leaves the packet's own data as it is.
func (l *Link) applyLocked(out []link.Packet, d link.Direction, p link.Packet, v verdict) []link.Packet {
	if v.ecn {
		p.Header.TrafficClass |= roce.ECNCongested
	}
	q, holding := l.queue(d), (v.delay > 0 || v.behind > 0) && !l.closed
	for i := 0; i <= v.copies && !v.drop; i++ {
		dup := p
		if holding || v.flip != 0 || i > 0 {
			dup.Data = slices.Clone(p.Data)
		}
		if v.flip != 0 {
			dup.Data[v.flip/8] ^= 1 << (v.flip % 8)
		}
		switch {
		case !holding:
			dup.LoopOnly = dup.LoopOnly || l.confinedLocked(d, &dup)
			out = l.releaseLocked(append(out, dup), d, q.overtake())
		case v.delay > 0:
			q.hold(held{packet: dup, due: time.Now().Add(v.delay)})
		default:
			q.hold(held{packet: dup, due: time.Now().Add(v.wait), behind: v.behind})
		}
	}
	if v.touched {
		l.armLocked(time.Now())
	}
	return out
}

// takeReadyLocked appends the packets that have waited long enough.
func (l *Link) takeReadyLocked(out []link.Packet, d link.Direction) []link.Packet {
	q := l.queue(d)
	if len(q.ready) == 0 {
		return out
	}
	out = l.releaseLocked(out, d, q.ready)
	q.ready = nil
	l.armLocked(time.Now())
	return out
}

// releaseLocked appends packets that were held back, as far as the outages now in force let them go.
func (l *Link) releaseLocked(out []link.Packet, d link.Direction, packets []link.Packet) []link.Packet {
	for _, p := range packets {
		if !l.stoppedLocked(d, &p) {
			p.LoopOnly = p.LoopOnly || l.confinedLocked(d, &p)
			out = append(out, p)
		}
	}
	return out
}

// sendReady sends the delayed packets that are due. Those that cannot leave are lost.
func (l *Link) sendReady() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.sending && len(l.queue(link.Sent).ready) > 0 {
		packets := l.takeReadyLocked(nil, link.Sent)
		l.sending = true
		l.mu.Unlock()
		for len(packets) > 0 {
			n, _ := l.inner.Send(packets)
			packets = packets[min(n+1, len(packets)):]
		}
		l.mu.Lock()
		l.sending = false
	}
}

// Receive implements [link.Link].
func (l *Link) Receive() []link.Packet { return l.receive(l.inner.Receive) }

// ReceiveRuns implements [link.RunCarrier]. Rules see single packets with their ICRCs.
func (l *Link) ReceiveRuns() []link.Packet { return l.receive(l.runs.ReceiveRuns) }

// Self implements [link.RunCarrier].
func (l *Link) Self() link.Link { return l }

func (l *Link) receive(next func() []link.Packet) []link.Packet {
	packets := next()
	// It must not seem that nothing has arrived while the inner link has more.
	for tries := 1; l.busyReceiving.Load(); tries++ {
		l.single = link.Split(l.single[:0], packets)
		if l.filter(l.single); len(l.batch) > 0 || len(packets) == 0 {
			return l.batch
		}
		if tries == maxEmptyBatches {
			l.Wake()
			return nil
		}
		packets = next()
	}
	return packets
}

// maxEmptyBatches keeps a flood of dropped packets from blocking Receive.
const maxEmptyBatches = 16

// filter fills l.batch with the packets to deliver now.
func (l *Link) filter(packets []link.Packet) {
	clear(l.batch)
	l.mu.Lock()
	l.batch = l.takeReadyLocked(l.batch[:0], link.Received)
	now := time.Now()
	for i := range packets {
		p := &packets[i]
		if p.Looped {
			l.batch = append(l.batch, *p)
			continue
		}
		if l.stoppedLocked(link.Received, p) {
			continue
		}
		v := l.judgeLocked(link.Received, p, now)
		v.drop = v.drop || l.stoppedLocked(link.Received, p)
		if len(v.calls) > 0 {
			l.mu.Unlock()
			run(v.calls)
			l.mu.Lock()
			now = time.Now()
		}
		l.batch = l.applyLocked(l.batch, link.Received, *p, v)
	}
	l.mu.Unlock()
}
