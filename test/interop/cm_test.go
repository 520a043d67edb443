//go:build interop && linux

package interop

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// What udaddy and mckey are told to send, and udaddy's port.
const (
	datagrams    = 5
	datagramSize = 101
	udaddyPort   = 7174
)

// managedEnd is gorxe with a connection manager.
type managedEnd struct {
	*gorxeEnd
	ctx   context.Context
	mgr   *cm.Manager
	queue *cm.Queue
}

func newManagedEnd(t *testing.T, r *rig.Rig, adjust ...func(*rxe.Config)) *managedEnd {
	g := newGorxeEnd(t, r, adjust...)
	mgr, err := cm.New(cm.Config{}, g.dev)
	orFatal(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	t.Cleanup(func() {
		cancel()
		orFatal(t, mgr.Close())
	})
	return &managedEnd{g, ctx, mgr, mgr.NewQueue()}
}

func (m *managedEnd) event(want cm.EventType) cm.Event {
	m.t.Helper()
	e, err := m.queue.Get(m.ctx)
	if err != nil || e.Type != want {
		m.t.Fatalf("got %v, %v, want %v", e, err, want)
	}
	return e
}

func (m *managedEnd) datagramID() *cm.ID {
	id, err := m.mgr.NewIDIn(m.queue, mad.PortSpaceUDP, rxe.UD)
	orFatal(m.t, err)
	return id
}

// datagramQP gives an ID a QP with its receives posted.
func (m *managedEnd) datagramQP(id *cm.ID) *rxe.QP {
	qp, err := id.CreateQP(m.pd, rxe.QPConfig{SendCQ: m.cq, RecvCQ: m.cq})
	orFatal(m.t, err)
	for range datagrams {
		orFatal(m.t, qp.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{m.mr.SGE(0, roce.GRHLen+datagramSize)}}))
	}
	return qp
}

// sendDatagrams sends the QP's number as immediate data, as both programs do.
func (m *managedEnd) sendDatagrams(qp *rxe.QP, to cm.Destination) {
	ah, err := m.pd.CreateAH(m.ctx, to.AH)
	orFatal(m.t, err)
	for range datagrams {
		orFatal(m.t, qp.PostSend(rxe.SendWR{
			Op: rxe.OpSendImm, Flags: rxe.SendUnsignaled, Inline: make([]byte, datagramSize),
			Imm: qp.Num(), AH: ah, DestQP: to.QPN, QKey: to.QKey,
		}))
	}
}

func (m *managedEnd) receiveDatagrams(n int) (srcQP uint32) {
	m.t.Helper()
	for range n {
		c := m.poll()
		if c.status != rxe.StatusSuccess || c.length != roce.GRHLen+datagramSize || c.imm != c.srcQP {
			m.t.Fatalf("got %+v", c)
		}
		srcQP = c.srcQP
	}
	return srcQP
}

func (m *managedEnd) askFor(port uint16) *rxe.QP {
	id := m.datagramID()
	orFatal(m.t, id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(rig.GuestIPv4, port), rig.Patience))
	m.event(cm.EventAddrResolved)
	orFatal(m.t, id.ResolveRoute())
	m.event(cm.EventRouteResolved)
	qp := m.datagramQP(id)
	orFatal(m.t, id.Connect(nil))
	return qp
}

func TestSIDR(t *testing.T) {
	r := rig.Shared(t)
	udaddy := fmt.Sprintf("udaddy -C %d -S %d", datagrams, datagramSize)
	t.Run("client", func(t *testing.T) {
		m := newManagedEnd(t, r)
		m.askFor(9)
		if e := m.event(cm.EventUnreachable); e.Status != int(mad.SIDRUnsupported) {
			t.Errorf("with no listener: %v", e)
		}

		server := r.Guest.Start(t, "%s -b %v", udaddy, rig.GuestIPv4)
		r.WaitListening(t, udaddyPort)
		qp := m.askFor(udaddyPort)
		to := m.event(cm.EventEstablished).UD
		m.sendDatagrams(qp, to)
		if from := m.receiveDatagrams(datagrams); from != to.QPN {
			t.Errorf("QP %d answered, and SIDR named %d", from, to.QPN)
		}
		server.Succeed(t)
	})
	t.Run("server", func(t *testing.T) {
		m := newManagedEnd(t, r)
		listener := m.datagramID()
		orFatal(t, errors.Join(listener.Bind(netip.AddrPortFrom(rig.HostIPv4, udaddyPort)), listener.Listen(1)))
		client := r.Guest.Start(t, "%s -s %v", udaddy, rig.HostIPv4)
		id := m.event(cm.EventConnectRequest).ID
		qp := m.datagramQP(id)
		orFatal(t, id.Accept(nil))
		from := m.receiveDatagrams(datagrams)
		back, err := m.dev.Resolve(m.ctx, rig.HostIPv4, rig.GuestIPv4)
		orFatal(t, err)
		m.sendDatagrams(qp, cm.Destination{AH: back, QPN: from, QKey: 1 << 31})
		client.Succeed(t)
	})
}

