package rxe_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestResponderAcknowledgesOncePerBatch(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.postRecv(s.qp, 1, 0, 300)
		s.postRecv(s.qp, 2, 512, 0)
		imm := s.at(data(roce.WriteOnlyImm, 2, 5), 1000, 5)
		imm.Imm, imm.Solicited = 7, true
		s.sendRaw(s.encode(data(roce.SendFirst, 0, 256)), s.encode(data(roce.SendLast, 1, 3)), s.encode(imm))
		s.expectWire("ACK 2")
		if p := s.packet(0); p.MSN != 2 || p.DestQP != scriptQPN {
			s.t.Errorf("the ACK has MSN %d and goes to QP %#x", p.MSN, p.DestQP)
		}
		if wc := s.expect(1, rxe.StatusSuccess); wc.ByteLen != 259 || wc.Op != rxe.WCRecv || wc.Flags != 0 || wc.QP != s.qp {
			s.t.Errorf("completion is %+v", wc)
		}
		if wc := s.expect(2, rxe.StatusSuccess); wc.ByteLen != 5 || wc.Op != rxe.WCRecvWriteImm || wc.Imm != 7 || wc.Flags != rxe.WCWithImm || !wc.Solicited {
			s.t.Errorf("completion is %+v", wc)
		}
		quiet := s.at(data(roce.WriteOnly, 3, 1), 0, 1)
		quiet.AckReq = false
		s.send(quiet)
		s.expectWire()
	})
}

