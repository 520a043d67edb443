package rxe_test

import (
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// watchedMemory is a Memory and a CompletionSink, to see which is called first.
type watchedMemory struct {
	foreignMemory
	statuses []rxe.Status
	late     int // writes after a completion
}

func (m *watchedMemory) Complete(wc rxe.WC) bool {
	if m.statuses = append(m.statuses, wc.Status); len(m.statuses) > 1 {
		panic("one request, and a second completion")
	}
	return true
}

func (m *watchedMemory) WriteAt(p []byte, offset int64) (int, error) {
	m.late += len(m.statuses)
	return m.foreignMemory.WriteAt(p, offset)
}

// Writes to a Memory are gathered, and may still be waiting when the READ fails.
func TestFailedReadLeavesNoWriteBehind(t *testing.T) {
	for name, c := range map[string]struct {
		ending roce.Packet
		status rxe.Status
	}{
		"NAK":        {nak(roce.NakRemoteAccess, 1), rxe.StatusRemoteAccess},
		"bad answer": {data(roce.ReadResponseLast, 1, 4), rxe.StatusBadResponse},
	} {
		for _, accessible := range []int{0, 512} {
			synctest.Test(t, func(t *testing.T) {
				s := newScript(t, rxe.Config{}, rxe.QPConfig{})
				m := &watchedMemory{foreignMemory: foreignMemory{data: make([]byte, accessible)}}
				s.mr = must(s.pd.RegisterMemory(m, 0, 512, allAccess))
				s.open(rxe.QPConfig{SendCQ: must(s.dev.CreateCQEx(rxe.CQConfig{Sink: m}))})
				s.post(s.qp, s.request(0, rxe.OpRead, 512))
				s.sendRaw(s.encode(data(roce.ReadResponseFirst, 0, 256)), s.encode(c.ending))
				want := c.status
				if accessible == 0 { // which is the earlier failure
					want = rxe.StatusLocalProtection
				}
				if len(m.statuses) != 1 || m.statuses[0] != want || m.late != 0 {
					t.Errorf("%s: completions %v and %d writes after them, want %v and none", name, m.statuses, m.late, want)
				}
			})
		}
	}
}
