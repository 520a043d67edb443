package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/backlog"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// callTimeout is how long a call waits for the daemon, which may itself wait 3 s for
	// a neighbour. What only tidies up waits for shortTimeout.
	callTimeout  = 5 * time.Second
	shortTimeout = time.Second

	maxDaemonMessage = 16 << 20
	receiveBatch     = 128
	receiveBytes     = 128 << 10
)

// Port is a link through the daemon that owns an interface. If the daemon goes away,
// the link reports that its interface was removed.
type Port struct {
	Numbers
	WordLocks
	reporter
	portMethods

	channel  *Channel
	bell     *Bell
	identity Identity
	tag      uint16
	running  sync.WaitGroup
	ended    chan struct{} // closed once the loss of the daemon has been reported
	closed   atomic.Bool
	lost     atomic.Pointer[error]

	sending  sync.Mutex
	out      *Ring
	backlog  backlog.Limit
	sendFull atomic.Uint64

	in   *Ring
	read atomic.Uint32 // in's position, for Wait
	// What ReceiveRuns and Receive last returned.
	batch, single []link.Packet

	interfaces atomic.Pointer[[]gidtable.Interface] // the device's own first
	onRoute    atomic.Pointer[func(link.RouteChange)]
	hasEvents  atomic.Bool

	mu      sync.Mutex
	model   gidtable.Model
	pending Changes // of which Events has yet to tell
	gids    []GID
}

// portMethods tells a [link.Capture] how many packets Send would take.
type portMethods = private.Methods[func([]link.Packet) int]

var (
	_ Follower          = (*Port)(nil)
	_ link.Multicaster  = (*Port)(nil)
	_ link.RunCarrier   = (*Port)(nil)
	_ link.Spinner      = (*Port)(nil)
	_ link.Pacer        = (*Port)(nil)
	_ link.RouteWatcher = (*Port)(nil)
	_ link.Excluder     = (*Port)(nil)
	_ link.DropCounter  = (*Port)(nil)
)

// Open returns a port on a connection that the daemon has handed to its switch. It owns conn.
func Open(ctx context.Context, conn *net.UnixConn) (*Port, error) {
	p := &Port{channel: NewChannel(conn), ended: make(chan struct{})}
	private.Set(p, func(packets []link.Packet) int {
		count, _, _ := p.admit(packets)
		return count
	})
	_ = conn.SetReadDeadline(time.Now().Add(callTimeout)) // a closed connection fails the read
	stop := context.AfterFunc(ctx, p.channel.Close)
	defer stop()
	mem, bell, locks, err := receiveFiles(conn)
	if err != nil {
		p.channel.Close()
		return nil, fmt.Errorf("attaching to the daemon: %w", err)
	}
	runtime.AddCleanup(p, unmap, mem) // the last batch stays readable after Close
	p.out, p.in = Rings(mem)
	p.bell, p.file = bell, locks
	p.backlog.Queued = func() int64 { return int64(p.out.Queued()) }
	p.Lease, p.Release, p.to = p.lease, p.release, p.channel

	greeted := make(chan struct{})
	p.running.Go(func() {
		p.lose(p.channel.Run(maxDaemonMessage, func(m *Message) error {
			if m.Op == OpHello && m.Identity != nil && p.identity.Name == "" {
				p.identity, p.tag = *m.Identity, uint16(m.Number)
				_ = conn.SetReadDeadline(time.Time{})
				defer close(greeted)
			}
			p.handle(m)
			return nil
		}))
	})
	select {
	case <-greeted:
		return p, nil
	case <-p.channel.Done():
		return nil, errors.Join(errors.New("the daemon hung up before it had described its device; see its log"), p.Close())
	}
}

func (p *Port) handle(m *Message) {
	switch {
	case m.Changes != nil:
		p.apply(m.Changes)
	case m.RouteChange != nil:
		if notify := p.onRoute.Load(); notify != nil && *notify != nil {
			(*notify)(*m.RouteChange)
		}
	default:
		p.answer(m, &p.running)
	}
}

func (p *Port) apply(c *Changes) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range c.Events {
		p.model.Apply(e)
	}
	interfaces := p.model.Interfaces()
	p.interfaces.Store(&interfaces)
	p.pending = Changes{append(p.pending.Events, c.Events...), c.GIDs, c.Excluded}
	p.hasEvents.Store(true)
	p.Wake()
}

// lose follows the end of the control connection.
func (p *Port) lose(err error) {
	defer close(p.ended)
	p.trace(false)
	p.mu.Lock()
	base, ok := p.model.Base()
	events := p.model.Clone().Remove(base.Index)
	p.mu.Unlock()
	if !ok || p.closed.Load() {
		return
	}
	err = cmp.Or(err, errors.New("the daemon has gone away"))
	err = fmt.Errorf("%s: %w for this program: %w", base.Name, link.ErrRemoved, err)
	p.lost.Store(&err)
	p.apply(&Changes{Events: events})
}

// Lost implements [Follower].
func (p *Port) Lost() error {
	if err := p.lost.Load(); err != nil {
		return *err
	}
	return nil
}

// Identity implements [Follower].
func (p *Port) Identity() Identity { return p.identity }

