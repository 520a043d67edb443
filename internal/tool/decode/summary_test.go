package decode

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

const ms = time.Millisecond

// script writes the capture of a connection between QPs 17 and 18, with DSCP 26.
type script struct {
	frames []dissect.Frame
	now    time.Duration
	ids    [2]uint16
}

func (s *script) add(data []byte) *script {
	s.frames = append(s.frames, dissect.Frame{Time: epoch.Add(s.now), Link: dissect.LinkEthernet, Data: data})
	return s.wait(10 * time.Microsecond)
}

func (s *script) wait(d time.Duration) *script {
	s.now += d
	return s
}

func (s *script) header(side int) roce.Header {
	h := []roce.Header{v4, reversed(v4)}[side]
	h.TrafficClass, h.ID, h.SrcMAC = 26<<2, s.ids[side], roce.MAC{2, 5: byte(1 + side)}
	return h
}

// send puts packets in one frame.
func (s *script) send(side int, packets ...*roce.Packet) *script {
	h := s.header(side)
	for _, p := range packets {
		if p.DestQP != roce.GSIQPN {
			p.DestQP = uint32(18 - side)
		}
	}
	if len(packets) > 1 {
		h.Checksum = 1
	}
	s.ids[side] += uint16(len(packets))
	return s.add(superFrame(h, 1, packets...).Data)
}

func (s *script) message(side int, m mad.Message) *script {
	p := packet(roce.SendOnly.In(roce.ServiceUD), roce.PSN(s.ids[side]), 0)
	p.DestQP, p.SrcQP, p.QKey, p.Payload = roce.GSIQPN, roce.GSIQPN, roce.GSIQKey, mad.MAD{Message: m}.Append(nil)
	return s.send(side, p)
}

func connect() *script {
	return new(script).message(0, &mad.REQ{LocalID: 1, QPN: 17, PathMTU: 1024}).
		message(1, &mad.REP{LocalID: 2, RemoteID: 1, QPN: 18}).message(0, &mad.RTU{LocalID: 1, RemoteID: 2})
}

func (s *script) request(psns ...roce.PSN) *script {
	for _, psn := range psns {
		p := packet(roce.SendOnly, psn, 8)
		p.AckReq = true
		s.send(0, p)
	}
	return s
}

func (s *script) answer(psn roce.PSN, syndrome roce.Syndrome) *script {
	p := packet(roce.Ack, psn, 0)
	p.Syndrome = syndrome
	return s.send(1, p)
}

func (s *script) ack(psn roce.PSN) *script { return s.answer(psn, roce.SyndromeAck) }

func (s *script) keepAlive(psn roce.PSN) *script { return s.send(0, new(roce.KeepAlive(18, psn))) }

// arp shows that the capture still runs.
func (s *script) arp() *script { return s.add(ether(0x806)) }

func (s *script) pfc(priority int, quanta uint16) *script {
	all := make([]byte, 16)
	be.PutUint16(all[2*priority:], quanta)
	return s.add(ether(0x8808, []byte{1, 1, 0, 1 << priority}, all))
}

// paused keeps a priority paused for 20 ms.
func (s *script) paused(priority int) *script {
	for range 10 {
		s.pfc(priority, 0xffff).wait(2*ms - 10*time.Microsecond)
	}
	return s
}

