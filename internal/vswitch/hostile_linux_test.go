package vswitch_test

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func (w *world) packet(src, dst netip.Addr, p roce.Packet) link.Packet {
	h := roce.Header{Src: src, Dst: dst, DstMAC: w.far.Interface().MAC, HopLimit: 64, IPFlags: roce.DontFragment}
	p.PKey = roce.DefaultPKey
	return link.Packet{Header: h, Data: p.Append(nil, &h), Interface: w.wire.Interface().Index}
}

func datagram(src, dst uint32, payload []byte) roce.Packet {
	return roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), SrcQP: src, DestQP: dst, QKey: roce.GSIQKey, Payload: payload}
}

func (w *world) message(dst netip.Addr, m mad.Message) link.Packet {
	return w.packet(ownAddr, dst, datagram(1, 1, mad.MAD{Message: m}.Append(nil)))
}

// works checks that a connection is up at both ends, and carries a request.
func (w *world) works(own, other *cm.Conn) {
	w.Helper()
	check(w, own.QP().PostSend(rxe.SendWR{}))
	w.next(own.CQ())
	check(w, own.Err())
	check(w, other.Err())
}

func TestNobodySendsInAnothersName(t *testing.T) {
	w := newWorld(t)
	victim, forger := w.attach(), w.attach()
	own, other := victim.dial(w.remote, 7000)
	id, guid := victim.IDs()[0], victim.dev.GUID()
	must(forger.Listen(":9000", cm.ListenConfig{}))
	mine, myQP := forger.port.CommID(1<<31), forger.newQP(rxe.UD).Num()
	request := func(change func(*mad.REQ), port uint16) link.Packet {
		m := &mad.REQ{LocalID: mine, GUID: guid, QPN: myQP, ServiceID: mad.NewServiceID(mad.PortSpaceTCP, 7000)}
		copy(m.PrivateData[:], mad.IPHeader{Src: netip.AddrPortFrom(ownAddr, port), Dst: remoteAddr}.Append(nil))
		change(m)
		return w.message(remoteAddr, m)
	}
	timeout := &mad.REJ{LocalID: id.LocalID, Reason: mad.RejectTimeout, InfoLen: 8}
	binary.BigEndian.PutUint64(timeout.Info[:], guid)
	// behind returns a run of a packet that is allowed, and p.
	behind := func(p roce.Packet) link.Packet {
		run := w.packet(ownAddr, remoteAddr, roce.Packet{Opcode: roce.SendOnly, DestQP: 99, Payload: make([]byte, 64)})
		run.Segment, run.Data = len(run.Data), p.Append(run.Data, &run.Header)
		return run
	}
	for what, c := range map[string]struct {
		link.Packet
		allowed bool
	}{
		"its own request":             {request(func(*mad.REQ) {}, 9000), true},
		"its own datagram":            {w.packet(ownAddr, remoteAddr, datagram(myQP, 99, nil)), true},
		"its own run":                 {behind(roce.Packet{Opcode: roce.SendOnly, DestQP: 99}), true},
		"a datagram in a run":         {behind(datagram(id.QPN, 99, nil)), false},
		"another QP in a run":         {behind(roce.Packet{Opcode: roce.SendOnly, DestQP: id.RemoteQPN}), false},
		"no opcode in a run":          {behind(roce.Packet{Opcode: 0x1f, DestQP: 99}), false},
		"a request from its port":     {request(func(*mad.REQ) {}, id.Local.Port()), false},
		"a request with its ID":       {request(func(m *mad.REQ) { m.LocalID = id.LocalID }, 9000), false},
		"a request with its QP":       {request(func(m *mad.REQ) { m.QPN = id.QPN }, 9000), false},
		"a request with another GUID": {request(func(m *mad.REQ) { m.GUID++ }, 9000), false},
		"its DREQ":                    {w.message(remoteAddr, &mad.DREQ{LocalID: id.LocalID, RemoteID: id.RemoteID, RemoteQPN: id.RemoteQPN}), false},
		"its peer's DREQ":             {w.message(ownAddr, &mad.DREQ{LocalID: id.RemoteID, RemoteID: id.LocalID, RemoteQPN: id.QPN}), false},
		"a REJ without a sender":      {w.message(remoteAddr, &mad.REJ{RemoteID: id.RemoteID}), false},
		"its REJ for a timeout":       {w.message(remoteAddr, timeout), false},
		"a REP that nobody asked for": {w.message(ownAddr, &mad.REP{LocalID: mine, RemoteID: id.LocalID, GUID: guid}), false},
		"a SIDR_REP likewise":         {w.message(remoteAddr, &mad.SIDRREP{RequestID: id.RemoteID}), false},
		"a datagram from its QP":      {w.packet(ownAddr, remoteAddr, datagram(id.QPN, 99, nil)), false},
		"a datagram from QP1":         {w.packet(ownAddr, remoteAddr, datagram(1, 99, nil)), false},
		"a datagram to QP1":           {w.packet(ownAddr, remoteAddr, datagram(myQP, 1, make([]byte, mad.Size))), false},
		"a packet from another host":  {w.packet(remoteAddr, ownAddr, roce.Packet{Opcode: roce.SendOnly, DestQP: id.QPN}), false},
		"a packet that is not RoCEv2": {w.packet(ownAddr, remoteAddr, roce.Packet{Opcode: 0xff}), false},
	} {
		before := w.counters()
		must(forger.port.Send([]link.Packet{c.Packet}))
		eventually(t, "the daemon has seen "+what, func() bool {
			now := w.counters()
			return now.Dropped("forbidden") > before.Dropped("forbidden") || c.allowed && now.PacketsSent > before.PacketsSent
		})
		if refused := w.counters().Dropped("forbidden") > before.Dropped("forbidden"); refused == c.allowed {
			t.Errorf("%s: refused is %t", what, refused)
		}
	}
	received := forger.dev.Counters().BytesReceived
	w.works(own, other)
	// At most the rejection of its own request may still have come.
	if n := forger.dev.Counters().BytesReceived - received; n%(mad.Size+24) != 0 {
		t.Errorf("the forger got %d bytes of another's connection", n)
	}
}

