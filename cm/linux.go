package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// privateID is an ID of a program under gorxe exec. Its methods follow Linux where that refuses
// more than the ID's own do, or accepts calls that mean nothing. An error that has
// no kind in this package wraps Linux's error number.
type (
	privateID ID
	idMethods = private.Methods[*privateID]
)

const (
	firstUnprivilegedPort = 1024
	// addressableGIDs is how many GIDs the 8 bits of an address vector can name.
	addressableGIDs = 256
)

// Bind is [ID.Bind]. The zone of addr is the index of an interface, and privileged is
// asked whether the program may have a port below 1024.
func (p *privateID) Bind(addr netip.AddrPort, privileged func() bool) error {
	id := (*ID)(p)
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect("Bind needs a new ID", idIdle); err != nil {
		return err
	}
	return p.bind(addr, privileged)
}

func (p *privateID) bind(addr netip.AddrPort, privileged func() bool) error {
	ip, known := p.m.nameZone(addr.Addr())
	switch {
	case ip.Is4In6():
		return fmt.Errorf("%w: %v is an IPv6 address that no interface has; give %v as AF_INET", ErrAddrNotAvailable, ip, ip.Unmap())
	case !known:
		return fmt.Errorf("%w is on the interface with index %s", ErrNoDevice, addr.Addr().Zone())
	case ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "":
		return invalid("the link-local address %v needs its interface's index in sin6_scope_id", ip)
	}
	dev, source := p.m.hold(ip)
	defer source.Release()
	if dev != nil {
		if err := (*ID)(p).checkSource(source); err != nil {
			return err
		}
	}
	if port := addr.Port(); port != 0 && port < firstUnprivilegedPort && (dev != nil || cmports.IsAny(ip)) && !privileged() {
		return fmt.Errorf("%w: port %d is below %d, and needs CAP_NET_BIND_SERVICE", syscall.EACCES, port, firstUnprivilegedPort)
	}
	return (*ID)(p).bind(netip.AddrPortFrom(ip, addr.Port()))
}

// nameZone turns the index of an interface, in a zone, into its name. If no device
// is on that interface, it drops the zone and returns false.
func (m *Manager) nameZone(ip netip.Addr) (_ netip.Addr, known bool) {
	if ip.Zone() == "" {
		return ip, true
	}
	for _, d := range m.devices {
		for _, e := range d.GIDs() {
			if fmt.Sprint(e.Interface.Index) == ip.Zone() {
				return ip.WithZone(e.Interface.Name), true
			}
		}
	}
	return ip.WithZone(""), false
}

// FollowLinux must come before any other call. It has the ID, and the requests that it
// gets, share ports by Linux's rules and use only GIDs that a program can name.
func (p *privateID) FollowLinux() {
	_ = (*ID)(p).set(true, func(o *options) { o.linux = true })
}

// checkSource fails if the ID follows Linux and so cannot use the GID.
func (id *ID) checkSource(source *gidtable.Ref) error {
	switch {
	case !id.options.linux:
	case id.space == mad.PortSpaceIPoIB:
		return invalid("RDMA_PS_IPOIB is for InfiniBand; on RoCE use RDMA_PS_UDP")
	case source.Index() >= addressableGIDs:
		return fmt.Errorf("%w: %v has GID index %d, and verbs can name only the first %d; use an older address of %s, or remove some",
			ErrAddrNotAvailable, source.GID(), source.Index(), addressableGIDs, source.Interface().Name)
	}
	return nil
}

// ResolveAddr is [ID.ResolveAddr], with the arguments of [privateID.Bind]. It fails at once
// if there is no route, and the ID then stays bound.
func (p *privateID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration, privileged func() bool) error {
	id := (*ID)(p)
	id.m.mu.Lock()
	s, err := p.prepareSearch(src, dst, privileged)
	id.m.mu.Unlock()
	if err == nil && !cmports.IsAny(s.dst) && !s.assumesOnLink() {
		err = s.checkRoute()
	}
	if err != nil {
		return err
	}
	return id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(s.dst, dst.Port()), timeout)
}

