package vswitch

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/link"
)

// timewait is how long a block of QP numbers rests at least. Blocks are handed out in
// turn, so it is usually far longer.
const timewait = 10 * time.Second

// freedBlock is a block in timewait.
type freedBlock struct {
	block uint16
	among map[uint16]bool // the blocks of its last holder
	at    time.Time
}

// tagTimewait outlasts the answers to a client's last requests, which go to whoever has its tag.
const tagTimewait = 2 * time.Minute

// freedTag says who last had a tag, and until when.
type freedTag struct {
	user *user
	at   time.Time
}

// newMemberLocked takes a tag that another user has had lately only if there is no other.
func (s *Switch) newMemberLocked(c *client, u *user) (*member, error) {
	const tags = 1 << attach.TagBits
	for try := range 2 * tags {
		// The step is odd, and so visits every tag, but not in an order that shows in the IDs.
		if s.lastTag = attach.Tag(uint32(s.lastTag) + 2531); s.lastTag == 0 || s.tags[s.lastTag] != nil {
			continue
		}
		if last := s.freedTags[s.lastTag]; try < tags && last.user != u && time.Since(last.at) < tagTimewait {
			continue
		}
		m := &member{
			client: c, user: u, tag: s.lastTag,
			blocks: map[uint16]bool{}, bindings: map[uint64]*binding{}, joined: map[membership]int{},
		}
		s.tags[m.tag] = m
		return m, nil
	}
	return nil, fmt.Errorf("%w: the device has %d programs; end some", attach.ErrLimit, len(s.clients))
}

func (s *Switch) lease(m *member) (uint16, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.freed) > 0 && time.Since(s.freed[0].at) >= timewait {
		delete(s.blocks, s.freed[0].block)
		delete(s.freed[0].among, s.freed[0].block)
		s.freed = s.freed[1:]
	}
	if err := m.user.takeBlock(); err != nil {
		return 0, err
	}
	for range 1 << 16 {
		s.lastBlock++
		// The first block has QP1, and the last the number for multicast.
		if _, taken := s.blocks[s.lastBlock]; !taken && s.reserved[s.lastBlock] == 0 && s.lastBlock != 0 && s.lastBlock != attach.Block(roce.MulticastQPN) {
			s.blocks[s.lastBlock], m.blocks[s.lastBlock] = m, true
			return s.lastBlock, nil
		}
	}
	m.user.give(qpBlocks)
	return 0, fmt.Errorf("%w: the device has no QP numbers left; try again in %v", attach.ErrLimit, timewait)
}

// ReserveQPN keeps a number for the own device, until release is called.
func (s *Switch) ReserveQPN(qpn uint32) (release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	block := attach.Block(qpn)
	if s.blocks[block] != nil {
		return nil, fmt.Errorf("the daemon has given the QP numbers around %#x to a program; choose another, such as one below 256", qpn)
	}
	s.reserved[block]++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.reserved[block]--; s.reserved[block] == 0 {
			delete(s.reserved, block)
		}
	}, nil
}

func (s *Switch) release(m *member, block uint16) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.releaseLocked(m, block)
}

func (s *Switch) releaseLocked(m *member, block uint16) {
	if m.blocks[block] {
		m.blocks[block] = false
		m.user.giveBlock()
		s.blocks[block], s.freed = nil, append(s.freed, freedBlock{block, m.blocks, time.Now()})
	}
}

// binding is a member's hold on a port.
type binding struct {
	cmports.Binding
	owner *member
}

func (m *member) String() string {
	if m.client == nil {
		return "the daemon"
	}
	return fmt.Sprintf("another program (pid %d)", m.PID)
}

