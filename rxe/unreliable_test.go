package rxe_test

import (
	"bytes"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func uc(op roce.Opcode, psn roce.PSN, n int) roce.Packet { return data(op.In(roce.ServiceUC), psn, n) }

func TestUCCompletesWhenSent(t *testing.T) {
	scripted(t, rxe.UC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 300), s.request(2, rxe.OpWriteImm, 1), s.request(0, rxe.OpWrite, 1<<20))
		if lines := s.drain(); len(lines) != 3+4096 || lines[1] != "UC_SEND_LAST 1 [44]" || lines[2] != "UC_WRITE_ONLY_IMM 2 [1]" {
			s.t.Errorf("%d packets, starting with %q", len(lines), lines[:3])
		}
		for _, id := range []uint64{1, 2, 0} {
			s.expect(id, rxe.StatusSuccess)
		}
		wantError(s.t, s.qp.PostSend(s.request(3, rxe.OpRead, 8)), rxe.ErrInvalid, "UC QP cannot do RDMA_READ")
	})
}

func TestBadRequestInAUCListFailsInItsTurn(t *testing.T) {
	scripted(t, rxe.UC, func(s *script) {
		bad := s.request(3, rxe.OpSend, 8)
		bad.SGL[0].LKey++
		s.post(s.qp, s.request(1, rxe.OpSend, 8), s.request(2, rxe.OpSend, 8), bad, s.request(4, rxe.OpSend, 8))
		s.expectWire("UC_SEND_ONLY 0 [8]", "UC_SEND_ONLY 1 [8]")
		for i, status := range []rxe.Status{rxe.StatusSuccess, rxe.StatusSuccess, rxe.StatusLocalProtection, rxe.StatusFlushed} {
			s.expect(uint64(i+1), status)
		}
	})
}

func TestUCLosesOnlyTheDamagedMessage(t *testing.T) {
	scripted(t, rxe.UC, func(s *script) {
		s.send(uc(roce.SendOnly, 0, 8))
		s.expectDrops("no_receive", 1)
		s.postRecv(s.qp, 1, 0, 1024)
		s.send(uc(roce.SendFirst, 1, 256), uc(roce.SendLast, 3, 8), uc(roce.SendLast, 2, 8))
		s.send(s.at(uc(roce.WriteOnly, 4, 8), -1, 8))
		s.expectDrops("out_of_sequence", 2)
		s.expectDrops("access_denied", 1)
		s.expectNothing()
		s.send(uc(roce.SendFirst, 9, 256), uc(roce.SendLast, 10, 4))
		if wc := s.expect(1, rxe.StatusSuccess); wc.ByteLen != 260 || s.buf[0] != 10 || s.buf[259] != 11 {
			s.t.Errorf("received %d bytes, from %d to %d", wc.ByteLen, s.buf[0], s.buf[259])
		}
		s.expectWire()

		s.postRecv(s.qp, 2, 0, 4)
		s.send(uc(roce.SendOnly, 11, 8))
		s.expect(2, rxe.StatusLocalLength)
		expectState(s.t, s.qp, rxe.StateError)
	})
}

func datagram(qkey uint32, n int) roce.Packet {
	p := data(roce.SendOnly.In(roce.ServiceUD), 0, n)
	p.QKey, p.SrcQP = qkey, scriptQPN
	return p
}

func TestUDReceivesAndReplies(t *testing.T) {
	for _, v6 := range []bool{false, true} {
		scripted(t, rxe.UD, func(s *script) {
			if v6 {
				s.header.Src, s.header.Dst, s.header.IPFlags = addr6(2), addr6(1), 0
			}
			s.postRecv(s.qp, 1, 0, roce.GRHLen+5)
			s.send(datagram(scriptQKey+1, 5), datagram(scriptQKey, 6), datagram(scriptQKey, 5))
			s.expectDrops("bad_qkey", 1)
			s.expectDrops("receive_too_small", 1)
			wc := s.expect(1, rxe.StatusSuccess)
			// 12 bytes of BTH, 8 of DETH, 5 of data, 3 of padding and the ICRC.
			if want := append(s.header.AppendGRH(nil, 32), 1, 1, 1, 1, 1); !bytes.Equal(s.buf[:wc.ByteLen], want) || wc.SrcQP != scriptQPN {
				s.t.Errorf("received % x from QP %#x", s.buf[:wc.ByteLen], wc.SrcQP)
			}

			ah := must(s.pd.CreateAH(s.t.Context(), must(s.dev.ReplyAttr(wc, s.buf))))
			reply := rxe.SendWR{ID: 2, Op: rxe.OpSend, Inline: []byte("hi"), AH: ah, DestQP: wc.SrcQP, QKey: 5}
			own := reply
			own.QKey = 1 << 31
			s.post(s.qp, reply, own)
			s.expectWire("UD_SEND_ONLY [2]", "UD_SEND_ONLY [2]")
			if p := s.packet(0); p.QKey != 5 || s.packet(1).QKey != scriptQKey || p.SrcQP != s.qp.Num() || s.got[0].Header.Dst != s.header.Src {
				s.t.Errorf("the reply is %+v", p)
			}
		})
	}
}

