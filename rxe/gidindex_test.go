package rxe_test

import (
	"fmt"
	"testing"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
)

func TestMatchingGIDIndexesWork(t *testing.T) {
	for _, index := range []int{0, ipv4Index, ipv6Index} {
		t.Run(fmt.Sprint(index), func(t *testing.T) {
			twoHosts(t, func(t *testing.T, a, b *host) {
				qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
				join(t, qa, qb, index)
				b.postRecv(qb, 1, 0, 8)
				a.post(qa, rxe.SendWR{ID: 2, Op: rxe.OpSend, SGL: a.sgl(0, 8)})
				b.expect(1, rxe.StatusSuccess)
				a.expect(2, rxe.StatusSuccess)
			})
		})
	}
}

func TestOtherGIDIndexesFailAtOnce(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
		ea, eb := must(qa.Endpoint(0)), must(qb.Endpoint(ipv4Index))
		wantError(t, qa.Connect(t.Context(), ea, eb), nil, "try index 1")
		wantError(t, qb.Connect(t.Context(), eb, ea), nil, "try index 0")
		_, err := qa.Endpoint(5)
		wantError(t, err, gidtable.ErrNoGID, "GID index 5 is empty")
	})
}
