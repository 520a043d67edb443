package link

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/roce"
)

// The receiving socket's filter only saves copying. Receive checks each frame again,
// so with more interfaces or addresses than these, the filter leaves the rest to it.
const (
	maxFilteredInterfaces = 255 // the longest jump
	maxFilteredAddrs      = 48  // which fit the smallest net.core.optmem_max
)

// networkHeader is the kernel's SKF_NET_OFF: offsets from it count from the IP header.
const networkHeader = 1<<32 - 0x100000

// The filter's scratch memory, after the four words of the destination address.
const (
	cellMAC = 4 + iota // the last four bytes of the destination MAC
	cellVLAN
	cellInterface
)

func accept() bpf.Instruction { return bpf.RetConstant{Val: 1 << 20} }
func reject() bpf.Instruction { return bpf.RetConstant{} }

// roceFilter rejects all but UDP to the RoCE port, and what may have been meant as that. The
// rest goes on to the next instruction. Addresses are left to the device, which counts what it does not want.
func roceFilter() []bpf.Instruction {
	const ip, etherType = networkHeader, 12
	// X is the length of the IP header. Other programs may use the wrong ports, so
	// there a packet must also have the default P_Key.
	ports := []bpf.Instruction{
		bpf.LoadIndirect{Off: ip + 2, Size: 2},
		bpf.JumpIf{Val: roce.Port, SkipTrue: 7},
		bpf.JumpIf{Val: diagnose.SwappedPort, SkipTrue: 2},
		bpf.LoadIndirect{Off: ip, Size: 2},
		bpf.JumpIf{Val: roce.Port, SkipFalse: 3},
		bpf.LoadIndirect{Off: ip + udpLen + 2, Size: 2},
		bpf.ALUOpConstant{Op: bpf.ALUOpOr, Val: 0x8000},
		bpf.JumpIf{Val: roce.DefaultPKey, SkipTrue: 1},
		reject(),
	}
	past := uint8(len(ports)) // from the first of them
	return append([]bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtProto},
		bpf.JumpIf{Val: unix.ETH_P_IP, SkipFalse: 6},

		bpf.LoadAbsolute{Off: ip + 9, Size: 1},
		bpf.JumpIf{Val: protocolUDP, SkipFalse: 11 + past},
		bpf.LoadAbsolute{Off: ip + 6, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: 0x1fff, SkipTrue: 9 + past}, // a later fragment has no port
		bpf.LoadMemShift{Off: ip},
		bpf.Jump{Skip: 8},

		bpf.JumpIf{Val: unix.ETH_P_IPV6, SkipTrue: 4},
		bpf.LoadAbsolute{Off: etherType, Size: 2},
		bpf.JumpIf{Val: diagnose.EtherRoCEv1, SkipTrue: 5 + past},
		bpf.JumpIf{Val: diagnose.EtherSwappedIPv4, SkipTrue: 4 + past},
		bpf.JumpIf{Val: diagnose.EtherSwappedIPv6, SkipTrue: 3 + past, SkipFalse: 2 + past},

		bpf.LoadAbsolute{Off: ip + 6, Size: 1},
		bpf.JumpIf{Val: protocolUDP, SkipFalse: past},
		bpf.LoadConstant{Dst: bpf.RegX, Val: 40},
	}, ports...)
}

// stackFilter is for a socket that sees every interface. It rejects the frames of
// those that are not v's, and the ones that an upper will show again.
func stackFilter(v *view) []bpf.Instruction {
	program := append(roceFilter(), bpf.LoadExtension{Num: bpf.ExtInterfaceIndex}, bpf.StoreScratch{N: cellInterface})
	if count := len(v.netifs); count <= maxFilteredInterfaces {
		for i, n := range v.netifs {
			program = append(program, bpf.JumpIf{Val: uint32(n.Index), SkipTrue: uint8(count - i)})
		}
		program = append(program, reject())
	}
	program = append(append(program, rejectEchoes(v)...), loadDestination()...)
	listed := 0
	for i := range v.netifs {
		for _, p := range v.netifs[i].addrs {
			if n := &v.netifs[i]; n.Upper && n.Up && len(v.holders[p.Addr()]) == 1 && listed < maxFilteredAddrs {
				program, listed = append(program, rejectBelow(n, p.Addr())...), listed+1
			}
		}
	}
	return append(program, accept())
}

// rejectEchoes rejects what a macvlan of v sends to another, which its parent shows as received.
func rejectEchoes(v *view) []bpf.Instruction {
	const srcMACEnd = 8
	var tests []bpf.Instruction
	for _, n := range v.netifs {
		if n.MAC != v.base().MAC && len(tests) < 2*maxFilteredAddrs {
			tests = append(tests, bpf.JumpIf{Val: binary.BigEndian.Uint32(n.MAC[2:]), SkipFalse: 1}, reject())
		}
	}
	// A frame for one of v's own interfaces is shown again there, as for this host.
	return append([]bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtType},
		bpf.JumpIf{Val: unix.PACKET_OTHERHOST, SkipFalse: uint8(1 + len(tests))},
		bpf.LoadAbsolute{Off: srcMACEnd, Size: 4},
	}, tests...)
}

