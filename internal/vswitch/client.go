package vswitch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// Memory is the most that one client's rings and tables take of the daemon.
	Memory = attach.FileLen + 4<<20

	// A client with maxUnread messages waiting for it is cut off. From maxUnreadRoutes on,
	// it is told once that any route may have changed.
	maxUnread       = 1 << 14
	maxUnreadRoutes = 256
	// maxSlowCalls bounds a client's calls that wait for the network.
	maxSlowCalls = 1024
)

// Client describes a process that wants to attach.
type Client struct {
	attach.Owner
	UID int
	// Events gets the engine's trace events while [Switch.Trace] is on, after the number that were lost.
	Events func(e trace.Event, lost uint64)
	// Traced has it send them all the time, and wait for Events if that is slower.
	Traced bool
}

// client is a member in another process.
type client struct {
	Client
	channel *attach.Channel
	files   *attach.Files
	ending  atomic.Bool   // the control connection has ended
	gone    chan struct{} // closed once the client is off the switch

	sentBehind atomic.Uint64 // bytes since a sender last waited for it

	slow          sync.WaitGroup
	slowCalls     atomic.Int32
	routesUnheard atomic.Bool

	countersMu sync.Mutex
	counters   Counters
}

var errGoodbye = errors.New("goodbye")

// Serve runs a client until it leaves, ctx ends or the switch is closed. It then sends what
// the client left in its ring, disconnects its peers and frees its names.
func (s *Switch) Serve(ctx context.Context, conn *net.UnixConn, who Client) error {
	u, err := s.users.get(who.UID)
	if err != nil {
		return err
	}
	// The client learns that its names are free when this copy of the connection is closed too.
	held, err := conn.File()
	if err != nil {
		return err
	}
	defer held.Close()
	c := &client{Client: who, channel: attach.NewChannel(conn), gone: make(chan struct{}), counters: noCounts(s.device.Load())}
	if c.files, err = attach.Offer(conn, u.locks); err != nil {
		return err
	}
	defer c.files.Close()
	m, err := s.addClient(c, u)
	if err != nil {
		return err
	}
	defer close(c.gone)
	ctx, cancel := context.WithCancel(ctx)
	defer context.AfterFunc(ctx, c.channel.Close)()

	pumped := make(chan error, 1)
	go func() {
		pumped <- s.pump(m)
		c.channel.Close()
	}()
	err = c.channel.Run(attach.MaxClientMessage, func(request *attach.Message) error { return s.handle(ctx, m, request) })
	if errors.Is(err, errGoodbye) {
		err = nil
	}
	cancel()
	c.ending.Store(true)
	c.files.Bell.Wake()
	err = errors.Join(err, <-pumped)
	c.slow.Wait()
	s.sendTeardowns(s.freeNames(m))
	return err
}

func (s *Switch) addClient(c *client, u *user) (*member, error) {
	excluded := s.excluded()
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, there := s.model.Base(); s.closed || !there {
		return nil, fmt.Errorf("the daemon's %w", link.ErrRemoved)
	}
	m, err := s.newMemberLocked(c, u)
	if err != nil {
		return nil, err
	}
	s.clients[m] = struct{}{}
	s.attached.Add(1)
	// The greeting comes last, as the client may then make calls and objects.
	if m.Traced {
		m.tell(attach.Message{Op: attach.OpKeepEvents})
	}
	if s.tracing > 0 || m.Traced {
		m.tell(attach.Message{Op: attach.OpTrace, Flag: true})
	}
	if s.watchedCalls != nil {
		m.tell(attach.Message{Op: attach.OpWatch, Calls: s.watchedCalls})
	}
	m.tell(attach.Message{
		Op: attach.OpHello, Identity: &s.device.Load().Identity, Number: uint32(m.tag),
		Changes: &attach.Changes{Events: s.model.Events(), GIDs: s.gids, Excluded: excluded},
	})
	return m, nil
}

// tell queues a message for the client.
func (c *client) tell(m attach.Message) {
	if c.channel.Send(m) > maxUnread {
		c.channel.Close()
	}
}

func (c *client) tellRoute(change link.RouteChange) {
	if c.channel.Waiting() < maxUnreadRoutes {
		c.routesUnheard.Store(false)
	} else if change = (link.RouteChange{}); c.routesUnheard.Swap(true) {
		return // the client has yet to read the last one
	}
	c.tell(attach.Message{Op: attach.OpRoute, RouteChange: &change})
}

func (c *client) reply(request *attach.Message, reply attach.Message, err error) {
	if request.Seq != 0 {
		reply.Seq, reply.Error = request.Seq, attach.Fail(err)
		c.tell(reply)
	}
}

// handle carries out a client's request. An error ends the client.
func (s *Switch) handle(ctx context.Context, m *member, r *attach.Message) (err error) {
	if !fitZones(r.Src, r.Dst) { // errors and tables would keep them
		m.reply(r, attach.Message{}, fmt.Errorf("%w: no interface has a name as long as the address's zone", link.ErrNoRoute))
		return nil
	}
	var reply attach.Message
	switch r.Op {
	case attach.OpLease:
		var block uint16
		block, err = s.lease(m)
		reply.Number = uint32(block)
	case attach.OpRelease:
		s.release(m, uint16(r.Number))
	case attach.OpBind:
		if r.Binding == nil {
			return errors.New("a bind without a binding")
		}
		err = s.bind(m, r.Key, *r.Binding)
	case attach.OpUnbind:
		s.unbind(m, r.Key)
	case attach.OpEnded:
		s.end(m, rowKey{r.Dst, r.Number})
	case attach.OpJoin:
		err = s.join(m, membership{r.Dst, r.Interface})
	case attach.OpLeave:
		s.leave(m, membership{r.Dst, r.Interface})
	case attach.OpResolve, attach.OpLookUp, attach.OpSync:
		s.startSlow(ctx, m, r)
		return nil
	case attach.OpEvent:
		if r.Event != nil && m.Events != nil {
			m.Events(attach.Shorten(*r.Event), uint64(r.Number))
		}
	case attach.OpJudge:
		reply.Failure = s.judge(r.Call)
	case attach.OpGoodbye:
		m.record(r)
		return errGoodbye
	default:
		return fmt.Errorf("an unknown request, %.32q", r.Op)
	}
	m.reply(r, reply, err)
	return nil
}

func fitZones(addrs ...netip.Addr) bool {
	const maxZone = 16
	return !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return len(a.Zone()) > maxZone })
}

// startSlow answers, on a goroutine of its own, a request that may wait for the kernel or the network.
func (s *Switch) startSlow(ctx context.Context, m *member, r *attach.Message) {
	if m.slowCalls.Add(1) > maxSlowCalls {
		m.slowCalls.Add(-1)
		m.reply(r, attach.Message{}, fmt.Errorf("%w: the program is resolving %d addresses at once", attach.ErrLimit, maxSlowCalls))
		return
	}
	m.slow.Go(func() {
		defer m.slowCalls.Add(-1)
		var route link.Route
		var err error
		switch {
		case r.Op == attach.OpSync:
			err = s.device.Load().Sync(ctx)
		case !r.Dst.IsValid():
			err = errors.New("a route needs a destination")
		case r.Op == attach.OpResolve:
			route, err = s.Resolve(ctx, r.Src, r.Dst)
		default:
			route, err = s.LookupRoute(r.Src, r.Dst, r.Interface, r.Flag)
		}
		m.reply(r, attach.Message{Route: &route}, err)
	})
}