func TestReceiveWithABadKeyFailsAnUnreliableQP(t *testing.T) {
	for kind, packet := range map[rxe.QPType]roce.Packet{rxe.UC: uc(roce.SendOnly, 0, 8), rxe.UD: datagram(scriptQKey, 8)} {
		scripted(t, kind, func(s *script) {
			s.postRecv(s.qp, 1, 0, 64)
			s.postRecv(s.qp, 2, 0, 64)
			check(s.t, s.mr.Close())
			s.send(packet)
			s.expect(1, rxe.StatusLocalProtection, "its MR was closed")
			s.expect(2, rxe.StatusFlushed, "its MR was closed")
			s.expectDrops("local_error", 1)
		})
	}
}

// Writes to a Memory are gathered, so this one fails after its packet was accepted.
func TestUCWriteToMemoryThatHasGoneSparesTheQP(t *testing.T) {
	scripted(t, rxe.UC, func(s *script) {
		s.postRecv(s.qp, 1, 0, 8)
		s.mr = must(s.pd.RegisterMemory(&foreignMemory{}, 0, 512, allAccess))
		s.send(s.at(uc(roce.WriteFirst, 0, 256), 0, 512), uc(roce.WriteLastImm, 1, 256), uc(roce.SendOnly, 2, 8))
		if wc := s.expect(1, rxe.StatusSuccess); wc.Op != rxe.WCRecv {
			s.t.Errorf("the receive went to %v", wc.Op)
		}
	})
}

func (h *host) datagramTo(id uint64, dest netip.Addr, qpn uint32, length int) rxe.SendWR {
	attr := must(h.dev.Resolve(h.t.Context(), netip.Addr{}, dest))
	return rxe.SendWR{ID: id, Op: rxe.OpSend, SGL: h.sgl(0, length), AH: must(h.pd.CreateAH(h.t.Context(), attr)), DestQP: qpn, QKey: scriptQKey}
}

func TestOversizedDatagramSucceedsUnsent(t *testing.T) {
	scripted(t, rxe.UD, func(s *script) {
		s.post(s.qp, s.datagramTo(1, addr4(2), 9, 1025), s.datagramTo(2, addr4(2), 9, 1024))
		s.expectWire("UD_SEND_ONLY [1024]")
		s.expect(1, rxe.StatusSuccess)
		s.expect(2, rxe.StatusSuccess)
		s.expectDrops("datagram_too_long", 1)
	})
}

func TestSendErrorStopsOnlyTheSendQueue(t *testing.T) {
	scripted(t, rxe.UD, func(s *script) {
		good, bad := s.datagramTo(1, addr4(2), 9, 8), s.datagramTo(2, addr4(2), 9, 8)
		bad.SGL[0].LKey = 0
		s.postRecv(s.qp, 3, 0, 64)
		s.post(s.qp, good, bad, good)
		s.expect(1, rxe.StatusSuccess)
		s.expect(2, rxe.StatusLocalProtection)
		s.expect(1, rxe.StatusFlushed)
		expectState(s.t, s.qp, rxe.StateSQE)
		s.post(s.qp, good)
		s.expect(1, rxe.StatusFlushed, "not registered")
		s.send(datagram(scriptQKey, 8))
		s.expect(3, rxe.StatusSuccess)

		s.drain()
		moveTo(s.t, s.qp, rxe.StateRTS)
		s.post(s.qp, good)
		s.expect(1, rxe.StatusSuccess)
		s.expectWire("UD_SEND_ONLY [8]")
	})
}

