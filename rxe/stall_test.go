package rxe_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestFailedSendLeavesTheWindow(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		failing, _ := connect(a, b, rxe.RC)
		healthy, _ := connect(a, b, rxe.RC)
		write := rxe.SendWR{SGL: a.sgl(0, 64<<10), Remote: b.mr.Remote(0)}
		a.inject("link-down for=1ms")
		a.post(failing, write)
		a.expect(0, rxe.StatusLocalQPOperation)
		time.Sleep(2 * time.Millisecond)
		a.post(healthy, write)
		a.expect(0, rxe.StatusSuccess)
	})
}

func TestReadBehindManyLocalRequests(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qp := a.newQP(rxe.QPConfig{SendDepth: 1024})
		join(t, qp, b.newQP(rxe.QPConfig{}), ipv4Index)
		unbind := rxe.SendWR{Op: rxe.OpBindMW, Flags: rxe.SendUnsignaled, Bind: &rxe.Binding{MW: must(a.pd.AllocMW(rxe.MWType1))}}
		a.post(qp, append(slices.Repeat([]rxe.SendWR{unbind}, 1000), rxe.SendWR{ID: 1, Op: rxe.OpRead, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0)})...)
		a.expect(1, rxe.StatusSuccess)
	})
}

func TestAnswersAndRequestsShareAFullLink(t *testing.T) {
	onFastEthernet(t, func(_ *link.Network, a, b *host, bulk rxe.SendWR) {
		qa, qb := connect(a, b, rxe.RC)
		a.post(qa, slices.Repeat([]rxe.SendWR{bulk}, 100)...)
		time.Sleep(100 * time.Millisecond)
		start := time.Now()
		b.post(qb, rxe.SendWR{ID: 2, Op: rxe.OpRead, SGL: b.sgl(512<<10, 256<<10), Remote: a.mr.Remote(512 << 10)})
		if b.expect(2, rxe.StatusSuccess); time.Since(start) > 100*time.Millisecond {
			t.Errorf("22 ms of data took %v", time.Since(start))
		}
	})
}

// The answers keep the link full, and each WRITE moves the ACK that is owed behind them.
func TestAnswerToALaterReadShowsAMessage(t *testing.T) {
	onFastEthernet(t, func(_ *link.Network, a, b *host, _ rxe.SendWR) {
		qa, qb := connect(a, b, rxe.RC)
		b.postRecv(qb, 1, 0, 8)
		stream := slices.Repeat([]rxe.SendWR{
			{Op: rxe.OpRead, SGL: a.sgl(4096, 8<<10), Remote: b.mr.Remote(4096)},
			{Op: rxe.OpWrite, SGL: a.sgl(8, 8), Remote: b.mr.Remote(8)},
		}, 120)
		stream[60] = rxe.SendWR{ID: 1, Op: rxe.OpSend, SGL: a.sgl(0, 8)}
		a.post(qa, stream...)
		for a.next().ID != 1 {
			continue
		}
		sent := time.Now()
		if b.expect(1, rxe.StatusSuccess); time.Since(sent) > 0 {
			t.Errorf("the receiver saw the message %v after its sender", time.Since(sent))
		}
	})
}

func TestRepeatedResponsesDoNotPutOffTheTimeout(t *testing.T) {
	for name, p := range map[string]roce.Packet{
		"NAK": nak(roce.NakSequence, 0), "ACK": ack(1), "data": data(roce.ReadResponseLast, 1, scriptMTU),
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, rxe.RC, func(s *script) {
				s.post(s.qp, s.request(1, rxe.OpRead, 2*scriptMTU))
				for range 200 {
					s.send(p)
					time.Sleep(ackTimeout / 10)
				}
				expectState(s.t, s.qp, rxe.StateError)
				s.expect(1, rxe.StatusRetryExceeded)
			})
		})
	}
}

func TestDeadConnectionHoldsUpNoRead(t *testing.T) {
	onFastEthernet(t, func(_ *link.Network, a, b *host, bulk rxe.SendWR) {
		dead, gone := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.Timeout = 20 })
		check(t, gone.Close())
		healthy, _ := connect(a, b, rxe.RC)
		a.post(dead, bulk)
		time.Sleep(10 * time.Millisecond)
		synctest.Wait()
		start := time.Now()
		bulk.ID, bulk.Op = 2, rxe.OpRead
		a.post(healthy, bulk)
		if a.expect(2, rxe.StatusSuccess); time.Since(start) > 100*time.Millisecond {
			t.Errorf("22 ms of data took %v", time.Since(start))
		}
	})
}

// No window limits how many UC QPs wait for the link, and one turn of each outlasts a READ's retries.
func TestAnswersPassACrowdOfUnreliableQPs(t *testing.T) {
	onFastEthernet(t, func(network *link.Network, a, b *host, _ rxe.SendWR) {
		network.SetBandwidth(10e6)
		_, reader := connect(a, b, rxe.RC)
		for range 1000 {
			qa, _ := connect(a, b, rxe.UC)
			a.post(qa, rxe.SendWR{SGL: a.sgl(0, 4096), Remote: b.mr.Remote(0)})
		}
		b.post(reader, rxe.SendWR{ID: 2, Op: rxe.OpRead, SGL: b.sgl(4096, 4096), Remote: a.mr.Remote(0)})
		b.expect(2, rxe.StatusSuccess)
		for range 1000 {
			a.expect(0, rxe.StatusSuccess)
		}
	})
}

func TestFatalEventWaitsForItsNak(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		d := newDisk(8)
		d.failure = errors.New("no space left")
		mr := must(b.pd.RegisterMemory(d, 0, 8, flushAccess))
		qa, _ := connect(a, b, rxe.RC)
		b.tap.Attach(func(r link.Record) {
			if e, ok, _ := b.events.Poll(); ok && r.Direction == link.Sent {
				t.Errorf("%v came before the NAK", e.Type)
			}
		})
		a.post(qa, flushOf(1, mr.Remote(0), rxe.Flush{Placement: rxe.FlushPersistent, WholeRegion: true}))
		a.expect(1, rxe.StatusRemoteOperation)
		b.expectEvents(rxe.EventQPFatal)
	})
}
