package cm_test

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/link"
)

// What the scripted peer calls itself.
const (
	peerGUID = 0x0002c90300a1b2c3
	peerID   = 0x11111111
	peerQPN  = 0x222
	peerPSN  = 0x333
	peerTID  = 0x4444
	peerPort = 50000
)

// peer is a bare link from which a test speaks to one host's QP1 by hand.
type peer struct {
	t      *testing.T
	wire   *link.Memory
	addr   netip.Addr
	header roce.Header
	packet roce.Packet
	inbox  []mad.MAD
	last   mad.MAD
	seen   roce.Header // of the last message that arrived
}

func withPeer(t *testing.T, test func(h *host, p *peer), options ...func(*host)) {
	t.Helper()
	inEmptyWorld(t, func(w *world) {
		h := w.host(options...)
		test(h, w.peer(h))
	})
}

func (w *world) peer(of *host) *peer {
	p := &peer{t: w.t}
	p.wire, p.addr = w.plug()
	p.header = roce.Header{
		Src: p.addr, Dst: of.addr, SrcMAC: p.wire.Interface().MAC, DstMAC: of.wire.Interface().MAC,
		HopLimit: 64, SrcPort: 0xc001, IPFlags: roce.DontFragment,
	}
	p.packet = roce.Packet{
		Opcode: roce.SendOnly.In(roce.ServiceUD), PKey: roce.DefaultPKey, AckReq: true,
		DestQP: roce.GSIQPN, SrcQP: roce.GSIQPN, QKey: roce.GSIQKey,
	}
	return p
}

func (p *peer) at() netip.AddrPort { return netip.AddrPortFrom(p.addr, port) }

// inject sends a payload without waiting for the host to handle it.
func (p *peer) inject(payload []byte) {
	p.packet.Payload = payload
	must(p.wire.Send([]link.Packet{{Header: p.header, Data: p.packet.Append(nil, &p.header), Interface: p.wire.Interface().Index}}))
}

func (p *peer) send(m mad.Message) {
	p.inject(mad.MAD{TID: peerTID, Message: m}.Append(nil))
	synctest.Wait()
}

// collect returns the messages that have arrived and that nobody has taken.
func (p *peer) collect() []mad.MAD {
	synctest.Wait()
	for batch := p.wire.Receive(); len(batch) > 0; batch = p.wire.Receive() {
		for _, packet := range batch {
			var parsed roce.Packet
			if parsed.Parse(packet.Data) == nil && parsed.DestQP == roce.GSIQPN {
				p.inbox, p.seen = append(p.inbox, must(mad.Parse(parsed.Payload))), packet.Header
			}
		}
	}
	return p.inbox
}

// expect takes the next message, which must be there and be an M.
func expect[M mad.Message](p *peer) M {
	p.t.Helper()
	var m M
	if len(p.collect()) == 0 {
		p.t.Fatalf("the peer got nothing, want a %v", m.Attribute())
	}
	p.last, p.inbox = p.inbox[0], p.inbox[1:]
	m, ok := p.last.Message.(M)
	if !ok {
		p.t.Fatalf("the peer got %v, want a %v", p.last.Message, m.Attribute())
	}
	return m
}

// quietFor expects nothing now, and nothing until just before d has passed.
func (p *peer) quietFor(d time.Duration) {
	p.t.Helper()
	time.Sleep(d - time.Nanosecond)
	if got := p.collect(); len(got) > 0 {
		p.t.Fatalf("the peer got %v, want nothing for %v", got[0].Message, d)
	}
	time.Sleep(time.Nanosecond)
}

// repeats expects the last message n more times, byte for byte, at an interval.
func repeats[M mad.Message](p *peer, n int, every time.Duration) {
	p.t.Helper()
	want := string(p.last.Append(nil))
	for range n {
		p.quietFor(every)
		if expect[M](p); string(p.last.Append(nil)) != want {
			p.t.Fatalf("%v changed when it was repeated", p.last.Message)
		}
	}
}

// req returns a request like a kernel's.
func (p *peer) req() *mad.REQ {
	m := &mad.REQ{
		LocalID: peerID, ServiceID: mad.NewServiceID(mad.PortSpaceTCP, port), GUID: peerGUID,
		QPN: peerQPN, StartingPSN: peerPSN, ResponderResources: 3, InitiatorDepth: 5,
		RetryCount: 6, RNRRetryCount: 4, PKey: roce.DefaultPKey, PathMTU: 1024,
		RemoteResponseTimeout: 20, LocalResponseTimeout: 20, MaxCMRetries: 15,
		Primary: mad.Path{
			LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID, LocalGID: p.header.Src, RemoteGID: p.header.Dst,
			FlowLabel: 0x12345, HopLimit: 64, ACKTimeout: 17,
		},
	}
	p.ipHeader().Append(m.PrivateData[:0])
	return m
}

func (p *peer) ipHeader() mad.IPHeader {
	return mad.IPHeader{Src: netip.AddrPortFrom(p.header.Src, peerPort), Dst: p.header.Dst}
}

func (p *peer) rep(req *mad.REQ) *mad.REP {
	return &mad.REP{
		LocalID: peerID, RemoteID: req.LocalID, GUID: peerGUID, QPN: peerQPN, StartingPSN: peerPSN,
		ResponderResources: 3, InitiatorDepth: 5, TargetACKDelay: 15, RNRRetryCount: 4,
	}
}
