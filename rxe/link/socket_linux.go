package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"github.com/gorxe/gorxe/gidtable"
)

// Socket is a link to a real Ethernet interface and its uppers, through AF_PACKET.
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
	tables  tables
	watcher *gidtable.Watcher
	claim   io.Closer
	ports   portGuard
	uppers  upperClaims
	routes  monitor
	ipsec   ipsecCheck
	// masters has the stackInterface of each port. Only deliver uses it.
	masters map[int]int
	// autoSuper says that super-frames of UC and UD depend on the offloads.
	autoSuper bool
	offloads  offloads

	closing sync.Once
}

// Open returns a link to the named interface, which may be down and without an
// address. It needs CAP_NET_RAW, or else fails with [os.ErrPermission]. An
// interface has one owner at a time; the next gets [ErrInUse]. Except on Linux,
// Open fails with [errors.ErrUnsupported].
func Open(iface string, cfg Config) (*Socket, error) { return openSized(iface, cfg, receiveBuffer) }

func openSized(iface string, cfg Config, bufferSize int) (*Socket, error) {
	if cfg.SuperFrames > SuperFramesOff {
		return nil, fmt.Errorf("unknown super-frame setting %d; use link.SuperFramesAuto, link.SuperFramesOn or link.SuperFramesOff", cfg.SuperFrames)
	}
	s := &Socket{sys: system{log: slog.New(slog.DiscardHandler)}}
	s.init(false)
	if cfg.Logger != nil {
		s.sys.log = cfg.Logger.With("interface", iface)
	}
	var err error
	if s.sys.ns, err = openNamespace(cfg.Namespace); err != nil {
		return nil, err
	}
	var attrs *netlink.LinkAttrs
	err = s.sys.ns.do(func() (err error) {
		attrs, err = s.attach(iface, cfg.SuperFrames, bufferSize)
		return err
	})
	if err == nil {
		err = s.watch(attrs, cfg.Namespace)
	}
	if err != nil {
		_ = s.Close() // the first error is the one that matters
		return nil, err
	}
	s.sys.log.Debug("link open", "super_frames", s.super.Load(), "receive_ring", s.sys.rx.own.ring != nil)
	return s, nil
}

// attach claims the interface and opens the sockets, in the current thread's namespace.
func (s *Socket) attach(iface string, super SuperFrames, bufferSize int) (*netlink.LinkAttrs, error) {
	if err := s.sys.tables.open(); err != nil {
		return nil, err
	}
	all, err := s.sys.tables.links()
	if err != nil {
		return nil, err
	}
	l, err := findInterface(iface, all)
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
	s.sys.claim = owned
	if err := checkKernelRxe(os.DirFS("/sys"), attrs); err != nil {
		return nil, err
	}
	if err = s.sys.tx.open(attrs.Index); err == nil {
		err = s.openReceiver(attrs.Index, attrs.MTU, bufferSize)
	}
	if err != nil {
		return nil, socketError(attrs.Name, err)
	}
	if err := s.sys.ports.open(s, bufferSize); err != nil {
		return nil, err
	}

	s.super.Store(super != SuperFramesOff)
	s.sys.autoSuper = super == SuperFramesAuto
	return attrs, nil
}

func socketError(name string, err error) error {
	if !errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("open a packet socket on %s: %w", name, err)
	}
	program, err := os.Executable()
	if err != nil {
		program = "PROGRAM"
	}
	return fmt.Errorf("open %s: %w: a packet socket needs CAP_NET_RAW; run as root, or grant it with `sudo setcap cap_net_raw+ep %s`",
		name, os.ErrPermission, program)
}

func (s *Socket) watch(attrs *netlink.LinkAttrs, namespace string) (err error) {
	s.sys.watcher, err = gidtable.Watch(gidtable.WatchConfig{Interface: attrs.Name, Namespace: namespace}, s.deliver)
	if err != nil {
		return err
	}
	if v := s.view.Load(); len(v.netifs) == 0 || v.base().Index != attrs.Index {
		return fmt.Errorf("%w while it was being opened; try again", removedError(attrs.Name))
	}
	return s.sys.ns.do(func() error {
		s.watchPolicies()
		return s.monitorRoutes()
	})
}

// deliver takes the watcher's events.
func (s *Socket) deliver(events []gidtable.Event) {
	events = s.claimUppers(events)
	s.report(events)
	v := s.view.Load()
	if err := s.followUppers(v); err != nil {
		s.sys.log.Warn("cannot receive on the interface's uppers", "error", err)
	}
	s.Wake()
	s.sys.ports.follow(v)
	s.followMasters(v)
	s.tellRoute(RouteChange{}) // The kernel removes some routes without a word.
}

// SuperFrames reports whether the link is sending super-frames.
func (s *Socket) SuperFrames() bool { return s.super.Load() }

// Send implements [Link]. If the socket's buffer or the qdisc is full, it waits up to 10 ms for room.
// A packet that an IPsec policy covers fails with [ErrIPsec].
func (s *Socket) Send(packets []Packet) (int, error) {
	if s.closed.Load() {
		return 0, net.ErrClosed
	}
	bare, refusal := s.bareRun(packets)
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
	s.receive()
	s.screenConnected(s.batch)
	return s.guard.screen(s.batch)
}

// Join implements [Multicaster].
func (s *Socket) Join(group netip.Addr, iface int) error {
	return s.join(group, iface, s.announce)
}

// Drops implements [DropCounter]. A super-frame that the kernel had no room for counts once.
func (s *Socket) Drops() Drops {
	s.countKernelDrops()
	return s.core.Drops()
}

func (s *Socket) admit(packets []Packet) int {
	bare, _ := s.bareRun(packets) // Send reports it.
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
		if s.sys.watcher != nil {
			err = s.sys.watcher.Close()
		}
		s.sys.offloads.close()
		s.sys.routes.close()
		s.sys.ipsec.close()
		s.sys.tables.close()
		err = errors.Join(err, s.sys.ports.close(), s.sys.rx.close(), s.sys.ns.close())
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
