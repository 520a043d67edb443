package vswitch_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestEnginesTalkInEveryDirection(t *testing.T) {
	w := newWorld(t)
	a, b := w.attach(), w.attach()
	for i, ends := range [][2]*engine{{a, b}, {a, a}, {a, w.remote}, {w.remote, b}} {
		client, server := ends[0].dial(ends[1], uint16(7000+i))
		data, back := make([]byte, 20<<20), make([]byte, 20<<20) // more than the rings hold
		rand.Read(data)
		const access = rxe.AccessLocalWrite | rxe.AccessRemote
		out, in, there := must(client.RegisterMR(data, access)), must(client.RegisterMR(back, access)), must(server.RegisterMR(make([]byte, len(data)), access))
		check(t, client.QP().PostSend(
			rxe.SendWR{Flags: rxe.SendUnsignaled, SGL: []rxe.SGE{out.SGE(0, len(data))}, Remote: there.Remote(0)},
			rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{in.SGE(0, len(data))}, Remote: there.Remote(0)}))
		if w.next(client.CQ()); !bytes.Equal(data, back) {
			t.Errorf("connection %d changed the data", i)
		}
		check(t, client.Close())
		w.awaitEnd(server)
	}
	if c := w.counters(); c.Dropped("forbidden") != 0 || c.Dropped("receive_queue_full") != 0 {
		t.Errorf("the daemon dropped %+v", c.Drops)
	}
}

func TestAttachFindsTheDaemon(t *testing.T) {
	w := newWorld(t)
	t.Setenv(ctlsock.Env, w.target.Socket)
	for _, name := range []string{"", "eth0", "rxe0"} {
		dev := must(rxe.Attach(name, rxe.Config{GUID: 7}))
		if own := w.daemon.Manager().Devices()[0]; dev.GUID() != own.GUID() || dev.Name() != "rxe0" {
			t.Errorf("%q gives %s with GUID %#x", name, dev.Name(), dev.GUID())
		}
		check(t, dev.Close())
	}
	if _, err := rxe.Attach("eth9", rxe.Config{}); !errors.Is(err, ctlsock.ErrNotOwned) || !strings.Contains(err.Error(), "eth0 (rxe0)") {
		t.Errorf("an interface that the daemon lacks: %v", err)
	}
}

func TestPortsAreShared(t *testing.T) {
	w := newWorld(t)
	a, b := w.attach(), w.attach()
	l := must(a.Listen(":7000", cm.ListenConfig{}))
	for _, m := range []*cm.Manager{b.Manager, w.daemon.Manager()} {
		if _, err := m.Listen("192.0.2.1:7000", cm.ListenConfig{}); !errors.Is(err, cm.ErrAddrInUse) || !strings.Contains(err.Error(), "another program") {
			t.Errorf("binding another's port: %v", err)
		}
	}
	check(t, l.Close())
	w.remote.dial(b, 7000)

	must(a.Listen(":7001", cm.ListenConfig{}))
	a.kill()
	eventually(t, "a dead program's port is free", func() bool {
		_, err := b.Listen(":7001", cm.ListenConfig{})
		return err == nil
	})
	var reject *cm.RejectError
	if _, err := w.remote.Dial(w.ctx, "192.0.2.1:7002", cm.ConnConfig{}); !errors.As(err, &reject) || reject.Reason != mad.RejectInvalidServiceID {
		t.Errorf("a port that nobody has: %v", err)
	}
}

func TestQPNumbersAreNeitherSharedNorSoonReused(t *testing.T) {
	w := newWorld(t)
	seen := map[uint32]bool{}
	for range 3 {
		e := w.attach()
		for range 1000 {
			qp := e.newQP(rxe.RC)
			if seen[qp.Num()] {
				t.Fatalf("QP %d again", qp.Num())
			}
			seen[qp.Num()] = true
			check(t, qp.Close())
		}
		e.close()
	}
}

