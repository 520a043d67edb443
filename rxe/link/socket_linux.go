package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
)

// Socket is a link to a real interface and its uppers, through the sockets of one [Kind].
// If the interface is removed the link stays so; open another for its successor.
// A Socket comes from [Open], and may be used concurrently as [Link] says.
type Socket struct {
	core
	sys   system
	guard guard
	super atomic.Bool
}

var (
	_ Multicaster  = (*Socket)(nil)
	_ RunCarrier   = (*Socket)(nil)
	_ Offloader    = (*Socket)(nil)
	_ Spinner      = (*Socket)(nil)
	_ DropCounter  = (*Socket)(nil)
	_ RouteWatcher = (*Socket)(nil)
	_ Excluder     = (*Socket)(nil)
)

// system is what a [Socket] holds of the kernel.
type system struct {
	log     *slog.Logger
	ns      namespace
	tx      transmitter
	rx      receiver
	udp     *udpSockets // nil for KindPacket; KindUDP uses only the gate of rx, and no ports
	tables  tables
	watcher *gidtable.Watcher
	claim   *ownership
	ports   portGuard
	uppers  upperClaims
	routes  monitor
	ipsec   ipsecCheck
	// claimWatch is for a link whose claim the packaged service overrides.
	claimWatch claimWatch
	// masters has the stackInterface of each port. Only deliver uses it.
	masters map[int]int
	// autoSuper says that super-frames of UC and UD depend on the offloads.
	autoSuper bool
	offloads  offloads

	closing sync.Once
}

// Open returns a link to the named interface, which may be down and without an
// address. [KindPacket] needs CAP_NET_RAW, or else fails with [os.ErrPermission]. An
// interface has one owner at a time; the next gets [ErrInUse]. Except on Linux,
// Open fails with [errors.ErrUnsupported].
func Open(iface string, cfg Config) (*Socket, error) { return openSized(iface, cfg, receiveBuffer) }

func openSized(iface string, cfg Config, bufferSize int) (*Socket, error) {
	if cfg.SuperFrames > SuperFramesOff {
		return nil, fmt.Errorf("unknown super-frame setting %d; use link.SuperFramesAuto, link.SuperFramesOn or link.SuperFramesOff", cfg.SuperFrames)
	}
	if cfg.Kind > KindUDP {
		return nil, fmt.Errorf("unknown kind of link %d; use link.KindAuto, link.KindPacket or link.KindUDP", cfg.Kind)
	}
	s := &Socket{sys: system{log: slog.New(slog.DiscardHandler)}}
	s.init(false)
	s.sys.ipsec.answers.least = holdTime
	if cfg.Logger != nil {
		s.sys.log = cfg.Logger.With("interface", iface)
	}
	var err error
	if s.sys.ns, err = openNamespace(cfg.Namespace); err != nil {
		return nil, err
	}
	var attrs *netlink.LinkAttrs
	err = s.sys.ns.do(func() (err error) {
		attrs, err = s.attach(iface, cfg, bufferSize)
		return err
	})
	if err == nil {
		err = s.watch(attrs, cfg.Namespace)
	}
	if err == nil && s.sys.udp != nil && s.sys.claim.reserved == nil && os.Geteuid() != 0 {
		err = s.yieldToService(s.sys.claim.descriptor, attrs.Index)
	}
	if err != nil {
		_ = s.Close() // the first error is the one that matters
		return nil, err
	}
	s.sys.log.Debug("link open", "kind", s.Kind(), "super_frames", s.super.Load(), "receive_ring", s.sys.udp == nil && s.sys.rx.own.ring != nil)
	return s, nil
}

// attach claims the interface and opens the sockets, in the current thread's namespace.
func (s *Socket) attach(iface string, cfg Config, bufferSize int) (*netlink.LinkAttrs, error) {
	if err := s.sys.tables.open(); err != nil {
		return nil, err
	}
	all, err := s.sys.tables.links()
	if err != nil {
		return nil, err
	}
	l, err := findInterface(iface, all, cfg.Kind)
	if err != nil {
		return nil, err
	}
	attrs := l.Attrs()
	// Ownership comes before privilege: a user without it can still work through the owner.
	if err := checkStack(l, all); err != nil {
		return nil, err
	}
	owned, err := claim(attrs)
	if err != nil {
		return nil, err
	}
	s.sys.claim = &owned
	if err := checkKernelRxe(os.DirFS("/sys"), attrs); err != nil {
		return nil, err
	}
	s.super.Store(cfg.SuperFrames != SuperFramesOff)
	s.sys.autoSuper = cfg.SuperFrames == SuperFramesAuto
	if err := s.openSockets(l, cfg.Kind, bufferSize); err != nil {
		return nil, err
	}
	return attrs, owned.confirm(attrs, s.sys.log)
}

func (s *Socket) openSockets(l netlink.Link, kind Kind, bufferSize int) error {
	attrs := l.Attrs()
	if kind == KindUDP {
		return s.openUDP(l, bufferSize)
	}
	if !netdev.Ethernet(l) {
		return s.fallBack(l, attrs.Name+" is not an Ethernet interface", bufferSize)
	}
	err := s.sys.tx.open(attrs.Index)
	switch {
	case kind == KindAuto && errors.Is(err, os.ErrPermission):
		return s.fallBack(l, "this process has no CAP_NET_RAW", bufferSize)
	case kind == KindAuto && errors.Is(err, unix.EAFNOSUPPORT):
		return s.fallBack(l, "packet sockets are not available", bufferSize)
	case err == nil:
		err = s.openReceiver(attrs.Index, attrs.MTU, bufferSize)
	}
	if err != nil {
		return socketError(attrs.Name, err)
	}
	return s.sys.ports.open(s, bufferSize)
}

