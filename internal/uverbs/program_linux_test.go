package uverbs_test

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"io"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	le      = binary.LittleEndian
	ownAddr = netip.MustParseAddr("192.0.2.1")
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// host is a device with a server on it.
type host struct {
	link    *link.Memory
	dev     *rxe.Device
	manager *cm.Manager
	server  *uverbs.Server
}

func newHost(t testing.TB) *host {
	wire := link.NewLoopback(gidtable.Interface{}, netip.PrefixFrom(ownAddr, 24))
	return startHost(t, wire, wire)
}

// newSharedHost returns a host whose device is a daemon's, and the way to end that.
func newSharedHost(t testing.TB) (_ *host, stopDaemon func()) {
	wire, socket := link.NewLoopback(gidtable.Interface{}, netip.PrefixFrom(ownAddr, 24)), "@gorxe/test-"+rand.Text()
	d := must(daemon.Start(daemon.Config{Links: []link.Link{wire}, Socket: socket}))
	t.Cleanup(func() { d.Close() })
	return startHost(t, wire, must(attach.Dial(t.Context(), daemon.Target{Socket: socket}))), func() { d.Close() }
}

func startHost(t testing.TB, wire *link.Memory, l link.Link) *host {
	h := &host{link: wire, dev: must(rxe.New(l, rxe.Config{}))}
	h.manager = must(cm.New(cm.Config{}, h.dev))
	h.server = uverbs.NewServer(h.manager)
	t.Cleanup(func() { h.manager.Close(); h.dev.Close() })
	return h
}

// bothWays runs a test on a device of its own, and on a daemon's.
func bothWays(t *testing.T, test func(t *testing.T, h *host, p *program)) {
	t.Run("direct", func(t *testing.T) {
		h := newHost(t)
		test(t, h, newProgram(t, h.server.Connect))
	})
	t.Run("shared", func(t *testing.T) {
		h, _ := newSharedHost(t)
		test(t, h, newProgram(t, h.server.Connect))
	})
}

// The files that a program has open.
const (
	verbsFile uverbs.File = iota + 1
	cmFile
	channelFile
)

// program plays the supervisor and the provider, with a context, a PD and a region.
type program struct {
	t       testing.TB
	backend uverbs.Backend
	spaces  procmem.Spaces
	rings   *os.File
	pd      uint32
	buf     []byte
	mr      abi.RegMRReply
	psn     uint32 // the first of its QPs

	mu      sync.Mutex
	notices []uverbs.Notice
}

func ringFile() *os.File {
	memory := must(unix.MemfdCreate("rings", unix.MFD_CLOEXEC))
	defer unix.Close(memory)
	f := must(os.OpenFile("/proc/self/fd/"+strconv.Itoa(memory), os.O_RDWR, 0)) // inotify does not see the first description
	f.Truncate(shm.RingSpace)
	f.Seek(0, io.SeekEnd)
	return f
}