func (s *script) text(t testing.TB, opts Options) string {
	t.Helper()
	out, err := explain(t, fileOf(s.frames...), opts)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func (s *script) want(t testing.TB, parts ...string) {
	t.Helper()
	wantText(t, s.text(t, Options{}), parts...)
}

func TestWhichRepeatsAndGapsAreFaults(t *testing.T) {
	connect().request(1).wait(2*ms).request(1).ack(1).want(t, "1 retransmission\n", "!fault")
	connect().request(1, 2).wait(2*ms).request(1, 2).ack(2).want(t, "2 retransmissions\n", "!fault")
	connect().request(1).wait(2*ms).request(1).ack(1).request(2).answer(2, roce.NakRemoteAccess).want(t, "first fault, frame 8: 192.0.2.2 answered")
	connect().request(1).wait(67*ms).request(1).ack(1).want(t, "first fault, frame 5: 192.0.2.1 sent PSN 0x1 again after 67ms")
	connect().request(1).wait(ms).request(1).wait(ms).request(1).ack(1).want(t, "first fault, frame 5: ")
	connect().request(1).wait(40*ms).request(2).wait(40*ms).request(1, 2).ack(2).want(t, "first fault, frame 6: ")
	connect().request(1, 1).ack(1).request(2, 2).ack(2).request(3, 3).ack(3).want(t, "first fault, frame 5: ", "3 times")

	connect().request(1, 4).ack(4).want(t, "the capture lacks 2 packets that did arrive", "!fault")
	connect().request(1, 3, 2).ack(3).want(t, "!lacks", "!retransmission", "!fault")
	connect().request(1, 3).answer(2, roce.NakSequence).request(2, 3).ack(3).want(t, "first fault, frame 5: 192.0.2.1 skipped", "!lacks")
	connect().request(1, 3).wait(67*ms).request(2, 3).ack(3).want(t, "first fault, frame 5: 192.0.2.1 skipped", "!lacks")
	connect().request(1, 3).ack(3).request(5).want(t, "lacks 1 packet", "first fault, frame 7: ")

	connect().keepAlive(0).ack(0).request(2).ack(2).wait(15*time.Second).keepAlive(1).ack(2).want(t, " keep-alive\n", "!retransmission", "!fault", "!lacks")
}

func TestHowAConnectionEnds(t *testing.T) {
	first := func() *roce.Packet { return packet(roce.WriteFirst, 2, 1024) }
	read := packet(roce.ReadRequest, 2, 0)
	read.Length = 3000
	start := func() *script { return connect().request(1).ack(1) }
	start().arp().want(t, "at the end: still connected\n")
	start().want(t, "still connected at the capture's last frame")
	start().wait(5*time.Second).arp().want(t, "silent for 5s, since frame 5", "!still connected")
	start().wait(5*time.Second).request(2).ack(2).wait(5*time.Second).arp().want(t, "at the end: still connected\n")
	start().send(0, first()).wait(time.Second).arp().want(t, "192.0.2.1 fell silent in the middle of a message, before PSN 0x3", "!still connected")
	start().send(0, first()).want(t, "192.0.2.1 had not finished a message", "!still connected")
	start().send(0, read).send(1, packet(roce.ReadResponseFirst, 2, 1024)).wait(time.Second).arp().want(t, "192.0.2.2 fell silent in the middle of a READ response")
	start().request(2).wait(time.Second).request(2).want(t, "192.0.2.2 has been silent for 1s, since frame 5", "!still connected")
	start().keepAlive(0).wait(time.Second).keepAlive(0).want(t, "192.0.2.2 has been silent for 1s")
	start().request(2).answer(2, roce.RNRNak(1)).wait(time.Second).arp().want(t, "the last answer being RNR NAK", "silent for 1s")

	// dumpcap says when it stopped.
	stopped := uint64(epoch.Add(9 * time.Second).UnixNano())
	file := append(pcapng(le, 9, dissect.LinkEthernet, start().frames...), block(le, blockStatistics, words(le, 0, uint32(stopped>>32), uint32(stopped)))...)
	out, _ := explain(t, file, Options{})
	wantText(t, out, "silent for 9s")
}

func TestOneDirectionOnly(t *testing.T) {
	for _, name := range []string{"rping-ipv4", "ulp-nvme-rdma", "rc-read"} {
		for _, src := range []netip.Addr{v4.Src, v4.Dst} {
			frames, _ := readAll(capture(t, name))
			frames = slices.DeleteFunc(frames, func(f dissect.Frame) bool { return !bytes.Equal(f.Data[26:30], src.AsSlice()) })
			for _, c := range summaries(t, frames...) {
				if c.Fault != "" || c.Failed || strings.Contains(c.Outcome, "never") || strings.Contains(c.Outcome, "no answer") {
					t.Errorf("%s from %v: %q", name, src, c.Lines())
				}
			}
		}
	}
	new(script).request(1, 2, 3).want(t, "only this direction", "!never")
	new(script).request(1, 2).wait(67*ms).request(2).wait(67*ms).request(2).want(t, "PSN 0x2 of 192.0.2.1 was never acknowledged in 3 tries")
	new(script).request(1).wait(67*ms).request(1).wait(67*ms).request(1, 2).want(t, "only this direction", "!never")
}

func TestPauses(t *testing.T) {
	start := func() *script { return connect().request(1).ack(1).request(2) }
	const stall = "192.0.2.2 sent nothing for 20ms while 02:00:00:00:00:09 paused priority 3 (frames 7-17)"
	held := start().paused(3).pfc(3, 0).ack(2)
	held.want(t, "02:00:00:00:00:09 PFC pauses priority 3 for 65535 quanta\n", "PFC resumes priority 3\n", "[stall: "+stall+"]\n",
		", 1 stall\n  longest stall, before frame 18: "+stall, "11 PFC frames for priority 3 from 02:00:00:00:00:09: 10 to pause, 1 to resume", "!fault")
	wantText(t, held.text(t, Options{Format: FormatLadder}), "(7) 02:00:00:00:00:09 PFC", "  "+stall)
	wantText(t, held.text(t, Options{Format: FormatJSON}), `"stall":"`+stall, "!PFC")
	wantText(t, held.text(t, Options{Format: FormatJSON, SummaryOnly: true}), `"stalls":1,`, `"stall_frame":18`)
	(&script{frames: interleaved(held.frames, held.frames)}).want(t, "11 PFC frames", ", 1 stall\n")

	var merged strings.Builder
	file := fileOf(held.frames...)
	totals, _ := Merge(t.Context(), []Capture{{"a", bytes.NewReader(file)}, {"b", bytes.NewReader(file)}}, &merged, Options{})
	wantText(t, merged.String()+strings.Join(totals.Lines(), "\n"), stall, "11 PFC frames")

	start().add(ether(0x8808, words(be, 1<<16|0xffff))).wait(3*ms).ack(2).want(t, "PAUSE pauses the link for", "paused the link (frame 7)", "1 pause frame for the link")
	start().paused(3).want(t, "after the last packet 02:00:00:00:00:09 paused priority 3")
	start().ack(2).paused(3).request(3).want(t, "1 stall")

	steady := start().ack(2)
	for psn := range roce.PSN(5) { // another port is paused, or the pauses run out
		steady.pfc(3, 0xffff).wait(ms).request(3 + psn).ack(3 + psn)
	}
	steady.want(t, "!stall")
	start().paused(5).ack(2).want(t, "10 PFC frames for priority 5", "!stall")
	start().ack(2).pfc(3, 0xffff).wait(20*ms).request(3).want(t, "!stall")
	start().pfc(3, 0xffff).pfc(3, 0).wait(time.Second).ack(2).want(t, "but for at most 10µs", "!1 stall")
	for change, want := range map[*func(*roce.Header)]string{
		new(func(h *roce.Header) { h.TrafficClass = 0 }):                  "though neither a DSCP nor a VLAN tag",
		new(func(h *roce.Header) { h.TrafficClass, h.VLAN = 0, 3<<13|5 }): "1 stall",
		new(func(h *roce.Header) { h.SrcMAC = roce.MAC{2, 5: 9} }):        "!stall", // a port does not pause itself
	} {
		s := start().paused(3).ack(2)
		pauses := slices.Clone(s.frames[6:16])
		s.frames = interleaved(rewritten(s.frames, *change), pauses)
		s.want(t, want)
	}
}

// bulk adds a message of n packets, in frames as Linux's offloads make them.
func (s *script) bulk(side int, first, middle, last roce.Opcode, psn roce.PSN, n int) *script {
	var run []*roce.Packet
	for i := range n {
		p := packet(middle, psn.Add(i), 1024)
		switch i {
		case 0:
			p.Opcode = first
		case n - 1:
			p.Opcode, p.Payload, p.AckReq = last, p.Payload[:500], side == 0
		}
		if run = append(run, p); len(run) == 62 || i == n-1 || p.Opcode.HeaderLen() > middle.HeaderLen() {
			s.send(side, run...)
			run = nil
		}
	}
	return s
}

func (s *script) cut(snap int) []dissect.Frame {
	frames := slices.Clone(s.frames)
	for i, f := range frames {
		frames[i].Data, frames[i].Length = f.Data[:min(snap, len(f.Data))], len(f.Data)
	}
	return frames
}

func TestSuperFramesCutShort(t *testing.T) {
	run := func(op roce.Opcode, psn roce.PSN, n, size int) (packets []*roce.Packet) {
		for i := range n {
			p := packet(op, psn.Add(i), size)
			p.Length, p.AckReq = uint32(size), op != roce.Ack
			packets = append(packets, p)
		}
		return packets
	}
	read := packet(roce.ReadRequest, 1, 0)
	read.Length = 129*1024 + 500
	send := func(s *script, psn roce.PSN, n int) *script {
		return s.bulk(0, roce.SendFirst, roce.SendMiddle, roce.SendLast, psn, n)
	}
	for name, s := range map[string]*script{
		"WRITE":      new(script).bulk(0, roce.WriteFirst, roce.WriteMiddle, roce.WriteLast, 1, 130).ack(130),
		"SEND":       send(new(script), 1, 130).ack(130),
		"one frame":  send(new(script), 1, 3).ack(3),
		"going back": send(send(new(script), 1, 130).wait(time.Second), 1, 130).ack(130),
		"READ":       new(script).send(0, read).bulk(1, roce.ReadResponseFirst, roce.ReadResponseMiddle, roce.ReadResponseLast, 1, 130),
		"new ones behind a repeat": new(script).send(0, run(roce.WriteOnly, 1, 4, 64)...).answer(4, roce.NakSequence).
			send(0, slices.Concat(run(roce.WriteOnly, 4, 1, 64), run(roce.WriteOnly, 4, 6, 64))...).send(0, run(roce.WriteOnly, 10, 2, 64)...).ack(11),
		"small SENDs":  new(script).send(0, run(roce.SendOnly, 1, 9, 64)...).send(0, run(roce.SendOnly, 10, 50, 200)...).ack(59),
		"small WRITEs": new(script).send(0, run(roce.WriteOnly, 1, 40, 64)...).send(1, run(roce.Ack, 1, 40, 0)...),
	} {
		want := summaries(t, s.frames...)[0]
		for _, snap := range []int{64, 96, 128, 400, 1090, 1514, 9000} {
			all := summaries(t, s.cut(snap)...)
			got := all[0]
			if (name == "small WRITEs" || name == "new ones behind a repeat") && snap < 70 { // their length is cut off
				if got.Uncounted == 0 && !got.Estimated() {
					t.Errorf("%s cut to %d: got %+v", name, snap, got)
				}
				continue
			}
			if len(all) != 1 || got.Packets != want.Packets || got.Retransmits != want.Retransmits || got.Uncounted+got.Missed != 0 ||
				max(got.Bytes-want.Bytes, want.Bytes-got.Bytes) > 8 || got.Fault != want.Fault || got.Outcome != want.Outcome {
				t.Errorf("%s cut to %d: got %+v, want %+v", name, snap, all, want)
			}
			out, _ := explain(t, fileOf(s.cut(snap)...), Options{SummaryOnly: true})
			if wantText(t, out, fmt.Sprintf(" %d RoCEv2 packets", want.Packets)); got.Hidden > 0 {
				wantText(t, out, "out of super-frames", "about ")
			}
		}
	}
	(&script{frames: send(new(script), 1, 30).cut(96)}).want(t, "at least 1 packet", "at least 1 RoCEv2 packet", "hides how many packets are in 1 possible super-frame")
	(&script{frames: send(new(script), 1, 30).cut(50)}).want(t, "hides how many")
	(&script{frames: send(connect(), 1, 30).cut(400)}).want(t, "33 packets", "!at least")
	// A frame that cannot be a super-frame hides no loss.
	(&script{frames: new(script).send(0, packet(roce.SendOnly, 1, 1000)).request(3).cut(96)}).want(t, "skipped from PSN 0x2")
}

// No snap length may make up a fault or a failure, or change the count.
func TestEverySnapLength(t *testing.T) {
	for _, name := range []string{"rping-ipv6", "rping-vlan", "ulp-rds", "cm-sidr-udaddy", "rc-read", "rc-atomic", "uc-send-write"} {
		frames, _ := readAll(capture(t, name))
		want := len(rewritten(frames, func(*roce.Header) {}))
		for snap := 66; snap < 180; snap += 3 {
			packets := 0
			for _, c := range track((&script{frames: frames}).cut(snap)...) {
				if packets += c.Packets; c.Fault != "" || c.Failed || c.Retransmits+c.Missed+c.Hidden > 0 || strings.Contains(c.Outcome, "never") {
					t.Fatalf("%s cut to %d: %q", name, snap, c.Lines())
				}
			}
			if packets != want {
				t.Fatalf("%s cut to %d: %d packets, want %d", name, snap, packets, want)
			}
		}
	}
}

func TestFilter(t *testing.T) {
	nvme, _ := readAll(capture(t, "ulp-nvme-rdma"))
	six, _ := readAll(capture(t, "rping-ipv6"))
	noCM := new(script).request(1, 2).ack(2).frames
	file := fileOf(slices.Concat(nvme, six, noCM)...)
	prefixes := func(s string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(s)} }
	for _, tt := range []struct {
		filter Filter
		lines  int
		want   string
	}{
		{Filter{QPs: []uint32{0x40}}, 54, "1 of 4 connections shown"},
		{Filter{QPs: []uint32{0x3b}}, 54, "CM REQ"}, // which only the REP names
		{Filter{QPs: []uint32{0x3b, 0x3f}}, 222, "2 of 4"},
		{Filter{QPs: []uint32{17}}, 3, "psn=0x1 "}, // which only the ACK names
		{Filter{Peers: prefixes("2001:db8::2/128")}, 29, "1 of 4"},
		{Filter{Peers: prefixes("192.0.2.0/24"), QPs: []uint32{18}}, 3, "1 of 4"},
		{Filter{QPs: []uint32{99}}, 0, "no connection has that QP or peer; there is 192.0.2.1 qp 0x3f to 192.0.2.2 qp 0x3a, "},
	} {
		out, _ := explain(t, file, Options{Filter: &tt.filter})
		if wantText(t, out, tt.want); strings.Count(out, " icrc=") != tt.lines {
			t.Errorf("%v: want %d packets in\n%s", tt.filter, tt.lines, out)
		}
	}
}
