package vswitch

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"math"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	hostGUID, peerGUID = 1, 2
	peerQP             = 17
	servicePort        = 7000
)

var (
	hostAddr  = netip.MustParseAddr("192.0.2.1")
	otherAddr = netip.MustParseAddr("192.0.2.3") // the host's too
	peerAddr  = netip.MustParseAddr("192.0.2.2")
)

// bench is a switch without engines, whose tables a test drives one message at a time.
type bench struct {
	*Switch
	t     *testing.T
	iface int
}

func newBench(t *testing.T) bench {
	wire := link.NewNetwork().AddHost("eth0", netip.PrefixFrom(hostAddr, 24))
	b := bench{New(wire, new(Users)), t, wire.Interface().Index}
	b.ServeDevice(attach.Device{
		Identity: attach.Identity{GUID: hostGUID}, Counters: func() json.RawMessage { return nil },
		QPs: func() []attach.QP { return nil },
	})
	b.Applied(nil, []gidtable.Entry{
		{GID: hostAddr, Interface: wire.Interface(), State: gidtable.StateValid},
		{GID: otherAddr, Interface: wire.Interface(), State: gidtable.StateValid},
	})
	return b
}

func (b bench) check(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

// add returns a client of that user, and its end of the control connection.
func (b bench) add(u *user) (*member, net.Conn) {
	ours, theirs := net.Pipe()
	c := &client{Client: Client{UID: u.uid}, channel: attach.NewChannel(ours), files: new(attach.Files)}
	c.files.ToDaemon, c.files.FromDaemon = attach.Rings(make([]byte, attach.FileLen))
	m, err := b.newMemberLocked(c, u)
	b.check(err)
	b.clients[m] = struct{}{}
	b.attached.Add(1)
	return m, theirs
}

func (b bench) program(uid int) *member {
	m, _ := b.add(&user{uid: uid})
	return m
}

func (b bench) qp(m *member) uint32 {
	block, err := b.lease(m)
	b.check(err)
	return uint32(block) << 8
}

func listening(addr netip.Addr, port uint16) cmports.Binding {
	return cmports.Binding{Space: mad.PortSpaceTCP, Local: netip.AddrPortFrom(addr, port), Listening: true}
}

func (b bench) server(uid int) *member {
	m := b.program(uid)
	b.check(b.bind(m, 1, listening(hostAddr, servicePort)))
	return m
}

func (b bench) way(src, dst netip.Addr) way { return way{roce.Header{Src: src, Dst: dst}, b.iface} }

// sends reports whether a client's packet may leave.
func (b bench) sends(m *member, dst netip.Addr, p roce.Packet) bool {
	h := b.way(hostAddr, dst).header
	return len(b.admit(m, []link.Packet{{Header: h, Interface: b.iface, Data: p.Append(nil, &h)}})) == 1
}

// says reports whether a client's CM message may leave.
func (b bench) says(m *member, dst netip.Addr, message mad.Message) bool {
	return len(b.admit(m, []link.Packet{b.way(hostAddr, dst).packet(0, message)})) == 1
}

// hears returns who gets a CM message, or nil if the switch answers it.
func (b bench) hears(src netip.Addr, message mad.Message) *member {
	to, _ := b.routeMAD(new(b.way(src, hostAddr).packet(0, message)))
	return to
}

func request(id uint32, guid uint64, qpn uint32, from netip.AddrPort) *mad.REQ {
	m := &mad.REQ{LocalID: id, GUID: guid, QPN: qpn, ServiceID: mad.NewServiceID(mad.PortSpaceTCP, servicePort)}
	copy(m.PrivateData[:], mad.IPHeader{Src: from, Dst: hostAddr}.Append(nil))
	return m
}

// accept connects a server to a peer with that ID and QP, and returns the server's ID.
func (b bench) accept(server *member, peer netip.Addr, id, qpn uint32) uint32 {
	b.t.Helper()
	own := attach.Tagged(server.tag, id<<attach.TagBits)
	if b.hears(peer, request(id, peerGUID, qpn, netip.AddrPortFrom(peer, 1))) != server ||
		!b.says(server, peer, &mad.REP{LocalID: own, RemoteID: id, GUID: hostGUID}) ||
		b.hears(peer, &mad.RTU{LocalID: id, RemoteID: own}) != server {
		b.t.Fatal("the handshake failed")
	}
	return own
}

func TestARequestNeedsTheBestClaimToItsPort(t *testing.T) {
	fallback := listening(hostAddr, servicePort)
	fallback.Fallback = true
	for _, binding := range []cmports.Binding{fallback, listening(otherAddr, servicePort)} {
		b := newBench(t)
		holder, forger := b.server(1), b.program(2)
		b.check(b.bind(forger, 1, binding))
		asks := func(m *member) bool {
			return b.says(m, peerAddr, request(attach.Tagged(m.tag, 0), hostGUID, 0, netip.AddrPortFrom(hostAddr, servicePort)))
		}
		if asks(forger) || !asks(holder) {
			t.Errorf("with %+v, the forger may ask: %t, and the holder: %t", binding, asks(forger), asks(holder))
		}
		if b.unbind(holder, 1); !asks(forger) {
			t.Errorf("%+v does not count once the port is free", binding)
		}
	}
}

func TestAPeersIDWithAClientsTagIsStillThePeers(t *testing.T) {
	b := newBench(t)
	victim, forger := b.server(1), b.program(2)
	peerID := attach.Tagged(forger.tag, 1<<20)
	victimID := b.accept(victim, peerAddr, peerID, peerQP)
	end := &mad.DREQ{LocalID: peerID, RemoteID: victimID}
	if b.says(forger, hostAddr, end) && b.hears(hostAddr, end) == victim {
		t.Error("a client's DREQ passes for the peer's")
	}

	// A REJ for a timeout ends the connection with its GUID and its sender's ID.
	b.check(b.bind(forger, 1, listening(otherAddr, servicePort)))
	ask := request(attach.Tagged(victim.tag, 0), hostGUID, 0, netip.AddrPortFrom(hostAddr, servicePort))
	copy(ask.PrivateData[:], mad.IPHeader{Src: netip.AddrPortFrom(hostAddr, servicePort), Dst: otherAddr}.Append(nil))
	if b.hears(hostAddr, ask) != forger {
		t.Fatal("the request went astray")
	}
	for guid, want := range map[uint64]bool{peerGUID: false, hostGUID: true} {
		timeout := &mad.REJ{LocalID: peerID, RemoteID: ask.LocalID, Reason: mad.RejectTimeout, InfoLen: 8}
		if binary.BigEndian.PutUint64(timeout.Info[:], guid); b.says(forger, hostAddr, timeout) != want {
			t.Errorf("a REJ with GUID %d is allowed: %t", guid, !want)
		}
	}
	if b.hears(peerAddr, end) != victim {
		t.Error("the peer's own DREQ does not arrive")
	}
}

func TestNobodySendsIntoAnothersConnection(t *testing.T) {
	b := newBench(t)
	server, sibling, stranger, client := b.server(1), b.program(1), b.program(2), b.program(1)
	localQP, squatted := b.qp(client), b.qp(sibling)
	id := b.accept(server, peerAddr, 1, peerQP)
	b.accept(server, hostAddr, attach.Tagged(client.tag, 0), localQP)
	b.accept(server, hostAddr, attach.Tagged(client.tag, 1<<20), squatted) // as if offered before it was leased
	for what, c := range map[string]struct {
		from *member
		dst  netip.Addr
		qpn  uint32
		want bool
	}{
		"its owner":                         {server, peerAddr, peerQP, true},
		"its owner's user":                  {sibling, peerAddr, peerQP, true},
		"another user":                      {stranger, peerAddr, peerQP, false},
		"another user, to another QP":       {stranger, peerAddr, peerQP + 1, true},
		"its owner, on this host":           {server, hostAddr, localQP, true},
		"another program, on this host":     {sibling, hostAddr, localQP, false},
		"the same, by another address":      {sibling, otherAddr, localQP, false},
		"to a QP that another only claimed": {stranger, hostAddr, squatted, true},
	} {
		if b.sends(c.from, c.dst, roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUC), DestQP: c.qpn}) != c.want {
			t.Errorf("%s: allowed is %t", what, !c.want)
		}
	}
	b.hears(peerAddr, &mad.DREQ{LocalID: 1, RemoteID: id})
	if !b.sends(stranger, peerAddr, roce.Packet{Opcode: roce.SendOnly, DestQP: peerQP}) {
		t.Error("the QP is still taken after its peer has disconnected")
	}
}