// TestViolations goes through the responder's error table.
func TestViolations(t *testing.T) {
	type row struct {
		packets func(s *script) []roce.Packet
		adjust  func(*rxe.QPAttr)
		reply   string
		recv    rxe.Status // of the receive that is posted
		words   string
	}
	one := func(f func(s *script) roce.Packet) func(s *script) []roce.Packet {
		return func(s *script) []roce.Packet { return []roce.Packet{f(s)} }
	}
	aimed := func(op roce.Opcode, n, offset, length int) func(s *script) []roce.Packet {
		return one(func(s *script) roce.Packet { return s.at(data(op, 0, n), offset, length) })
	}
	through := func(op roce.Opcode, n int, register func(s *script) *rxe.MR) func(s *script) []roce.Packet {
		return one(func(s *script) roce.Packet {
			p, remote := data(op, 0, n), register(s).Remote(0)
			p.Addr, p.RKey, p.Length = remote.Addr, remote.RKey, 8
			return p
		})
	}
	flush := func(feth uint32, offset, length int) func(s *script) []roce.Packet {
		return one(func(s *script) roce.Packet {
			s.mr = must(s.pd.RegisterMR(s.buf, rxe.AccessFlushGlobal))
			return s.at(roce.Packet{Opcode: roce.Flush, FlushType: feth}, offset, length)
		})
	}
	without := func(access rxe.Access) func(s *script) *rxe.MR {
		return func(s *script) *rxe.MR { return must(s.pd.RegisterMR(s.buf, allAccess&^access)) }
	}
	deny := func(access rxe.Access) func(*rxe.QPAttr) { return func(a *rxe.QPAttr) { a.Access &^= access } }
	// Packets that are valid land in the last KiB, which the test does not compare.
	const spare = 1<<20 - 1024
	const invalid, denied, flushed = "NAK 0x61 0", "NAK 0x62 0", rxe.StatusFlushed
	for name, r := range map[string]row{
		"middle without first": {aimed(roce.SendMiddle, 256, 0, 0), nil, invalid, flushed, "without its first"},
		"first inside a message": {func(*script) []roce.Packet {
			return []roce.Packet{data(roce.SendFirst, 0, 256), data(roce.SendOnly, 1, 1)}
		}, nil, "NAK 0x61 1", rxe.StatusRemoteInvalid, "inside another"},
		"write inside a send": {func(*script) []roce.Packet {
			return []roce.Packet{data(roce.SendFirst, 0, 256), data(roce.WriteLast, 1, 1)}
		}, nil, "NAK 0x61 1", rxe.StatusRemoteInvalid, "without its first"},
		"empty last": {func(*script) []roce.Packet {
			return []roce.Packet{data(roce.SendFirst, 0, 256), data(roce.SendLast, 1, 0)}
		}, nil, "NAK 0x61 1", rxe.StatusRemoteInvalid, "cannot carry 0"},
		"write runs over": {func(s *script) []roce.Packet {
			return []roce.Packet{s.at(data(roce.WriteFirst, 0, 256), spare, 300), data(roce.WriteMiddle, 1, 256)}
		}, nil, "NAK 0x61 1", flushed, "300 bytes to 512"},
		"QP denies write":    {aimed(roce.WriteOnly, 8, 0, 8), deny(rxe.AccessRemoteWrite), invalid, flushed, "access flags"},
		"QP denies empty":    {aimed(roce.WriteOnly, 0, 0, 0), deny(rxe.AccessRemoteWrite), invalid, flushed, "access flags"},
		"QP denies read":     {aimed(roce.ReadRequest, 0, 0, 8), deny(rxe.AccessRemoteRead), invalid, flushed, "access flags"},
		"QP denies atomic":   {aimed(roce.FetchAdd, 0, 0, 0), deny(rxe.AccessRemoteAtomic), invalid, flushed, "access flags"},
		"depth 0":            {aimed(roce.ReadRequest, 0, 0, 8), func(a *rxe.QPAttr) { a.MaxDestRdAtomic = 0 }, invalid, flushed, "MaxDestRdAtomic"},
		"misaligned atomic":  {aimed(roce.CompareSwap, 0, 4, 0), nil, invalid, flushed, "multiple of 8"},
		"short atomic write": {aimed(roce.AtomicWrite, 4, 0, 8), nil, invalid, flushed, "not 8"},
		"short first":        {aimed(roce.SendFirst, 128, 0, 0), nil, invalid, flushed, "128 bytes, but this QP's path MTU is 256"},
		"long only":          {aimed(roce.WriteOnly, 260, 0, 260), nil, invalid, flushed, "260 bytes, but this QP's path MTU is 256"},
		"write too long":     {aimed(roce.WriteOnly, 9, 0, 8), nil, invalid, flushed, "8 bytes to 9"},
		"write too short":    {aimed(roce.WriteOnly, 7, 0, 8), nil, invalid, flushed, "8 bytes to 7"},
		"read with payload":  {aimed(roce.ReadRequest, 4, 0, 8), nil, invalid, flushed, "cannot carry 4"},
		"over 2 GiB":         {aimed(roce.ReadRequest, 0, 0, -1), nil, invalid, flushed, "longest message"},
		"flush of no type":   {flush(0, 0, 8), nil, invalid, flushed, "unknown placement"},
		"flush of new type":  {flush(roce.FlushGlobal|4, 0, 8), nil, invalid, flushed, "unknown placement"},
		"flush of new level": {flush(roce.FlushGlobal|0x20, 0, 8), nil, invalid, flushed, "selectivity level"},
		"QP denies flush":    {flush(roce.FlushGlobal, 0, 8), deny(rxe.AccessFlushGlobal), invalid, flushed, "access flags"},
		"QP denies one type": {flush(roce.FlushGlobal|roce.FlushPersistent, 0, 8), deny(rxe.AccessFlushPersistent), invalid, flushed, "access flags"},
		"flush past the end": {flush(roce.FlushGlobal, 1, 1<<20), nil, denied, flushed, "outside"},
		"empty flush astray": {flush(roce.FlushGlobal, -1, 0), nil, denied, flushed, "outside"},
		"MR denies one type": {flush(roce.FlushGlobal|roce.FlushPersistent|roce.FlushRegion, 0, 0), nil, denied, flushed, "not FlushGlobal|FlushPersistent"},
		"before the range":   {aimed(roce.WriteOnly, 8, -1, 8), nil, denied, flushed, "outside"},
		"write past the end": {aimed(roce.WriteFirst, 256, 0, 1<<20+1), nil, denied, flushed, "outside"},
		"read past the end":  {aimed(roce.ReadRequest, 0, 1<<20-7, 8), nil, denied, flushed, "outside"},
		"atomic at the end":  {aimed(roce.FetchAdd, 0, 1<<20, 0), nil, denied, flushed, "outside"},
		"with immediate":     {aimed(roce.WriteOnlyImm, 8, -8, 8), nil, denied, rxe.StatusLocalAccess, "outside"},
		"address wraps": {one(func(s *script) roce.Packet {
			p := s.at(data(roce.WriteOnly, 0, 8), 0, 8)
			p.Addr = 1<<64 - 4
			return p
		}), nil, denied, flushed, "outside"},
		"wrong key byte": {one(func(s *script) roce.Packet {
			p := s.at(data(roce.WriteOnly, 0, 8), 0, 8)
			p.RKey = rxe.NextKey(p.RKey)
			return p
		}), nil, denied, flushed, "not registered"},
		"closed MR": {one(func(s *script) roce.Packet {
			defer s.mr.Close()
			return s.at(data(roce.WriteOnly, 0, 8), 0, 8)
		}), nil, denied, flushed, "not registered"},
		"other PD": {through(roce.WriteOnly, 8, func(s *script) *rxe.MR {
			return must(must(s.dev.AllocPD()).RegisterMR(s.buf, allAccess))
		}), nil, denied, flushed, "another PD"},
		"MR denies write":        {through(roce.WriteOnly, 8, without(rxe.AccessRemoteWrite)), nil, denied, flushed, "not RemoteWrite"},
		"MR denies atomic write": {through(roce.AtomicWrite, 8, without(rxe.AccessRemoteWrite)), nil, denied, flushed, "not RemoteWrite"},
		"MR denies read":         {through(roce.ReadRequest, 0, without(rxe.AccessRemoteRead)), nil, denied, flushed, "not RemoteRead"},
		"MR denies atomic":       {through(roce.FetchAdd, 0, without(rxe.AccessRemoteAtomic)), nil, denied, flushed, "not RemoteAtomic"},
		"bad receive key": {one(func(s *script) roce.Packet {
			check(s.t, s.mr.Close())
			return data(roce.SendOnly, 0, 8)
		}), nil, "NAK 0x63 0", rxe.StatusLocalProtection, "not registered"},
		"receive too small": {func(*script) []roce.Packet {
			return []roce.Packet{data(roce.SendFirst, 0, 256), data(roce.SendLast, 1, 45)}
		}, nil, "NAK 0x61 1", rxe.StatusLocalLength, "301 bytes does not fit the receive's 300"},
		"invalidate of a plain MR": {aimed(roce.SendOnlyInvalidate, 0, 0, 0), nil, denied, rxe.StatusLocalAccess, "cannot invalidate"},
	} {
		t.Run(name, func(t *testing.T) {
			if r.adjust == nil {
				r.adjust = func(*rxe.QPAttr) {}
			}
			scripted(t, rxe.RC, func(s *script) {
				before := slices.Clone(s.buf[:spare])
				s.postRecv(s.qp, 1, spare, 300)
				s.postRecv(s.qp, 2, spare, 300)
				s.send(r.packets(s)...)
				s.expectWire(r.reply)
				s.expect(1, r.recv, r.words)
				s.expect(2, rxe.StatusFlushed, r.words)
				switch {
				case r.recv == rxe.StatusLocalLength || r.recv == rxe.StatusLocalProtection:
					s.expectEvents()
				case r.reply == denied:
					s.expectEvents(rxe.EventQPAccessError)
				default:
					s.expectEvents(rxe.EventQPRequestError)
				}
				if expectState(s.t, s.qp, rxe.StateError); !bytes.Equal(s.buf[:spare], before) {
					s.t.Error("memory changed")
				}
				s.send(data(roce.WriteOnly, 0, 0))
				s.expectWire()
			}, r.adjust)
		})
	}
}

