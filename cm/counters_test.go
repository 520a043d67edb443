package cm_test

import (
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
)

func perType(messages ...mad.Attribute) (p gsi.PerType) {
	for _, a := range messages {
		p.Count(a)
	}
	return p
}

func TestMessagesAreCountedByType(t *testing.T) {
	const req, rep, rtu, dreq = mad.AttrREQ, mad.AttrREP, mad.AttrRTU, mad.AttrDREQ
	withPeer(t, func(h *host, p *peer) {
		id, m := repSent(h, p)
		p.send(p.req())
		time.Sleep(passiveRetry)
		expect[*mad.REP](p)
		for range 2 {
			p.send(&mad.RTU{LocalID: peerID, RemoteID: m.LocalID})
		}
		h.next(cm.EventEstablished)
		for range 3 {
			p.send(dreqFor(id))
		}
		p.quietFor(time.Second)

		sent, repeated, received, duplicates := private.Of(h.Manager).Messages(h.dev)
		equal(h.t, "the sent", sent, perType(rep, rep))
		equal(h.t, "the repeated", repeated, perType(rep))
		equal(h.t, "the received", received, perType(req, req, rtu, rtu, dreq, dreq, dreq))
		equal(h.t, "the duplicates", duplicates, perType(req, rtu, dreq, dreq))
	})
}