func TestADeadProgramsPeersAreDisconnected(t *testing.T) {
	for name, end := range map[string]func(*engine){"killed": (*engine).kill, "daemon ends": func(e *engine) { e.w.daemon.Close() }} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			a, b := w.attach(), w.attach()
			own, passive := a.dial(w.remote, 7000)
			active, _ := w.remote.dial(a, 7001)
			local, _ := b.dial(a, 7002)
			id := must(a.NewID(a.NewQueue()))
			check(t, errors.Join(id.Bind(netip.AddrPortFrom(ownAddr, 7003)), id.Listen(1)))
			unanswered := make(chan error)
			go func() {
				_, err := w.remote.Dial(w.ctx, "192.0.2.1:7003", cm.ConnConfig{})
				unanswered <- err
			}()
			eventually(t, "the request waits", func() bool {
				return slices.ContainsFunc(a.IDs(), func(id cm.IDInfo) bool { return id.Passive && id.Local.Port() == 7003 })
			})
			end(a)
			for _, c := range []*cm.Conn{passive, active, local, own} {
				w.awaitEnd(c)
			}
			if reject := new(cm.RejectError); !errors.As(<-unanswered, &reject) {
				t.Error("the request that waited was not rejected")
			}
		})
	}
}

func TestLosingTheDaemonFlushesEveryRequest(t *testing.T) {
	w := newWorld(t)
	a := w.attach()
	qp, _ := a.pair(w.remote, rxe.RC)
	check(t, errors.Join(qp.PostRecv(rxe.RecvWR{}), qp.PostSend(rxe.SendWR{Op: rxe.OpSend}), w.daemon.Close()))
	wcs := make([]rxe.WC, 1)
	for range 2 {
		if must(a.cq.Wait(w.ctx, wcs)); !errors.Is(wcs[0].Err, link.ErrRemoved) || !strings.Contains(wcs[0].Err.Error(), "daemon") {
			t.Errorf("the request completed with %v", wcs[0].Err)
		}
	}
}

func TestClientsFollowTheDaemonsInterface(t *testing.T) {
	w := newWorld(t)
	own, early := w.daemon.Manager().Devices()[0], w.attach()
	prefix := func(n byte) netip.Prefix { return netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 51, n, 1}), 24) }
	w.wire.AddAddr(prefix(1))
	w.wire.AddAddr(prefix(2))
	check(t, early.dev.Sync(w.ctx))
	// Each holds a deleted entry, which alone would make it skip that index.
	defer must(early.dev.HoldGID(must(early.dev.FindGID(prefix(1).Addr())))).Release()
	defer must(own.HoldGID(must(own.FindGID(prefix(2).Addr())))).Release()
	w.wire.RemoveAddr(prefix(1))
	w.wire.RemoveAddr(prefix(2))
	w.wire.AddAddr(prefix(3))
	w.wire.AddAddr(prefix(4))
	valid := func(d *rxe.Device) map[int]netip.Addr {
		check(t, d.Sync(w.ctx))
		table := map[int]netip.Addr{}
		for _, e := range d.GIDs() {
			if e.State == gidtable.StateValid {
				table[e.Index] = e.GID
			}
		}
		return table
	}
	for _, e := range []*engine{early, w.attach()} {
		if got, want := valid(e.dev), valid(own); !maps.Equal(got, want) {
			t.Errorf("a client has the GIDs %v, and the daemon %v", got, want)
		}
	}

	qp, _ := early.pair(w.remote, rxe.RC)
	must(daemon.FaultAddCall().Ask(w.ctx, w.target, must(fault.Parse("link-down")), nil))
	check(t, errors.Join(early.dev.Sync(w.ctx), qp.PostSend(rxe.SendWR{})))
	wcs := make([]rxe.WC, 1)
	if must(early.cq.Wait(w.ctx, wcs)); early.dev.Port().Active || wcs[0].Status != rxe.StatusLocalQPOperation {
		t.Errorf("with the daemon's link down, a request completes with %v", wcs[0].Err)
	}
}

