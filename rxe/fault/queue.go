package fault

import (
	"slices"
	"sort"
	"time"

	"github.com/gorxe/gorxe/rxe/link"
)

// maxHeld bounds the packets that one direction holds back: about 64 MiB.
const maxHeld = 1 << 14

// held is a packet that owns its data.
type held struct {
	packet link.Packet
	due    time.Time
	behind int // how many more packets must overtake it
}

// queue is the packets of one direction that are held back.
type queue struct {
	delayed   []held // by due time
	reordered []held // by due time
	ready     []link.Packet
	overflows uint64
}

func (l *Link) queue(d link.Direction) *queue { return &l.queues[d-1] }

func (q *queue) len() int { return len(q.delayed) + len(q.reordered) + len(q.ready) }

func (q *queue) hold(h held) {
	list := &q.delayed
	if h.behind > 0 {
		list = &q.reordered
	}
	if q.len() >= maxHeld {
		q.overflows++
		return
	}
	i := sort.Search(len(*list), func(i int) bool { return (*list)[i].due.After(h.due) })
	*list = slices.Insert(*list, i, h)
}

// earliest returns the list whose first packet is due first, or nil if both are empty.
func (q *queue) earliest() *[]held {
	switch {
	case len(q.reordered) > 0 && (len(q.delayed) == 0 || q.reordered[0].due.Before(q.delayed[0].due)):
		return &q.reordered
	case len(q.delayed) > 0:
		return &q.delayed
	}
	return nil
}

// next returns when the next packet is due, or zero.
func (q *queue) next() time.Time {
	if list := q.earliest(); list != nil {
		return (*list)[0].due
	}
	return time.Time{}
}

// markDue makes the packets that are due ready.
func (q *queue) markDue(now time.Time) {
	for reached(q.next(), now) {
		list := q.earliest()
		q.ready = append(q.ready, (*list)[0].packet)
		(*list)[0] = held{}
		*list = (*list)[1:]
	}
}

// overtake counts one packet as gone by, and returns those that waited for it.
func (q *queue) overtake() (out []link.Packet) {
	for i := range q.reordered {
		if q.reordered[i].behind--; q.reordered[i].behind == 0 {
			out = append(out, q.reordered[i].packet)
		}
	}
	q.reordered = slices.DeleteFunc(q.reordered, func(h held) bool { return h.behind == 0 })
	return out
}