func (s *Socket) fallBack(l netlink.Link, why string, bufferSize int) error {
	err := s.openUDP(l, bufferSize)
	if err == nil {
		s.sys.log.Warn("using the UDP link, since " + why)
	}
	return err
}

// Kind returns [KindPacket] or [KindUDP].
func (s *Socket) Kind() Kind {
	if s.sys.udp != nil {
		return KindUDP
	}
	return KindPacket
}

func socketError(name string, err error) error {
	if !errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("open a packet socket on %s: %w", name, err)
	}
	program, err := os.Executable()
	if err != nil {
		program = "PROGRAM"
	}
	return fmt.Errorf("open %s: %w: a packet socket needs CAP_NET_RAW; run as root, grant it with `sudo setcap cap_net_raw+ep %s`, or use the UDP link",
		name, os.ErrPermission, program)
}

func (s *Socket) watch(attrs *netlink.LinkAttrs, namespace string) (err error) {
	cfg := gidtable.WatchConfig{Interface: attrs.Name, Namespace: namespace}
	if s.sys.udp != nil {
		cfg.MAC = s.sys.udp.ownMAC
	}
	if s.sys.watcher, err = gidtable.Watch(cfg, s.deliver); err != nil {
		return err
	}
	if v := s.view.Load(); len(v.netifs) == 0 || v.base().Index != attrs.Index {
		return fmt.Errorf("%w while it was being opened; try again", removedError(attrs.Name))
	}
	return s.sys.ns.do(func() error {
		if s.sys.udp == nil {
			s.watchPolicies()
		}
		return s.monitorRoutes()
	})
}

// deliver takes the watcher's events.
func (s *Socket) deliver(events []gidtable.Event) {
	events = s.claimUppers(events)
	s.report(events)
	v := s.view.Load()
	if u := s.sys.udp; u != nil {
		u.rx.follow(v)
		u.flows.forget()
	} else {
		if err := s.followUppers(v); err != nil {
			s.sys.log.Warn("cannot receive on the interface's uppers", "error", err)
		}
		s.sys.ports.follow(v)
	}
	s.Wake()
	s.followMasters(v)
	s.tellRoute(RouteChange{}) // The kernel removes some routes without a word.
}

// SuperFrames reports whether the link is sending super-frames.
func (s *Socket) SuperFrames() bool { return s.super.Load() }

// Send implements [Link]. If the socket's buffer or the qdisc is full, it waits up to 10 ms for room.
// A packet that an IPsec policy covers fails with [ErrIPsec] on the packet link, and one that
// the host would change with [ErrAltered] on the UDP link.
func (s *Socket) Send(packets []Packet) (int, error) {
	if s.closed.Load() {
		return 0, net.ErrClosed
	}
	bare, refusal := s.countUnprotected(packets)
	n, err := s.send(packets[:bare])
	return n, cmp.Or(err, refusal)
}

// Receive implements [Link]. A UD packet has the host's [Verdict], for which it may
// wait up to 200 ms while later packets pass it.
func (s *Socket) Receive() []Packet { return split(&s.single, s.ReceiveRuns()) }

// Self implements [RunCarrier].
func (s *Socket) Self() Link { return s }

// ReceiveRuns implements [RunCarrier].
func (s *Socket) ReceiveRuns() []Packet {
	if s.closed.Load() {
		return nil
	}
	s.batch = s.loop.take(s.batch[:0])
	if u := s.sys.udp; u != nil {
		u.rx.receive()
	} else {
		s.receive()
	}
	s.screenConnected(s.batch)
	return s.guard.screen(s.batch)
}

// Join implements [Multicaster].
func (s *Socket) Join(group netip.Addr, iface int) error {
	return s.join(group, iface, s.announce)
}

// Drops implements [DropCounter]. A super-frame that the kernel had no room for counts once.
func (s *Socket) Drops() Drops {
	u := s.sys.udp
	if u == nil {
		s.countKernelDrops()
		return s.core.Drops()
	}
	u.rx.countKernelDrops()
	drops := s.core.Drops()
	drops.Filtered, drops.NoRoute = u.filtered.Load(), u.noRoute.Load()
	return drops
}

func (s *Socket) admit(packets []Packet) int {
	bare, _ := s.countUnprotected(packets) // Send reports it.
	return s.core.admit(packets[:bare])
}

// Sync implements [Link].
func (s *Socket) Sync(ctx context.Context) error {
	err := s.sys.watcher.Sync(ctx)
	if s.closed.Load() {
		return net.ErrClosed
	}
	return err
}

// Close implements [Link]. The last batch from Receive stays readable.
func (s *Socket) Close() (err error) {
	// This also undoes a part of Open. The claim goes last, so that the next owner finds the port free.
	s.sys.closing.Do(func() {
		s.shut()
		s.sys.claimWatch.close()
		if s.sys.watcher != nil {
			err = s.sys.watcher.Close()
		}
		s.sys.offloads.close()
		s.sys.routes.close()
		s.sys.ipsec.close()
		s.sys.tables.close()
		err = errors.Join(err, s.sys.ports.close(), s.sys.rx.close(), s.sys.udp.close(), s.sys.ns.close())
		if s.sys.tx.file != nil {
			err = errors.Join(err, s.sys.tx.file.Close())
		}
		s.sys.uppers.close()
		if s.sys.claim != nil {
			err = errors.Join(err, s.sys.claim.Close())
		}
	})
	return err
}
