package transport_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ladder"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

var ack, nak, data = ladder.Ack, ladder.Nak, ladder.Data

const (
	scriptQPN     = 0x1234
	outPSN, inPSN = ladder.OutPSN, ladder.InPSN
	scriptMTU     = 256
	ackTimeout    = 4096 << 14 * time.Nanosecond

	bufKey     = 1
	endlessKey = 2 // memory of any size, which reads as whatever the buffer held
)

// script drives one RC QP, and plays its peer packet by packet. It is also the QP's
// host, link, memory and clock.
type script struct {
	t      *testing.T
	qp     *transport.QP
	now    transport.Time
	header roce.Header // of the packets to the QP

	buf     []byte // registered as bufKey, at address 0
	revoked bool
	linkErr error
	recvs   []transport.Recv
	done    []transport.Completion
	dropped [drop.Count]int
	woken   bool
	out     transport.Batch
	wire    []packet // sent since the last drain
	got     []packet // from the last drain
}

type packet struct {
	header roce.Header
	data   []byte
	alone  bool
}

func newScript(t *testing.T, adjust ...func(*transport.QP)) *script {
	local, peer := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	s := &script{t: t, now: time.Hour, header: roce.Header{Src: peer, Dst: local}, buf: make([]byte, 1<<20)}
	rand.NewChaCha8([32]byte{}).Read(s.buf)
	s.qp = &transport.QP{
		Config: transport.Config{Service: roce.ServiceRC, QPN: 17, Wired: true, Host: s, Driver: s, Memory: s, Counters: new(transport.Counters)},
		Params: transport.Params{
			Path: transport.Path{Header: roce.Header{Src: local, Dst: peer, DstMAC: roce.MAC{2}}}, MTU: scriptMTU, DestQP: scriptQPN,
			Access:  transport.RemoteWrite | transport.RemoteRead | transport.RemoteAtomic,
			Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 12, MaxRdAtomic: 16, MaxDestRdAtomic: 16,
		},
	}
	for _, f := range adjust {
		f(s.qp)
	}
	s.qp.SetPeer(new(transport.Peer))
	s.qp.SetSendPSN(outPSN)
	s.qp.SetRecvPSN(inPSN)
	s.qp.SetState(transport.RTS)
	return s
}

func (s *script) LinkRoom(*transport.Path) int     { return math.MaxInt32 }
func (s *script) Wake()                            { s.woken = true }
func (s *script) Complete(c *transport.Completion) { s.done = append(s.done, *c) }
func (s *script) StateChanged(transport.State)     {}
func (s *script) Raise(transport.Event, error)     {}
func (s *script) Commit() (int, error)             { return 0, nil }
func (s *script) Dropped(r drop.Reason, n int)     { s.dropped[r] += n }
func (s *script) Invalidate(uint32) error          { return errors.ErrUnsupported }

func (s *script) TakeRecv(r *transport.Recv) bool {
	if len(s.recvs) == 0 {
		return false
	}
	*r, s.recvs = s.recvs[0], s.recvs[1:]
	return true
}

func (s *script) Check(key uint32, addr uint64, length int, _ transport.Access) error {
	if key != endlessKey && (s.revoked || key != bufKey || addr+uint64(length) > uint64(len(s.buf))) {
		return fmt.Errorf("%d bytes at %#x are outside key %d", length, addr, key)
	}
	return nil
}

func (s *script) Flush(key uint32, addr uint64, length int, access transport.Access) error {
	return s.Check(key, addr, length, access)
}

func (s *script) Fill(run roce.Run, h *roce.Header, key uint32, addr uint64, length int, access transport.Access) bool {
	ok := key == bufKey && s.Check(key, addr, length, access) == nil
	if ok {
		run.Fill(h, s.buf[addr:])
	}
	return ok
}

func (s *script) Copy(parts [][]byte, key uint32, addr uint64, access transport.Access, store bool) (queued bool, err error) {
	if err := s.Check(key, addr, len(slices.Concat(parts...)), access); err != nil || key != bufKey {
		return false, err
	}
	for _, part := range parts {
		if store {
			copy(s.buf[addr:], part)
		} else {
			copy(part, s.buf[addr:])
		}
		addr += uint64(len(part))
	}
	return false, nil
}

func (s *script) Atomic(op transport.Op, key uint32, addr, _, add uint64) (uint64, error) {
	if op != transport.OpFetchAdd || key != bufKey {
		return 0, errors.ErrUnsupported
	}
	old := binary.NativeEndian.Uint64(s.buf[addr:])
	binary.NativeEndian.PutUint64(s.buf[addr:], old+add)
	return old, nil
}

// transmit sends one batch, and reports whether the QP has more.
func (s *script) transmit() bool {
	s.woken = false
	more := s.qp.Transmit(s.now, &s.out)
	for _, f := range s.out.Frames {
		h := s.out.Header
		if h.ID = f.ID; !f.Sealed {
			f.Seal(&h)
		}
		for run := f.Run; len(run.Data) > 0 && s.linkErr == nil; h.ID++ {
			s.wire = append(s.wire, packet{h, slices.Clone(run.First()), f.Alone})
			_, run = run.Cut(1)
		}
	}
	if s.out.Len > 0 {
		s.qp.Sent(s.linkErr)
	}
	s.out.Reset()
	return more || s.woken
}

