package cm_test

import (
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

func TestConnectionAllowsFlush(t *testing.T) {
	inWorld(t, func(_ *world, a, b *host) {
		client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{})
		defer client.Close()
		defer server.Close()
		for from, to := range map[*cm.Conn]*cm.Conn{client: server, server: client} {
			mr := must(to.RegisterMR(make([]byte, 8), rxe.AccessFlushGlobal))
			check(from.QP().PostSend(rxe.SendWR{Op: rxe.OpFlush, Remote: mr.Remote(0), Flush: rxe.Flush{Length: 8, Placement: rxe.FlushGlobal}}))
			check(completion(a.t, from.CQ()).Err)
		}
	})
}
