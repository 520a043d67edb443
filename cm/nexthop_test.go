package cm_test

import (
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

func TestConnectionsFollowThePeersMAC(t *testing.T) {
	moved := roce.MAC{2, 9, 9, 9, 9, 9}
	for name, connect := range map[string]func(*host, *peer) *cm.ID{
		"active": func(h *host, p *peer) *cm.ID {
			id, _ := activeUp(h, p)
			return id
		},
		"passive": func(h *host, p *peer) *cm.ID {
			id, _ := passiveUp(h, p)
			return id
		},
	} {
		t.Run(name, func(t *testing.T) {
			withPeer(t, func(h *host, p *peer) {
				id := connect(h, p)
				p.wire.SetMAC(moved)
				synctest.Wait()
				equal(h.t, "the QP's next hop", must(id.QP().Query()).AH.DestMAC, moved)
				check(id.Disconnect())
				expect[*mad.DREQ](p)
			})
		})
	}
}
