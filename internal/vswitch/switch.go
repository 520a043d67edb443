// Package vswitch shares one link among the daemon's own engine and those of its clients.
//
// A [Switch] is a link around the interface's, on which the daemon's own device runs. That
// device's calls of Receive move the clients' packets too. Nothing here waits for a client,
// or touches its memory beyond the rings, whose content is copied before it is believed.
//
//	receive.go  sorts arriving packets by QP, group and CM message
//	send.go     takes the clients' packets from their rings, and paces them
//	check.go    says which of those may leave
//	rows.go     the table of connections
//	cm.go       routes and checks CM messages, and speaks for clients that have died
//	names.go    leases of QP numbers, communication IDs, ports and groups
//	client.go   a client's control connection
//	faults.go   carries the fault rules for calls and QPs to the clients
//	report.go   asks the clients about their engines
//	counters.go sums up the engines' counters
//	users.go    limits what the clients of one user hold
package vswitch

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/link"
)

// Switch is the link of the daemon's own device, and serves the clients of that device.
type Switch struct {
	link.Link
	attach.Numbers
	users *Users
	runs  link.RunCarrier // of the inner link

	// Of the inner link; each may be nil.
	pacer   link.Pacer
	spinner link.Spinner
	routes  link.RouteWatcher

	own      *member
	device   atomic.Pointer[attach.Device]
	manager  atomic.Pointer[attach.Manager]
	onRoute  atomic.Pointer[func(link.RouteChange)]
	ownLocks *attach.WordLocks // while the own device holds one

	addresses atomic.Pointer[addresses]
	attached  atomic.Int32 // len(clients)
	lanes     [2]lane
	traffic   traffic
	// spins counts the fruitless tries since a batch for clients, or is -1 if Wait should block.
	spins atomic.Int32

	// mu guards the tables. Packets are put in a client's ring under its read lock.
	mu           sync.RWMutex
	closed       bool
	clients      map[*member]struct{}
	model        gidtable.Model
	gids         []attach.GID
	blocks       map[uint16]*member
	freed        []freedBlock // oldest first
	lastBlock    uint16
	reserved     map[uint16]int // how many of each block's numbers were chosen by the own device
	tags         map[uint16]*member
	freedTags    map[uint16]freedTag
	lastTag      uint16
	ports        map[mad.ServiceID]map[*binding]struct{}
	groups       map[netip.Addr]map[*member]int
	rows         rows
	tracing      int // how many readers want the clients' events
	watchedCalls []string
	departed     Counters
}

// member is an engine on the switch. The switch's lock guards its tables.
type member struct {
	*client // nil for the daemon's own
	user    *user
	tag     uint16

	blocks   map[uint16]bool // false for one that it has released, until timewait is over
	bindings map[uint64]*binding
	joined   map[membership]int
	rows     memberRows
}

var (
	_ attach.Leader     = (*Switch)(nil)
	_ link.RunCarrier   = (*Switch)(nil)
	_ link.Wrapper      = (*Switch)(nil)
	_ link.Multicaster  = (*Switch)(nil)
	_ link.Pacer        = (*Switch)(nil)
	_ link.RouteWatcher = (*Switch)(nil)
)

// New returns a switch that owns l. It takes clients once a device runs on it.
func New(l link.Link, users *Users) *Switch {
	s := &Switch{
		Link: l, runs: link.Runs(l), users: users, lastBlock: uint16(rand.Uint32()), lastTag: uint16(rand.Uint32()),
		clients: map[*member]struct{}{}, blocks: map[uint16]*member{}, reserved: map[uint16]int{}, tags: map[uint16]*member{}, freedTags: map[uint16]freedTag{},
		ports: map[mad.ServiceID]map[*binding]struct{}{}, groups: map[netip.Addr]map[*member]int{},
	}
	s.rows = newRows(s.sweepRows)
	s.addresses.Store(new(addresses))
	s.spins.Store(-1)
	s.own, _ = s.newMemberLocked(nil, &user{uid: os.Geteuid(), unlimited: true}) // the first finds a tag
	s.Lease = func() (uint16, error) { return s.lease(s.own) }
	s.Release = func(block uint16) { s.release(s.own, block) }
	s.pacer, _ = link.Find[link.Pacer](l)
	s.spinner, _ = link.Find[link.Spinner](l)
	if s.routes, _ = link.Find[link.RouteWatcher](l); s.routes != nil {
		s.routes.WatchRoutes(s.routeChanged)
	}
	return s
}

