package link_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

func ExampleNetwork() {
	network := link.NewNetwork()
	a := network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))
	network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24"))
	peer := netip.MustParseAddr("192.0.2.2")

	route, err := a.Resolve(context.Background(), netip.Addr{}, peer)
	fmt.Println(route.Src, route.MAC, err)

	a.SetUp(false)
	_, err = a.Resolve(context.Background(), netip.Addr{}, peer)
	fmt.Println(err)
	// Output:
	// 192.0.2.1 02:00:00:00:00:02 <nil>
	// a: interface is down; bring it up
}

// hello returns a packet from a host to 192.0.2.2, as a device would send it.
func hello(from link.Link) []link.Packet {
	route, err := from.Resolve(context.Background(), netip.Addr{}, netip.MustParseAddr("192.0.2.2"))
	if err != nil {
		log.Panic(err)
	}
	h := roce.Header{Src: route.Src, Dst: route.NextHop, DstMAC: route.MAC, HopLimit: 64, SrcPort: 49152}
	p := roce.Packet{Opcode: roce.SendOnly, PKey: roce.DefaultPKey, DestQP: 17, Payload: []byte("hello")}
	return []link.Packet{{Header: h, Data: p.Append(nil, &h), Interface: route.Interface}}
}

func twoHosts() (a, b *link.Memory) {
	network := link.NewNetwork()
	return network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24")), network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24"))
}

// A device does this with its link.
func ExampleLink() {
	a, b := twoHosts()
	defer a.Close()
	defer b.Close()

	fmt.Println(a.Send(hello(a)))
	packets := b.Receive()
	for len(packets) == 0 && b.Wait() == nil {
		packets = b.Receive()
	}
	var p roce.Packet
	if p.Parse(packets[0].Data) == nil {
		fmt.Printf("%s from %v\n", p.Payload, packets[0].Header.Src)
	}
	// Output:
	// 1 <nil>
	// hello from 192.0.2.1
}

// A test changes a host's interface through its link, and the device gets the events.
func ExampleMemory() {
	host := link.NewNetwork().AddHost("eth0")
	defer host.Close()
	host.Events() // the first describe the interface as it is

	host.SetCarrier(false)
	for _, e := range host.Events() {
		fmt.Println(e.Interface.Name, "has carrier:", e.Interface.Carrier)
	}
	// Output: eth0 has carrier: false
}

func ExampleCapture() {
	a, b := twoHosts()
	defer b.Close()

	capture := link.NewCapture(a) // give this link to the device
	defer capture.Close()
	detach := capture.Attach(func(r link.Record) { fmt.Println(r.Direction, r.Packet.Header.Dst) })
	defer detach()

	capture.Send(hello(capture))
	// Output: sent 192.0.2.2
}

func ExamplePcapWriter() {
	a, b := twoHosts()
	defer b.Close()
	capture := link.NewCapture(a)
	defer capture.Close()

	var file bytes.Buffer
	pcap := link.NewPcapWriter(&file)
	capture.Attach(pcap.Record)
	capture.Send(hello(capture))
	fmt.Println(pcap.Flush(), file.Len(), "bytes")
	// Output: <nil> 106 bytes
}

// Open says why it cannot have an interface. With one that exists, give the link to rxe.New.
func ExampleSocket() {
	socket, err := link.Open("no-such-eth", link.Config{})
	if err != nil {
		fmt.Println(errors.Is(err, link.ErrNoInterface) || errors.Is(err, errors.ErrUnsupported))
		return
	}
	defer socket.Close()
	fmt.Println("using", socket.Kind())
	// Output: true
}
