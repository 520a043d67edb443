package roce_test

import (
	"fmt"
	"log"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// A frame is a header and the transport bytes.
func ExampleHeader() {
	out := roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), HopLimit: 64, SrcPort: 49152}
	ack := (&roce.Packet{Opcode: roce.Ack, DestQP: 17}).Append(nil, &out)
	frame := append(out.AppendFrame(nil, len(ack)), ack...)

	var h roce.Header
	transport, err := h.ParseFrame(frame)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(h.Src, h.Dst, roce.Verify(&h, transport))
	// Output: 192.0.2.1 192.0.2.2 true
}

// The opcode decides which fields are on the wire.
func ExamplePacket() {
	h := roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2")}
	write := roce.Packet{Opcode: roce.WriteOnly, DestQP: 17, Addr: 0x1000, RKey: 7, Length: 5, Payload: []byte("hello")}
	transport := write.Append(nil, &h)

	var p roce.Packet
	if err := p.Parse(transport); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%v of %q to %#x, in %d bytes\n", p.Opcode, p.Payload, p.Addr, len(transport))
	// Output: RC_WRITE_ONLY of "hello" to 0x1000, in 40 bytes
}

func ExampleOpcode() {
	op := roce.SendOnlyImm.In(roce.ServiceUD)
	fmt.Println(op, op.Traits().Any(roce.HasImm), op.HeaderLen())
	// Output: UD_SEND_ONLY_IMM true 24
}

// Sequence numbers have 24 bits, and wrap around.
func ExamplePSN() {
	last := roce.PSN(1<<24 - 1)
	next := last.Add(2)
	fmt.Println(uint32(next), next.Sub(last), last.Sub(next))
	// Output: 1 2 -2
}

func ExampleSyndrome() {
	nak := roce.RNRNak(12)
	fmt.Println(nak.IsRNR(), nak.RNRTimer().Duration())
	// Output: true 640µs
}

// Packets of one length share a buffer, as under UDP segmentation.
func ExampleRun() {
	h := roce.Header{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2")}
	var run roce.Run
	for psn := range roce.PSN(3) {
		p := roce.Packet{Opcode: roce.SendMiddle, DestQP: 17, PSN: psn, Payload: make([]byte, 256)}
		run.Data = p.Append(run.Data, &h)
	}
	run.Segment = len(run.Data) / 3
	run.Seal(&h) // each packet has its own IPv4 ID, which its ICRC covers

	run.Data[len(run.Data)-10] ^= 1
	fmt.Println(run.Verify(&h), "of", run.Len(), "are whole")
	// Output: 2 of 3 are whole
}
