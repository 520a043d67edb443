package vswitch

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
)

// resource is something of which a user may hold only so much.
type resource int

const (
	qpBlocks resource = iota
	boundPorts
	connections
	memberships
	resources
)

var limits = [resources]struct {
	name string
	most int64
}{
	qpBlocks:    {"blocks of 256 QP numbers", 4096},
	boundPorts:  {"bound RDMA CM IDs", 1 << 17},
	connections: {"connections", 1 << 17},
	memberships: {"multicast memberships", 1024},
}

// Users is what the clients of each user have in common, on all of a daemon's switches.
// The zero value is ready.
type Users struct {
	mu    sync.Mutex
	byUID map[int]*user
}

type user struct {
	uid       int
	unlimited bool
	locks     *attach.WordLocks
	held      [resources]atomic.Int64

	mu    sync.Mutex
	freed []time.Time // of the blocks in timewait on any switch, which are still held; oldest first
}

func (u *Users) get(uid int) (*user, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if known := u.byUID[uid]; known != nil {
		return known, nil
	}
	locks, err := attach.NewWordLocks()
	if err != nil {
		return nil, err
	}
	if u.byUID == nil {
		u.byUID = map[int]*user{}
	}
	u.byUID[uid] = &user{uid: uid, locks: locks}
	return u.byUID[uid], nil
}

// ownLocks returns the locks of the daemon's user, or nil if that has had no client.
func (u *Users) ownLocks() *attach.WordLocks {
	u.mu.Lock()
	defer u.mu.Unlock()
	if own := u.byUID[os.Geteuid()]; own != nil {
		return own.locks
	}
	return nil
}

// Close must follow that of every switch.
func (u *Users) Close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, known := range u.byUID {
		_ = known.locks.Close() // an empty file
	}
	u.byUID = nil
}

func (u *user) take(r resource) error {
	if limit := limits[r]; u.held[r].Add(1) > limit.most && !u.unlimited {
		u.give(r)
		return fmt.Errorf("%w: the programs of uid %d have %d %s at the daemon; end some", attach.ErrLimit, u.uid, limit.most, limit.name)
	}
	return nil
}

func (u *user) give(r resource) { u.held[r].Add(-1) }

func (u *user) takeBlock() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	for ; len(u.freed) > 0 && time.Since(u.freed[0]) >= timewait; u.freed = u.freed[1:] {
		u.give(qpBlocks)
	}
	return u.take(qpBlocks)
}

// giveBlock gives a block back once its timewait is over.
func (u *user) giveBlock() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.freed = append(u.freed, time.Now())
}
