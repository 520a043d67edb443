package link

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// udpReceiver has a socket on the RoCE port for each of a link's interfaces. One socket for
// all of the host's would keep a second link from opening.
type udpReceiver struct {
	link       *Socket
	bufferSize int
	own        *portQueue // nil unless open
	hasUppers  atomic.Bool

	mu    sync.Mutex
	ports map[int]*portQueue // by interface, own among them
	epoll descriptor         // has them all; it is in the gate once there has been an upper

	// Used by Receive.
	read    func(gate uintptr) // bound once so as not to allocate
	scratch *datagramBuffers
	limit   int // datagrams in the next batch
}

func (r *udpReceiver) open(s *Socket, attrs *netlink.LinkAttrs, bufferSize int) (err error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	r.link, r.bufferSize, r.epoll, r.ports = s, bufferSize, descriptor(fd), map[int]*portQueue{}
	r.read, r.scratch, r.limit = r.readPorts, newDatagramBuffers(), datagramBatch
	s.guard.init(passedStack{s}, s.Wake)
	if r.own, err = r.hold(attrs.Index, attrs.Name); err != nil {
		return err
	}
	return s.sys.rx.gate.open(int(r.own.descriptor))
}

// hold takes the RoCE port of an interface of the current thread's namespace.
func (r *udpReceiver) hold(index int, name string) (*portQueue, error) {
	u := r.link.sys.udp
	d, err := newSocket(u.family, unix.SOCK_DGRAM, func(fd int) error {
		growBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, r.bufferSize)
		err := u.setOptions(fd, []option{
			{unix.IPPROTO_UDP, unix.UDP_GRO, 1},
			{unix.IPPROTO_IP, unix.IP_RECVTOS, 1},
			{unix.IPPROTO_IP, unix.IP_RECVTTL, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVHOPLIMIT, 1},
			{unix.IPPROTO_IPV6, ipv6FlowInfo, 1},
		})
		if err = errors.Join(err, askDestination(fd, u.family), bindPort(fd, u.family, index, true)); err != nil {
			return err
		}
		return unix.EpollCtl(int(r.epoll), unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(index)})
	})
	if err != nil {
		return nil, portError(name, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ports[index] = &portQueue{descriptor: d}
	return r.ports[index], nil
}

func portError(name string, err error) error {
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		remedy := fmt.Sprintf("stop the program that `ss -ulpn sport = :%d` shows", roce.Port)
		if _, err := os.Stat("/sys/module/rdma_rxe"); err == nil {
			remedy = "the kernel's rdma_rxe module takes it on every interface, so unload that with `sudo modprobe -r rdma_rxe`"
		}
		return fmt.Errorf("%s: UDP port %d, which the UDP link needs, is taken (%w); %s, or use %s", name, roce.Port, unix.EADDRINUSE, remedy, usePacketLink)
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%s: bind a UDP socket to the interface: %w; before Linux 5.7 that needs CAP_NET_RAW", name, os.ErrPermission)
	}
	return fmt.Errorf("%s: open UDP port %d: %w", name, roce.Port, err)
}

// addUpper starts to receive on an upper. Only the watcher's goroutine calls it.
func (r *udpReceiver) addUpper(index int, name string) error {
	if !r.hasUppers.Load() {
		if err := r.link.sys.rx.gate.add(int(r.epoll)); err != nil {
			return err
		}
		r.hasUppers.Store(true)
	}
	_, err := r.hold(index, name)
	return err
}

// follow lets go of the ports of the uppers that v no longer has.
func (r *udpReceiver) follow(v *view) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for index, q := range r.ports {
		if q != r.own && v.find(index) == nil {
			// A child that is just starting has a copy, so closing would not be enough.
			_ = unix.EpollCtl(int(r.epoll), unix.EPOLL_CTL_DEL, int(q.descriptor), nil)
			r.link.receiveFull.Add(uint64(q.newDrops()))
			_ = q.Close() // it is released either way
			delete(r.ports, index)
		}
	}
}

func (r *udpReceiver) close() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ports == nil {
		return nil
	}
	r.link.guard.timer.Stop()
	for _, q := range r.ports {
		err = errors.Join(err, q.Close())
	}
	r.ports = nil
	return errors.Join(err, r.epoll.Close())
}

func (r *udpReceiver) countKernelDrops() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.ports {
		r.link.receiveFull.Add(uint64(q.newDrops()))
	}
}

// receive adds what has arrived to the link's batch.
func (r *udpReceiver) receive() {
	s := r.link
	_ = s.sys.rx.gate.raw.Control(r.read) // fails only after Close
	if len(s.batch) > 0 {
		afterReceive()
		s.sys.rx.gate.delivered()
	}
}

