package daemon

import (
	"fmt"
	"sync"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

const (
	maxUserClients = 256  // connections of one user
	maxClients     = 1024 // past this, only the owner gets in

	maxUserLists = 4 // at once, for a user other than the owner

	// What calls may take at once, by their [Call.Memory].
	maxMemberMemory = 1 << 30 // those of one user other than the owner
	maxSharedMemory = 3 << 30 // past this, only the owner's start
	maxMemory       = 4 << 30
)

// quotas counts what the users of the control socket hold. The zero value is ready.
type quotas struct {
	mu              sync.Mutex
	clients, memory tally
	turns           map[int]chan struct{} // for each user with a connection
}

// tally is an amount for each user, and their sum.
type tally struct {
	byUID map[int]int64
	total int64
}

func (t *tally) add(uid int, n int64) {
	if t.byUID == nil {
		t.byUID = map[int]int64{}
	}
	t.total += n
	if t.byUID[uid] += n; t.byUID[uid] == 0 {
		delete(t.byUID, uid)
	}
}

func (q *quotas) addClient(p ctlsock.Peer) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.clients.byUID[p.UID] >= maxUserClients:
		return fmt.Errorf("uid %d has %d connections to the daemon, which is the limit; end some", p.UID, maxUserClients)
	case q.clients.total >= maxClients && !p.IsOwner():
		return fmt.Errorf("the daemon has %d clients, which is the limit; try again later", maxClients)
	}
	q.clients.add(p.UID, 1)
	return nil
}

func (q *quotas) removeClient(p ctlsock.Peer) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.clients.add(p.UID, -1); q.clients.byUID[p.UID] == 0 {
		delete(q.turns, p.UID)
	}
}

// awaitTurn waits until a client may make a list.
func (q *quotas) awaitTurn(p ctlsock.Peer) (done func()) {
	if p.IsOwner() {
		return func() {}
	}
	q.mu.Lock()
	if q.turns == nil {
		q.turns = map[int]chan struct{}{}
	}
	if q.turns[p.UID] == nil {
		q.turns[p.UID] = make(chan struct{}, maxUserLists)
	}
	turns := q.turns[p.UID]
	q.mu.Unlock()
	turns <- struct{}{}
	return func() { <-turns }
}

func (q *quotas) addMemory(p ctlsock.Peer, bytes int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := int64(bytes)
	refuse := func(whose string, held, limit int64) error {
		return fmt.Errorf("this may take %d MiB, and %s jobs have %d of the %d MiB that is their limit; end one, or try again later",
			(n+1<<20-1)>>20, whose, held>>20, limit>>20)
	}
	limit := int64(maxSharedMemory)
	if p.IsOwner() {
		limit = maxMemory
	}
	switch held := q.memory.byUID[p.UID]; {
	case held+n > maxMemberMemory && !p.IsOwner():
		return refuse(fmt.Sprintf("uid %d's", p.UID), held, maxMemberMemory)
	case q.memory.total+n > limit:
		return refuse("the daemon's", q.memory.total, limit)
	}
	q.memory.add(p.UID, n)
	return nil
}

func (q *quotas) removeMemory(p ctlsock.Peer, bytes int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.memory.add(p.UID, -int64(bytes))
}
