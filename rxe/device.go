package rxe

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/memlock"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Config configures a [Device]. The zero value is a good default.
type Config struct {
	// Name appears in traces and logs. The default is "rxe0".
	Name string
	// GUID identifies the device to connection managers. The default is made from
	// the interface's MAC address, and so is the same after a restart.
	GUID uint64
	// Link configures the link that [Open] makes.
	Link link.Config
	// LowestQPN hands out the lowest free QP number from 17 on, as many adapters do,
	// so packets for a destroyed QP or an earlier device can reach a new QP. The
	// default counts upwards from a random number. On a [link.Network] that start is
	// the same in every run: 17 for a host's first device, and another after a restart.
	LowestQPN bool
	// NoProbes leaves the recovery of a lost last packet to the ACK timeout. By
	// default it is sent again after a few round trips.
	NoProbes bool
	// Quirks turns kernel bugs on.
	Quirks Quirks
	// Strict makes the device as unforgiving as an adapter may be. It reads a send's buffer
	// only after a pause, frees the slots of unsignalled sends only with a later completion,
	// and counts registered slices against RLIMIT_MEMLOCK. It traces the mistakes that this
	// shows. A device from [Attach] is also strict if the daemon's is.
	Strict bool
	// Tracer receives the device's events. By default it gets one of its own.
	Tracer *trace.Tracer
	// Logger receives what an operator should know. The default is silent.
	Logger *slog.Logger
}

// Device is an RDMA device with one port. [Attach], [Open] and [New] make one. It is safe for
// concurrent use.
//
//	dev, err := rxe.New(wire, rxe.Config{Name: "rxe0"})
//	...
//	defer dev.Close()
type Device struct {
	deviceMethods
	cfg     Config
	link    link.Link
	runs    link.RunCarrier // link, for packets
	spinner link.Spinner    // nil where waiting is better than asking again
	// nicSegments is what the [link.Offloader] said at first.
	nicSegments bool
	pacer       link.Pacer    // nil if the link holds nothing back
	member      attach.Member // nil unless the interface is shared through a daemon
	memoryLink  *link.Memory  // nil unless the link is in memory, and so needs no ICRCs
	gids        *gidtable.Table
	epoch       time.Time

	ctx     context.Context // ends with the device
	cancel  context.CancelFunc
	workers sync.WaitGroup
	closing sync.Once

	// rx is held while packets, timers and waiting QPs are handled.
	rx      sync.Mutex
	handoff pollHandoff
	parsed  roce.Packet // the one being received
	// changes is held while interface events are applied.
	changes sync.Mutex
	wasUp   bool

	mu       sync.RWMutex
	closed   bool
	objects  map[trace.Kind]map[*object]struct{}
	qps      map[uint32]*QP
	lastQPN  uint32
	regions  map[uint32]*region // by the index part of their keys
	peers    map[peerKey]*peer
	groups   map[netip.Addr][]*QP // each slice is replaced, never changed
	watchers map[*EventQueue]struct{}

	hops      nextHops
	ingress   transport.Ingress
	reorder   transport.ReorderBudget
	schedule  schedule
	counters  counters
	lingering lingering
	refusals  diagnose.Source            // nil if the link only counts the frames that it refuses
	fixed     atomic.Pointer[[]*fixedQP] // changed under mu; each slice is replaced, never changed

	// For Config.Strict.
	stores     *storeLog
	pinned     memlock.Ledger[*Device]
	pinRefused sync.Once
}

// Open makes a device on the named interface. It needs Linux, and without CAP_NET_RAW
// takes a link of [link.KindUDP].
func Open(iface string, cfg Config) (*Device, error) {
	cfg.Link.Logger = cmp.Or(cfg.Link.Logger, cfg.Logger)
	l, err := link.Open(iface, cfg.Link)
	if err != nil {
		return nil, err
	}
	return New(l, cfg)
}

