package perf

import (
	"slices"

	"github.com/gorxe/gorxe/rxe"
)

const (
	// A round is a list of requests of about roundBytes, of which the last is signalled.
	roundBytes       = 128 << 10
	maxRoundMessages = 128
	// The rounds under way add up to about queuedBytes, which is more than any window.
	queuedBytes = 4 << 20
	maxQueued   = 1024
)

var verbs = map[Op]rxe.Op{Write: rxe.OpWrite, Read: rxe.OpRead, Send: rxe.OpSend, Atomic: rxe.OpFetchAdd}

// stream is the workload that measures a rate. As in perftest, every message
// comes from one buffer and goes to one buffer.
type stream struct {
	rounds int
	round  []rxe.SendWR
}

func newStream(c *client) *stream {
	n := min(max(roundBytes/c.Size, 1), maxRoundMessages)
	wr := rxe.SendWR{Op: verbs[c.Op], Flags: rxe.SendUnsignaled, SGL: []rxe.SGE{c.mr.SGE(0, c.Size)}, Remote: c.lanes[0].remote, Add: 1}
	s := &stream{rounds: min(max(queuedBytes/(n*c.Size)/c.QPs, 2), maxQueued/n), round: slices.Repeat([]rxe.SendWR{wr}, n)}
	s.round[n-1].Flags = 0
	return s
}

func (s *stream) depth() (rounds, messages int) { return s.rounds, len(s.round) }

func (s *stream) start(i int, l *lane) error {
	s.round[len(s.round)-1].ID = uint64(i)
	return l.qp.PostSend(s.round...)
}

func (*stream) finish(int, *lane) error { return nil }
