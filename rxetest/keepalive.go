package rxetest

import (
	"time"

	"github.com/gorxe/gorxe/internal/private"
)

// keepAliveSpan is the virtual time after which a network ends its keep-alives. While they
// go on, the clock never stops, and synctest cannot report a test that is deadlocked.
const keepAliveSpan = 7 * 24 * time.Hour

func (n *Network) boundKeepAlives() {
	time.AfterFunc(keepAliveSpan, func() {
		_ = n.locked(func() error { // a network that has closed sends nothing
			n.t.Logf("rxetest: after %v of virtual time, open connections send no more keep-alives", keepAliveSpan)
			for _, h := range n.hosts {
				for _, dev := range h.life.Latest().devices {
					for _, qp := range dev.QPs() {
						private.Of(qp).SetKeepAlive(0)
					}
				}
			}
			return nil
		})
	})
}
