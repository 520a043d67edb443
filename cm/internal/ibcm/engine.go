// Package ibcm is the InfiniBand connection manager of one port, as a state
// machine with the timers and the oddities of Linux 6.12.
//
// It does no I/O and takes no lock: messages come in through [Engine.Receive]
// and leave through a [Wire], deadlines go into a [timer.Set], and the caller
// serialises everything. The steps of a connection are in active.go and
// passive.go, its end in teardown.go, and datagram services in sidr.go.
package ibcm

import (
	"container/list"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// ErrState means that a call does not fit the connection's state.
var ErrState = errors.New("wrong state")

// Wire is the MAD layer; see [gsi.Agent] for the contracts.
type Wire interface {
	Prepare(path gsi.Path, m mad.MAD) (*gsi.Send, error)
	Post(*gsi.Send) error
	Cancel(*gsi.Send)
	Extend(*gsi.Send, time.Duration)
}

// Config is what an [Engine] runs on.
type Config struct {
	GUID   uint64
	Device string // for the trace
	Tracer *trace.Tracer
	Wire   Wire
	Timers *timer.Set
	// Request is called for each new REQ or SIDR_REQ. It gives the connection an
	// owner, or calls [Conn.Refuse] or [Conn.Forget].
	Request func(c *Conn, from gsi.Origin, m mad.Message)

	// Where engines share a port, TagID makes a communication ID this one's own, and Ended
	// is told when a connection leaves the tables. Both may be nil.
	TagID func(random uint32) uint32
	Ended func(peer netip.Addr, remoteID uint32)
}

// remote is a communication ID or a QPN of the peer with that GUID.
type remote struct {
	guid   uint64
	number uint32
}

// query identifies a SIDR_REQ, which carries no GUID.
type query struct {
	addr netip.Addr
	id   uint32
}

// Engine is the connection manager of one port.
type Engine struct {
	// Duplicates counts the messages that came again, or after their connection had gone.
	Duplicates gsi.PerType

	cfg   Config
	conns map[uint32]*Conn
	// byID finds repeated messages, and byQPN stale connections. A connection is
	// in both from the peer's REQ or REP until it enters timewait or idles.
	byID, byQPN map[remote]*Conn
	queries     map[query]*Conn
	lingering   list.List // of *Conn, oldest first
}

// New returns an engine without connections.
func New(cfg Config) *Engine {
	return &Engine{
		cfg:     cfg,
		conns:   map[uint32]*Conn{},
		byID:    map[remote]*Conn{},
		byQPN:   map[remote]*Conn{},
		queries: map[query]*Conn{},
	}
}

// Len returns the number of entries in the engine's tables.
func (e *Engine) Len() int {
	return len(e.conns) + len(e.byID) + len(e.byQPN) + len(e.queries) + e.lingering.Len()
}

// Random returns 32 unpredictable bits.
func Random() uint32 {
	var b [4]byte
	_, _ = rand.Read(b[:]) // it never fails
	return binary.BigEndian.Uint32(b[:])
}

// NewConn returns an idle connection to the far end of path.
func (e *Engine) NewConn(path gsi.Path) *Conn {
	c := &Conn{engine: e, Path: path}
	for c.localID == 0 || e.conns[c.localID] != nil {
		if c.localID = Random(); e.cfg.TagID != nil {
			c.localID = e.cfg.TagID(c.localID)
		}
	}
	e.conns[c.localID] = c
	return c
}

// EndStale disconnects a connection whose peer has since offered its QP to another engine.
func (e *Engine) EndStale(localID uint32) {
	if c := e.conns[localID]; c != nil {
		_ = c.SendDREQ() // it has an owner, who ends it if this cannot
	}
}

// Receive handles a message. One that fits no connection is dropped, except
// where the protocol has an answer for it.
func (e *Engine) Receive(from gsi.Origin, m mad.MAD) {
	switch msg := m.Message.(type) {
	case *mad.REQ:
		e.receiveREQ(from, m.TID, m.ECE(), msg)
	case *mad.REP:
		e.receiveREP(from, m.TID, m.ECE(), msg)
	case *mad.RTU:
		e.receiveRTU(msg)
	case *mad.MRA:
		e.receiveMRA(msg)
	case *mad.REJ:
		e.receiveREJ(msg)
	case *mad.DREQ:
		e.receiveDREQ(from, m.TID, msg)
	case *mad.DREP:
		e.receiveDREP(msg)
	case *mad.SIDRREQ:
		e.receiveSIDRREQ(from, m.TID, msg)
	case *mad.SIDRREP:
		e.receiveSIDRREP(m.ECE(), msg)
	}
}

// find returns the connection with both IDs, where remoteID is 0 until the
// peer's is known.
func (e *Engine) find(localID, remoteID uint32) *Conn {
	if c := e.conns[localID]; c != nil && c.remoteID == remoteID {
		return c
	}
	return nil
}

// answer sends a reply that no connection waits for. If it cannot leave, the
// peer asks again.
func (e *Engine) answer(to gsi.Origin, tid uint64, m mad.Message) {
	if s, err := e.cfg.Wire.Prepare(to.Reply, mad.MAD{TID: tid, Message: m}); err == nil {
		_ = e.cfg.Wire.Post(s)
	}
}

func (e *Engine) issueREJ(to gsi.Origin, tid uint64, m *mad.REJ) {
	e.trace(trace.ICMIssueREJ, m.LocalID, m.RemoteID)
	e.answer(to, tid, m)
}

func (e *Engine) trace(name trace.Name, localID, remoteID uint32) {
	if e.cfg.Tracer.On() {
		e.cfg.Tracer.Emit(trace.Event{Name: name, Device: e.cfg.Device, LocalID: localID, RemoteID: remoteID})
	}
}
