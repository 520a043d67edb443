package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
)

// udpFlow is what the link has learnt about sending from one address to another.
type udpFlow struct {
	// refusal says how the host would spoil the ICRC.
	refusal error
	// sibling says that the peer is another interface of this host.
	sibling bool
	// The kernel has refused super-frames, as it does under IPsec, or flow labels.
	single, unlabelled bool
}

// udpSender is the part of a [sender] for KindUDP.
type udpSender struct {
	*udpSockets
	key   flow
	flow  udpFlow
	known bool // flow is in flows
	// failed is the error of the last call if that sent nothing, and tries counts such calls.
	failed syscall.Errno
	tries  int

	to      unix.RawSockaddrInet6
	control [sendFrames][controlRoom / 8]uint64
	icrcs   []byte // of the frames that are built
	swapped []swap
}

// swap is a run, and other ICRCs for its packets.
type swap struct {
	run   roce.Run
	icrcs []byte
}

// exchange trades the run's ICRCs for the others.
func (s swap) exchange() {
	for end, icrcs := s.run.Segment, s.icrcs; len(icrcs) > 0; end, icrcs = end+s.run.Segment, icrcs[roce.ICRCLen:] {
		own, other := (*[roce.ICRCLen]byte)(s.run.Data[min(end, len(s.run.Data))-roce.ICRCLen:]), (*[roce.ICRCLen]byte)(icrcs)
		*own, *other = *other, *own
	}
}

// restore gives the runs of the frames that were built their own ICRCs back.
func (u *udpSender) restore() {
	for _, s := range u.swapped {
		s.exchange()
	}
	clear(u.swapped) // they would keep the caller's memory alive
	u.swapped, u.icrcs = u.swapped[:0], u.icrcs[:0]
}

// isSwapped reports whether data is part of a run that waits for restore, as when a caller sends
// one run twice. Its frame must then be built afterwards.
func (u *udpSender) isSwapped(data []byte) bool {
	start := func(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
	return slices.ContainsFunc(u.swapped, func(s swap) bool {
		return start(data) < start(s.run.Data)+uintptr(len(s.run.Data)) && start(s.run.Data) < start(data)+uintptr(len(data))
	})
}

// sendDatagrams sends w.run, and sets w.taken and w.err.
func (w *sender) sendDatagrams() {
	s, u, h := w.link, w.udp, &w.run[0].Header
	if !w.via.Carrier { // The stack would keep them, and deliver them much later.
		return
	}
	u.key = flow{h.Dst, h.Src, w.via.Index}
	if u.flow, u.known, _ = u.flows.get(u.key); !u.known {
		w.tryFlow()
	}
	switch {
	case u.flow.refusal != nil:
		w.err = u.flow.refusal
	case s.sys.tx.raw.Control(w.transmit) != nil:
		w.err = net.ErrClosed
	}
}

// wireHeader returns h as the stack will write it for the packet at that place in a frame.
func (u *udpSockets) wireHeader(h roce.Header, place int) roce.Header {
	if h.SrcPort, h.Surplus = u.srcPort, 0; h.Dst.Is4() {
		h.ID, h.IPFlags = uint16(place), roce.DontFragment
	}
	return h
}

// buildDatagram makes a frame's message of run, which has the header h, and of the
// single packets that follow it. Once the frames are sent, restore must follow.
func (w *sender) buildDatagram(frame int, iov []unix.Iovec, h *roce.Header, run roce.Run, more []Packet) []unix.Iovec {
	u := w.udp
	if frame == 0 {
		w.address(h.Dst)
	}
	iov = u.appendRun(iov, run, h, 0)
	for i := range more {
		iov = u.appendRun(iov, more[i].Run(), &more[i].Header, i+1)
	}
	control := w.appendControl(unsafe.Slice((*byte)(unsafe.Pointer(&u.control[frame])), controlRoom)[:0], h)
	if len(more) > 0 || run.Len() > 1 {
		control = appendControl(control, unix.IPPROTO_UDP, unix.UDP_SEGMENT, uint16(len(run.First())))
	}
	hdr := &w.msgs[frame].hdr
	hdr.Name, hdr.Namelen, hdr.Control = (*byte)(unsafe.Pointer(&u.to)), unix.SizeofSockaddrInet6, &control[0]
	hdr.SetControllen(len(control))
	return iov
}

// appendRun adds packets with the ICRCs for the wire. A single packet must not be changed, so
// its ICRC gets an iovec of its own. For a run that would more than double the cost of the kernel's copy.
func (u *udpSender) appendRun(iov []unix.Iovec, run roce.Run, h *roce.Header, place int) []unix.Iovec {
	start, wire := len(u.icrcs), u.wireHeader(*h, place)
	u.icrcs = run.AppendResealed(u.icrcs, h, &wire)
	icrcs := u.icrcs[start:]
	if run.Segment == 0 {
		return appendIovec(appendIovec(iov, run.Data[:len(run.Data)-len(icrcs)]), icrcs)
	}
	s := swap{run, icrcs}
	s.exchange()
	u.swapped = append(u.swapped, s)
	return appendIovec(iov, run.Data)
}

// address sets the destination. A socket of either family takes an IPv4 one.
func (w *sender) address(dst netip.Addr) {
	to := &w.udp.to
	*to = unix.RawSockaddrInet6{Family: uint16(familyOf(dst))}
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&to.Port))[:], roce.Port)
	if dst.Is4() {
		(*unix.RawSockaddrInet4)(unsafe.Pointer(to)).Addr = dst.As4()
	} else {
		to.Addr, to.Scope_id = dst.As16(), uint32(w.exit(dst))
	}
}