func TestMulticastReachesMembersOnly(t *testing.T) {
	w := newWorld(t)
	group := netip.MustParseAddr("239.1.1.1")
	a, b, outsider := w.attach(), w.attach(), w.attach()
	for _, e := range []*engine{a, b} {
		qp := e.newQP(rxe.UD)
		check(t, errors.Join(qp.Activate(1), qp.AttachMulticast(group, 0), qp.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{e.register(make([]byte, 64)).SGE(0, 64)}})))
	}
	sender := w.remote.newQP(rxe.UD)
	ah := must(w.remote.pd.CreateAH(w.ctx, must(w.remote.dev.Resolve(w.ctx, remoteAddr, group))))
	check(t, errors.Join(sender.Activate(1), sender.PostSend(rxe.SendWR{Op: rxe.OpSend, AH: ah, DestQP: roce.MulticastQPN, QKey: 1})))
	w.next(a.cq)
	w.next(b.cq)
	if n := outsider.dev.Counters().PacketsReceived; n != 0 {
		t.Errorf("a program outside the group got %d packets", n)
	}
}

func TestStaleConnectionIsFoundAcrossPrograms(t *testing.T) {
	w := newWorld(t)
	a, b := w.attach(), w.attach()
	restart := func() { // with the same GUID and QP numbers, and without a word to its peers
		check(t, w.far.Close())
		w.remote.close()
		w.far = w.far.Reopen()
		w.remote = w.start(w.far, rxe.Config{LowestQPN: true})
	}
	restart()
	_, old := w.remote.dial(a, 7000)
	restart()
	w.remote.dial(b, 7001)
	w.awaitEnd(old)
}

func TestLocalUnreliableStreamLosesNothingAndHarmsNobody(t *testing.T) {
	w := newWorld(t)
	sender, receiver, sleeper := w.attach(), w.attach(), w.attach(stopped)
	data, got := make([]byte, 32<<20), make([]byte, 32<<20)
	rand.Read(data)
	send := rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{sender.register(data).SGE(0, len(data))}}
	stream, in := sender.pair(receiver, rxe.UC)
	check(t, errors.Join(in.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{receiver.register(got).SGE(0, len(got))}}), stream.PostSend(send)))
	w.next(sender.cq)
	if w.next(receiver.cq); !bytes.Equal(data, got) {
		t.Error("the data differs")
	}

	flood, _ := sender.pair(sleeper, rxe.UC)
	reliable, _ := sender.pair(receiver, rxe.RC)
	send.ID = 1
	check(t, flood.PostSend(send))
	for flooding := true; flooding; flooding = w.next(sender.cq).ID == 0 {
		check(t, reliable.PostSend(rxe.SendWR{}))
	}
	w.next(sender.cq)
	eventually(t, "the stopped program's losses are counted", func() bool { return w.counters().Dropped("receive_queue_full") > 0 })
}

// sharedWord is memory that two engines have registered, and that is slow enough for them to meet.
type sharedWord struct {
	mu   sync.Mutex
	word [8]byte
}

func (m *sharedWord) ReadAt(p []byte, _ int64) (int, error) {
	defer time.Sleep(10 * time.Microsecond)
	m.mu.Lock()
	defer m.mu.Unlock()
	return copy(p, m.word[:]), nil
}

func (m *sharedWord) WriteAt(p []byte, _ int64) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return copy(m.word[:], p), nil
}

func TestAtomicsOfTwoProgramsExcludeEachOther(t *testing.T) {
	const adds = 100
	w, shared := newWorld(t), new(sharedWord)
	result := w.remote.register(make([]byte, 8))
	var qps []*rxe.QP
	var wrs []rxe.SendWR
	for i := range uint64(2) {
		e := w.attach()
		mr := must(e.pd.RegisterMemory(shared, 0x1008+i<<20, 8, rxe.AccessLocalWrite|rxe.AccessRemote))
		qp, _ := w.remote.pair(e, rxe.RC)
		qps, wrs = append(qps, qp), append(wrs, rxe.SendWR{Op: rxe.OpFetchAdd, Add: 1, SGL: []rxe.SGE{result.SGE(0, 8)}, Remote: mr.Remote(0)})
	}
	for range adds {
		check(t, errors.Join(qps[0].PostSend(wrs[0]), qps[1].PostSend(wrs[1])))
		w.next(w.remote.cq)
		w.next(w.remote.cq)
	}
	sum := make([]byte, 8)
	if must(shared.ReadAt(sum, 0)); binary.NativeEndian.Uint64(sum) != 2*adds {
		t.Errorf("%d additions came to %d", 2*adds, binary.NativeEndian.Uint64(sum))
	}

	// One that is stopped with the lock delays the other's request, and does not block its device.
	holder := w.attach()
	holder.port.LockWord(8)
	check(t, qps[0].PostSend(wrs[0]))
	eventually(t, "the request is dropped", func() bool { return w.counters().Dropped("atomic_busy") > 0 })
	holder.close()
	w.next(w.remote.cq)
}

