package rxe_test

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func (s *script) traceDrops() *[]trace.Event {
	var events []trace.Event
	s.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) {
		if e.Name == trace.PacketDrop {
			events = append(events, e)
		}
	}))
	return &events
}

func TestDropsHaveTheirSenderAndValues(t *testing.T) {
	send := roce.Packet{Opcode: roce.SendOnly}
	with := func(change func(*roce.Header)) func(*script) link.Packet {
		return func(s *script) link.Packet {
			change(&s.header)
			return s.encode(send)
		}
	}
	packet := func(p roce.Packet) func(*script) link.Packet {
		return func(s *script) link.Packet { return s.encode(p) }
	}
	for _, c := range []struct {
		kind          rxe.QPType
		packet        func(*script) link.Packet
		reason, words string
	}{
		{rxe.RC, func(s *script) link.Packet {
			s.header.ID = 0x1234
			p := s.encode(send)
			slices.Reverse(p.Data[len(p.Data)-4:])
			return p
		}, "bad_icrc", "its bytes are in the wrong order"},
		{rxe.RC, with(func(h *roce.Header) { h.VLAN = 5 }), "unknown_vlan", "on VLAN 5, and should be on no VLAN"},
		{rxe.RC, with(func(h *roce.Header) { h.Dst = addr4(9) }), "unknown_gid", fmt.Sprintf("is %v, and should be %v", addr4(9), addr4(1))},
		{rxe.RC, packet(roce.Packet{Opcode: roce.SendOnly, Version: 1}), "bad_version", "version is 1, and should be 0"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.SendOnly, PKey: 1}), "bad_pkey", "0x0001, and should be 0xffff"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.SendOnly, PKey: 1, DestQP: 999}), "bad_pkey", "0x0001, and should be 0xffff"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.SendOnly, DestQP: 999}), "unknown_qp", "no QP 999"},
		{rxe.UC, packet(send), "wrong_service", "RC_SEND_ONLY (0x04), and the QP is UC"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.ReadRequest, PSN: 2}), "out_of_sequence", fmt.Sprintf("is %#x, and should be %#x", uint32(inPSN.Add(2)), uint32(inPSN))},
		{rxe.RC, packet(roce.Packet{Opcode: roce.Ack, PSN: 2}), "unexpected_response", "no request waits for an answer"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.SendFirst, Payload: make([]byte, 128)}), "invalid_request", "carries 128 bytes, but this QP's path MTU is 256"},
		{rxe.RC, packet(roce.Packet{Opcode: roce.ReadRequest, RKey: 0x77, Length: 1}), "access_denied", "key 0x77 is not registered"},
		{rxe.UC, packet(roce.Packet{Opcode: roce.SendLast.In(roce.ServiceUC)}), "out_of_sequence", "came without its first packet"},
		{rxe.UD, packet(roce.Packet{Opcode: roce.SendOnly.In(roce.ServiceUD), QKey: 5}), "bad_qkey", "is 0x5, and should be 0x11111111"},
	} {
		scripted(t, c.kind, func(s *script) {
			events := s.traceDrops()
			s.sendRaw(c.packet(s))
			drops := slices.DeleteFunc(s.dev.Counters().Drops, func(d rxe.DropCount) bool { return d.Count == 0 })
			if len(drops) != 1 || drops[0].Count != 1 || drops[0].Reason != c.reason || drops[0].LastSrc != addr4(2) || !strings.Contains(drops[0].LastDetail, c.words) {
				t.Errorf("the counters have %+v, want %s with %q", drops, c.reason, c.words)
			} else if e := *events; len(e) != 1 || e[0].Status != c.reason || e[0].Src.Addr() != addr4(2) || e[0].Detail != drops[0].LastDetail {
				t.Errorf("the trace has %v, and the counters %+v", e, drops)
			}
		})
	}
}