func TestMRClosedInsideAMessage(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.send(s.at(data(roce.WriteFirst, 0, 256), 0, 512))
		check(s.t, s.mr.Close())
		s.buf[256] = 0
		s.send(data(roce.WriteLast, 1, 256))
		if s.expectWire("NAK 0x62 1"); s.buf[256] != 0 {
			s.t.Error("memory was touched after Close")
		}
	})
}

func TestBadPacketsAreCounted(t *testing.T) {
	edit := func(change func(*link.Packet)) func(*script, roce.Packet) link.Packet {
		return func(s *script, p roce.Packet) link.Packet {
			packet := s.encode(p)
			change(&packet)
			return packet
		}
	}
	resealed := func(change func(*link.Packet)) func(*script, roce.Packet) link.Packet {
		return edit(func(p *link.Packet) { change(p); roce.Seal(&p.Header, p.Data) })
	}
	for reason, spoil := range map[string]func(*script, roce.Packet) link.Packet{
		"bad_icrc":      edit(func(p *link.Packet) { p.Header.ID++ }),
		"truncated":     edit(func(p *link.Packet) { p.Data = p.Data[:20] }),
		"bad_opcode":    resealed(func(p *link.Packet) { p.Data[0] = 0x15 }),
		"bad_version":   resealed(func(p *link.Packet) { p.Data[1] |= 1 }),
		"bad_pkey":      resealed(func(p *link.Packet) { p.Data[3] = 1 }),
		"unknown_qp":    resealed(func(p *link.Packet) { p.Data[5] = 9 }),
		"wrong_service": resealed(func(p *link.Packet) { p.Data[0] |= byte(roce.ServiceUC) }),
		"wrong_address": resealed(func(p *link.Packet) { p.Header.Src = addr4(3) }),
		"unknown_gid":   resealed(func(p *link.Packet) { p.Header.Dst = addr4(3) }),
	} {
		t.Run(reason, func(t *testing.T) {
			scripted(t, rxe.RC, func(s *script) {
				write := s.at(data(roce.WriteOnly, 0, 8), 0, 8)
				s.sendRaw(spoil(s, write))
				s.expectWire()
				s.expectDrops(reason, 1)
				s.send(write)
				s.expectWire("ACK 0")
			})
		})
	}
}

func TestHardwareHabits(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		for i, port := range []uint16{0, 69} {
			s.header.SrcPort, s.header.TrafficClass, s.header.IPFlags = port, 0x02, 0
			p := data(roce.WriteOnly, roce.PSN(i), 0)
			p.MigReq, p.BECN, p.PKey = true, true, 0x7fff
			s.send(p)
		}
		s.expectWire("ACK 0", "ACK 1")
	})
}

func TestFatalNakOutranksAGap(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.mr = must(s.pd.RegisterMemory(&foreignMemory{}, 0, 8, allAccess))
		s.sendRaw(s.encode(data(roce.WriteOnly, 1, 0)), s.encode(s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, 8)))
		s.expectWire("ACK -1", "NAK 0x62 0")
	})
}
