package perf

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gorxe/gorxe/rxe"
)

// patternLen is how much of a message to verify is made at a time.
const patternLen = 64 << 10

// roundTrips is the workload that times or verifies messages, one at a time on
// each lane. A lane sends from its own slot of the buffer, and gets data back in
// the slot after that.
type roundTrips struct {
	*client
	begun    time.Time
	trips    []trip
	times    histogram
	patterns *rand.ChaCha8
	pattern  []byte
}

type trip struct {
	sgl     [2]rxe.SGE // out and in
	started time.Duration
	counter uint64 // the last value of the lane's atomic word
}

func newRoundTrips(c *client) *roundTrips {
	r := &roundTrips{client: c, begun: time.Now(), trips: make([]trip, c.QPs), patterns: rand.NewChaCha8([32]byte{}), pattern: make([]byte, min(c.Size, patternLen))}
	for i := range r.trips {
		r.trips[i].sgl = [2]rxe.SGE{c.mr.SGE(2*i*c.Size, c.Size), c.mr.SGE((2*i+1)*c.Size, c.Size)}
	}
	return r
}

func (*roundTrips) depth() (rounds, messages int) { return 1, 1 }

func (r *roundTrips) slots(i int) (out, in []byte) {
	both := r.buf[2*i*r.Size:][:2*r.Size]
	return both[:r.Size], both[r.Size:]
}

func (r *roundTrips) start(i int, l *lane) error {
	t, id := &r.trips[i], uint64(i)
	// A READ that is verified needs something to read, which its first round writes.
	fresh := r.Verify && (r.Op == Write || r.Op == Send || r.Op == Read && l.messages == 0)
	for at := 0; fresh && at < r.Size; at += len(r.pattern) {
		part := r.pattern[:min(len(r.pattern), r.Size-at)]
		_, _ = r.patterns.Read(part)
		if _, err := r.mr.WriteAt(part, int64(2*i*r.Size+at)); err != nil {
			return err
		}
	}
	if _, in := r.slots(i); r.Verify {
		clear(in)
	}
	remote := rxe.Remote{Addr: l.remote.Addr + uint64(i*r.Size), RKey: l.remote.RKey}
	out := rxe.SendWR{ID: id, Op: rxe.OpWrite, Flags: rxe.SendUnsignaled, SGL: t.sgl[:1], Remote: remote}
	in := rxe.SendWR{ID: id, Op: verbs[r.Op], SGL: t.sgl[1:], Remote: remote, Add: 1}
	t.started = time.Since(r.begun)
	switch {
	case r.Op == Send:
		if err := l.qp.PostRecv(rxe.RecvWR{ID: id, SGL: in.SGL}); err != nil {
			return err
		}
		if out.Op = rxe.OpSend; r.Signalled {
			out.ID, out.Flags = noRound, 0
		}
		return l.qp.PostSend(out)
	case fresh:
		in.Op = rxe.OpRead
		return l.qp.PostSend(out, in)
	case r.Op == Write:
		out.Flags = 0
		return l.qp.PostSend(out)
	}
	return l.qp.PostSend(in)
}

func (r *roundTrips) finish(i int, l *lane) error {
	t := &r.trips[i]
	r.times.add(time.Since(r.begun) - t.started)
	out, in := r.slots(i)
	switch {
	case !r.Verify:
	case r.Op == Atomic:
		got, want := binary.NativeEndian.Uint64(in), t.counter+1
		if t.counter = got; l.messages > 0 && got != want {
			return fmt.Errorf("verification failed: fetch-and-add %d on QP %d returned %d, not %d", l.messages+1, l.qp.Num(), got, want)
		}
	case !bytes.Equal(in, out):
		at := 0
		for in[at] == out[at] {
			at++
		}
		return fmt.Errorf("verification failed: byte %d of message %d on QP %d is %#02x, not %#02x", at, l.messages+1, l.qp.Num(), in[at], out[at])
	}
	return nil
}
