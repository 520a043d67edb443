//go:build interop && linux

package interop

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/test/rig"
)

// These match testdata/puppet.c.
const (
	bufferSize = 8 << 20
	qkey       = 0x11111111
	rnrTimer   = 20
)

// verbsEnd is a device with one registered buffer, one CQ and one SRQ. gorxe and
// the kernel both implement it, so every test runs in both directions.
type verbsEnd interface {
	buffer() rxe.Remote
	// allowFlush allows FLUSH for visibility on the buffer, and both types on later QPs.
	allowFlush()
	load(offset int, data []byte)
	save(offset, length int) []byte
	createQP(t rxe.QPType, shared bool) (qpn uint32)
	connect(qpn uint32, p qpPath)
	attach(qpn uint32, group netip.Addr)
	recv(qpn uint32, id uint64, offset, length int)
	send(qpn uint32, r workRequest)
	bind(qpn uint32, id uint64, t rxe.MWType, offset, length int) (rkey uint32)
	poll() completion
}

type qpPath struct {
	src, dst netip.Addr
	peerQPN  uint32
	qpSettings
}

// qpSettings are the same at both ends.
type qpSettings struct {
	psn             roce.PSN
	mtu             roce.MTU
	timeout         roce.Timeout
	retry, rnrRetry int
	resources       int // of the responder; the requester's depth is always 16
}

type workRequest struct {
	id               uint64
	op               rxe.Op
	offset, length   int
	remote           rxe.Remote // its key is also the one to invalidate
	imm              uint32
	compareAdd, swap uint64
	placement        rxe.Placement
	wholeRegion      bool
}

type completion struct {
	id         uint64
	status     rxe.Status
	op         rxe.WCOp
	length     int
	flags      rxe.WCFlags
	imm        uint32 // or the invalidated key
	qpn, srcQP uint32
	cause      error
}