// bind checks b against the other members, since each keeps its own IDs apart.
func (s *Switch) bind(m *member, key uint64, b cmports.Binding) error {
	if !b.Local.Addr().IsValid() || !b.Space.Valid() || b.Local.Port() == 0 || !fitZones(b.Local.Addr()) {
		return errors.New("a binding needs a port space, an address and a port")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	holders := s.ports[b.Service()]
	for other := range holders {
		if other.owner == m {
			continue
		}
		if err := b.Conflict(other.Binding, other.owner.String()); err != nil {
			return err
		}
	}
	if _, again := holders[m.bindings[key]]; len(holders) >= maxHolders && !again {
		return fmt.Errorf("%w: port %d has %d IDs bound to it", cmports.ErrInUse, b.Local.Port(), maxHolders)
	}
	s.unbindLocked(m, key)
	if err := m.user.take(boundPorts); err != nil {
		return err
	}
	if s.ports[b.Service()] == nil {
		s.ports[b.Service()] = map[*binding]struct{}{}
	}
	m.bindings[key] = &binding{b, m}
	s.ports[b.Service()][m.bindings[key]] = struct{}{}
	return nil
}

// maxHolders bounds the work for each request to a port.
const maxHolders = 1024

func (s *Switch) unbind(m *member, key uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unbindLocked(m, key)
}

func (s *Switch) unbindLocked(m *member, key uint64) {
	b := m.bindings[key]
	if b == nil {
		return
	}
	delete(m.bindings, key)
	m.user.give(boundPorts)
	if delete(s.ports[b.Service()], b); len(s.ports[b.Service()]) == 0 {
		delete(s.ports, b.Service())
	}
}

// holdsLocked reports whether a member has a port, and no other has a better claim to it at addr.
func (s *Switch) holdsLocked(m *member, service mad.ServiceID, addr netip.Addr) bool {
	holds, others := false, false
	for b := range s.ports[service] {
		claims := b.Covers(addr) && !b.Fallback
		if b.owner == m && claims {
			return true
		}
		holds, others = holds || b.owner == m, others || claims
	}
	return holds && !others
}

type membership struct {
	group netip.Addr
	iface int
}

func (s *Switch) join(m *member, g membership) error {
	l, ok := link.Find[link.Multicaster](s.Link)
	if !ok {
		return fmt.Errorf("the daemon's link cannot receive multicast: %w", errors.ErrUnsupported)
	}
	if err := m.user.take(memberships); err != nil {
		return err
	}
	if err := l.Join(g.group, g.iface); err != nil {
		m.user.give(memberships)
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.groups[g.group] == nil {
		s.groups[g.group] = map[*member]int{}
	}
	s.groups[g.group][m]++
	m.joined[g]++
	return nil
}

// leave undoes one join, if there was one.
func (s *Switch) leave(m *member, g membership) {
	if s.forget(m, g) {
		l, _ := link.Find[link.Multicaster](s.Link)
		_ = l.Leave(g.group, g.iface) // it fails only if the membership went with the interface
	}
}

func (s *Switch) forget(m *member, g membership) (joined bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m.joined[g] == 0 {
		return false
	}
	m.user.give(memberships)
	if m.joined[g]--; m.joined[g] == 0 {
		delete(m.joined, g)
	}
	if s.groups[g.group][m]--; s.groups[g.group][m] == 0 {
		delete(s.groups[g.group], m)
	}
	if len(s.groups[g.group]) == 0 {
		delete(s.groups, g.group)
	}
	return true
}

// freeNames takes a client off the switch, and returns the messages that end its connections.
func (s *Switch) freeNames(m *member) (teardowns []link.Packet) {
	for g, joins := range m.joined {
		for range joins {
			s.leave(m, g)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for block := range m.blocks {
		s.releaseLocked(m, block)
	}
	for key := range m.bindings {
		s.unbindLocked(m, key)
	}
	for _, r := range m.rows.all() {
		if message := r.teardown(); message != nil {
			teardowns = append(teardowns, r.way.packet(r.tid, message))
		}
		s.rows.remove(r)
	}
	s.departed.Add(m.last())
	delete(s.tags, m.tag)
	s.freedTags[m.tag] = freedTag{m.user, time.Now()}
	delete(s.clients, m)
	s.attached.Add(-1)
	return teardowns
}

// Join implements [link.Multicaster].
func (s *Switch) Join(group netip.Addr, iface int) error {
	return s.join(s.own, membership{group, iface})
}

// Leave implements [link.Multicaster].
func (s *Switch) Leave(group netip.Addr, iface int) error {
	s.leave(s.own, membership{group, iface})
	return nil
}