// The check of one packet must not vouch for another of its record.
func TestNobodyHidesAPacketBehindAnAllowedOne(t *testing.T) {
	b := newBench(t)
	b.accept(b.server(1), peerAddr, 1, peerQP)
	stranger, h := b.program(2), b.way(hostAddr, peerAddr).header
	packet := func(p roce.Packet) link.Packet {
		return link.Packet{Header: h, Interface: b.iface, Data: p.Append(nil, &h)}
	}
	allowed, forbidden := packet(roce.Packet{Opcode: roce.SendOnly, DestQP: peerQP + 1}), packet(roce.Packet{Opcode: roce.SendOnly, DestQP: peerQP})
	for what, first := range map[string]link.Packet{
		"a datagram to that number": packet(roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), SrcQP: b.qp(stranger), DestQP: peerQP}),
		"a packet to another QP":    allowed,
	} {
		if n := len(b.admit(stranger, []link.Packet{first, forbidden})); n != 1 {
			t.Errorf("after %s, %d of the two packets may leave", what, n)
		}
	}
}

func TestARequestOutlastsManyConnections(t *testing.T) {
	b := newBench(t)
	server := b.server(1)
	b.hears(peerAddr, request(1, peerGUID, 1, netip.AddrPortFrom(peerAddr, 1)))
	for id := uint32(2); id < maxLooseRows+10; id++ {
		b.accept(server, peerAddr, id, peerQP)
		b.end(server, rowKey{peerAddr, id})
	}
	if !b.says(server, peerAddr, &mad.REP{LocalID: attach.Tagged(server.tag, 0), RemoteID: 1, GUID: hostGUID}) {
		t.Error("the request that waited cannot be accepted")
	}
	if n := len(b.rows.byKey); n > maxLooseRows+1 || len(b.rows.byTarget) != 1 {
		t.Errorf("%d rows and %d targets are left", n, len(b.rows.byTarget))
	}
}

func TestEndedRowsLingerAndThenGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		server := b.server(1)
		b.accept(server, peerAddr, 1, peerQP)
		// The second round finds the sweeps stopped.
		for round := range uint32(2) {
			early, late := 10+round, 20+round
			for _, id := range []uint32{early, late} {
				b.hears(peerAddr, request(id, peerGUID, id, netip.AddrPortFrom(peerAddr, 1)))
				b.end(server, rowKey{peerAddr, id})
				time.Sleep(linger - time.Second)
			}
			if !b.says(server, peerAddr, &mad.REJ{RemoteID: late, Reason: mad.RejectConsumer}) {
				t.Error("a connection's last message may not leave")
			}
			time.Sleep(2 * linger)
			synctest.Wait()
			b.mu.Lock()
			if n := len(b.rows.byKey); n != 1 || b.rows.sweeping {
				t.Errorf("%d rows are left, want the live one; still sweeping: %t", n, b.rows.sweeping)
			}
			b.mu.Unlock()
		}
	})
}

func TestDatagramsOfClosedQPsStillLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		m := b.program(1)
		first, second := b.qp(m), b.qp(m)
		b.release(m, attach.Block(first))
		b.release(m, attach.Block(second))
		p := roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), SrcQP: first, DestQP: peerQP}
		if !b.sends(m, peerAddr, p) || b.sends(b.program(1), peerAddr, p) {
			t.Error("a closed QP's datagram is not its last holder's alone")
		}
		time.Sleep(timewait)
		if b.qp(m); b.sends(m, peerAddr, p) {
			t.Error("the number is still its holder's after timewait")
		}
	})
}

func TestBlocksOfARemovedDeviceComeBackToTheirUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u, old, next := &user{uid: 1}, newBench(t), newBench(t)
		m, _ := old.add(u)
		for range limits[qpBlocks].most {
			old.qp(m)
		}
		old.freeNames(m)
		m, _ = next.add(u)
		if _, err := next.lease(m); err == nil {
			t.Error("blocks in timewait do not count")
		}
		time.Sleep(timewait)
		next.qp(m)
	})
}

func TestADeadClientsTagIsKeptFromOtherUsers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		dead, other := b.program(1), &user{uid: 2}
		b.freeNames(dead)
		comesRound := func(u *user) (found bool) {
			for range 1 << attach.TagBits {
				m, err := b.newMemberLocked(new(client), u)
				b.check(err)
				found = found || m.tag == dead.tag
				b.freeNames(m)
			}
			return found
		}
		if comesRound(other) {
			t.Error("another user gets the tag at once")
		}
		b.program(3) // although every tag is in timewait
		if time.Sleep(tagTimewait); b.tags[dead.tag] == nil && !comesRound(other) {
			t.Error("the tag never comes back")
		}
	})
}

func TestMovingABindingCountsAgainstItsNewPort(t *testing.T) {
	b := newBench(t)
	m := b.program(1)
	for key := range uint64(maxHolders + 1) {
		b.check(b.bind(m, key, listening(hostAddr, uint16(key+1))))
		if err := b.bind(m, key, listening(hostAddr, servicePort)); (err == nil) != (key < maxHolders) {
			t.Fatalf("holder %d: %v", key, err)
		}
	}
	b.check(b.bind(m, 0, listening(otherAddr, servicePort)))
}