func newProgram(t testing.TB, connect uverbs.Connector) *program {
	p := &program{t: t, rings: ringFile()}
	p.buf = must(unix.Mmap(-1, 0, 1<<16, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	p.backend = must(connect(func(n uverbs.Notice) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.notices = append(p.notices, n)
	}))
	t.Cleanup(func() { p.backend.Close(); p.rings.Close(); unix.Munmap(p.buf) })
	lent := os.NewFile(uintptr(must(unix.Dup(int(p.rings.Fd())))), "rings")
	p.ok(p.backend.Do(uverbs.Request{Action: uverbs.OpenVerbs, File: verbsFile, Descriptor: lent}))
	p.ok(p.backend.Do(uverbs.Request{Action: uverbs.OpenCM, File: cmFile}))
	p.ok(p.verb(abi.GetContext, nil))
	p.pd = le.Uint32(p.ok(p.verb(abi.AllocPD, nil)))
	p.mr = must(abi.Decode[abi.RegMRReply](p.ok(p.register(abi.RegMR, abi.Encode(p.region(0, len(p.buf)))))))
	return p
}

func (p *program) ok(r uverbs.Reply) []byte {
	p.t.Helper()
	if r.Errno != 0 {
		p.t.Fatalf("%v: %s", r.Errno, r.Why)
	}
	return r.Data
}

func (p *program) refused(r uverbs.Reply, errno syscall.Errno) {
	p.t.Helper()
	if r.Errno != errno || r.Why == "" {
		p.t.Fatalf("got %q (%s), want %q and a reason", r.Errno, r.Why, errno)
	}
}

// command decodes a body, with as much room for the reply's core as the library gives.
func command(op abi.Op, extended bool, body []byte) (abi.Command, error) {
	core := cmp.Or(map[abi.Op]int{abi.CreateCQ: 8, abi.CreateQP: 32}[op], 256)
	return abi.NewCommand(op, extended, body, [2]abi.Buffer{{Addr: 0x1000, Size: core}, {Addr: 0x2000, Size: 32}})
}

func plainCommand(op abi.Op, body []byte) abi.Command { return must(command(op, false, body)) }

func (p *program) do(c abi.Command) uverbs.Reply {
	return p.backend.Do(uverbs.Request{Action: uverbs.Write, File: verbsFile, Verbs: c, Ref: channelFile})
}

func (p *program) verb(op abi.Op, body []byte) uverbs.Reply { return p.do(plainCommand(op, body)) }

func words(w ...uint32) []byte { return abi.Encode(w) }

func (p *program) addr(offset int) uint64 { return uint64(uintptr(unsafe.Pointer(&p.buf[offset]))) }

func (p *program) region(offset, length int) abi.RegMRRequest {
	access := uint32(rxe.AccessLocalWrite | rxe.AccessRemote)
	return abi.RegMRRequest{Range: abi.Range{Start: p.addr(offset), Length: uint64(length), IOVA: p.addr(offset)}, PD: p.pd, Access: access}
}

func (p *program) register(op abi.Op, body []byte) uverbs.Reply {
	return p.registerIn(os.Getpid(), op, body)
}

func (p *program) registerIn(pid int, op abi.Op, body []byte) uverbs.Reply {
	space := must(p.spaces.Open(pid, pid))
	defer space.Release()
	return p.backend.Do(uverbs.Request{Action: uverbs.Write, File: verbsFile, Verbs: plainCommand(op, body), Memory: space})
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// notice takes out the first notice that matches, and reports whether there was one.
func (p *program) notice(match func(uverbs.Notice) bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.notices, match)
	if i >= 0 {
		p.notices = slices.Delete(p.notices, i, i+1)
	}
	return i >= 0
}

func (p *program) awaitAsync(event rxe.EventType, user uint64) {
	p.t.Helper()
	eventually(p.t, event.String(), func() bool {
		return p.notice(func(n uverbs.Notice) bool { return n.Kind == uverbs.Async && n.Type == uint32(event) && n.User == user })
	})
}

// mapRing maps a ring, and reads its shape there as the provider does.
func (p *program) mapRing(m abi.Mapping) *testRing {
	mem := must(unix.Mmap(int(p.rings.Fd()), int64(m.Offset), int(m.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	p.t.Cleanup(func() { unix.Munmap(mem) })
	return &testRing{abi.OpenRing(mem, must(abi.Decode[abi.Geometry](mem))), mem}
}

type testRing struct {
	abi.Ring
	mem []byte
}

// ringIn maps the ring that a reply names in its nth mapping from the end.
func (p *program) ringIn(r uverbs.Reply, n int) *testRing {
	return p.mapRing(must(abi.Decode[abi.Mapping](p.ok(r)[len(r.Data)-n*binary.Size(abi.Mapping{}):])))
}

type testCQ struct {
	*program
	handle uint32
	ring   *testRing
}

const (
	cqUser  = 0xc0
	qpUser  = 0xd0
	srqUser = 0xe0
)

func (p *program) newCQ(entries uint32) *testCQ {
	r := p.verb(abi.CreateCQ, abi.Encode(abi.CreateCQRequest{User: cqUser, Entries: entries}))
	return &testCQ{p, le.Uint32(p.ok(r)), p.ringIn(r, 1)}
}

func (c *testCQ) waiting() uint32 { return c.ring.Between(c.ring.Consumer(), c.ring.Producer()) }

func (c *testCQ) expect(id uint64, oneOf ...rxe.Status) abi.CQE {
	c.t.Helper()
	eventually(c.t, "a completion", func() bool { return c.waiting() > 0 })
	e := abi.ReadCQE(c.ring.Slot(c.ring.Consumer()))
	c.ring.SetConsumer(c.ring.Consumer() + 1)
	if e.WRID != id || !slices.Contains(oneOf, rxe.Status(e.Status)) {
		c.t.Fatalf("request %d completed with %v, want request %d and %v", e.WRID, rxe.Status(e.Status), id, oneOf)
	}
	return e
}

type testQP struct {
	*program
	abi.CreateQPReply
	sends, recvs *testRing
}

func (p *program) createQP(cq *testCQ) uverbs.Reply {
	return p.verb(abi.CreateQP, abi.Encode(abi.CreateQPRequest{
		User: qpUser, PD: p.pd, SendCQ: cq.handle, RecvCQ: cq.handle, Type: uint8(rxe.RC),
		Caps: abi.QPCaps{SendWR: 7, RecvWR: 7, SendSGE: 1, RecvSGE: 1},
	}))
}

// newQP returns an RC QP that is connected to itself.
func (p *program) newQP(cq *testCQ) *testQP {
	r := p.createQP(cq)
	q := &testQP{p, must(abi.Decode[abi.CreateQPReply](p.ok(r))), p.ringIn(r, 1), p.ringIn(r, 2)}
	q.connect()
	return q
}

func (q *testQP) connect() {
	q.move(rxe.StateInit, rxe.AttrPKeyIndex|rxe.AttrPort|rxe.AttrAccess)
	q.move(rxe.StateRTR, rxe.AttrAH|rxe.AttrPathMTU|rxe.AttrDestQP|rxe.AttrRQPSN|rxe.AttrMaxDestRdAtomic|rxe.AttrMinRNRTimer)
	q.move(rxe.StateRTS, rxe.AttrSQPSN|rxe.AttrTimeout|rxe.AttrRetryCount|rxe.AttrRNRRetry|rxe.AttrMaxRdAtomic)
}

func (q *testQP) move(state rxe.State, mask rxe.QPAttrMask) {
	q.t.Helper()
	q.ok(q.verb(abi.ModifyQP, abi.Encode(abi.ModifyQPRequest{
		Handle: q.Handle, Mask: uint32(mask | rxe.AttrState),
		Dest: abi.Destination{DGID: ownAddr.As16(), SGIDIndex: 1, IsGlobal: 1, Port: 1},
		QPValues: abi.QPValues{
			State: uint8(state), Port: 1, PathMTU: 3, DestQPN: q.QPN, SQPSN: q.psn, RQPSN: q.psn, Access: uint32(rxe.AccessRemote),
			MinRNRTimer: 12, Timeout: 18, RetryCount: 7, RNRRetry: 7, MaxRdAtomic: 1, MaxDestRdAtomic: 1,
		},
	})))
}

const signaled = 2

// send posts a request for the first 100 bytes of the region, after edit has seen it.
func (q *testQP) send(id uint64, op rxe.Op, flags uint32, edit ...func(slot []byte)) {
	q.t.Helper()
	q.stage(id, op, flags, edit...)
	q.doorbell()
}

func (q *testQP) doorbell() { must(q.rings.Write(abi.Doorbell(q.Handle))) }

// stage is send without the doorbell.
func (q *testQP) stage(id uint64, op rxe.Op, flags uint32, edit ...func(slot []byte)) {
	slot := q.sends.Slot(q.sends.Producer())
	clear(slot)
	copy(slot, abi.Append(abi.Encode(id), []uint32{0, uint32(op), flags}))
	copy(slot[24:], abi.Append(abi.Encode(q.addr(8192)), q.mr.RKey))
	le.PutUint32(slot[196:], 1)
	copy(slot[abi.SendWQESize:], abi.Encode(abi.SGE{Addr: q.addr(0), Length: 100, LKey: q.mr.LKey}))
	for _, f := range edit {
		f(slot)
	}
	q.sends.SetProducer(q.sends.Producer() + 1)
}

func (q *testQP) recv(id uint64) { q.recvIn(q.recvs, id) }

func (p *program) recvIn(ring *testRing, id uint64) {
	slot := ring.Slot(ring.Producer())
	le.PutUint64(slot, id)
	le.PutUint32(slot[28:], 1)
	copy(slot[abi.RecvWQESize:], abi.Encode(abi.SGE{Addr: p.addr(4096), Length: 4096, LKey: p.mr.LKey}))
	ring.SetProducer(ring.Producer() + 1)
}

// newSharingQP returns an RC QP that is connected to itself, and whose recvs are those of an SRQ.
func (p *program) newSharingQP(cq *testCQ, receives uint32) (q *testQP, srq uint32) {
	made := must(abi.Decode[abi.CreateSRQReply](p.ok(p.verb(abi.CreateSRQ,
		abi.Encode(abi.CreateSRQRequest{User: srqUser, PD: p.pd, SRQAttr: abi.SRQAttr{MaxWR: receives, MaxSGE: 1}})))))
	r := p.verb(abi.CreateQP, abi.Encode(abi.CreateQPRequest{
		User: qpUser, PD: p.pd, SendCQ: cq.handle, RecvCQ: cq.handle, Type: uint8(rxe.RC),
		SRQ: made.Handle, HasSRQ: 1, Caps: abi.QPCaps{SendWR: 7, SendSGE: 1},
	}))
	q = &testQP{p, must(abi.Decode[abi.CreateQPReply](p.ok(r))), p.ringIn(r, 1), p.mapRing(made.Ring)}
	q.connect()
	return q, made.Handle
}

func parseCM(op abi.CMOp, body []byte) (abi.CMCommand, error) {
	return abi.ParseCMCommand(append(abi.Append(abi.Encode(uint32(op)), []uint16{uint16(len(body)), 512}), body...))
}

func cmRequest(file uverbs.File, op abi.CMOp, body []byte) uverbs.Request {
	return uverbs.Request{Action: uverbs.Write, File: file, CM: must(parseCM(op, body))}
}

func (p *program) ucma(op abi.CMOp, body []byte) uverbs.Reply {
	if _, err := parseCM(op, body); err != nil { // as the supervisor does
		return uverbs.Reply{Errno: syscall.EINVAL, Why: err.Error()}
	}
	return p.backend.Do(cmRequest(cmFile, op, body))
}

func (p *program) newID(user uint64) uint32 {
	return p.newIDIn(mad.PortSpaceTCP, user)
}

func (p *program) newIDIn(space mad.PortSpace, user uint64) uint32 {
	return le.Uint32(p.ok(p.ucma(abi.CreateID, abi.Encode(abi.CreateIDRequest{User: user, PortSpace: uint16(space)}))))
}

// resolve gives an ID the device's address as its destination, and leaves the event unread.
func (p *program) resolve(id uint32) {
	dst := abi.NewSockAddr(netip.AddrPortFrom(ownAddr, 7174), 0)
	p.ok(p.ucma(abi.ResolveIP, abi.Encode(abi.ResolveIPRequest{Dst: dst, ID: id, TimeoutMS: 30000})))
}

func (p *program) event(want cm.EventType, user uint64) abi.CMEvent {
	p.t.Helper()
	var r uverbs.Reply
	eventually(p.t, want.String(), func() bool {
		r = p.ucma(abi.GetEvent, make([]byte, 8))
		return r.Errno != syscall.EAGAIN
	})
	e := must(abi.Decode[abi.CMEvent](p.ok(r)))
	if e.Type != uint32(want) || e.User != user {
		p.t.Fatalf("got %v for %d, want %v for %d", cm.EventType(e.Type), e.User, want, user)
	}
	return e
}
