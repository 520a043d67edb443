package rxe_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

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

func TestResponderReportsAGapOnce(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		write := func(psn roce.PSN) roce.Packet { return s.at(data(roce.WriteOnly, psn, 1), int(psn), 1) }
		s.buf[2] = 0
		s.send(write(1), write(2))
		s.expectWire("NAK 0x60 0")
		s.send(write(0), write(2))
		s.expectWire("ACK 0", "NAK 0x60 1")
		if s.buf[2] != 0 {
			s.t.Error("a packet ahead of its turn was executed")
		}
		s.expectDrops("out_of_sequence", 3)
	})
}

func TestResponderReportsWhatReorderingInABatchHasCost(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		write := func(psn roce.PSN) link.Packet { return s.encode(s.at(data(roce.WriteOnly, psn, 1), int(psn), 1)) }
		s.sendRaw(write(1), write(0))
		s.expectWire("NAK 0x60 1")
		s.sendRaw(write(1))
		s.expectWire("ACK 1")
		s.sendRaw(write(3), write(4), write(2), write(3))
		s.expectWire("NAK 0x60 4")
		s.sendRaw(write(4), write(6), write(5), write(6))
		s.expectWire("ACK 6")
	})
}

func TestResponderIsNotReady(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.send(data(roce.SendFirst, 0, 256), data(roce.SendLast, 1, 1))
		s.expectWire("RNR 0")
		if timer := s.packet(0).Syndrome.RNRTimer(); timer != 20 {
			s.t.Errorf("the NAK has timer %d", timer)
		}
		// A WRITE with immediate data needs its receive only at the end.
		s.send(s.at(data(roce.WriteFirst, 0, 256), 0, 257), data(roce.WriteLastImm, 1, 1))
		s.expectWire("RNR 1")
		s.postRecv(s.qp, 1, 0, 0)
		s.send(data(roce.WriteLastImm, 1, 1))
		s.expectWire("ACK 1")
		s.expect(1, rxe.StatusSuccess)
	}, func(a *rxe.QPAttr) { a.MinRNRTimer = 20 })
}

func TestDuplicatesAreAnsweredButNotExecuted(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		clear(s.buf[:16])
		write, read := s.at(data(roce.WriteOnly, 0, 1), 8, 1), s.at(data(roce.ReadRequest, 2, 0), 1024, 600)
		add := s.at(roce.Packet{Opcode: roce.FetchAdd, PSN: 1, SwapAdd: 5}, 0, 0)
		s.send(write, add, read)
		s.expectWire("ACK 0", "ATOMIC_ACK 1", "READ_RESPONSE_FIRST 2 [256]", "READ_RESPONSE_MIDDLE 3 [256]", "READ_RESPONSE_LAST 4 [88]")

		s.buf[8], write.AckReq = 99, false
		s.send(write, add, s.at(data(roce.ReadRequest, 3, 0), 1280, 344))
		s.expectWire("ACK 0", "ATOMIC_ACK 1", "READ_RESPONSE_FIRST 3 [256]", "READ_RESPONSE_LAST 4 [88]")
		if sum := binary.NativeEndian.Uint64(s.buf); s.buf[8] != 99 || sum != 5 || s.packet(1).Original != 0 {
			s.t.Errorf("after duplicates the byte is %d, the sum %d, the earlier value %d", s.buf[8], sum, s.packet(1).Original)
		}
		if !bytes.Equal(s.packet(2).Payload, s.buf[1280:1536]) {
			s.t.Error("the repeated READ returned other bytes")
		}

		// Outside the remembered READ, or pushed out of memory by later ones.
		s.send(s.at(data(roce.ReadRequest, 3, 0), 1280, 345), s.at(data(roce.ReadRequest, 3, 0), 0, 344))
		s.send(s.at(data(roce.ReadRequest, 5, 0), 0, 0), add)
		s.expectWire("READ_RESPONSE_ONLY 5")
	}, func(a *rxe.QPAttr) { a.MaxDestRdAtomic = 2 })
}

func TestReadSeesMemoryAsItWasBeforeALaterWrite(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.buf[0] = 77
		s.sendRaw(s.encode(s.at(data(roce.ReadRequest, 0, 0), 0, 1)), s.encode(s.at(data(roce.WriteOnly, 1, 1), 0, 1)))
		s.expectWire("READ_RESPONSE_ONLY 0 [1]", "ACK 1")
		if got := s.packet(0).Payload[0]; got != 77 || s.buf[0] != 2 {
			s.t.Errorf("read %d, and memory has %d", got, s.buf[0])
		}
	})
}

func TestLongReadIsAnsweredBeforeLaterAcks(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.sendRaw(s.encode(s.at(data(roce.ReadRequest, 0, 0), 0, 1<<20)), s.encode(data(roce.WriteOnly, 4096, 0)))
		if lines := s.drain(); len(lines) != 4097 || lines[4095] != "READ_RESPONSE_LAST 4095 [256]" || lines[4096] != "ACK 4096" {
			s.t.Errorf("%d packets, ending in %q", len(lines), lines[len(lines)-2:])
		}
	})
}

func TestEmptyRequestsNeedNoKey(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.send(data(roce.WriteOnly, 0, 0), data(roce.ReadRequest, 1, 0))
		s.expectWire("ACK 0", "READ_RESPONSE_ONLY 1")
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

func TestTooManyReadsAtOnce(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.sendRaw(s.encode(s.at(data(roce.ReadRequest, 0, 0), 0, 1<<20)), s.encode(s.at(data(roce.ReadRequest, 4096, 0), 0, 8)))
		if lines := s.drain(); lines[len(lines)-1] != "NAK 0x61 4096" {
			s.t.Errorf("the last packet is %s", lines[len(lines)-1])
		}
	}, func(a *rxe.QPAttr) { a.MaxDestRdAtomic = 1 })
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

func TestCongestionMarksDrawCNPs(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.header.TrafficClass = roce.ECNCongested
		s.send(data(roce.WriteOnly, 0, 0), data(roce.WriteOnly, 1, 0))
		s.expectWire("ACK 0", "CNP", "ACK 1")
		if p := s.packet(1); !p.BECN || p.DestQP != scriptQPN || !bytes.Equal(p.Payload, make([]byte, 16)) {
			s.t.Errorf("the CNP is %+v", p)
		}
		time.Sleep(50 * time.Microsecond)
		s.send(data(roce.WriteOnly, 2, 0))
		s.expectWire("ACK 2", "CNP")
	})
}