// Unwrap implements [link.Wrapper].
func (s *Switch) Unwrap() link.Link { return s.Link }

// Close implements [link.Link]. The clients' peers are disconnected first.
func (s *Switch) Close() error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	clients := s.members()
	for _, m := range clients {
		m.channel.Close()
	}
	for _, m := range clients {
		<-m.gone
	}
	s.mu.Lock()
	s.rows.sweep.Stop()
	s.mu.Unlock()
	return s.Link.Close()
}

// members returns the clients, in the order of their processes.
func (s *Switch) members() []*member {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.SortedFunc(maps.Keys(s.clients), func(a, b *member) int { return a.PID - b.PID })
}

// addresses is what the data path needs of the GID table. It is replaced, never changed.
type addresses struct {
	interfaces map[source]gidtable.Interface
	local      map[netip.Addr]bool
}

type source struct {
	addr  netip.Addr
	iface int
}

func (a *addresses) isLocal(addr netip.Addr) bool { return a.local[addr] || loopback.Is(addr) }

// Applied implements [attach.Leader].
func (s *Switch) Applied(events []gidtable.Event, gids []gidtable.Entry) {
	table := &addresses{map[source]gidtable.Interface{}, map[netip.Addr]bool{}}
	var valid []attach.GID
	for _, e := range gids {
		if e.State == gidtable.StateValid {
			table.interfaces[source{e.GID, e.Interface.Index}], table.local[e.GID] = e.Interface, true
			valid = append(valid, attach.GID{Index: e.Index, Addr: e.GID, Interface: e.Interface.Index})
		}
	}
	s.addresses.Store(table)
	changes := &attach.Changes{Events: events, GIDs: valid, Excluded: s.excluded()}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gids = valid
	for _, e := range events {
		s.model.Apply(e)
	}
	for m := range s.clients {
		m.tell(attach.Message{Op: attach.OpChanges, Changes: changes})
	}
}

func (s *Switch) excluded() []gidtable.Exclusion {
	if l, ok := link.Find[link.Excluder](s.Link); ok {
		return l.Excluded()
	}
	return nil
}

// LookupRoute implements [link.RouteWatcher].
func (s *Switch) LookupRoute(src, dst netip.Addr, iface int, inUse bool) (link.Route, error) {
	if s.routes == nil {
		return link.Route{}, link.ErrNoNeighbor
	}
	return s.routes.LookupRoute(src, dst, iface, inUse)
}

// WatchRoutes implements [link.RouteWatcher].
func (s *Switch) WatchRoutes(notify func(link.RouteChange)) { s.onRoute.Store(&notify) }

func (s *Switch) routeChanged(c link.RouteChange) {
	if notify := s.onRoute.Load(); notify != nil && *notify != nil {
		(*notify)(c)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for m := range s.clients {
		m.tellRoute(c)
	}
}

// CommID implements [attach.Member].
func (s *Switch) CommID(random uint32) uint32 { return attach.Tagged(s.own.tag, random) }

// Bind implements [attach.Member].
func (s *Switch) Bind(key uint64, b cmports.Binding) error { return s.bind(s.own, key, b) }

// Unbind implements [attach.Member].
func (s *Switch) Unbind(key uint64, _ bool) { s.unbind(s.own, key) }

// EndConnection implements [attach.Member].
func (s *Switch) EndConnection(peer netip.Addr, remoteID uint32) {
	s.end(s.own, rowKey{peer, remoteID})
}

// LockWord implements [attach.Member]. The own device has programs only under gorxe exec.
func (s *Switch) LockWord(offset int) bool {
	if s.ownLocks = nil; s.attached.Load() > 0 {
		s.ownLocks = s.users.ownLocks()
	}
	return s.ownLocks == nil || s.ownLocks.LockWord(offset)
}

// UnlockWord implements [attach.Member].
func (s *Switch) UnlockWord(offset int) {
	if s.ownLocks != nil {
		s.ownLocks.UnlockWord(offset)
	}
}

// ServeDevice implements [attach.Member].
func (s *Switch) ServeDevice(d attach.Device) {
	none := noCounts(&d)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.device.Store(&d)
	s.departed = none
}

// ServeManager implements [attach.Member].
func (s *Switch) ServeManager(m attach.Manager) { s.manager.Store(&m) }
