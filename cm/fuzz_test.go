package cm_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
)

// FuzzLiveManager plays a script against a manager that has IDs in every state.
// Each step is four bytes: what to do, to which ID, and which byte of the message
// to change into what. Afterwards a connection must work and nothing may be left.
func FuzzLiveManager(f *testing.F) {
	for seed := range uint64(100) {
		r, script := rand.New(rand.NewPCG(seed, 0)), make([]byte, 4*60)
		for i := range script {
			script[i] = byte(r.Uint32())
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		inWorld(t, func(w *world, a, b *host) {
			p := w.peer(b)
			ids := everyState(b, p)
			for step := range slices.Chunk(script[:min(len(script), 2000)/4*4], 4) {
				play(p, ids[int(step[1])%len(ids)], step)
				p.inbox = p.collect()[:0]
				for e, ok, _ := b.queue.Poll(); ok; e, ok, _ = b.queue.Poll() {
					if e.Type == cm.EventConnectRequest {
						ids = append(ids, b.withQP(b.own(e.ID)))
					}
				}
			}
			for _, id := range ids {
				check(id.Close())
			}
			active, passive := connect(a, b)
			talk(w.t, active.QP(), passive.QP())
		})
	})
}

// everyState returns IDs whose peers all have different IDs and QPs.
func everyState(h *host, p *peer) (ids []*cm.ID) {
	h.listen(h.id())
	h.listen(h.udID())
	p.flood(0, 5)
	p.collect()
	for range 5 {
		ids = append(ids, h.withQP(h.own(h.next(cm.EventConnectRequest).ID)))
	}
	ids = append(ids, h.connecting(p.at()), h.route(h.id(), p.at()), h.route(h.udID(), p.at()))
	check(ids[6].Connect(&cm.ConnParam{QPN: 99}))
	check(ids[7].Connect(nil))
	for _, id := range ids[1:5] {
		check(id.Accept(nil))
	}
	for _, id := range ids[2:5] {
		check(id.Notify())
	}
	check(ids[3].Disconnect())
	return ids
}

func play(p *peer, id *cm.ID, step []byte) {
	info := id.Info()
	theirs, ours := info.RemoteID, info.LocalID
	lookup := &mad.SIDRREQ{RequestID: theirs, ServiceID: mad.NewServiceID(mad.PortSpaceUDP, port)}
	p.ipHeader().Append(lookup.PrivateData[:0])
	req := p.req()
	req.LocalID, req.QPN = theirs+uint32(step[3]&1), info.RemoteQPN+uint32(step[3]&2)
	subject := mad.Subject(step[3] % 3)
	messages := []mad.Message{
		req, lookup, p.rep(&mad.REQ{LocalID: ours}),
		&mad.MRA{LocalID: theirs, RemoteID: ours, Subject: subject, ServiceTimeout: 22},
		&mad.REJ{LocalID: theirs, RemoteID: ours, Subject: subject, Reason: mad.RejectReason(step[2] % 12)},
		&mad.RTU{LocalID: theirs, RemoteID: ours},
		&mad.DREQ{LocalID: theirs, RemoteID: ours, RemoteQPN: info.QPN},
		&mad.DREP{LocalID: theirs, RemoteID: ours},
		&mad.SIDRREP{RequestID: ours, Status: mad.SIDRStatus(step[3] % 7)},
		&mad.LAP{LocalID: theirs, RemoteID: ours},
	}
	calls := []func() error{
		func() error { return id.Accept(nil) }, func() error { return id.Reject(nil) },
		id.Establish, id.Notify, id.Disconnect, id.DestroyQP, id.Close,
		func() error { time.Sleep(time.Duration(step[2]) * 100 * time.Millisecond); return nil },
	}
	choice := int(step[0]) % (2*len(messages) + len(calls))
	if choice >= 2*len(messages) {
		calls[choice-2*len(messages)]() // any error is fine
		return
	}
	b := mad.MAD{Message: messages[choice/2]}.Append(nil)
	if choice%2 == 1 {
		b[step[2]] = step[3]
	}
	p.inject(b)
}
