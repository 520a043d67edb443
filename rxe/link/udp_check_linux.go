package link

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

// Nothing promises that the stack writes the headers which the link seals its packets
// for, and a peer drops a wrong ICRC without a word. So the link looks, in two ways that
// need no privilege:
//
//   - When it is opened, it sends datagrams to itself on the loopback interface, where a
//     socket filter can read their IP headers. That shows how this kernel numbers them.
//   - The first frame of a flow, and one each second, asks for a transmit timestamp. The
//     kernel hands such a frame back as it reaches the interface, after NAT and other rules.

const (
	// numberingPatience is how long the datagrams may take on the loopback interface.
	numberingPatience = 250 * time.Millisecond
	// A test datagram is cut to one byte more than its ID, or else to otherID bytes.
	testDatagramLen = 64
	otherID         = 32
)

// numbering is what the test on the loopback interface has found.
type numbering struct {
	// tested is false if nothing came back, as when that interface is down.
	tested bool
	// singles and segments say that such packets have DF and the IDs which the link expects.
	singles, segments bool
	// echoes says that a frame with a timestamp was handed back.
	echoes bool
}

// idFilter tells a datagram's IPv4 ID by its length.
func idFilter() []bpf.Instruction {
	return []bpf.Instruction{
		bpf.LoadAbsolute{Off: networkHeader + 6, Size: 2},
		bpf.JumpIf{Val: roce.DontFragment << 13, SkipFalse: 4},
		bpf.LoadAbsolute{Off: networkHeader + 4, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: otherID, SkipTrue: 2},
		bpf.ALUOpConstant{Op: bpf.ALUOpAdd, Val: udpLen + 1},
		bpf.RetA{},
		bpf.RetConstant{Val: udpLen + otherID},
	}
}

// testNumbering tests a sending socket that asks for echoes, in that socket's namespace.
func testNumbering(sender descriptor) (n numbering) {
	_ = withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error { // An error leaves it untested.
		if err := cmp.Or(attachFilter(fd, idFilter()), unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})); err != nil {
			return err
		}
		first := loopIDs(int(sender), fd, 1)
		if n.tested = len(first) > 0; n.tested {
			n.singles = first[0] == 0 && slices.Equal(loopIDs(int(sender), fd, 1), first)
			n.segments = slices.Equal(loopIDs(int(sender), fd, 3), []int{0, 1, 2})
			readErrorQueue(uintptr(sender), func([]byte) { n.echoes = true })
		}
		return nil
	})
	return n
}

// loopIDs sends a frame of count packets to a socket with the idFilter, and returns the IDs that arrive.
func loopIDs(from, to, count int) (ids []int) {
	name, err := unix.Getsockname(to)
	data, control := make([]byte, count*testDatagramLen), make([]byte, 0, controlRoom)
	if count > 1 {
		control = appendControl(control, unix.IPPROTO_UDP, unix.UDP_SEGMENT, uint16(testDatagramLen))
	}
	if err != nil || unix.Sendmsg(from, data, control, name, 0) != nil {
		return nil
	}
	for deadline, last := time.Now().Add(numberingPatience), false; len(ids) < count && !last; {
		left := time.Until(deadline)
		last = left <= 0
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(to), Events: unix.POLLIN}}, int(max(left, 0).Milliseconds()+1)) // The read tells.
		if n, err := unix.Read(to, data); err == nil {
			ids, last = append(ids, n-1), false
		}
	}
	return ids
}

// askForEchoes has each frame handed back before the qdisc, and again by a driver that can.
func askForEchoes(fd int) error {
	// Without the option nothing is echoed, which the callers see.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPING, unix.SOF_TIMESTAMPING_TX_SCHED|unix.SOF_TIMESTAMPING_TX_SOFTWARE)
	return nil
}