// Events implements [link.Link].
func (p *Port) Events() []gidtable.Event {
	if !p.hasEvents.Load() {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	events := p.pending.Events
	p.pending.Events, p.gids = nil, p.pending.GIDs
	p.hasEvents.Store(false)
	return events
}

// GIDIndex implements [Follower].
func (p *Port) GIDIndex(gid netip.Addr, iface int) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.gids {
		if e.Addr == gid && e.Interface == iface {
			return e.Index, true
		}
	}
	return 0, false
}

// Excluded implements [link.Excluder].
func (p *Port) Excluded() []gidtable.Exclusion {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.pending.Excluded)
}

// Send implements [link.Link].
func (p *Port) Send(packets []link.Packet) (int, error) {
	if p.closed.Load() {
		return 0, net.ErrClosed
	}
	count, bytes, err := p.admit(packets)
	packets = packets[:count]
	for i := range packets { // here, so that the daemon has less to do for each program
		if h := &packets[i].Header; h.DstMAC != h.SrcMAC {
			packets[i].Seal()
		}
	}
	p.sending.Lock()
	n, wake := p.out.Write(packets)
	p.sending.Unlock()
	if p.backlog.Add(bytes); wake {
		p.bell.Ring()
	}
	if n < count {
		p.sendFull.Add(uint64(link.Count(packets[n:])))
	}
	return link.Count(packets), err
}

// admit returns how many packets or runs the daemon's link would take, since its refusal would
// come too late for their requests.
func (p *Port) admit(packets []link.Packet) (count, bytes int, err error) {
	interfaces := *p.interfaces.Load()
	var via *gidtable.Interface
	for ; count < len(packets); count++ {
		packet := &packets[count]
		if count == 0 || packet.Interface != via.Index {
			i := slices.IndexFunc(interfaces, func(n gidtable.Interface) bool { return n.Index == packet.Interface })
			if i < 0 {
				return count, bytes, p.removed(packet.Interface)
			}
			via = &interfaces[i]
		}
		if err := ifstate.Check(&interfaces[0], via, packet.Header.IPLen()+len(packet.Run().First()), false); err != nil {
			return count, bytes, err
		}
		bytes += len(packet.Data) + entryLen
	}
	return count, bytes + runHeaderLen, nil
}

func (p *Port) removed(index int) error {
	if err := p.Lost(); err != nil {
		return err
	}
	return fmt.Errorf("index %d: %w", index, link.ErrRemoved)
}

// Room implements [link.Pacer].
func (p *Port) Room(roce.Header) (int, time.Duration) {
	if p.lost.Load() != nil {
		return MaxRecord, 0
	}
	return p.backlog.Room(), p.backlog.RetryAfter()
}

// Receive implements [link.Link].
func (p *Port) Receive() []link.Packet {
	p.single = link.Split(p.single[:0], p.ReceiveRuns())
	return p.single
}

// Self implements [link.RunCarrier].
func (p *Port) Self() link.Link { return p }

// ReceiveRuns implements [link.RunCarrier].
func (p *Port) ReceiveRuns() []link.Packet {
	if p.closed.Load() {
		return nil
	}
	p.in.Release()
	p.batch = p.batch[:0]
	for bytes := 0; len(p.batch) < receiveBatch && bytes < receiveBytes; {
		record, err := p.in.Next()
		if record != nil {
			p.batch, err = Decode(p.batch, record)
			bytes += len(record)
		}
		if err != nil {
			p.channel.Close()
		}
		if record == nil || err != nil {
			break
		}
	}
	for i := range p.batch { // the other engines on the host are peers like any
		p.batch[i].Looped = p.batch[i].Looped && private.Of(&p.batch[i]) == p.tag
	}
	p.read.Store(p.in.Position())
	return p.batch
}

// Wait implements [link.Link].
func (p *Port) Wait() error {
	select {
	case <-p.channel.Done(): // nothing more will come, whatever the ring says
		p.bell.AwaitWake()
	default:
		if p.in.Sleep(p.read.Load()) && !p.bell.Await() {
			p.channel.Close()
			<-p.channel.Done()
		}
	}
	if p.closed.Load() {
		return net.ErrClosed
	}
	return nil
}

// Wake implements [link.Link].
func (p *Port) Wake() { p.bell.Wake() }

// Spin implements [link.Spinner].
func (p *Port) Spin(try int) bool { return !p.closed.Load() && p.bell.Spin(try) }

// Drops implements [link.DropCounter]. The daemon counts what it loses on the way here.
func (p *Port) Drops() link.Drops { return link.Drops{SendFull: p.sendFull.Load()} }

// Close implements [link.Link]. It waits a moment for the daemon to send what is in the
// ring and to free the port's names.
func (p *Port) Close() error {
	if p.closed.Swap(true) {
		return nil
	}
	_, _ = p.channel.Call(context.Background(), shortTimeout, p.counters(Message{Op: OpGoodbye}), nil)
	p.channel.Close()
	p.running.Wait()
	return errors.Join(p.bell.Close(), p.WordLocks.Close())
}

// call asks the daemon, and explains if that does not answer.
func (p *Port) call(ctx context.Context, timeout time.Duration, m Message) (*Message, error) {
	reply, err := p.channel.Call(ctx, timeout, m, nil)
	switch {
	case p.closed.Load():
		err = net.ErrClosed
	case errors.Is(err, ErrSilent):
		err = fmt.Errorf("the daemon does not answer; check that it is not stopped: %w", os.ErrDeadlineExceeded)
	case errors.Is(err, io.EOF):
		err = fmt.Errorf("%w for this program: the daemon has gone away", link.ErrRemoved)
	}
	return reply, err
}