// prepareSearch binds the ID if it is new, and returns a search that is not under way.
func (p *privateID) prepareSearch(src, dst netip.AddrPort, privileged func() bool) (*search, error) {
	id := (*ID)(p)
	if err := id.expect("ResolveAddr needs an ID that is new or only bound", idIdle, idBound); err != nil {
		return nil, err
	}
	peer, known := id.m.nameZone(dst.Addr())
	known = known || id.state == idBound || src.IsValid() // only an ID without a source goes by the peer's zone
	if id.state == idIdle {
		id.ephemeral = src.Port() == 0
		if err := p.bind(cmp.Or(src, netip.AddrPortFrom(wildcardLike(peer), 0)), privileged); err != nil {
			id.ephemeral = false
			return nil, err
		}
	}
	s := &search{linux: true, dst: peer, devices: id.candidates(peer)}
	if id.dev != nil {
		s.src = id.local.Addr()
	}
	switch own := id.local.Addr(); {
	case own.Is4() != peer.Is4():
		return nil, invalid("the ID is bound to %v, which is not of the IP version of %v", own, peer)
	case peer.Is4In6():
		return nil, fmt.Errorf("%w to the IPv6 address %v; give %v as AF_INET", link.ErrNoRoute, peer, peer.Unmap())
	case !known:
		return nil, fmt.Errorf("%w to %v: no device is on the interface with index %s", link.ErrNoRoute, peer, dst.Addr().Zone())
	}
	return s, nil
}

func wildcardLike(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// assumesOnLink reports whether a missing route counts as a silent neighbour. From the IPv4
// address of an interface, Linux then asks for the peer on that link.
func (s *search) assumesOnLink() bool { return s.linux && s.src.Is4() }

// checkRoute fails if none of the devices has a route. It waits for no neighbour.
func (s *search) checkRoute() error {
	if s.lookUpRoute() == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, d := range s.devices { // an address may be newer than the device's view
		_ = d.Sync(ctx)
	}
	return s.lookUpRoute()
}

func (s *search) lookUpRoute() (first error) {
	for _, d := range s.devices {
		routes, ok := link.Find[link.RouteWatcher](private.Of(d.Device).Link())
		if !ok {
			return nil
		}
		var asked []int
		for _, e := range d.GIDs() {
			if slices.Contains(asked, e.Interface.Index) || s.src.IsValid() && e.GID != s.src.WithZone("") {
				continue
			}
			asked = append(asked, e.Interface.Index)
			_, err := routes.LookupRoute(cmp.Or(s.src, wildcardLike(s.dst)), s.dst, e.Interface.Index, false)
			if !errors.Is(err, link.ErrNoRoute) && !errors.Is(err, link.ErrDown) {
				return nil // the search will tell
			}
			first = cmp.Or(first, err)
		}
	}
	return first
}

// SetReuseAddr is [ID.SetReuseAddr], which a listener cannot call.
func (p *privateID) SetReuseAddr(on bool) error {
	if p.listening() {
		return fmt.Errorf("%w: a listener cannot share its port", ErrState)
	}
	return (*ID)(p).SetReuseAddr(on)
}

// SetV6Only is [ID.SetV6Only], and may also come between Bind and Listen.
func (p *privateID) SetV6Only(on bool) error {
	id := (*ID)(p)
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	err := id.expect("this option must be set before the ID listens or resolves", idIdle, idBound)
	if err == nil {
		id.options.v6Only = on
	}
	return err
}

func (p *privateID) listening() bool {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return p.state == idListening
}

// Disconnect is [ID.Disconnect], and does nothing on a listener that has a device.
func (p *privateID) Disconnect() error {
	if p.listening() && (*ID)(p).Device() != nil {
		return nil
	}
	return (*ID)(p).Disconnect()
}

// Notify is [ID.Notify], and fails once the connection is established.
func (p *privateID) Notify() error {
	id := (*ID)(p)
	id.m.mu.Lock()
	established := id.state == idConnecting && id.conn.State() == ibcm.Established
	id.m.mu.Unlock()
	if established {
		return fmt.Errorf("%w: the peer's confirmation has come, so this error can be ignored", syscall.EISCONN)
	}
	return id.Notify()
}

// InitQPAttr is [ID.InitQPAttr]. An ID for UD, or one that has yet to connect, has the
// attributes of INIT for every state. A listener, or an ID whose connection is ending, has none.
func (p *privateID) InitQPAttr(state rxe.State) (rxe.QPAttr, rxe.QPAttrMask, error) {
	id := (*ID)(p)
	id.m.mu.Lock()
	plain := id.qpType == rxe.UD || id.state < idListening
	live := id.connected() && !slices.Contains([]ibcm.State{ibcm.Idle, ibcm.DREQSent, ibcm.DREQRcvd, ibcm.Timewait}, id.conn.State())
	wrongState := id.expect("a QP's attributes need a connection that is being made or is established")
	id.m.mu.Unlock()
	switch {
	case state > rxe.StateError:
		return rxe.QPAttr{}, 0, invalid("there is no QP state %d", state)
	case plain:
		state = rxe.StateInit
	case !live:
		return rxe.QPAttr{}, 0, wrongState
	}
	return id.InitQPAttr(state)
}

// PacketLifetime returns the lifetime that the ID's path record has.
func (p *privateID) PacketLifetime() uint8 {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return uint8(cmp.Or(p.lifetime, ibcm.PacketLifetime))
}
