package rxe_test

import (
	"fmt"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// goneMemory belongs to a program that has ended.
type goneMemory struct{}

func (goneMemory) ReadAt([]byte, int64) (int, error) {
	return 0, fmt.Errorf("no pages: %w", rxe.ErrOwnerGone)
}

func (m goneMemory) WriteAt(p []byte, offset int64) (int, error) { return m.ReadAt(p, offset) }

func TestMemoryOfAnEndedProgramFailsItsQPWithoutANAK(t *testing.T) {
	for op, sizes := range map[roce.Opcode]struct{ payload, length int }{
		roce.SendOnly: {8, 0}, roce.SendFirst: {scriptMTU, 0}, roce.WriteOnly: {8, 8}, roce.WriteFirst: {scriptMTU, 1000},
		roce.WriteOnlyImm: {8, 8}, roce.ReadRequest: {0, 8}, roce.FetchAdd: {}, roce.AtomicWrite: {8, 8},
	} {
		t.Run(op.String(), func(t *testing.T) {
			scripted(t, rxe.RC, func(s *script) {
				delivered := s.encode(s.at(data(roce.WriteOnly, 0, 8), 0, 8))
				s.mr = must(s.pd.RegisterMemory(goneMemory{}, 0, 4096, allAccess))
				s.postRecv(s.qp, 1, 0, 4096)
				s.sendRaw(delivered, s.encode(s.at(data(op, 1, sizes.payload), 0, sizes.length)))

				s.expectWire("ACK 0")
				wantError(t, s.next().Err, rxe.ErrOwnerGone)
				wantError(t, expectState(t, s.qp, rxe.StateError).Err, rxe.ErrOwnerGone)
				s.expectDrops("access_denied", 0)
			})
		})
	}
}
