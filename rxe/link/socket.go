package link

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/gorxe/gorxe/gidtable"
)

// Socket is a link to a real Ethernet interface and its uppers, through AF_PACKET.
// If the interface is removed the link stays so; open another for its successor.
// A Socket comes from [Open], and may be used concurrently as [Link] says.
type Socket struct {
	core  core
	sys   system
	guard guard
	super atomic.Bool
}

var (
	_ Multicaster  = (*Socket)(nil)
	_ Spinner      = (*Socket)(nil)
	_ DropCounter  = (*Socket)(nil)
	_ RouteWatcher = (*Socket)(nil)
	_ Excluder     = (*Socket)(nil)
)

// Open returns a link to the named interface, which may be down and without an
// address. It needs CAP_NET_RAW, or else fails with [os.ErrPermission]. An
// interface has one owner at a time; the next gets [ErrInUse]. Except on Linux,
// Open fails with [errors.ErrUnsupported].
func Open(iface string, cfg Config) (*Socket, error) { return open(iface, cfg) }

// InterfaceFor returns the name of the interface to open in order to reach dst: the
// one that its zone or its route names, or that has it as an address. Any interface
// reaches a loopback address, so for those it prefers one that a gorxe already owns.
func InterfaceFor(dst netip.Addr, cfg Config) (string, error) { return interfaceFor(dst, cfg) }

// SuperFrames reports whether the link is sending super-frames.
func (s *Socket) SuperFrames() bool { return s.super.Load() }

// Unfiltered says where the host's firewall cannot be asked for its [Verdict], so
// that packets are admitted without. Each clause follows "the firewall does not
// apply", and has the remedy.
func (s *Socket) Unfiltered() []string { return s.unfiltered() }

// Send implements [Link]. If the socket's buffer or the qdisc is full, it waits up to 10 ms for room.
// A packet that an IPsec policy covers fails with [ErrIPsec].
func (s *Socket) Send(packets []Packet) (int, error) {
	if s.core.closed.Load() {
		return 0, net.ErrClosed
	}
	bare, refusal := s.bareRun(packets)
	n, err := s.send(packets[:bare])
	return n, cmp.Or(err, refusal)
}

// Receive implements [Link]. A UD packet has the host's [Verdict], for which it may
// wait up to 200 ms while later packets pass it.
func (s *Socket) Receive() []Packet {
	if s.core.closed.Load() {
		return nil
	}
	s.core.batch = s.core.loop.take(s.core.batch[:0])
	s.receive()
	s.screenConnected(s.core.batch)
	return s.guard.screen(s.core.batch)
}

// Events implements [Link].
func (s *Socket) Events() []gidtable.Event { return s.core.takeEvents() }

// Wait implements [Link].
func (s *Socket) Wait() error { return s.wait() }

// Wake implements [Link].
func (s *Socket) Wake() { s.wake() }

// Spin implements [Spinner]. It allows about 50 µs of tries. Meanwhile arriving
// packets are left to the spinner and do not end a Wait; if it stops early without
// having received any, they may wait for another millisecond.
func (s *Socket) Spin(try int) bool { return s.spin(try) }

// Sync implements [Link].
func (s *Socket) Sync(ctx context.Context) error { return s.sync(ctx) }

// Resolve implements [Link], from the kernel's routes and neighbours.
// A silent neighbour fails it after 3 s, and an IPsec policy with [ErrIPsec].
func (s *Socket) Resolve(ctx context.Context, src, dst netip.Addr) (Route, error) {
	return s.resolve(ctx, src, dst)
}

// LookUp implements [RouteWatcher].
func (s *Socket) LookUp(src, dst netip.Addr, iface int, inUse bool) (Route, error) {
	return s.lookUp(src, dst, iface, inUse)
}

// WatchRoutes implements [RouteWatcher].
func (s *Socket) WatchRoutes(notify func(RouteChange)) { s.core.routes.set(notify) }

// Excluded implements [Excluder]. It has the uppers that are not of a kind that a
// [gidtable.Watcher] follows, and those that another gorxe had first.
func (s *Socket) Excluded() []gidtable.Exclusion { return s.excluded() }

// Join implements [Multicaster].
func (s *Socket) Join(group netip.Addr, iface int) error {
	return s.core.join(group, iface, s.announce)
}

// Leave implements [Multicaster].
func (s *Socket) Leave(group netip.Addr, iface int) error { return s.core.leave(group, iface) }

// Drops implements [DropCounter]. A super-frame that the kernel had no room for counts once.
func (s *Socket) Drops() Drops {
	s.countKernelDrops()
	return s.core.drops()
}

// Close implements [Link]. The last batch from Receive stays readable.
func (s *Socket) Close() error { return s.close() }

func (s *Socket) admit(packets []Packet) int {
	bare, _ := s.bareRun(packets) // Send reports it.
	return s.core.admit(packets[:bare])
}
