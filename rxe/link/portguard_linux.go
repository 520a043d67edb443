package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

const (
	// One collect reads a batch of datagrams from each queue, copyRounds times.
	// That stays ahead of the packet socket, even if a whole batch went to one queue.
	copyRounds = 2 * receiveFrames / datagramBatch

	// portEvent tells the events of the ports from the packet socket's, in the gate.
	portEvent = 1
)

// portGuard is the [hostStack] of a [Socket]: the RoCE port of each of its interfaces.
type portGuard struct {
	link       *Socket
	bufferSize int

	mu      sync.Mutex
	epoll   int           // has every queue, and is itself in the gate
	ports   map[int]*port // by interface; nil unless open
	queues  map[int32]*portQueue
	waking  bool
	rewake  func(gate uintptr) // bound once so as not to allocate
	scratch *datagramBuffers   // made for the first datagram
}

// open follows the opening of the link's gate.
func (g *portGuard) open(s *Socket, bufferSize int) error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	g.link, g.bufferSize, g.epoll, g.waking = s, bufferSize, fd, true
	g.ports, g.queues = map[int]*port{}, map[int32]*portQueue{}
	g.rewake = func(gate uintptr) { _ = g.register(gate, unix.EPOLL_CTL_MOD) } // A change cannot fail.
	s.guard.init(g, s.Wake)
	s.sys.rx.gate.portsReady = &s.guard.due
	if closed := s.sys.rx.gate.raw.Control(func(gate uintptr) { err = g.register(gate, unix.EPOLL_CTL_ADD) }); closed != nil {
		return closed
	}
	return os.NewSyscallError("epoll_ctl", err)
}

func (g *portGuard) register(gate uintptr, op int) error {
	event := unix.EpollEvent{Fd: portEvent}
	if g.waking {
		event.Events = unix.EPOLLIN
	}
	return unix.EpollCtl(int(gate), op, g.epoll, &event)
}

func (g *portGuard) close() (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ports == nil {
		return nil
	}
	g.link.guard.timer.Stop()
	for index := range g.ports {
		err = errors.Join(err, g.removeLocked(index))
	}
	g.ports = nil
	return errors.Join(err, unix.Close(g.epoll))
}

// follow keeps a port on each interface of v. One goroutine calls it at a time, before close.
func (g *portGuard) follow(v *view) {
	g.mu.Lock()
	var wanted []netif
	for index := range g.ports {
		if v.removed || v.find(index) == nil {
			_ = g.removeLocked(index) // it is released either way
		}
	}
	for _, n := range v.netifs {
		if p := g.ports[n.Index]; !v.removed && (p == nil || p.sink == nil) {
			wanted = append(wanted, n)
		}
	}
	g.mu.Unlock()
	for _, n := range wanted {
		g.take(n)
	}
}

// take holds the port of n, or else watches it.
func (g *portGuard) take(n netif) {
	var p *port
	var notHeld error
	err := g.link.sys.ns.do(func() error {
		if p, notHeld = holdPort(n.Index, g.bufferSize); notHeld != nil && !g.isWatched(n.Index) {
			p = watchPort(n.Index, g.bufferSize)
			g.link.sys.log.Debug("UDP port 4791 is not held", "on", n.Name, "error", notHeld)
		}
		return nil
	})
	g.mu.Lock()
	defer g.mu.Unlock()
	if p == nil && g.ports[n.Index] != nil {
		return
	}
	if p == nil {
		p = &port{err: err}
	}
	_ = g.removeLocked(n.Index) // it is released either way
	g.ports[n.Index] = p
	for _, q := range p.queues {
		fd := int32(q.descriptor)
		g.queues[fd] = q
		if err := unix.EpollCtl(g.epoll, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN, Fd: fd}); err != nil {
			p.err = os.NewSyscallError("epoll_ctl", err)
		}
	}
}

func (g *portGuard) removeLocked(index int) error {
	p := g.ports[index]
	if p == nil {
		return nil
	}
	for _, q := range p.queues {
		// A child that is just starting has a copy, so closing would not be enough.
		_ = unix.EpollCtl(g.epoll, unix.EPOLL_CTL_DEL, int(q.descriptor), nil)
		delete(g.queues, int32(q.descriptor))
	}
	delete(g.ports, index)
	return p.close()
}

// canAsk is true of an interface whose port is yet to be taken, so that its packets wait.
func (g *portGuard) canAsk(iface int) bool { return g.failure(iface) == nil }

func (g *portGuard) failure(iface int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if p := g.ports[iface]; p != nil {
		return p.err
	}
	return nil
}

func (g *portGuard) isWatched(iface int) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.ports[iface]
	return p != nil && p.err == nil
}

