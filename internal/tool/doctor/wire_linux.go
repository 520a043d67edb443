package doctor

import (
	"net"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

// openWire returns a socket for the IP packets of an interface, and the address
// of the next hop on it.
func openWire(index int, ipv4 bool, nextHop roce.MAC) (net.PacketConn, net.Addr, error) {
	etherType, protocolAt, headerLen := unix.ETH_P_IPV6, uint32(6), uint32(ipv6Len)
	if ipv4 {
		etherType, protocolAt, headerLen = unix.ETH_P_IP, 9, ipv4Len
	}
	// Only ICMP, fragments and datagrams for QP1 pass, so that the interface's
	// other traffic cannot crowd the answers out.
	const destQPAt = 8 + 4
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: protocolAt, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: protoICMP, SkipTrue: 6},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: protoICMPv6, SkipTrue: 5},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: protoFragment, SkipTrue: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: protoUDP, SkipFalse: 4},
		bpf.LoadAbsolute{Off: headerLen + destQPAt, Size: 4},
		bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: 1<<24 - 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: roce.GSIQPN, SkipFalse: 1},
		bpf.RetConstant{Val: snapLen},
		bpf.RetConstant{},
	})
	if err != nil {
		return nil, nil, err
	}
	conn, err := packet.Listen(&net.Interface{Index: index}, packet.Datagram, etherType, &packet.Config{Filter: filter})
	if err != nil {
		return nil, nil, err
	}
	return conn, &packet.Addr{HardwareAddr: nextHop[:]}, nil
}