func TestTheDaemonShowsEveryProgram(t *testing.T) {
	w := newWorld(t)
	a := w.attach()
	ctx, stop := context.WithCancel(w.ctx)
	batches := make(chan daemon.TraceBatch, 1000)
	go func() {
		defer close(batches)
		must(daemon.TraceCall().Ask(ctx, w.target, daemon.None{}, func(b daemon.TraceBatch) { batches <- b }))
	}()
	<-batches
	conn, _ := a.dial(w.remote, 7000)
	stop()
	traced := false
	for b := range batches {
		traced = traced || slices.ContainsFunc(b.Events, func(e trace.Event) bool { return e.Name == trace.ICMSendREQ && e.PID == os.Getpid() })
	}
	if !traced {
		t.Error("the trace lacks the program's REQ")
	}

	w.rawClient()
	eventually(t, "the silent program has attached", func() bool {
		return len(must(daemon.StatusCall().Ask(w.ctx, w.target, daemon.None{}, nil)).Devices[0].Programs) == 2
	})
	conns := must(daemon.ConnsCall().Ask(w.ctx, w.target, daemon.ConnsArgs{}, nil))
	if len(conns) != 2 || conns[0].QPN != conn.QP().Num() || conns[0].Process != "vswitch.test" || conns[1].State != "SILENT" {
		t.Errorf("the connections are %+v", conns)
	}
	qps := must(daemon.QPsCall().Ask(w.ctx, w.target, daemon.None{}, nil))
	if len(qps) != 3 || qps[1].QPN != conn.QP().Num() || qps[1].PID != os.Getpid() || qps[2].State != "SILENT" {
		t.Errorf("the QPs are %+v", qps)
	}

	check(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend})) // which finds no receive
	eventually(t, "the program's NAKs are counted", func() bool { return w.counters().RNRNaksReceived > 0 })
	before := must(daemon.StatsCall().Ask(w.ctx, w.target, daemon.None{}, nil))
	a.close()
	after := must(daemon.StatsCall().Ask(w.ctx, w.target, daemon.None{}, nil))
	if b, a := before.Devices[0], after.Devices[0]; a.RNRNaksReceived < b.RNRNaksReceived || a.PacketsSent <= b.PacketsSent || after.CM.Sent <= before.CM.Sent {
		t.Errorf("the counts went from %+v to %+v", before, after)
	}
}

func TestClientsCaptureLeavesOutWhatCannotLeave(t *testing.T) {
	w := newWorld(t)
	var sent atomic.Int32
	a := w.attach(func(l link.Link) link.Link {
		capture := link.NewCapture(l)
		capture.Attach(func(link.Record) { sent.Add(1) })
		return capture
	})
	qp, _ := a.pair(w.remote, rxe.UC)
	check(t, qp.PostSend(rxe.SendWR{}))
	w.next(a.cq)
	w.wire.SetUp(false)
	check(t, errors.Join(a.dev.Sync(w.ctx), qp.PostSend(rxe.SendWR{})))
	wcs := make([]rxe.WC, 1)
	if must(a.cq.Wait(w.ctx, wcs)); !errors.Is(wcs[0].Err, link.ErrDown) || sent.Load() != 1 {
		t.Errorf("the second request completed with %v, and the capture has %d packets, want 1", wcs[0].Err, sent.Load())
	}
}
