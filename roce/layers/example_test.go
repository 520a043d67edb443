package layers_test

import (
	"fmt"
	"log"
	"net"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/gorxe/gorxe/roce"
	rocelayers "github.com/gorxe/gorxe/roce/layers"
)

// Build an RDMA WRITE, and decode it again.
func Example() {
	ip := &layers.IPv4{
		Version: 4, TTL: 64, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolUDP,
		SrcIP: net.IPv4(192, 0, 2, 1), DstIP: net.IPv4(192, 0, 2, 2),
	}
	udp := &layers.UDP{SrcPort: 49152, DstPort: roce.Port}
	write := &rocelayers.RoCE{Packet: roce.Packet{
		Opcode: roce.WriteOnly, PKey: roce.DefaultPKey, DestQP: 17, PSN: 100,
		Addr: 0x1000, RKey: 0x2a01, Length: 5,
	}}
	write.SetHeadersForICRC(ip, udp)
	if err := udp.SetNetworkLayerForChecksum(ip); err != nil {
		log.Fatal(err)
	}
	buf := gopacket.NewSerializeBuffer()
	opts := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(buf, opts, ip, udp, write, gopacket.Payload("hello")); err != nil {
		log.Fatal(err)
	}

	rocelayers.Register()
	packet := gopacket.NewPacket(buf.Bytes(), layers.LayerTypeIPv4, gopacket.Default)
	r := packet.Layer(rocelayers.LayerTypeRoCE).(*rocelayers.RoCE)
	fmt.Printf("%v to QP %d: %q, ICRC error: %v\n", r.Opcode, r.DestQP, r.Payload, r.VerifyICRC())
	// Output: RC_WRITE_ONLY to QP 17: "hello", ICRC error: <nil>
}
