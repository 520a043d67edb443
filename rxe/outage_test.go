package rxe_test

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func (h *host) write(id uint64, to *host, length int) rxe.SendWR {
	return rxe.SendWR{ID: id, SGL: h.sgl(0, length), Remote: to.mr.Remote(0)}
}

func expectNewQPWorks(a, b *host) {
	a.t.Helper()
	qa, _ := connect(a, b, rxe.RC)
	a.post(qa, a.write(9, b, 5000))
	a.expect(9, rxe.StatusSuccess)
}

func TestLostCarrierIsLoss(t *testing.T) {
	for outage, survives := range map[time.Duration]bool{7*ackTimeout - 1: true, 8 * ackTimeout: false} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			qa, _ := connect(a, b, rxe.RC)
			a.wire.SetCarrier(false)
			a.post(qa, a.write(1, b, 5000), a.write(2, b, 5000))
			time.Sleep(outage)
			wantError(t, a.expectEvents(rxe.EventPortError)[0].Err, nil, "no carrier")
			a.wire.SetCarrier(true)
			a.expectEvents(rxe.EventPortActive)
			if survives {
				a.expect(1, rxe.StatusSuccess)
				a.expect(2, rxe.StatusSuccess)
				return
			}
			a.expect(1, rxe.StatusRetryExceeded,
				"retry count exceeded: 8 tries in 537ms, no reply from 192.0.2.2; "+a.wire.Interface().Name+" has no carrier")
			a.expect(2, rxe.StatusFlushed)
			expectState(t, qa, rxe.StateError)
			expectNewQPWorks(a, b)
		})
	}
}

func TestLinkDownFailsSendsAndSparesIdleQPs(t *testing.T) {
	for quirks, idleState := range map[rxe.Quirks]rxe.State{0: rxe.StateRTS, rxe.QuirkFlushOnLinkDown: rxe.StateError} {
		synctest.Test(t, func(t *testing.T) {
			network := link.NewNetwork()
			a, b := newHost(t, network, 1, rxe.Config{Quirks: quirks}), newHost(t, network, 2, rxe.Config{})
			busy, _ := connect(a, b, rxe.RC)
			idle, _ := connect(a, b, rxe.RC)
			a.wire.SetUp(false)
			check(t, a.dev.Sync(t.Context()))
			start := time.Now()
			a.post(busy, a.write(1, b, 8), a.write(2, b, 8))
			wantError(t, a.next().Err, link.ErrDown)
			if a.expect(2, rxe.StatusFlushed, "down"); time.Since(start) != 0 {
				t.Errorf("the failure took %v", time.Since(start))
			}
			a.wire.SetUp(true)
			expectState(t, idle, idleState)
			expectNewQPWorks(a, b)
		})
	}
}

func TestGIDMoves(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		held := must(a.dev.HoldGID(ipv4Index))
		a.wire.RemoveAddr(netip.PrefixFrom(addr4(1), 24))
		a.wire.AddAddr(netip.PrefixFrom(addr4(1), 24))
		a.expectEvents(rxe.EventGIDChange, rxe.EventGIDChange)
		if index := must(a.dev.FindGID(addr4(1))); index != 3 || a.dev.GIDs()[ipv4Index].State != gidtable.StatePendingDel {
			t.Errorf("the address is back at %d, and the table is %v", index, a.dev.GIDs())
		}
		a.post(qa, a.write(1, b, 8))
		a.expect(1, rxe.StatusLocalQPOperation, "192.0.2.1 (GID index 1) was removed")
		wantError(t, second(a.pd.CreateAH(t.Context(), rxe.AHAttr{Dest: addr4(2), GIDRef: held})), gidtable.ErrNoGID, "was removed")
		check(t, qa.Close())
		if held.Release(); len(a.dev.GIDs()) != 3 {
			t.Errorf("the old slot is still held: %v", a.dev.GIDs())
		}
	})
}

func TestInterfaceRemovalFlushesEverything(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		a.postRecv(qa, 1, 0, 8)
		a.wire.Remove()
		wantError(t, a.expect(1, rxe.StatusFlushed).Err, link.ErrRemoved)
		for must(a.events.Get(t.Context())).Type != rxe.EventDeviceFatal {
			continue
		}
	})
}

func TestPeerMovesToAnotherMAC(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) {
			if attr.AH.Dest == addr4(2) {
				attr.AH.DestMAC = roce.MAC{2, 9, 9, 9, 9, 9}
			}
		})
		a.post(qa, a.write(1, b, 8))
		a.expect(1, rxe.StatusSuccess)
	})
}

func TestPathMTUsDiffer(t *testing.T) {
	for _, op := range []rxe.Op{rxe.OpSend, rxe.OpWrite} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			for _, h := range []*host{a, b} {
				h.wire.SetMTU(9000)
				check(t, h.dev.Sync(t.Context()))
			}
			qa, qb := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) {
				if attr.AH.Dest == addr4(1) {
					attr.PathMTU = 1024
				}
			})
			b.postRecv(qb, 3, 0, 8192)
			b.postRecv(qb, 3, 0, 8192)
			small, large := a.write(1, b, 100), a.write(2, b, 8192)
			small.Op, large.Op = op, op
			a.post(qa, small, large)
			a.expect(1, rxe.StatusSuccess)
			a.expect(2, rxe.StatusRemoteInvalid, "its path MTU is not 4096")
			wantError(t, expectState(t, qb, rxe.StateError).Err, nil, "4096 bytes", "path MTU is 1024")
		})
	}
}

func TestSilenceIsExplained(t *testing.T) {
	t.Run("wrong ICRC", func(t *testing.T) {
		twoHosts(t, func(_ *testing.T, a, b *host) {
			qa, _ := connect(a, b, rxe.RC)
			b.inject("corrupt dir=out")
			a.post(qa, a.write(1, b, 8))
			a.expect(1, rxe.StatusRetryExceeded, "the ICRC is wrong")
		})
	})
	t.Run("peer uses another GID", func(t *testing.T) {
		scripted(t, rxe.RC, func(s *script) {
			s.header.Src = addr4(12)
			s.post(s.qp, rxe.SendWR{ID: 1})
			s.send(ack(0))
			s.expect(1, rxe.StatusRetryExceeded, "from 192.0.2.12", "check the GID index")
		})
	})
	t.Run("path drops large packets", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			network := link.NewNetwork()
			network.SetSwitchMTU(1000)
			a, b := newHost(t, network, 1, rxe.Config{}), newHost(t, network, 2, rxe.Config{})
			qa, _ := connect(a, b, rxe.RC)
			a.post(qa, a.write(1, b, 100), a.write(2, b, 1100))
			a.expect(1, rxe.StatusSuccess)
			a.expect(2, rxe.StatusRetryExceeded, "check the MTU along the path")
		})
	})
}

// The same address on another VLAN is another host.
func TestPeersOnTwoVLANsKeepTheirMACs(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		own := netip.MustParsePrefix("198.51.100.1/24")
		s.wire.AddVLAN(100, own)
		check(s.t, s.dev.Sync(s.t.Context()))
		other := s.newQP(rxe.QPConfig{})
		check(s.t, other.Connect(s.t.Context(), must(other.Endpoint(must(s.dev.FindGID(own.Addr())))), rxe.Endpoint{GID: addr4(2), QPN: scriptQPN},
			func(a *rxe.QPAttr) { a.AH.DestMAC = roce.MAC{2, 9, 9, 9, 9, 9} }))
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		time.Sleep(ackTimeout)
		s.expectWire("SEND_ONLY 0 [8]!", "SEND_ONLY 0 [8]!")
	})
}
