package fault_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestActionsInBothDirections(t *testing.T) {
	for _, c := range []struct{ rules, now, later string }{
		{"watch", "1 2 3 4 5", ""},
		{"drop", "", ""},
		{"drop skip=1 count=2", "1 4 5", ""},
		{"drop peer=192.0.2.2 qp=17 op=write nth=3", "1 2 4 5", ""},
		{"drop peer=192.0.2.1; drop qp=18; drop op=send; drop after=1h", "1 2 3 4 5", ""},
		{"drop nth=2; drop nth=3", "1 4 5", ""},
		{"duplicate nth=2", "1 2 2 3 4 5", ""},
		{"corrupt nth=2; ecn skip=3", "1 2! 3 4* 5*", ""},
		{"delay by=10ms", "", "1 2 3 4 5"},
		{"delay by=5ms count=2; delay by=5ms count=1; duplicate count=1", "3 4 5", "2 1 1"},
		{"reorder nth=2", "1 3 2 4 5", ""},
		{"reorder count=2 behind=2", "3 4 1 2 5", ""},
		{"reorder nth=4 behind=2", "1 2 3 5", "4"},
	} {
		for _, dir := range []string{"out", "in"} {
			inBubble(t, c.rules+" "+dir, func(t *testing.T, w *wire) {
				from, to := w.a, w.b
				if dir == "in" {
					from, to = to, from
				}
				w.add(strings.ReplaceAll(c.rules+";", ";", " dir="+dir+";") + "watch")
				expect(t, w.pass(to, from, writes(7, 8)...), "7 8")
				expect(t, w.pass(from, to, writes(1, 2, 3, 4, 5)...), c.now)
				sleep(10 * time.Millisecond)
				expect(t, to.arrived(), c.later)
			})
		}
	}
}

func TestTimes(t *testing.T) {
	inBubble(t, "window", func(t *testing.T, w *wire) {
		w.add("drop after=1s for=1s")
		for _, want := range []string{"1", "", "1"} {
			expect(t, w.pass(w.a, w.b, writes(1)...), want)
			sleep(time.Second)
		}
		expect(t, w.a.List()[0], fault.Status{ID: 1, Rule: fault.Rule{Action: fault.Drop, After: time.Second, For: time.Second}, Hits: 1, Done: true})
	})
	inBubble(t, "a delayed packet outlives its rule and wakes the receiver", func(t *testing.T, w *wire) {
		id, start := w.add("delay by=3s"), time.Now()
		expect(t, w.pass(w.b, w.a, writes(1)...), "")
		expect(t, w.a.Remove(id), true)
		expect(t, w.a.Remove(id), false)
		got := ""
		for got == "" && w.a.Wait() == nil {
			got = w.a.arrived()
		}
		expect(t, got, "1")
		expect(t, time.Since(start), 3*time.Second)
	})
	inBubble(t, "close discards", func(t *testing.T, w *wire) {
		w.add("delay by=1s")
		w.pass(w.a, w.b, writes(1)...)
		w.a.Close()
		sleep(time.Minute)
		expect(t, w.b.arrived(), "")
		if _, err := w.a.Send(w.a.packets(w.b, writes(2)...)); err == nil {
			t.Error("Send works after Close")
		}
	})
}

func TestOps(t *testing.T) {
	packets := []roce.Packet{
		{Opcode: roce.SendOnly}, {Opcode: roce.SendOnly.In(roce.ServiceUD)}, {Opcode: roce.WriteFirst.In(roce.ServiceUC)},
		{Opcode: roce.ReadRequest}, {Opcode: roce.ReadResponseOnly}, {Opcode: roce.FetchAdd},
		{Opcode: roce.Ack, Syndrome: roce.SyndromeAck}, {Opcode: roce.Ack, Syndrome: roce.NakSequence}, {Opcode: roce.Ack, Syndrome: roce.RNRNak(1)},
		cm(&mad.DREQ{}), cm(&mad.SIDRREQ{}), {Opcode: roce.CNP},
	}
	selected := map[string]string{
		"send": "0 1", "send_only": "0 1", "rc_send_only": "0", "0x64": "1", "ud": "1", "uc,cnp": "2 11", "write": "2", "read": "3 4",
		"read-response": "4", "atomic": "5", "ack": "6", "nak": "7", "rnr": "8", "17": "6 7 8", "response": "4 6 7 8",
		"request": "0 1 2 3 5", "cm": "9 10", "DREQ": "9", "sidr_req": "10",
	}
	for i := range packets {
		packets[i].PSN = roce.PSN(i)
		name := fault.OpOf(packets[i].Append(nil, &roce.Header{Src: addrA, Dst: addrB}))
		selected[name+","+name] = fmt.Sprint(i)
	}
	for op, want := range selected {
		w := newWire(t)
		w.add("ecn op=" + op)
		marked := slices.DeleteFunc(strings.Fields(w.pass(w.a, w.b, packets...)), func(s string) bool { return !strings.HasSuffix(s, "*") })
		expect(t, op+": "+strings.ReplaceAll(strings.Join(marked, " "), "*", ""), op+": "+want)
	}
}