func TestStuckCursor(t *testing.T) {
	for _, quirks := range []rxe.Quirks{0, rxe.QuirkStuckCursor} {
		synctest.Test(t, func(t *testing.T) {
			s := newScript(t, rxe.Config{Quirks: quirks}, rxe.QPConfig{Type: rxe.UD})
			wr := s.datagramTo(1, addr4(2), 9, 8)
			s.wire.SetUp(false)
			s.post(s.qp, wr)
			first := s.next()
			wantError(t, first.Err, link.ErrDown)
			moveTo(t, s.qp, rxe.StateRTS)
			s.post(s.qp, wr, wr)
			if quirks == 0 {
				s.expect(1, rxe.StatusLocalQPOperation)
				s.expect(1, rxe.StatusFlushed)
			} else if first.Status != rxe.StatusLocalProtection {
				t.Errorf("the status is %v", first.Status)
			}
			s.expectNothing()
		})
	}
}

func TestMulticast(t *testing.T) {
	for _, group := range []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff0e::123")} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			member := func(h *host, id uint64) *rxe.QP {
				qp := h.newQP(rxe.QPConfig{Type: rxe.UD})
				check(t, qp.Activate(scriptQKey))
				check(t, qp.AttachMulticast(group, 0))
				check(t, qp.AttachMulticast(group, 0))
				h.postRecv(qp, id, 1024, 64)
				h.postRecv(qp, id, 1024, 64)
				return qp
			}
			sender, first, second := member(a, 1), member(b, 2), member(b, 3)
			wr := a.datagramTo(9, group, roce.MulticastQPN, 8)
			wr.Flags = rxe.SendUnsignaled
			a.post(sender, wr)
			a.expect(1, rxe.StatusSuccess)
			b.expect(2, rxe.StatusSuccess)
			b.expect(3, rxe.StatusSuccess)
			b.expectNothing()

			check(t, first.DetachMulticast(group))
			wantError(t, first.DetachMulticast(group), rxe.ErrInvalid, "not attached")
			a.post(sender, wr)
			b.expect(3, rxe.StatusSuccess)
			check(t, second.Close())
			a.post(sender, wr)
			b.expectNothing()

			wantError(t, first.AttachMulticast(addr4(9), 0), rxe.ErrInvalid, "not a multicast address")
			wantError(t, b.newQP(rxe.QPConfig{}).AttachMulticast(group, 0), rxe.ErrInvalid, "needs a UD QP")
		})
	}
}

// A reply to a multicast leaves by the interface that it came in on, from an address of the sender's scope.
func TestReplyToMulticast(t *testing.T) {
	for _, c := range []struct{ group, sender, own string }{
		{"239.1.2.3", "198.51.100.2/24", "198.51.100.1/24"},
		{"ff0e::123", "2001:db8:100::2/64", "2001:db8:100::1/64"},
	} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			group := netip.MustParseAddr(c.group)
			onVLAN := func(h *host, addr string) (qp *rxe.QP, index int) {
				h.wire.AddVLAN(100, netip.MustParsePrefix(addr))
				check(t, h.dev.Sync(t.Context()))
				qp = h.newQP(rxe.QPConfig{Type: rxe.UD})
				check(t, qp.Activate(scriptQKey))
				return qp, must(h.dev.FindGID(netip.MustParsePrefix(addr).Addr()))
			}
			sender, from := onVLAN(a, c.sender)
			member, own := onVLAN(b, c.own)
			check(t, member.AttachMulticast(group, own))
			b.postRecv(member, 1, 0, 64)
			ah := must(a.pd.CreateAH(t.Context(), rxe.AHAttr{Dest: group, GIDIndex: from}))
			a.post(sender, rxe.SendWR{Op: rxe.OpSend, AH: ah, DestQP: roce.MulticastQPN, QKey: scriptQKey})
			if attr := must(b.dev.ReplyAttr(b.expect(1, rxe.StatusSuccess), b.buf)); attr.GIDIndex != own {
				t.Errorf("the reply to %v would come from %v, not from %v", attr.Dest, b.dev.GIDs()[attr.GIDIndex].GID, c.own)
			}
		})
	}
}