// New makes a device on a link, which it owns from then on, even if it fails.
func New(l link.Link, cfg Config) (*Device, error) {
	if l == nil {
		return nil, invalid(errors.New("a device needs a link"))
	}
	follower, follows := link.Find[attach.Follower](l)
	if follows {
		id := follower.Identity()
		cfg.Name, cfg.GUID, cfg.Quirks = cmp.Or(cfg.Name, id.Name), id.GUID, cfg.Quirks|Quirks(id.Quirks)
		cfg.Strict = cfg.Strict || id.Strict
	}
	cfg.Name = cmp.Or(cfg.Name, "rxe0")
	cfg.Tracer = cmp.Or(cfg.Tracer, new(trace.Tracer))
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)).With("device", cfg.Name)
	d := &Device{
		cfg: cfg, link: l, runs: link.Runs(l), gids: gidtable.New(), epoch: time.Now(),
		objects:  map[trace.Kind]map[*object]struct{}{},
		qps:      map[uint32]*QP{},
		regions:  map[uint32]*region{},
		peers:    map[peerKey]*peer{},
		groups:   map[netip.Addr][]*QP{},
		watchers: map[*EventQueue]struct{}{},
	}
	private.Set(d, (*privateDevice)(d))
	if cfg.Strict {
		d.stores = new(storeLog)
	}
	if d.member, _ = link.Find[attach.Member](l); follows {
		private.Of(d.gids).Follow(follower.GIDIndex)
	}
	if o, ok := link.Find[link.Offloader](l); ok {
		d.nicSegments = o.NICSegments()
	} else if follows {
		d.nicSegments = follower.Identity().NICSegments
	}
	if d.lastQPN = startingQPN(l) - 1; cfg.LowestQPN {
		d.lastQPN = 0
	}
	d.memoryLink, _ = link.Find[*link.Memory](l)
	d.pacer, _ = link.Find[link.Pacer](l)
	d.spinner, _ = link.Find[link.Spinner](l)
	d.schedule.wake, d.schedule.alarm.Ring, d.handoff.handBack = l.Wake, d.schedule.fire, newSignal()
	d.applyChanges()
	iface := d.Port().Interface
	if iface.Index == 0 {
		return nil, errors.Join(fmt.Errorf("the link describes no interface: %w", link.ErrRemoved), l.Close())
	}
	if cfg.GUID == 0 {
		gid := gidtable.DefaultGID(iface.MAC).As16()
		d.cfg.GUID = binary.BigEndian.Uint64(gid[8:])
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.hops.init(d)
	d.watchRefusals()
	d.reportToDaemon()
	d.workers.Go(d.run)
	return d, nil
}

// Name returns the device's name.
func (d *Device) Name() string { return d.cfg.Name }

// GUID returns the device's node and port GUID.
func (d *Device) GUID() uint64 { return d.cfg.GUID }

// Quirks returns the kernel bugs that are turned on.
func (d *Device) Quirks() Quirks { return d.cfg.Quirks }

// Tracer returns the tracer that receives the device's events.
func (d *Device) Tracer() *trace.Tracer { return d.cfg.Tracer }

// Close closes every object of the device, and then its link. Requests that
// are still queued are discarded without completions.
// First it lets the closed streams of package rsocket finish sending.
func (d *Device) Close() (err error) {
	private.Of(d).AwaitLingering()
	d.closing.Do(func() {
		d.mu.Lock()
		d.closed = true
		d.mu.Unlock()
		d.closeObjects()
		d.hops.close()
		d.cancel()
		err = d.link.Close()
		d.rx.Lock() // whoever takes it from now on sees that the context has ended
		d.schedule.stop()
		d.rx.Unlock()
		d.workers.Wait()
		d.closeEventQueues()
	})
	return err
}

var errDeviceClosed = closedError("the device")

// linkError returns err from a call of the link, unless Close has cut that call short.
func (d *Device) linkError(err error) error {
	if err != nil && d.ctx.Err() != nil {
		return errDeviceClosed
	}
	return err
}

func (d *Device) now() transport.Time { return time.Since(d.epoch) }

func (d *Device) tracing() bool { return d.cfg.Tracer.On() }

func (d *Device) trace(e trace.Event) {
	e.Device = d.cfg.Name
	d.cfg.Tracer.Emit(e)
}