func TestRelativePSNAndRound(t *testing.T) {
	const top = roce.MaxPSN
	w := newWire(t)
	w.add("drop dir=out op=write psn=2 round=1; ecn dir=out op=write round=2; corrupt op=ack psn=3")
	expect(t, w.pass(w.a, w.b, writes(top, 0, 1, 2)...), "16777215 0 2")
	expect(t, w.pass(w.a, w.b, writes(1, 2, 2)...), "1* 2* 2")

	// Another QP counts for itself, and each response from its own requests.
	other := writes(500, 501, 502)
	for i := range other {
		other[i].DestQP = 18
	}
	expect(t, w.pass(w.a, w.b, other...), "500 501")
	ack := func(qp uint32, psn roce.PSN) roce.Packet { return roce.Packet{Opcode: roce.Ack, DestQP: qp, PSN: psn} }
	expect(t, w.pass(w.b, w.a, ack(30, 2), ack(31, 501), ack(31, 503)), "2! 501 503!")

	// A new connection to the same QP starts afresh, but its repeated REP does not.
	rep := cm(&mad.REP{QPN: 17, StartingPSN: 900})
	w.pass(w.b, w.a, rep)
	expect(t, w.pass(w.a, w.b, writes(900, 901, 902)...), "900 901")
	w.pass(w.b, w.a, rep)
	expect(t, w.pass(w.a, w.b, writes(902)...), "902*")
}

func TestResponseCountsFromTheClosestLiveRequests(t *testing.T) {
	w := newWire(t)
	w.add("corrupt op=ack psn=3")
	for qp, first := range []roce.PSN{100, 100, 102, 200, roce.MaxPSN - 1} {
		w.pass(w.a, w.b, roce.Packet{Opcode: roce.WriteOnly, DestQP: 17 + uint32(qp), PSN: first})
	}
	// New connections replace one of the two that started at 100, and the one at 102.
	w.pass(w.b, w.a, cm(&mad.REP{QPN: 18, StartingPSN: 900}), cm(&mad.REP{QPN: 19, StartingPSN: 201}))
	var acks []roce.Packet
	for qp, psn := range []roce.PSN{103, 105, 203, 1, 903} {
		acks = append(acks, roce.Packet{Opcode: roce.Ack, DestQP: 30 + uint32(qp), PSN: psn})
	}
	expect(t, w.pass(w.b, w.a, acks...), "103! 105 203! 1! 903")
}

func TestRateIsSeededForEachDirection(t *testing.T) {
	run := func(rules string, noise bool) string {
		w, got := newWire(t), ""
		w.add(rules)
		for psn := range roce.PSN(2000) {
			got += " " + w.pass(w.a, w.b, writes(psn)...)
			if noise {
				w.pass(w.b, w.a, writes(psn)...)
			}
		}
		return got
	}
	first := run("drop rate=10% seed=7", false)
	if n := len(strings.Fields(first)); n < 1750 || n > 1850 {
		t.Errorf("%d of 2000 packets survive a rate of 10%%", n)
	}
	expect(t, first == run("drop rate=10% seed=7", true), true)
	expect(t, first == run("drop rate=10% seed=8", false), false)
	expect(t, first == run("drop rate=10% seed=7; duplicate rate=10% seed=7", false), false)
}

func TestLoopedPacketIsSeenOnce(t *testing.T) {
	w := newWire(t)
	w.add("duplicate")
	expect(t, w.pass(w.a, w.a, writes(1)...), "1 1")
	expect(t, w.a.List()[0].Hits, 1)
}

func TestHookMayUseTheLink(t *testing.T) {
	for _, received := range []bool{false, true} {
		w := newWire(t)
		w.a.AddFunc(fault.Rule{Action: fault.Watch, Skip: 1, Count: 1}, func() { w.add("drop") })
		from, to := w.a, w.b
		if received {
			from, to = to, from
		}
		expect(t, w.pass(from, to, writes(1, 2, 3)...), "1 2")
	}
}

