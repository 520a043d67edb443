package rxe_test

import (
	"fmt"
	"net/netip"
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

func TestConnectKeepsTheVLANOfASharedAddress(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		vlan := s.wire.AddVLAN(100, netip.PrefixFrom(addr4(1), 24))
		check(s.t, s.dev.Sync(s.t.Context()))
		gids := s.dev.GIDs()
		last, qp := gids[len(gids)-1], s.newQP(rxe.QPConfig{})
		if last.GID != addr4(1) || last.Interface.Index != vlan {
			s.t.Fatalf("the table is %v", gids)
		}
		check(s.t, qp.Connect(s.t.Context(), must(qp.Endpoint(last.Index)), rxe.Endpoint{GID: addr4(2)},
			func(a *rxe.QPAttr) { a.AH.DestMAC = s.header.SrcMAC }))
		if got := must(qp.Query()).AH.GIDIndex; got != last.Index {
			s.t.Errorf("the QP sends from GID index %d, want %d", got, last.Index)
		}
	})
}
