package rxe_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// vectorMemory is a VectorMemory that ends where its data does.
type vectorMemory struct {
	foreignMemory
	calls int
}

func (m *vectorMemory) ReadParts(parts []rxe.MemoryPart) (int, error) { return m.each(parts, m.ReadAt) }
func (m *vectorMemory) WriteParts(parts []rxe.MemoryPart) (int, error) {
	return m.each(parts, m.WriteAt)
}

func (m *vectorMemory) each(parts []rxe.MemoryPart, move func([]byte, int64) (int, error)) (total int, err error) {
	m.calls++
	for _, part := range parts {
		n, _ := move(part.Data, part.Offset)
		if total += n; n < len(part.Data) {
			return total, errors.New("no page")
		}
	}
	return total, nil
}

// useVectorMemory replaces the host's MR with one of 64 KiB, of which size bytes are there.
func (h *host) useVectorMemory(size int) *vectorMemory {
	m := &vectorMemory{foreignMemory: foreignMemory{data: make([]byte, size)}}
	h.mr = must(h.pd.RegisterMemory(m, 0, 64<<10, allAccess))
	return m
}

func TestSmallRequestsShareOneCopy(t *testing.T) {
	const count, size = 16, 64
	for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpSend, rxe.OpRead} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			from, to := a.useVectorMemory(count*size), b.useVectorMemory(count*size)
			if op == rxe.OpRead {
				from, to = to, from
			}
			for i := range from.data {
				from.data[i] = byte(i / 7)
			}
			qa, qb := connect(a, b, rxe.RC)
			var list []rxe.SendWR
			for i := range count {
				list = append(list, rxe.SendWR{ID: uint64(i), Op: op, SGL: a.sgl(i*size, size), Remote: b.mr.Remote(i * size)})
				b.postRecv(qb, uint64(i), i*size, size)
			}
			a.post(qa, list...)
			for i := range uint64(count) {
				a.expect(i, rxe.StatusSuccess)
			}
			if from.calls != 1 || to.calls != 1 || !bytes.Equal(from.data, to.data) {
				t.Errorf("%v: %d calls to read and %d to write, and equal is %t", op, from.calls, to.calls, bytes.Equal(from.data, to.data))
			}
		})
	}
}

// The third of four requests in one batch meets a missing page, at one end or the other.
func TestFailedCopyBlamesItsOwnRequest(t *testing.T) {
	const ok, flushed = rxe.StatusSuccess, rxe.StatusFlushed
	for _, c := range []struct {
		op       rxe.Op
		local    bool
		want     rxe.Status
		receives []rxe.Status
	}{
		{rxe.OpWrite, true, rxe.StatusLocalProtection, nil},
		{rxe.OpRead, true, rxe.StatusLocalProtection, nil},
		{rxe.OpSend, true, rxe.StatusLocalProtection, []rxe.Status{ok, ok}},
		{rxe.OpWrite, false, rxe.StatusRemoteAccess, []rxe.Status{flushed, flushed, flushed, flushed}},
		{rxe.OpRead, false, rxe.StatusRemoteAccess, []rxe.Status{flushed, flushed, flushed, flushed}},
		{rxe.OpSend, false, rxe.StatusRemoteOperation, []rxe.Status{ok, ok, rxe.StatusLocalProtection, flushed}},
		{rxe.OpWriteImm, false, rxe.StatusRemoteAccess, []rxe.Status{ok, ok, rxe.StatusLocalAccess, flushed}},
	} {
		t.Run(c.op.String()+map[bool]string{true: " local", false: " remote"}[c.local], func(t *testing.T) {
			twoHosts(t, func(t *testing.T, a, b *host) {
				sizes := map[bool]int{c.local: 1000, !c.local: 2000}
				near, far := a.useVectorMemory(sizes[true]), b.useVectorMemory(sizes[false])
				from, to := near, far
				if c.op == rxe.OpRead {
					from, to = far, near
				}
				copy(from.data, slices.Repeat([]byte{1}, 2000))
				qa, qb := connect(a, b, rxe.RC)
				var list []rxe.SendWR
				for i, at := range []int{0, 100, 1500, 200} {
					list = append(list, rxe.SendWR{ID: uint64(i), Op: c.op, SGL: a.sgl(at, 100), Remote: b.mr.Remote(at)})
					b.postRecv(qb, uint64(i), at, 100)
				}
				list[2].Flags = rxe.SendUnsignaled
				a.post(qa, list...)
				for i, status := range []rxe.Status{ok, ok, c.want, flushed} {
					a.expect(uint64(i), status)
				}
				for i, status := range c.receives {
					b.expect(uint64(i), status)
				}
				a.expectNothing()
				b.expectNothing()
				if moved := bytes.Count(to.data, []byte{1}); moved != 200 {
					t.Errorf("%d bytes arrived, want those of the first two requests", moved)
				}
			})
		})
	}
}

// embedder has a link's optional methods too, but expects single packets.
type embedder struct {
	*link.Memory
	check func(link.Packet)
}

func (l embedder) Send(packets []link.Packet) (int, error) {
	for _, p := range packets {
		l.check(p)
	}
	return l.Memory.Send(packets)
}

// In memory packets travel as runs without ICRCs, which nobody who looks may notice.
func TestOnlookersSeeSinglePacketsWithICRCs(t *testing.T) {
	for name, wrap := range map[string]func(*link.Memory, func(link.Packet)) link.Link{
		"a wrapper": func(l *link.Memory, check func(link.Packet)) link.Link { return embedder{l, check} },
		"a capture": func(l *link.Memory, check func(link.Packet)) link.Link {
			c := link.NewCapture(l)
			c.Attach(func(r link.Record) { check(r.Packet) })
			return c
		},
	} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			var payload int
			check(t, b.dev.Close())
			b.start(wrap(b.wire.Reopen(), func(packet link.Packet) {
				var p roce.Packet
				if p.Parse(packet.Data) != nil || packet.Segment != 0 || packet.Unsealed || !roce.Verify(&packet.Header, packet.Data) {
					t.Errorf("%s sees %d bytes with Segment %d and Unsealed %t, or a wrong ICRC", name, len(packet.Data), packet.Segment, packet.Unsealed)
				}
				payload += len(p.Payload)
			}), rxe.Config{})
			qa, _ := connect(a, b, rxe.RC)
			for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpRead} {
				a.post(qa, rxe.SendWR{Op: op, SGL: a.sgl(0, 100_001), Remote: b.mr.Remote(0)})
				a.expect(0, rxe.StatusSuccess)
			}
			if synctest.Wait(); payload != map[string]int{"a wrapper": 100_001, "a capture": 200_002}[name] {
				t.Errorf("%s saw %d bytes of payload", name, payload)
			}
		})
	}
}