func TestAFloodIsCountedAndOnlyPartlyExplained(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		events, bad := s.traceDrops(), s.encode(roce.Packet{Opcode: roce.SendOnly})
		slices.Reverse(bad.Data[len(bad.Data)-4:])
		explained := func() int {
			return len(slices.DeleteFunc(slices.Clone(*events), func(e trace.Event) bool { return !strings.Contains(e.Detail, "wrong order") }))
		}
		s.sendRaw(slices.Repeat([]link.Packet{bad}, 1000)...)
		if n := s.dev.Counters().Dropped("bad_icrc"); n != 1000 || len(*events) != 1000 || explained() != 100 {
			t.Errorf("%d counted, %d traced, %d explained; want 1000, 1000, 100", n, len(*events), explained())
		}
		time.Sleep(time.Second)
		synctest.Wait()
		if s.sendRaw(bad); explained() != 101 {
			t.Error("the next second's packet is not explained")
		}
	})
}

func TestATimeoutBlamesOnlyATimelyBadICRC(t *testing.T) {
	for pause, blamed := range map[time.Duration]bool{0: true, 20 * time.Second: false} {
		scripted(t, rxe.RC, func(s *script) {
			bad := s.encode(roce.Packet{Opcode: roce.SendOnly, DestQP: 999})
			bad.Data[len(bad.Data)-1]++
			s.sendRaw(bad)
			time.Sleep(pause)
			check(t, s.qp.PostSend(s.request(1, rxe.OpWrite, 8)))
			var wc [1]rxe.WC
			must(s.qp.Config().SendCQ.Wait(s.t.Context(), wc[:]))
			if wc[0].Err == nil || strings.Contains(wc[0].Err.Error(), "ICRC") != blamed {
				t.Errorf("%v after a bad ICRC: %v", pause, wc[0].Err)
			}
		})
	}
}

// replay is a link that has the same batch for every Progress, and never wakes its device.
type replay struct {
	link.Link
	batch atomic.Pointer[[]link.Packet]
}

func (r *replay) Receive() []link.Packet {
	if batch := r.batch.Swap(nil); batch != nil {
		return *batch
	}
	return nil
}

// BenchmarkFlood compares what a device spends on a good packet and on bad ones, with a trace attached.
func BenchmarkFlood(b *testing.B) {
	for _, c := range []struct {
		name  string
		spoil func(*link.Packet)
	}{
		{"good", func(*link.Packet) {}},
		{"bad ICRC", func(p *link.Packet) { p.Data[len(p.Data)-1]++ }},
		{"bad P_Key", func(p *link.Packet) { p.Data[3]++; roce.Seal(&p.Header, p.Data) }},
		{"unknown QP", func(p *link.Packet) { p.Data[5]++; roce.Seal(&p.Header, p.Data) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			wire := plugIn(link.NewNetwork(), 1)
			l := &replay{Link: wire}
			dev := must(rxe.New(l, rxe.Config{}))
			defer dev.Close()
			dev.Tracer().Attach(trace.RecorderFunc(func(trace.Event) {}))
			pd, cq := must(dev.AllocPD()), must(dev.CreateCQ(1))
			mr := must(pd.RegisterMR(make([]byte, 1024), rxe.AccessLocalWrite|rxe.AccessRemoteWrite))
			qp := must(pd.CreateQP(rxe.QPConfig{Type: rxe.UC, SendCQ: cq, RecvCQ: cq}))
			if err := qp.Connect(b.Context(), must(qp.Endpoint(ipv4Index)), rxe.Endpoint{GID: addr4(1), QPN: scriptQPN}); err != nil {
				b.Fatal(err)
			}
			p := link.Packet{Interface: wire.Interface().Index, Header: roce.Header{Src: addr4(1), Dst: addr4(1)}}
			write := roce.Packet{
				Opcode: roce.WriteOnly.In(roce.ServiceUC), PKey: roce.DefaultPKey, DestQP: qp.Num(),
				Addr: mr.Addr(), RKey: mr.Key(), Length: 1024, Payload: make([]byte, 1024),
			}
			p.Data = write.Append(nil, &p.Header)
			c.spoil(&p)
			batch := slices.Repeat([]link.Packet{p}, 32)
			b.ReportAllocs()
			for b.Loop() {
				for l.batch.Store(&batch); l.batch.Load() != nil; {
					dev.Progress()
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(batch)), "ns/packet")
		})
	}
}