func orFatal(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// kernelEnd drives the guest's rxe0 through testdata/puppet.c, or else the device
// of gorxe exec, which plays the kernel.
type kernelEnd struct {
	t      *testing.T
	puppet *rig.Proc
	file   string
}

func newKernelEnd(t *testing.T, r *rig.Rig) *kernelEnd {
	return startPuppet(t, r.Guest, "")
}

func newExecEnd(t *testing.T, r *rig.Rig) *kernelEnd {
	k := startPuppet(t, r.Host, rig.Gorxe(t)+" exec -i "+rig.Interface+" --")
	t.Cleanup(func() { // and so gives the interface back
		k.puppet.WriteLine("exit")
		k.puppet.Wait(t)
	})
	return k
}

func startPuppet(t *testing.T, m *rig.Machine, prefix string) *kernelEnd {
	puppet := m.Start(t, "exec %s %s", prefix, rig.CompileC(t, "testdata/puppet.c"))
	return &kernelEnd{t, puppet, filepath.Join(rig.Dir(t), "data")}
}

func (k *kernelEnd) call(format string, args ...any) (results []uint64) {
	k.t.Helper()
	k.puppet.WriteLine(fmt.Sprintf(format, args...))
	for word := range strings.FieldsSeq(k.puppet.ReadLine(k.t)) {
		n, err := strconv.ParseUint(word, 10, 64)
		orFatal(k.t, err)
		results = append(results, n)
	}
	return results
}

func asGID(a netip.Addr) netip.Addr { return netip.AddrFrom16(a.As16()) }

func (k *kernelEnd) buffer() rxe.Remote {
	n := k.call("buffer")
	return rxe.Remote{Addr: n[0], RKey: uint32(n[1])}
}

func (k *kernelEnd) allowFlush() { k.call("allow_flush") }

func (k *kernelEnd) load(offset int, data []byte) {
	orFatal(k.t, os.WriteFile(k.file, data, 0o600))
	k.call("load %d %d %s", offset, len(data), k.file)
}

func (k *kernelEnd) save(offset, length int) []byte {
	k.call("save %d %d %s", offset, length, k.file)
	data, err := os.ReadFile(k.file)
	orFatal(k.t, err)
	return data
}

func (k *kernelEnd) createQP(t rxe.QPType, shared bool) uint32 {
	return uint32(k.call("qp %d %d", t, map[bool]int{true: 1}[shared])[0])
}

func (k *kernelEnd) connect(qpn uint32, p qpPath) {
	k.call("connect %d %d %d %d %d %d %d %d %v %v",
		qpn, p.peerQPN, p.psn, p.mtu.Code(), p.timeout, p.retry, p.rnrRetry, p.resources, asGID(p.src), asGID(p.dst))
}

func (k *kernelEnd) attach(qpn uint32, group netip.Addr) {
	k.call("attach %d %v %v", qpn, asGID(rig.GuestIPv4), asGID(group))
}

func (k *kernelEnd) recv(qpn uint32, id uint64, offset, length int) {
	k.call("recv %d %d %d %d", qpn, id, offset, length)
}

func (k *kernelEnd) send(qpn uint32, r workRequest) {
	if r.op == rxe.OpFlush {
		r.compareAdd, r.swap = uint64(r.placement), map[bool]uint64{true: 1}[r.wholeRegion]
	}
	k.call("send %d %d %d %d %d %d %d %d %d %d", qpn, r.id, r.op, r.offset, r.length, r.remote.Addr, r.remote.RKey, r.imm, r.compareAdd, r.swap)
}

func (k *kernelEnd) bind(qpn uint32, id uint64, t rxe.MWType, offset, length int) uint32 {
	return uint32(k.call("bind %d %d %d %d %d", qpn, id, t, offset, length)[0])
}

func (k *kernelEnd) poll() completion {
	k.t.Helper()
	n := k.call("poll")
	return completion{
		id: n[0], status: rxe.Status(n[1]), op: rxe.WCOp(n[2]), length: int(n[3]),
		flags: rxe.WCFlags(n[4]), imm: uint32(n[5]), qpn: uint32(n[6]), srcQP: uint32(n[7]),
	}
}

// gorxeEnd is a device on the host's interface.
type gorxeEnd struct {
	t   *testing.T
	dev *rxe.Device
	pd  *rxe.PD
	cq  *rxe.CQ
	srq *rxe.SRQ
	mr  *rxe.MR
	qps map[uint32]*gorxeQP
}

type gorxeQP struct {
	*rxe.QP
	ah      *rxe.AH
	peerQPN uint32
}

func newGorxeEnd(t *testing.T, r *rig.Rig, adjust ...func(*rxe.Config)) *gorxeEnd {
	cfg := rxe.Config{Link: link.Config{Namespace: r.Net.Path()}}
	for _, f := range adjust {
		f(&cfg)
	}
	dev, err := rxe.Open(rig.Interface, cfg)
	orFatal(t, err)
	return gorxeEndOn(t, dev)
}

// gorxeEndOn closes dev when the test ends.
func gorxeEndOn(t *testing.T, dev *rxe.Device) *gorxeEnd {
	var err error
	t.Cleanup(func() {
		if t.Failed() {
			c := dev.Counters()
			t.Logf("gorxe sent %d packets and received %d, with %d timeouts", c.PacketsSent, c.PacketsReceived, c.Timeouts)
			for _, d := range c.Drops {
				if d.Count > 0 {
					t.Logf("gorxe dropped %d: %s", d.Count, d.Meaning)
				}
			}
		}
		orFatal(t, dev.Close())
	})
	g := &gorxeEnd{t: t, dev: dev, qps: map[uint32]*gorxeQP{}}
	g.pd, err = dev.AllocPD()
	orFatal(t, err)
	g.cq, err = dev.CreateCQ(1024)
	orFatal(t, err)
	g.srq, err = g.pd.CreateSRQ(rxe.SRQConfig{})
	orFatal(t, err)
	g.mr, err = g.pd.RegisterMR(make([]byte, bufferSize), rxe.AccessLocalWrite|rxe.AccessRemote|rxe.AccessBindMW)
	orFatal(t, err)
	return g
}

func (g *gorxeEnd) buffer() rxe.Remote { return g.mr.Remote(0) }

func (g *gorxeEnd) allowFlush() {
	access := rxe.AccessLocalWrite | rxe.AccessRemote | rxe.AccessBindMW | rxe.AccessFlushGlobal
	orFatal(g.t, g.mr.Reregister(rxe.MRChange{Access: &access}))
}

func (g *gorxeEnd) load(offset int, data []byte) {
	_, err := g.mr.WriteAt(data, int64(offset))
	orFatal(g.t, err)
}

func (g *gorxeEnd) save(offset, length int) []byte {
	data := make([]byte, length)
	_, err := g.mr.ReadAt(data, int64(offset))
	orFatal(g.t, err)
	return data
}

func (g *gorxeEnd) createQP(t rxe.QPType, shared bool) uint32 {
	cfg := rxe.QPConfig{Type: t, SendCQ: g.cq, RecvCQ: g.cq}
	if shared {
		cfg.SRQ = g.srq
	}
	qp, err := g.pd.CreateQP(cfg)
	orFatal(g.t, err)
	g.qps[qp.Num()] = &gorxeQP{QP: qp}
	return qp.Num()
}

func (g *gorxeEnd) connect(qpn uint32, p qpPath) {
	qp := g.qps[qpn]
	index, err := g.dev.FindGID(p.src)
	orFatal(g.t, err)
	if qp.Config().Type == rxe.UD {
		qp.peerQPN = p.peerQPN
		qp.ah, err = g.pd.CreateAH(g.t.Context(), rxe.AHAttr{Dest: p.dst, GIDIndex: index})
		orFatal(g.t, err)
		orFatal(g.t, qp.Activate(qkey))
		return
	}
	local, peer := rxe.Endpoint{GID: p.src, QPN: qpn, PSN: p.psn, MTU: p.mtu}, rxe.Endpoint{GID: p.dst, QPN: p.peerQPN, PSN: p.psn, MTU: p.mtu}
	orFatal(g.t, qp.Connect(g.t.Context(), local, peer, func(a *rxe.QPAttr) {
		a.Timeout, a.RetryCount, a.RNRRetry = p.timeout, p.retry, p.rnrRetry
		a.MinRNRTimer, a.MaxRdAtomic, a.MaxDestRdAtomic = rnrTimer, 16, p.resources
	}))
}

func (g *gorxeEnd) attach(qpn uint32, group netip.Addr) {
	orFatal(g.t, g.qps[qpn].AttachMulticast(group, 0))
}

func (g *gorxeEnd) recv(qpn uint32, id uint64, offset, length int) {
	post := g.qps[qpn].PostRecv
	if g.qps[qpn].Config().SRQ != nil {
		post = g.srq.PostRecv
	}
	orFatal(g.t, post(rxe.RecvWR{ID: id, SGL: []rxe.SGE{g.mr.SGE(offset, length)}}))
}

func (g *gorxeEnd) send(qpn uint32, r workRequest) {
	qp := g.qps[qpn]
	wr := rxe.SendWR{
		ID: r.id, Op: r.op, Remote: r.remote, Imm: r.imm, InvalidateKey: r.remote.RKey,
		Compare: r.compareAdd, Add: r.compareAdd, Swap: r.swap, AH: qp.ah, DestQP: qp.peerQPN, QKey: qkey,
		Flush: rxe.Flush{Length: uint32(r.length), Placement: r.placement, WholeRegion: r.wholeRegion},
	}
	if r.length > 0 {
		wr.SGL = []rxe.SGE{g.mr.SGE(r.offset, r.length)}
	}
	orFatal(g.t, qp.PostSend(wr))
}

func (g *gorxeEnd) bind(qpn uint32, id uint64, t rxe.MWType, offset, length int) uint32 {
	mw, err := g.pd.AllocMW(t)
	orFatal(g.t, err)
	b := &rxe.Binding{MW: mw, MR: g.mr, Addr: g.mr.Remote(offset).Addr, Length: uint64(length), Access: rxe.AccessRemote, Key: rxe.NextKey(mw.Key())}
	orFatal(g.t, g.qps[qpn].PostSend(rxe.SendWR{ID: id, Op: rxe.OpBindMW, Bind: b}))
	return b.Key
}

func (g *gorxeEnd) poll() completion {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), rig.Patience)
	defer cancel()
	wcs := make([]rxe.WC, 1)
	_, err := g.cq.Wait(ctx, wcs)
	orFatal(g.t, err)
	wc := wcs[0]
	return completion{wc.ID, wc.Status, wc.Op, wc.ByteLen, wc.Flags, wc.Imm | wc.InvalidatedKey, wc.QP.Num(), wc.SrcQP, wc.Err}
}