// FuzzClient has a client write anything at all to its ring and its control connection,
// beside another program's connection.
func FuzzClient(f *testing.F) {
	w := newWorld(f)
	mem := make([]byte, attach.FileLen)
	ring, _ := attach.Rings(mem)
	ring.Write([]link.Packet{
		w.packet(ownAddr, remoteAddr, roce.Packet{Opcode: roce.SendOnly, DestQP: 99}),
		w.message(ownAddr, &mad.REQ{}), w.message(remoteAddr, &mad.REJ{}), w.message(ownAddr, &mad.DREQ{}),
	})
	const ringStart = 4096
	var lines []byte
	for _, m := range []attach.Message{
		{Op: attach.OpLease, Seq: 1}, {Op: attach.OpRelease, Number: 1}, {Op: attach.OpUnbind}, {Op: attach.OpEnded, Dst: remoteAddr},
		{Op: attach.OpBind, Binding: &cmports.Binding{Space: mad.PortSpaceTCP, Local: netip.AddrPortFrom(ownAddr, 1), Listening: true}},
		{Op: attach.OpJoin, Dst: netip.MustParseAddr("239.1.1.1"), Interface: w.wire.Interface().Index}, {Op: attach.OpLeave},
		{Op: attach.OpLookUp, Seq: 2, Dst: remoteAddr}, {Op: attach.OpResolve, Seq: 3, Dst: remoteAddr}, {Op: attach.OpSync, Seq: 4},
		{Seq: 1, Counters: json.RawMessage(`{"timeouts":1}`)}, {Op: attach.OpEvent, Event: &trace.Event{}}, {Op: attach.OpGoodbye},
	} {
		lines = append(append(lines, must(json.Marshal(m))...), '\n')
	}
	f.Add(mem[:4], mem[ringStart:][:ring.Queued()], lines)
	f.Add([]byte{0xff, 0xff, 0xff, 0xff}, []byte{8, 0, 0, 0}, []byte("{"))
	f.Add([]byte{0, 0, 0x40, 0}, []byte{}, []byte{})

	f.Fuzz(func(t *testing.T, positions, records, control []byte) {
		w := newWorld(t)
		own, other := w.attach().dial(w.remote, 7000)
		conn, fds := w.rawClient()
		if unix.Ftruncate(fds[0], 0) == nil {
			t.Fatal("the memory file can shrink")
		}
		must(unix.Pwrite(fds[0], records[:min(len(records), 1<<20)], ringStart))
		must(unix.Pwrite(fds[0], positions[:min(len(positions), ringStart)], 0))
		unix.Write(fds[1], []byte{0}) // the daemon may have hung up already
		conn.Write(control)
		conn.CloseWrite()
		io.Copy(io.Discard, conn)
		eventually(t, "the client is gone", func() bool {
			return len(must(daemon.StatusCall().Ask(w.ctx, w.target, daemon.None{}, nil)).Devices[0].Programs) == 1
		})
		w.works(own, other)
	})
}