// loadDestination fills the cells but the interface's. An IPv4 address is mapped.
func loadDestination() []bpf.Instruction {
	var v4, v6 []bpf.Instruction
	for i, word := range []bpf.Instruction{
		bpf.LoadConstant{}, bpf.LoadConstant{}, bpf.LoadConstant{Val: 0xffff}, bpf.LoadAbsolute{Off: networkHeader + 16, Size: 4},
	} {
		v4 = append(v4, word, bpf.StoreScratch{N: i})
		v6 = append(v6, bpf.LoadAbsolute{Off: networkHeader + 24 + 4*uint32(i), Size: 4}, bpf.StoreScratch{N: i})
	}
	return slices.Concat([]bpf.Instruction{
		bpf.LoadAbsolute{Off: 2, Size: 4}, bpf.StoreScratch{N: cellMAC},
		bpf.LoadExtension{Num: bpf.ExtVLANTagPresent},
		bpf.JumpIf{Val: 0, SkipTrue: 2},
		bpf.LoadExtension{Num: bpf.ExtVLANTag}, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: vlanIDMask},
		bpf.StoreScratch{N: cellVLAN},
		bpf.LoadExtension{Num: bpf.ExtProto},
		bpf.JumpIf{Val: unix.ETH_P_IP, SkipFalse: uint8(len(v4) + 1)},
	}, v4, []bpf.Instruction{bpf.Jump{Skip: uint32(len(v6))}}, v6)
}

// rejectBelow rejects the frames for an address of n that are shown on another interface.
func rejectBelow(n *netif, addr netip.Addr) []bpf.Instruction {
	be, words := binary.BigEndian, addr.As16()
	tests := []struct {
		cell int
		cond bpf.JumpTest
		val  uint32
	}{
		{3, bpf.JumpEqual, be.Uint32(words[12:])}, {2, bpf.JumpEqual, be.Uint32(words[8:])},
		{1, bpf.JumpEqual, be.Uint32(words[4:])}, {0, bpf.JumpEqual, be.Uint32(words[:])},
		{cellInterface, bpf.JumpNotEqual, uint32(n.Index)},
		{cellMAC, bpf.JumpEqual, be.Uint32(n.MAC[2:])},
		{cellVLAN, bpf.JumpEqual, uint32(n.VLAN)},
	}
	var block []bpf.Instruction
	for i, t := range tests {
		block = append(block, bpf.LoadScratch{N: t.cell}, bpf.JumpIf{Cond: t.cond, Val: t.val, SkipFalse: uint8(2*(len(tests)-i) - 1)})
	}
	return append(block, reject())
}

func attachFilter(fd int, program []bpf.Instruction) error {
	return attachProgram(fd, unix.SO_ATTACH_FILTER, program)
}

// followUppers makes the link receive on the interfaces of v. With uppers, a socket must
// see every interface. Binding one anew deafens it for some milliseconds, so that is
// done only while the link is being opened. Uppers that come later get a socket of their own.
func (s *Socket) followUppers(v *view) error {
	r := &s.sys.rx
	opening := !r.started
	r.started = true
	late := r.late.Load()
	if len(v.netifs) == 1 && !r.seesAll && late == nil {
		return nil
	}
	if opening {
		everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		r.seesAll = unix.Bind(int(r.own.descriptor), &unix.SockaddrLinklayer{Protocol: everyProtocol}) == nil
	}
	if r.seesAll {
		return r.own.filter(v)
	}
	if late == nil {
		err := s.sys.ns.do(func() (err error) { late, err = s.openPacketSocket(0, v.base().MTU); return err })
		if err != nil {
			return err
		}
		if err := r.gate.add(int(late.descriptor)); err != nil {
			return errors.Join(err, late.close())
		}
		r.late.Store(late)
	}
	notOwn := []bpf.Instruction{bpf.LoadExtension{Num: bpf.ExtInterfaceIndex}, bpf.JumpIf{Val: uint32(v.base().Index), SkipFalse: 1}, reject()}
	return errors.Join(late.filter(v, notOwn...), r.own.filter(v))
}

// filter passes the frames for v that get past the first instructions.
func (r *packetSocket) filter(v *view, first ...bpf.Instruction) error {
	if attachFilter(int(r.descriptor), slices.Concat(first, stackFilter(v))) == nil {
		return nil
	}
	return attachFilter(int(r.descriptor), slices.Concat(first, roceFilter(), []bpf.Instruction{accept()})) // the last one may lack an interface
}