func TestMulticastJoin(t *testing.T) {
	r := rig.Shared(t)
	group := netip.MustParseAddr("239.4.5.6")
	mckey := fmt.Sprintf("stdbuf -oL mckey -m %v -b %v -C %d -S %d", group, rig.GuestIPv4, datagrams, datagramSize)
	join := func(t *testing.T, mode cm.JoinMode) (*managedEnd, *rxe.QP, cm.Destination) {
		m := newManagedEnd(t, r)
		id := m.datagramID()
		orFatal(t, id.Bind(netip.AddrPortFrom(rig.HostIPv4, 0)))
		qp := m.datagramQP(id)
		orFatal(t, id.JoinMulticast(group, mode))
		return m, qp, m.event(cm.EventMulticastJoin).UD
	}
	t.Run("sender", func(t *testing.T) {
		m, qp, to := join(t, cm.JoinSendOnly)
		receiver := r.Guest.Start(t, "%s", mckey)
		receiver.WaitFor(t, "joined dgid")
		rig.Eventually(t, "mckey has its datagrams", func() bool { // a slow guest loses the first
			m.sendDatagrams(qp, to)
			time.Sleep(100 * time.Millisecond)
			return !receiver.Running()
		})
		receiver.Succeed(t)
	})
	t.Run("receiver", func(t *testing.T) {
		m, _, _ := join(t, cm.JoinFull)
		// mckey destroys its QP without waiting, so only some of its datagrams leave.
		rig.Eventually(t, "a datagram has arrived", func() bool {
			r.Guest.Run(t, "%s -s", mckey)
			return m.dev.Counters().PacketsReceived > 0
		})
		m.receiveDatagrams(1)
	})
}

// The connection manager outlives an interface that is set down, which the
// kernel's does not.
func TestConnectAfterLinkDown(t *testing.T) {
	r := rig.Shared(t)
	m := newManagedEnd(t, r)
	// rping's server waits for a message from each client, and so stays connected.
	dial := func(port int) *cm.Conn {
		r.Guest.Start(t, "rping -s -a %v -p %d", rig.GuestIPv4, port)
		r.WaitListening(t, port)
		conn, err := m.mgr.Dial(m.ctx, fmt.Sprintf("%v:%d", rig.GuestIPv4, port), cm.ConnConfig{PD: m.pd, QP: rxe.QPConfig{SendCQ: m.cq, RecvCQ: m.cq}})
		orFatal(t, err)
		return conn
	}
	write := func(conn *cm.Conn) completion {
		orFatal(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		return m.poll()
	}
	old := dial(7001)
	t.Cleanup(func() { orFatal(t, r.Net.Restore()) })
	orFatal(t, errors.Join(r.Net.SetUp(rig.Interface, false), m.dev.Sync(m.ctx)))
	if c := write(old); c.status == rxe.StatusSuccess {
		t.Errorf("a WRITE on a link that is down: %+v", c)
	}
	if err := old.Disconnect(m.ctx); err == nil || m.ctx.Err() != nil {
		t.Errorf("disconnecting on a link that is down: %v", err)
	}
	orFatal(t, old.Close())

	orFatal(t, errors.Join(r.Net.Restore(), r.Net.WaitRunning(rig.Interface), m.dev.Sync(m.ctx)))
	conn := dial(7002)
	if c := write(conn); c.status != rxe.StatusSuccess {
		t.Errorf("a WRITE on a new connection: %+v", c)
	}
	orFatal(t, errors.Join(conn.Disconnect(m.ctx), conn.Close()))
}