// exit returns the index of the interface that the stack must send by, or 0 for its own choice.
func (w *sender) exit(dst netip.Addr) int {
	switch {
	case w.udp.flow.sibling && w.via.VRF == 0:
		return 0
	case w.udp.flow.sibling:
		return w.via.VRF
	case dst.IsMulticast():
		return w.link.view.Load().stackInterface(w.via.Index)
	}
	return w.via.Index
}

// appendControl asks for the IP header's fields. The ECN bits are part of the traffic class.
func (w *sender) appendControl(b []byte, h *roce.Header) []byte {
	src := h.Src.As16()
	if h.Dst.Is4() {
		b = appendControl(b, unix.IPPROTO_IP, unix.IP_PKTINFO, unix.Inet4Pktinfo{Ifindex: int32(w.exit(h.Dst)), Spec_dst: [4]byte(src[12:])})
		b = appendControl(b, unix.IPPROTO_IP, unix.IP_TOS, int32(h.TrafficClass))
		return appendControl(b, unix.IPPROTO_IP, unix.IP_TTL, int32(max(h.HopLimit, 1)))
	}
	b = appendControl(b, unix.IPPROTO_IPV6, unix.IPV6_PKTINFO, unix.Inet6Pktinfo{Ifindex: uint32(w.exit(h.Dst)), Addr: src})
	b = appendControl(b, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int32(h.TrafficClass))
	b = appendControl(b, unix.IPPROTO_IPV6, unix.IPV6_HOPLIMIT, int32(h.HopLimit))
	if h.FlowLabel == 0 || w.udp.flow.unlabelled {
		return b
	}
	var label [4]byte
	binary.BigEndian.PutUint32(label[:], h.FlowLabel&flowLabelMask)
	return appendControl(b, unix.IPPROTO_IPV6, ipv6FlowInfo, label)
}