// tryFlow learns about the flow of w.run, for which it may send some or all of that.
//
// It sends from a socket of its own, which it closes at once. So every echo is this flow's.
// And what waits there for a silent neighbour takes no room from the other peers.
func (w *sender) tryFlow() {
	s, u := w.link, w.udp
	u.flow = udpFlow{refusal: u.misnumbered(u.key), single: u.key.src.Is4() && u.numbering.tested && !u.numbering.segments}
	u.flow.sibling = !u.key.src.IsMulticast() && s.routeBack(u.key).sibling != roce.MAC{}
	settled := true
	if u.flow.refusal == nil {
		var d descriptor
		err := s.sys.ns.do(func() (err error) {
			d, err = u.openSender(func(fd int) error {
				return cmp.Or(askForEchoes(fd), shareAddress(fd), bindWildcard(fd, u.family, u.srcPort))
			})
			return err
		})
		if err == nil { // A lack of descriptors must not end a connection.
			settled = w.sendOnTrial(uintptr(d))
			_ = d.Close() // it is released either way
		}
	}
	if err := u.flow.refusal; err != nil {
		u.warnAltered.Do(func() { s.sys.log.Warn(err.Error()) })
	}
	if u.known = settled; settled {
		u.flows.remember(u.key, u.flow)
	}
}

// sendOnTrial sends the first frame and examines it. If that has not reached the
// interface, it sends the rest too, and reports that the flow must be tried again.
func (w *sender) sendOnTrial(fd uintptr) (settled bool) {
	u, run, h := w.udp, w.run, w.run[0].Header
	for w.taken == 0 && w.err == nil {
		w.transmitFrames(fd, 1)
	}
	echoed := false
	readErrorQueue(fd, func(frame []byte) {
		echoed, u.flow.refusal = true, cmp.Or(u.flow.refusal, u.examine(frame, u.wireHeader(h, 0)))
	})
	switch {
	case u.flow.refusal != nil:
		w.run, w.skip, w.taken = run, 0, 0
		return true
	case echoed:
		return true
	case u.numbering.tested && !u.numbering.echoes, !u.numbering.tested && w.err == nil && queuedBytes(fd) == 0:
		u.warnUnchecked.Do(func() { w.link.sys.log.Warn(uncheckedWarning) })
		return true
	}
	w.transmitRun(fd)
	return false
}

const uncheckedWarning = "the kernel does not show the packets that leave, so NAT on this host would spoil their ICRCs unnoticed; " +
	"set net.core.tstamp_allow_data to 1"

// misnumbered refuses IPv4 on a kernel that failed the test.
func (u *udpSockets) misnumbered(f flow) error {
	if f.src.Is4() && u.numbering.tested && !u.numbering.singles {
		return fmt.Errorf("%w: it does not give UDP packets the IPv4 ID 0 and the DF flag, as Linux does; use IPv6, or %s", ErrAltered, usePacketLink)
	}
	return nil
}

const usePacketLink = "the packet link, which needs CAP_NET_RAW"

// examine compares an echoed frame with the header that its ICRC was made for. One that
// is not RoCE has been put in a tunnel or encrypted.
func (u *udpSockets) examine(frame []byte, want roce.Header) error {
	var got roce.Header
	if data, _ := got.ParseFrame(frame); len(data) == 0 { // The frame is cut short, which is an error.
		if data, _ = got.ParseIP(frame); len(data) == 0 {
			return nil
		}
	}
	var change string
	switch {
	case got.Src != want.Src:
		change = fmt.Sprintf("NAT changes the source address to %v", got.Src)
	case got.Dst != want.Dst:
		change = fmt.Sprintf("NAT changes the destination to %v", got.Dst)
	case got.SrcPort != want.SrcPort:
		change = fmt.Sprintf("NAT changes the source port from %d to %d", want.SrcPort, got.SrcPort)
	case got.ID != want.ID:
		change = fmt.Sprintf("the IPv4 ID is %d and not 0", got.ID)
	case got.IPFlags != want.IPFlags:
		change = "the DF flag is cleared"
	default:
		return nil
	}
	return fmt.Errorf("%w: from %v to %v, %s; exempt UDP port %d from the rule (see `nft list ruleset`), or use %s",
		ErrAltered, want.Src, want.Dst, change, roce.Port, usePacketLink)
}

// refusal says why the link does not send for a flow, as far as it knows now.
func (u *udpSockets) refusal(f flow) error {
	known, _, _ := u.flows.get(f)
	return cmp.Or(known.refusal, u.misnumbered(f))
}