// Unfiltered says where the host's firewall cannot be asked for its [Verdict], so
// that packets are admitted without. Each clause follows "the firewall does not
// apply", and has the remedy.
func (s *Socket) Unfiltered() (gaps []string) {
	v := s.view.Load()
	for _, n := range v.netifs {
		if err := s.sys.ports.failure(n.Index); err != nil {
			gaps = append(gaps, fmt.Sprintf("on %s, where gorxe can neither hold UDP port %d nor watch it (%v); "+
				"free the port, or restart gorxe with raw sockets allowed", n.Name, roce.Port, err))
		}
	}
	if s.guard.sawSibling.Load() {
		gaps = append(gaps, "to IPv4 packets from another interface of this host, which its IP stack discards; "+
			"to filter them, move that interface to a network namespace of its own")
	}
	return append(gaps, s.unknownPolicies()...)
}

func (g *portGuard) wakeOnDelivery(on bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if on != g.waking && g.ports != nil {
		g.waking = on
		_ = g.link.sys.rx.gate.raw.Control(g.rewake) // fails only after Close
	}
}

func (g *portGuard) caughtUp() (empty bool) {
	r := &g.link.sys.rx
	_ = r.gate.raw.Control(func(uintptr) { // fails only after Close
		empty = !g.link.refusals.behind.Load()
		r.each(func(p *packetSocket) {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.descriptor), Events: unix.POLLIN}}, 0)
			empty = empty && n == 0 && err == nil
		})
	})
	return empty
}

func (g *portGuard) routeBack(f flow) returnPath { return g.link.routeBack(f) }

func (s *Socket) routeBack(f flow) returnPath {
	v := s.view.Load()
	q := query{dst: f.src, via: v.find(f.iface)}
	if q.via == nil || v.loopTarget(q.via, f.src) != nil { // The answer would be looped.
		return returnPath{}
	}
	if q.onLink() {
		return returnPath{exists: true}
	}
	if !f.dst.IsMulticast() {
		q.src = f.dst
	}
	r, err := s.route(v, q)
	// A member of a group needs no address to answer from.
	return returnPath{exists: err == nil || errors.Is(err, ErrNoAddress), sibling: r.MAC}
}

func (g *portGuard) collect(each func(src netip.AddrPort, dst netip.Addr, data []byte)) (lost int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ports == nil {
		return 0
	}
	if g.scratch == nil {
		g.scratch = newDatagramBuffers()
	}
	c := g.scratch
	// It ends on a look at all the queues, so it has no datagram without those before it.
	for range copyRounds {
		ready := c.ready(g.epoll, len(c.events))
		if len(ready) == 0 {
			break
		}
		for _, event := range ready {
			if q := g.queues[event.Fd]; c.read(q, each) > 1 { // A queue that is full has more than one.
				lost += q.newDrops()
			}
		}
	}
	return lost
}

// read passes on a batch of q's datagrams, and returns its size.
func (c *datagramBuffers) read(q *portQueue, each func(src netip.AddrPort, dst netip.Addr, data []byte)) int {
	n, errno := mmsg(unix.SYS_RECVMMSG, uintptr(q.descriptor), c.msgs[:])
	if errno != 0 {
		return 0
	}
	for i := range n {
		data, src, info := c.take(i)
		dst, segment := info.Dst, info.segment
		if q.raw == unix.AF_INET {
			data = data[min(4*int(data[0]&0x0f), len(data)):]
		}
		if q.raw != 0 && len(data) >= udpLen {
			src, data = netip.AddrPortFrom(src.Addr(), binary.BigEndian.Uint16(data)), data[udpLen:]
			if segment = guessSegment(data); segment > 0 {
				each(src, dst, data) // in case it is one datagram after all
			}
		}
		for ; segment > 0 && len(data) > segment; data = data[segment:] {
			each(src, dst, data[:segment])
		}
		each(src, dst, data)
	}
	return n
}

// guessSegment returns where a second UD packet of the same QP seems to start, or 0. A raw
// socket does not say whether it has got a super-frame.
func guessSegment(data []byte) int {
	const pkeyAt, srcQPAt, shortest = 2, 16, 24
	be := binary.BigEndian
	for n := shortest; n+shortest <= len(data) && n <= roce.MaxTransportLen; n += 4 {
		if next := data[n:]; roce.Opcode(next[0]).Service() == roce.ServiceUD &&
			be.Uint16(next[pkeyAt:]) == be.Uint16(data[pkeyAt:]) && be.Uint32(next[srcQPAt:]) == be.Uint32(data[srcQPAt:]) {
			return n
		}
	}
	return 0
}

// newDrops returns how many datagrams q has had no room for since the last call.
func (q *portQueue) newDrops() int {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(q.descriptor), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return 0
	}
	before := q.drops
	q.drops = info[unix.SK_MEMINFO_DROPS]
	return int(q.drops - before)
}
