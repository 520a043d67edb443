package rxe_test

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/internal/ladder"
	"github.com/gorxe/gorxe/rxe/link"
)

var ack, nak, data = ladder.Ack, ladder.Nak, ladder.Data

const (
	scriptQPN     = 0x1234
	outPSN, inPSN = ladder.OutPSN, ladder.InPSN
	scriptMTU     = 256
	ackTimeout    = 4096 << 14 * time.Nanosecond
	scriptQKey    = 0x11111111
)

// script plays the peer of one QP packet by packet, so that the engine is held
// to the protocol and not merely to itself.
type script struct {
	*host
	qp     *rxe.QP
	peer   *link.Memory
	header roce.Header
	got    []link.Packet // from the last call of expectWire
}

func scripted(t *testing.T, kind rxe.QPType, body func(s *script), adjust ...func(*rxe.QPAttr)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		body(newScript(t, rxe.Config{NoProbes: true}, rxe.QPConfig{Type: kind}, adjust...))
	})
}

func newScript(t *testing.T, cfg rxe.Config, qpCfg rxe.QPConfig, adjust ...func(*rxe.QPAttr)) *script {
	t.Helper()
	network := link.NewNetwork()
	s := &script{host: newHost(t, network, 1, cfg), peer: plugIn(network, 2)}
	t.Cleanup(func() { check(t, s.peer.Close()) })
	s.header = roce.Header{
		Src: addr4(2), Dst: addr4(1), SrcMAC: s.peer.Interface().MAC, DstMAC: s.wire.Interface().MAC,
		HopLimit: 64, IPFlags: roce.DontFragment, SrcPort: 0xc001,
	}
	s.open(qpCfg, adjust...)
	return s
}

// open makes the QP that the script talks to.
func (s *script) open(cfg rxe.QPConfig, adjust ...func(*rxe.QPAttr)) {
	s.t.Helper()
	if s.qp = s.newQP(cfg); cfg.Type == rxe.UD {
		check(s.t, s.qp.Activate(scriptQKey))
		return
	}
	local := must(s.qp.Endpoint(ipv4Index))
	local.PSN = outPSN
	check(s.t, s.qp.Connect(s.t.Context(), local, rxe.Endpoint{GID: addr4(2), QPN: scriptQPN, PSN: inPSN, MTU: scriptMTU}, adjust...))
}

// encode makes a packet for the QP, whose PSN counts from the first.
func (s *script) encode(p roce.Packet) link.Packet {
	first := inPSN
	if p.Opcode.Traits().Any(roce.IsResponse) {
		first = outPSN
	}
	if p.PSN = first.Add(int(p.PSN)); p.DestQP == 0 {
		p.DestQP = s.qp.Num()
	}
	if p.PKey == 0 {
		p.PKey = roce.DefaultPKey
	}
	return link.Packet{Header: s.header, Data: p.Append(nil, &s.header), Interface: s.peer.Interface().Index}
}

// send delivers the packets one at a time.
func (s *script) send(packets ...roce.Packet) {
	for _, p := range packets {
		s.sendRaw(s.encode(p))
	}
}

func (s *script) sendRaw(packets ...link.Packet) {
	must(s.peer.Send(packets))
	synctest.Wait()
}

func (s *script) drain() (lines []string) {
	s.t.Helper()
	synctest.Wait()
	s.got = nil
	for batch := s.peer.Receive(); len(batch) > 0; batch = s.peer.Receive() {
		for _, packet := range batch {
			if !roce.Verify(&packet.Header, packet.Data) {
				s.t.Fatal("the device sent a bad ICRC")
			}
			packet.Data = slices.Clone(packet.Data)
			s.got = append(s.got, packet)
			lines = append(lines, ladder.Describe(s.packet(len(s.got)-1)))
		}
	}
	return lines
}

// expectWire checks what the device has sent since the last call: nothing, if want is empty.
func (s *script) expectWire(want ...string) {
	s.t.Helper()
	if got := s.drain(); !slices.Equal(got, want) {
		s.t.Fatalf("the device sent\n\t%s\nwant\n\t%s", strings.Join(got, "\n\t"), strings.Join(want, "\n\t"))
	}
}

func (s *script) packet(i int) (p roce.Packet) {
	check(s.t, p.Parse(s.got[i].Data))
	return p
}

// at aims a request at length bytes of the host's memory.
func (s *script) at(p roce.Packet, offset, length int) roce.Packet {
	remote := s.mr.Remote(offset)
	p.Addr, p.RKey, p.Length = remote.Addr, remote.RKey, uint32(length)
	return p
}

func (s *script) request(id uint64, op rxe.Op, length int) rxe.SendWR {
	return rxe.SendWR{ID: id, Op: op, SGL: s.sgl(int(id)<<12, length), Remote: rxe.Remote{Addr: 0x1000, RKey: 0x77}}
}