func TestHeldPacketsAreBounded(t *testing.T) {
	inBubble(t, "flood", func(t *testing.T, w *wire) {
		w.add("delay by=1h")
		batch := w.a.packets(w.b, writes(make([]roce.PSN, 1024)...)...)
		for range 17 {
			w.a.Send(batch)
		}
		expect(t, w.a.Drops().SendFull, 1024)
	})
}

func TestConcurrentUse(t *testing.T) {
	inBubble(t, "nothing is lost", func(t *testing.T, w *wire) {
		var users sync.WaitGroup
		for range 3 {
			users.Go(func() {
				for psn := range roce.PSN(100) {
					w.a.Send(w.a.packets(w.b, writes(psn)...))
					time.Sleep(time.Millisecond)
				}
			})
		}
		for range 50 {
			w.add("delay rate=30% by=2ms; reorder rate=30%; watch round=1")
			time.Sleep(2 * time.Millisecond)
			w.a.Clear()
		}
		users.Wait()
		sleep(time.Second)
		expect(t, len(strings.Fields(w.b.arrived())), 300)
	})
}

// sink takes every packet, and receives the same ones for ever.
type sink struct {
	link.Link
	packets []link.Packet
}

func (s sink) Send(packets []link.Packet) (int, error) { return len(packets), nil }
func (s sink) Receive() []link.Packet                  { return s.packets }

func TestUntouchedPacketsCostNoAllocation(t *testing.T) {
	w := newWire(t)
	batch := w.a.packets(w.b, writes(1, 2, 3)...)
	w.a.Link = fault.Wrap(sink{w.a.host, batch})
	for range 2 {
		expect(t, testing.AllocsPerRun(100, func() {
			w.a.Send(batch)
			w.a.Receive()
			w.a.Events()
		}), 0)
		w.add("drop op=dreq; drop psn=99")
	}
}

func BenchmarkSend(b *testing.B) {
	w := newWire(b)
	batch := w.a.packets(w.b, writes(make([]roce.PSN, 64)...)...)
	bare := sink{Link: w.a.host}
	ruled := fault.Wrap(bare)
	ruled.Add(fault.Rule{Action: fault.Drop, Op: "dreq"})
	for _, c := range []struct {
		name string
		link link.Link
	}{{"bare", bare}, {"no rules", fault.Wrap(bare)}, {"one rule", ruled}} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				c.link.Send(batch)
			}
		})
	}
}

// BenchmarkNewFlows sends the first request and response of ever more QPs.
func BenchmarkNewFlows(b *testing.B) {
	w := newWire(b)
	l := fault.Wrap(sink{Link: w.a.host})
	var batch []link.Packet
	for qp := range uint32(16000) {
		psn := roce.PSN(qp*0x9e3779) & roce.MaxPSN
		batch = append(batch, w.a.packets(w.b, roce.Packet{Opcode: roce.WriteOnly, DestQP: 17 + qp, PSN: psn})...)
		batch = append(batch, w.b.packets(w.a, roce.Packet{Opcode: roce.Ack, DestQP: 17 + qp, PSN: psn})...)
	}
	for b.Loop() {
		l.Clear()
		l.Add(fault.Rule{Action: fault.Watch, Round: 2})
		l.Send(batch)
	}
}

func FuzzPacket(f *testing.F) {
	for _, p := range append(writes(1), cm(&mad.REQ{}), roce.Packet{Opcode: roce.Ack}) {
		f.Add(p.Append(nil, &roce.Header{Src: addrA, Dst: addrB}))
	}
	f.Add([]byte{4})
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWire(t)
		w.a.Link = fault.Wrap(sink{w.a.host, []link.Packet{{Data: data}}})
		w.add("corrupt; watch psn=0; duplicate op=" + fault.OpOf(data))
		expect(t, len(w.a.Receive()), 2)
	})
}

func ExampleWrap() {
	host := link.NewNetwork().AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))
	faults := fault.Wrap(host) // give this link to the device
	defer faults.Close()

	faults.Add(fault.Rule{Action: fault.Drop, Rate: 0.01, Seed: 7})
	if rule, err := fault.Parse("Link-Down op=DREQ for=500ms"); err == nil {
		faults.Add(rule)
	}
	for _, s := range faults.List() {
		fmt.Println(s.ID, s.Rule, s.Hits)
	}
	// Output:
	// 1 drop rate=1% seed=7 0
	// 2 link-down op=dreq for=500ms 0
}