func (s *script) transmitAll() {
	for s.transmit() {
	}
}

// sleep moves the clock on, from deadline to deadline.
func (s *script) sleep(d time.Duration) {
	end := s.now + d
	for at := s.qp.Deadline(); at != 0 && at <= end; at = s.qp.Deadline() {
		s.now = max(s.now, at)
		s.qp.Expire(s.now)
		s.transmitAll()
	}
	s.now = end
}

func (s *script) post(requests ...transport.Send) {
	for _, w := range requests {
		*s.qp.Post() = w
	}
	s.transmitAll()
}

func (s *script) postRecv(id uint64, offset, length int) {
	s.recvs = append(s.recvs, transport.Recv{ID: id, SGL: sgl(offset, length)})
}

// send delivers the packets one at a time. Their PSNs count from the first.
func (s *script) send(packets ...roce.Packet) {
	for _, p := range packets {
		s.sendBatch(p)
	}
}

// sendBatch delivers the packets together, in runs where their lengths allow, so that the
// QP answers only if its batch fills up.
func (s *script) sendBatch(packets ...roce.Packet) {
	var runs []roce.Run
	for _, p := range packets {
		first := inPSN
		if p.Opcode.Traits().Any(roce.IsResponse) {
			first = outPSN
		}
		p.PSN, p.PKey = first.Add(int(p.PSN)), roce.DefaultPKey
		data := p.Append(nil, &s.header)
		if n := len(runs); n == 0 || runs[n-1].Segment != len(data) {
			runs = append(runs, roce.Run{Segment: len(data)})
		}
		runs[len(runs)-1].Data = append(runs[len(runs)-1].Data, data...)
	}
	for _, run := range runs {
		for len(run.Data) > 0 {
			var parsed roce.Packet // without the fields that the opcode does not carry
			if err := parsed.Parse(run.First()); err != nil {
				s.t.Fatal(err)
			}
			taken, reason := s.qp.Receive(s.now, &s.header, &parsed, run, &s.out)
			if s.dropped[reason] += taken; !s.qp.HasRoom(&s.out) {
				s.transmit()
			}
			_, run = run.Cut(taken)
		}
	}
	s.transmitAll()
}

// drain describes what the QP has sent since the last call.
func (s *script) drain() (lines []string) {
	s.t.Helper()
	s.got, s.wire = s.wire, nil
	for i := range s.got {
		lines = append(lines, ladder.Describe(s.packet(i)))
	}
	return lines
}

// expectWire checks what the QP has sent since the last drain: nothing, if want is empty.
func (s *script) expectWire(want ...string) {
	s.t.Helper()
	if got := s.drain(); !slices.Equal(got, want) {
		s.t.Fatalf("the QP sent\n\t%s\nwant\n\t%s", strings.Join(got, "\n\t"), strings.Join(want, "\n\t"))
	}
}

func (s *script) packet(i int) (p roce.Packet) {
	s.t.Helper()
	if err := p.Parse(s.got[i].data); err != nil || !roce.Verify(&s.got[i].header, s.got[i].data) {
		s.t.Fatalf("packet %d has a bad ICRC or header: %v", i, err)
	}
	return p
}

// expect checks the next completion, and the words of its cause.
func (s *script) expect(id uint64, status transport.Status, words ...string) {
	s.t.Helper()
	if len(s.done) == 0 || s.done[0].ID != id || s.done[0].Status != status {
		s.t.Fatalf("the completions are %+v, want first request %d with status %d", s.done, id, status)
	}
	for _, w := range words {
		if cause := fmt.Sprint(s.done[0].Cause); !strings.Contains(cause, w) {
			s.t.Errorf("the cause %q lacks %q", cause, w)
		}
	}
	s.done = s.done[1:]
}

func (s *script) expectNothing() {
	s.t.Helper()
	if len(s.done) != 0 {
		s.t.Fatalf("the completions are %+v, want none", s.done)
	}
}

func (s *script) expectDrops(reason drop.Reason, want int) {
	s.t.Helper()
	if got := s.dropped[reason]; got != want {
		s.t.Fatalf("%d packets dropped as %v, want %d", got, reason, want)
	}
}

func (s *script) expectState(want transport.State) {
	s.t.Helper()
	if got := s.qp.State(); got != want {
		s.t.Fatalf("the QP is in state %d, want %d", got, want)
	}
}

// at aims a request at length bytes of the script's memory.
func at(p roce.Packet, offset, length int) roce.Packet {
	p.Addr, p.RKey, p.Length = uint64(offset), bufKey, uint32(length)
	return p
}

func sgl(offset, length int) []transport.SGE {
	return []transport.SGE{{Addr: uint64(offset), Length: uint32(length), LKey: bufKey}}
}

func request(id uint64, op transport.Op, length int) transport.Send {
	return transport.Send{ID: id, Op: op, Signaled: true, Length: length, SGL: sgl(int(id)<<12, length), Addr: 0x1000, RKey: 0x77}
}
