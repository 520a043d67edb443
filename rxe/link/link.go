package link

import (
	"context"
	"net/netip"
	"syscall"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
)

// Errors that links return, wrapped in words that name the interface or the
// address and the remedy. Most are also the [syscall.Errno] that a socket would give.
// After Close, calls fail with [net.ErrClosed].
var (
	ErrDown       = ifstate.ErrDown
	ErrRemoved    = private.ErrorKind("interface was removed", syscall.ENODEV)
	ErrTooBig     = ifstate.ErrTooBig
	ErrNoAddress  = private.ErrorKind("no source address", syscall.EADDRNOTAVAIL)
	ErrNoRoute    = private.ErrorKind("no route", syscall.ENETUNREACH)
	ErrNoNeighbor = private.ErrorKind("no answer to ARP or neighbour discovery", syscall.EHOSTUNREACH)

	// ErrInUse means that another gorxe, or a kernel rxe device, has the interface.
	ErrInUse = private.ErrorKind("interface is in use", syscall.EBUSY)
	// ErrNoInterface means that no interface has the name given to [Open].
	ErrNoInterface = gidtable.ErrNoInterface
	// ErrNotEthernet means that the interface is the loopback one, or for [KindPacket] such as a tunnel.
	ErrNotEthernet = gidtable.ErrNotEthernet
)

// mark stays on a looped packet, so that engines which share a link can tell whose it is.
type mark = private.Methods[uint16]

// Packet is one RoCEv2 packet as a wire would carry it. Its Data stays the caller's
// in [Link.Send], and is lent by the link in [Link.Receive].
type Packet struct {
	Header roce.Header
	// Data runs from the BTH to the ICRC.
	Data []byte
	// Segment, if not 0, makes Data a [roce.Run] of several packets of that length, all
	// RC or all UC, and for one QP. Only a [RunCarrier] takes or gives one.
	Segment int
	// Interface is the index of the interface that the packet leaves by or
	// arrived on: the link's own, or an upper of it.
	Interface int
	// Unsealed says that the ICRC has yet to be computed, so nothing may have damaged the
	// packet, or that the link has checked it. Only a [RunCarrier] takes or gives such a packet.
	Unsealed bool
	// Alone asks that the packet leave in a frame of its own.
	Alone bool
	// Checksummed asks that a packet which could have shared a frame get a UDP checksum
	// like those that do. Receive offload lets one without overtake them.
	Checksummed bool
	// LoopOnly keeps the packet off the wire, as lost carrier would. It is still
	// looped if the link is among its receivers.
	LoopOnly bool
	// HasAltID says that receive offload hid the packet's IPv4 ID, which is
	// either Header.ID or AltID.
	HasAltID bool
	AltID    uint16
	// Looped marks a received packet that this link sent itself, so that a wrapper
	// which saw it leave can let it pass. Send ignores it.
	Looped bool
	mark
	// Verdict says whether a received packet may be acted on. Send ignores it.
	Verdict Verdict
}

// Route is the way to a destination.
type Route struct {
	// Src is the source address: the one asked for, or the one that routing chose.
	Src netip.Addr
	// Interface is the index of the interface that packets leave by.
	Interface int
	// NextHop is the destination, or the gateway on the way to it.
	NextHop netip.Addr
	// MAC is the next hop's Ethernet address.
	MAC roce.MAC
}

// Link is a device's one seam to the world. Its methods may be called
// concurrently, except where they say otherwise.
//
// A link loops packets for its own addresses (the default GID among them), for
// 127.0.0.1 and for ::1 into its own bounded receive queue.
type Link interface {
	// Send copies the packets out, in order, and returns how many it took. If
	// that is not all, the error says why the next one cannot leave. Lost carrier
	// and full queues are loss, not errors. Send never waits for a peer, never
	// calls a receiver, and neither changes nor keeps the packets.
	Send(packets []Packet) (int, error)

	// Receive returns a batch of the packets that have arrived, or none, and never
	// blocks. One goroutine calls it at a time. The caller may change the packets,
	// which are valid until the next Receive.
	Receive() []Packet

	// Events returns the interface changes since the last call, in order, and
	// never blocks. It is cheap when there are none. The first events are ready
	// once the link is made, and describe its state from nothing: the link's own
	// interface comes first. One goroutine calls Events at a time, and may keep the slice.
	Events() []gidtable.Event

	// Wait blocks until Receive or Events may have something, or until Wake has
	// been called since Wait last returned. It fails only after Close. One
	// goroutine calls it at a time, while others may call Receive.
	Wait() error

	// Wake ends the current Wait, or the next one. It never blocks.
	Wake()

	// Sync returns once Events has every change that was made before the call.
	Sync(ctx context.Context) error

	// Resolve finds the route and the next hop's MAC for dst, waiting for the
	// neighbour's answer if it must. src may be the zero Addr. A link-local dst
	// may name the interface in its zone. An own or loopback address resolves to
	// the link's MAC, and a multicast group to its group MAC. Resolving a known
	// neighbour answers at once and has the entry checked again.
	Resolve(ctx context.Context, src, dst netip.Addr) (Route, error)

	// Close releases the link and ends every Wait, Sync and Resolve.
	// It may be called twice.
	Close() error
}

// Wrapper is a [Link] around another. [Find] looks through it.
type Wrapper interface {
	Link
	Unwrap() Link
}

// Multicaster is a [Link] that can receive multicast. Joins are counted.
// A packet sent to a joined group is also looped back.
type Multicaster interface {
	Link
	// Join starts reception of group on the interface with that index, and
	// announces it by IGMP or MLD.
	Join(group netip.Addr, iface int) error
	// Leave undoes one Join.
	Leave(group netip.Addr, iface int) error
}

// Spinner is a [Link] on which asking again is quicker than being woken.
type Spinner interface {
	Link
	// Spin is called between fruitless calls of Receive, with try counting from 0.
	// It offers the processor to other threads and reports whether to try again.
	Spin(try int) bool
}

// Offloader is a [Link] whose super-frames a NIC may cut apart. If that numbers the IPv4
// IDs differently from the kernel, packets are lost until the device has noticed.
type Offloader interface {
	Link
	// NICSegments reports whether a NIC does so now. It may make system calls.
	NICSegments() bool
}

// Drops counts, since a link was made, the packets that it lost by itself.
type Drops struct {
	Malformed   uint64 // frames for the RoCE port with bad IP or UDP headers
	Foreign     uint64 // frames for another host's MAC, an unknown VLAN or a group that is not joined
	ReceiveFull uint64 // the receive queue was full
	SendFull    uint64 // the send queue was full
	Filtered    uint64 // the host's firewall did not let them leave
	NoRoute     uint64 // the host's stack had no route for them
}

// DropCounter is a [Link] that counts its own losses.
type DropCounter interface {
	Link
	Drops() Drops
}

// Find returns l, or the first link that it wraps, that is a T.
func Find[T Link](l Link) (T, bool) {
	for {
		if t, ok := l.(T); ok {
			return t, true
		}
		w, ok := l.(Wrapper)
		if !ok {
			var none T
			return none, false
		}
		l = w.Unwrap()
	}
}
