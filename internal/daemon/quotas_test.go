package daemon

import (
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

func TestAUsersListsTakeTurns(t *testing.T) {
	for _, h := range []Handler{StatusCall().Handler(), QPsCall().Handler(), ConnsCall().Handler()} {
		if !h.lists {
			t.Errorf("%s does not take turns", h.name)
		}
	}
	synctest.Test(t, func(t *testing.T) {
		var q quotas
		member, started := ctlsock.Peer{UID: 70001}, make(chan func(), maxUserLists+1)
		for range cap(started) {
			go func() { started <- q.awaitTurn(member) }()
		}
		if synctest.Wait(); len(started) != maxUserLists {
			t.Errorf("%d lists are being made at once", len(started))
		}
		q.awaitTurn(ctlsock.Peer{UID: 70002})() // which does not wait
		for range cap(started) {
			(<-started)()
		}
	})
}