// refused deals with the error of sending the frame at the front of w.run, which has
// count packets. It reports whether the frame is lost. If not, w.err is set, or else
// the frame is to be built and sent again.
func (w *sender) refused(fd uintptr, errno syscall.Errno, count int) (lost bool) {
	s, u, h := w.link, w.udp, &w.run[0].Header
	// An ICMP error about an earlier packet, to any peer, fails one call.
	if earlier := readErrorQueue(fd, nil) > 0; (earlier || errno != u.failed) && errno != unix.EPERM {
		if u.failed, u.tries = errno, u.tries+1; u.tries < sendWaits {
			return false
		}
		s.sendFull.Add(uint64(count))
		return true
	}
	u.failed, u.tries = 0, 0
	if errno == unix.EPERM {
		u.warnFiltered.Do(func() {
			s.sys.log.Warn(fmt.Sprintf("this host's firewall or an IPsec policy drops packets to UDP port %d of %v", roce.Port, h.Dst))
		})
		u.filtered.Add(uint64(count))
		return true
	}
	if w.err = w.interfaceError(); w.err != nil {
		return false
	}
	switch {
	case errno == unix.EINVAL && h.Dst.Is6() && h.FlowLabel != 0 && !u.flow.unlabelled:
		u.flow.unlabelled = true // Another program has leased a label for itself alone.
	case (errno == unix.EINVAL || errno == unix.EIO) && count > 1:
		u.flow.single = true
	case errno == unix.EMSGSIZE:
		w.err = w.tooBig(h, len(w.run[0].Run().First()))
		u.warnTooBig.Do(func() { s.sys.log.Warn(w.err.Error()) }) // A response has no request to fail.
	case errno == unix.EINVAL, errno == unix.EACCES, errno == unix.ENETUNREACH, errno == unix.EHOSTUNREACH, errno == unix.ECONNREFUSED:
		u.noRoute.Add(uint64(count)) // The first two are a "blackhole" and a "prohibit" route.
		return true
	default:
		w.err = w.explain(errno)
	}
	if u.known {
		u.flows.remember(u.key, u.flow)
	}
	return false
}

// interfaceError asks whether the interface is down or gone, which the stack reports as a missing route.
func (w *sender) interfaceError() error {
	switch l, err := w.link.sys.tables.link(w.via.Index); {
	case errors.Is(err, net.ErrClosed):
		return err
	case errors.As(err, new(netlink.LinkNotFoundError)):
		return removedError(w.via.Name)
	case err == nil && l.Attrs().Flags&net.FlagUp == 0:
		return ifstate.DownError(w.via.Name, false)
	}
	return nil
}

// tooBig explains a packet that fits the interface as the link knows it, but not the path.
func (w *sender) tooBig(h *roce.Header, size int) error {
	mtu := 0
	_ = w.link.sys.ns.do(func() (err error) { // The message can do without.
		mtu, err = netdev.PathMTU(netdev.Flow{Src: h.Src, Dst: h.Dst, Port: roce.Port, Interface: w.via.Index})
		return err
	})
	if size += h.IPLen(); mtu == 0 || mtu >= size {
		return w.explain(unix.EMSGSIZE)
	}
	return private.ErrorKind(fmt.Sprintf("%s: the route to %v has an MTU of %d, too small for a packet of %d bytes; "+
		"lower the QP's path MTU, as `ip link set %[1]s mtu %[3]d` does", w.via.Name, h.Dst, mtu, size), ErrTooBig)
}

// readErrorQueue empties a socket's error queue, and returns how many ICMP errors it had.
// It passes the start of each frame that the kernel has echoed there to echo, unless that is nil.
func readErrorQueue(fd uintptr, echo func(frame []byte)) (icmp int) {
	var frame, control [256]byte
	for range maxQueuedErrors {
		n, controlLen, _, _, err := unix.Recvmsg(int(fd), frame[:], control[:], unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if err != nil {
			break
		}
		switch origin := parseControl(control[:controlLen]).origin; {
		case origin == unix.SO_EE_ORIGIN_ICMP, origin == unix.SO_EE_ORIGIN_ICMP6:
			icmp++
		case origin == unix.SO_EE_ORIGIN_TIMESTAMPING && echo != nil:
			echo(frame[:n])
		}
	}
	return icmp
}

// maxQueuedErrors is more than a socket's default buffer holds.
const maxQueuedErrors = 1024
