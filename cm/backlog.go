package cm

import (
	"container/list"
	"net/netip"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
)

// MaxBacklog is the default and the largest backlog of a listener.
const MaxBacklog = 1024

// backlog holds the requests that wait in a listener's queue.
type backlog struct {
	limit    int
	requests list.List // of *ID, oldest first
	bySource map[netip.Addr]int
}

// Listen takes requests for the ID's address and port. An ID that is not bound
// gets an ephemeral port on the IPv4 wildcard.
//
// At most backlog requests wait in the queue, or [MaxBacklog] if it is not
// between 1 and that. Others go unanswered, and their senders try again. When the
// backlog is full, a peer that has many requests in it makes room for one that has few.
func (id *ID) Listen(backlog int) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.state == idIdle {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	if err := id.expect("Listen needs an ID that is only bound", idBound); err != nil {
		return err
	}
	b := id.binding()
	b.Listening, b.Ephemeral = true, false
	if err := id.m.ports.reserve(id, id.dev, b); err != nil {
		return err
	}
	id.state, id.ephemeral, id.backlog = idListening, false, newBacklog(backlog)
	return nil
}

func newBacklog(limit int) *backlog {
	if limit <= 0 || limit > MaxBacklog {
		limit = MaxBacklog
	}
	return &backlog{limit: limit, bySource: map[netip.Addr]int{}}
}

// requests returns the IDs in the backlog, if the ID is a listener.
func (id *ID) requests() []*ID {
	if id.backlog == nil {
		return nil
	}
	return idsOf(&id.backlog.requests)
}

// makeRoom drops an old request for one from source, if that is fair.
func (b *backlog) makeRoom(source netip.Addr) bool {
	// A source that fills most of the backlog is sure to be among the first few.
	for e, tries := b.requests.Front(), 0; e != nil && tries < 16; e, tries = e.Next(), tries+1 {
		if old := e.Value.(*ID); b.bySource[old.path.Dest] > b.bySource[source]+1 {
			old.release(old.stateName(), (*ibcm.Conn).Forget)
			return true
		}
	}
	return false
}

func (id *ID) leaveBacklog() {
	if id.listener == nil {
		return
	}
	b, source := id.listener.backlog, id.path.Dest
	b.requests.Remove(id.waiting)
	if b.bySource[source]--; b.bySource[source] == 0 {
		delete(b.bySource, source)
	}
	id.listener, id.waiting = nil, nil
}