func (r *udpReceiver) readPorts(uintptr) {
	used, size := 0, 0
	if r.hasUppers.Load() {
		r.mu.Lock()
		ready := r.scratch.ready(int(r.epoll), r.limit)
		for _, event := range ready {
			if q := r.ports[int(event.Fd)]; q != nil {
				n, bytes := r.readPort(q, int(event.Fd), used, r.limit/len(ready))
				used, size = used+n, size+bytes
			}
		}
		r.mu.Unlock()
	} else {
		used, size = r.readPort(r.own, 0, 0, r.limit)
	}
	if used > 0 {
		if r.limit = datagramBatch; size > used*largeFrame {
			r.limit = receiveSuperFrames
		}
	}
}

// readPort reads up to limit datagrams into the messages from first on, and returns their number and size.
func (r *udpReceiver) readPort(q *portQueue, iface, first, limit int) (count, size int) {
	c := r.scratch
	count, errno := mmsg(unix.SYS_RECVMMSG, uintptr(q.descriptor), c.msgs[first:][:limit])
	if errno != 0 {
		return 0, 0
	}
	v := r.link.view.Load()
	for i := first; i < first+count; i++ {
		data, src, info := c.take(i)
		r.link.unpackDatagram(v, v.find(iface), data, src, &info)
		size += len(data)
	}
	return count, size
}

// unpackDatagram appends to the batch the packets of a datagram that the stack got on n, which may be nil.
func (c *core) unpackDatagram(v *view, n *netif, data []byte, src netip.AddrPort, info *control) {
	p := Packet{Data: data[:len(data):len(data)], Header: info.Header}
	if info.segment < len(data) {
		p.Segment = info.segment
	}
	h := &p.Header
	h.Src, h.SrcPort, h.SrcMAC = src.Addr(), src.Port(), hiddenMAC
	seen := foreign
	if n != nil && h.Dst.IsMulticast() {
		n, h.DstMAC = c.member(v, n, h.Dst), roce.MulticastMAC(h.Dst)
		seen = v.classify(n, h, &c.groups)
	} else if n != nil {
		seen, h.DstMAC = take, n.MAC
	}
	switch {
	case seen == elsewhere, v.removed:
	case seen == foreign:
		c.refuseDatagram(drop.ForeignFrame, &p, p.Run().Len())
	case p.Segment != 0 && p.Segment < minSegment:
		c.refuseDatagram(drop.BadFrame, &p, 1)
	case h.Dst.Is4():
		p.Interface, h.VLAN, h.IPFlags = n.Index, n.VLAN, roce.DontFragment
		c.batch = appendSolved(c.batch, p)
	default:
		p.Interface, h.VLAN = n.Index, n.VLAN
		c.batch = appendRun(c.batch, p)
	}
}

// member returns the interface on which a group is joined whose packets the stack gets on n.
// That may be a port of n.
func (c *core) member(v *view, n *netif, group netip.Addr) *netif {
	for i := len(v.netifs) - 1; i >= 0; i-- {
		if other := &v.netifs[i]; v.stackInterface(other.Index) == n.Index && c.groups.has(group, other.Index) {
			return other
		}
	}
	return n
}

// appendSolved appends the IPv4 packets of p, each with the ID that makes its ICRC right. Those
// count as Unsealed, which spares the device a second check. Any other keeps its ICRC, and the ID 0.
//
// Receive offload joins packets whose IDs count up or stay the same, and before Linux 6.9 any.
func appendSolved(batch []Packet, p Packet) []Packet {
	for rest, more := p.Run(), true; more; more = len(rest.Data) > 0 {
		next, count := p, 1
		first, others := rest.Cut(1)
		// Sealing a FLUSH again might not give the ICRC that it came with.
		if next.Unsealed = roce.SolveID(&next.Header, first.Data) && roce.Opcode(first.Data[0]) != roce.Flush; next.Unsealed {
			count += countNumbered(others, next.Header)
		}
		first, rest = rest.Cut(count)
		if next.Data = first.Data; count == 1 {
			next.Segment = 0
		}
		batch = appendRun(batch, next)
	}
	return batch
}

// countNumbered returns how many packets at the front of run have the IDs that follow that of h.
func countNumbered(run roce.Run, h roce.Header) int {
	first, rest := run.Cut(1)
	if h.ID++; first.Verify(&h) == 0 { // Verify computes several at a time, which would mostly be wasted.
		return 0
	}
	h.ID++
	return 1 + rest.Verify(&h)
}

// passedStack is the [hostStack] of a link whose packets have all come through it. The
// guard is left to check the route back.
type passedStack struct{ *Socket }

func (passedStack) collect(func(netip.AddrPort, netip.Addr, []byte)) int { return 0 }
func (passedStack) canAsk(int) bool                                      { return false }
func (passedStack) wakeOnDelivery(bool)                                  {}
func (passedStack) caughtUp() bool                                       { return true }