func TestAStoppedReceiverCostsItsSendersLittle(t *testing.T) {
	for _, size := range []int{64, 4096} {
		synctest.Test(t, func(t *testing.T) {
			b := newBench(t)
			m, h := b.program(1), b.way(hostAddr, hostAddr).header
			p := roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), DestQP: b.qp(m), Payload: make([]byte, size)}
			packets, start := []link.Packet{{Header: h, Data: p.Append(nil, &h)}}, time.Now()
			for !m.files.FromDaemon.Full() && time.Since(start) < time.Minute {
				b.awaitReceiver(packets)
				b.dispatch(packets)
			}
			if waited := time.Since(start); waited < time.Second/2 || waited > 2*time.Second {
				t.Errorf("senders of %d bytes waited %v until the ring was full", size, waited)
			}
		})
	}
}

func TestTheDaemonKeepsNoLongTextOfAClients(t *testing.T) {
	b, long := newBench(t), strings.Repeat("x", 3000)
	m, conn := b.add(new(user))
	defer conn.Close()
	go m.channel.Run(attach.MaxClientMessage, nil)
	zoned := netip.MustParseAddr("fe80::1").WithZone(long)
	lines := bufio.NewScanner(conn)
	for _, op := range []attach.Op{attach.OpJoin, attach.OpResolve} {
		b.check(b.handle(t.Context(), m, &attach.Message{Op: op, Seq: 1, Dst: zoned}))
		if lines.Scan(); len(lines.Text()) > 300 || !strings.Contains(lines.Text(), "zone") {
			t.Errorf("%s is answered with %.400s", op, lines.Text())
		}
	}

	var kept []byte
	m.Events = func(e trace.Event, _ uint64) { kept, _ = json.Marshal(e) }
	b.check(b.handle(t.Context(), m, &attach.Message{Op: attach.OpEvent, Event: &trace.Event{
		Name: trace.Name(long), Detail: long, State: long, Object: trace.Object{Kind: trace.Kind(long)}, Src: netip.AddrPortFrom(zoned, 1),
	}}))
	if len(kept) == 0 || len(kept) > 2000 {
		t.Errorf("the event has %d bytes", len(kept))
	}
}

// lists has a new client of u answer each question with n such QPs.
func (b bench) lists(u *user, n int, qp attach.QP) {
	m, conn := b.add(u)
	theirs := attach.NewChannel(conn)
	b.t.Cleanup(theirs.Close)
	go m.channel.Run(attach.MaxClientMessage, nil)
	go theirs.Run(attach.MaxClientMessage, func(q *attach.Message) error {
		for i := 0; i < n && q.Op == attach.OpQPs; i++ {
			theirs.Send(attach.Message{Seq: q.Seq, More: true, QP: &qp})
		}
		theirs.Send(attach.Message{Seq: q.Seq})
		return nil
	})
}

// The processes of another PID namespace all have the number 0.
func TestSequenceNumbersAreShownByUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		for _, uid := range []int{70001, 70002} {
			b.lists(&user{uid: uid}, 1, attach.QP{QPN: uint32(uid), SendPSN: 5, RecvPSN: 6})
		}
		qps, _ := b.QPs(t.Context(), func(uid int) bool { return uid == 70001 })
		sums := map[uint32]uint32{}
		for _, q := range qps {
			sums[q.QPN] = q.SendPSN + q.RecvPSN
		}
		if len(sums) != 2 || sums[70001] != 11 || sums[70002] != 0 {
			t.Errorf("the QPs are %+v", qps)
		}
	})
}

func TestAUsersProgramsShareTheRoomInAList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const text = 16 << 10
		b, u := newBench(t), &user{uid: 1}
		for range 2 {
			b.lists(u, maxListed/text*2/3, attach.QP{Error: strings.Repeat("x", text)})
		}
		b.lists(&user{uid: 2}, 1, attach.QP{QPN: 2})
		qps, _ := b.QPs(t.Context(), func(int) bool { return true })
		var other uint32
		for _, q := range qps {
			other = cmp.Or(other, q.QPN)
		}
		if len(qps)*text > maxListed || other != 2 {
			t.Errorf("the list has %d rows, and of the other user QP %d", len(qps), other)
		}
	})
}

func TestASumDoesNotWrap(t *testing.T) {
	sum := Counters{Device: rxe.Counters{Timeouts: math.MaxUint64 - 1}}
	if sum.Add(Counters{Device: rxe.Counters{Timeouts: maxReported}}); sum.Device.Timeouts != math.MaxUint64 {
		t.Errorf("the count fell to %d", sum.Device.Timeouts)
	}
}
