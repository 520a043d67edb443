package rxe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	defaultHopLimit = 64
	maxFlowLabel    = 1<<20 - 1
)

// AHAttr is an address vector: the way to a peer. [Device.Resolve] makes one
// from the routing table.
type AHAttr struct {
	// Dest is the peer's GID, which is its IP address, or a multicast group.
	Dest netip.Addr
	// GIDIndex is the source address, which must be of Dest's family.
	GIDIndex int
	// GIDRef, if set, names the source in place of GIDIndex, and goes on meaning
	// the same entry when that is deleted. It comes from the same device's
	// [Device.HoldGID], and stays the caller's to release.
	GIDRef *gidtable.Ref
	// DestMAC is the next hop. If it is zero, it is resolved, which may block.
	//
	// The path then follows the host's routes and neighbours. A MAC that the program
	// chose stays until those have agreed with it, or a connection to it times out.
	DestMAC roce.MAC
	// LearnedMAC equals DestMAC if that came from the host's tables or from a received
	// frame, and so is not the program's choice. [Device.Resolve] and [Device.ReplyAttr] set it.
	LearnedMAC roce.MAC

	// TrafficClass is the DSCP and the ECN bits. A switch marks congestion only on packets that
	// set an ECN bit. On RC such a mark draws a CNP, which slows the sender as a loss does.
	TrafficClass uint8
	// FlowLabel has 20 bits. On a connection it also decides the UDP source port.
	FlowLabel uint32
	// HopLimit is 64 if it is 0, or 1, which on InfiniBand means "not routed".
	HopLimit uint8
}

// Resolve finds the source GID and the next hop for dst. src may be the zero
// Addr, to let routing choose. A loopback address stands for one of the device's own.
func (d *Device) Resolve(ctx context.Context, src, dst netip.Addr) (AHAttr, error) {
	src, dst = src.Unmap(), dst.Unmap()
	if src.IsUnspecified() || loopback.Is(src) {
		src = netip.Addr{}
	}
	switch {
	case d.ctx.Err() != nil:
		return AHAttr{}, errDeviceClosed
	case !dst.IsValid():
		return AHAttr{}, invalid(errors.New("Resolve needs a destination address"))
	case loopback.Is(dst) || dst.IsUnspecified():
		return d.resolveOwn(src, dst.Is4())
	}
	route, err := d.link.Resolve(ctx, src, dst)
	if err != nil {
		return AHAttr{}, d.linkError(err)
	}
	index, ok := d.gids.Lookup(plain(route.Src), route.Interface)
	if !ok { // the address may be newer than the table
		if err := d.Sync(ctx); err != nil {
			return AHAttr{}, err
		}
		if index, ok = d.gids.Lookup(plain(route.Src), route.Interface); !ok {
			if index, err = d.FindGID(route.Src); err != nil {
				return AHAttr{}, fmt.Errorf("the source address for %v: %w", dst, err)
			}
		}
	}
	return AHAttr{Dest: plain(dst), GIDIndex: index, DestMAC: route.MAC, LearnedMAC: route.MAC}, nil
}

// resolveOwn returns a path from one of the device's addresses to itself: src
// if that is set, or else the first of the wanted family, or else any.
func (d *Device) resolveOwn(src netip.Addr, want4 bool) (AHAttr, error) {
	var found AHAttr
	for _, e := range d.GIDs() {
		if e.State != gidtable.StateValid || src.IsValid() && e.GID != plain(src) {
			continue
		}
		if !found.Dest.IsValid() || found.Dest.Is4() != want4 && e.GID.Is4() == want4 {
			found = AHAttr{Dest: e.GID, GIDIndex: e.Index, DestMAC: e.Interface.MAC}
		}
	}
	if !found.Dest.IsValid() {
		return found, errorOf(gidtable.ErrNoGID, fmt.Errorf("%s has no such address to loop back to", d.Port().Interface.Name))
	}
	return found, nil
}

// makePath checks an address vector and completes it. The caller ends the path with releasePath.
func (d *Device) makePath(ctx context.Context, a *AHAttr) (transport.Path, error) {
	source, err := d.holdSource(a)
	if err != nil {
		return transport.Path{}, invalid(err)
	}
	a.Dest, a.GIDIndex, a.GIDRef = plain(a.Dest), source.Index(), nil
	switch {
	case !a.Dest.IsValid() || a.Dest.IsUnspecified():
		err = invalid(errors.New("the address vector needs Dest, the peer's GID"))
	case a.Dest.Is4() != source.GID().Is4():
		err = invalid(fmt.Errorf("GID index %d is %v, which cannot reach %v in the other address family%s",
			a.GIDIndex, source.GID(), a.Dest, d.suggestGID(a.Dest)))
	case a.FlowLabel > maxFlowLabel:
		err = invalid(fmt.Errorf("FlowLabel %#x has more than 20 bits", a.FlowLabel))
	case a.DestMAC == roce.MAC{}:
		a.DestMAC, err = d.nextHop(ctx, source, a.Dest)
		a.LearnedMAC = a.DestMAC
	}
	if err != nil {
		source.Release()
		return transport.Path{}, err
	}
	iface := source.Interface()
	h := roce.Header{
		Src: source.GID(), Dst: a.Dest, SrcMAC: iface.MAC, DstMAC: a.DestMAC, VLAN: iface.VLAN,
		TrafficClass: a.TrafficClass, HopLimit: defaultHopLimit,
	}
	if a.HopLimit > 1 {
		h.HopLimit = a.HopLimit
	}
	if a.Dest.Is4() {
		h.IPFlags = roce.DontFragment
	} else {
		h.FlowLabel = a.FlowLabel
	}
	path := transport.Path{Header: h, Interface: iface.Index, Source: source}
	path.Hop = d.hops.acquire(&path, a.DestMAC == a.LearnedMAC)
	return path, nil
}

// sourceOf returns the GID that makePath gave the path, or nil.
func sourceOf(path *transport.Path) *gidtable.Ref {
	ref, _ := path.Source.(*gidtable.Ref)
	return ref
}

// releasePath gives up what a path holds, if anything. It must be called once.
func (d *Device) releasePath(path *transport.Path) {
	sourceOf(path).Release()
	d.hops.release(path.Hop)
}

// holdSource returns a reference of its own to the GID that a names.
func (d *Device) holdSource(a *AHAttr) (*gidtable.Ref, error) {
	if a.GIDRef == nil {
		ref, err := d.gids.Hold(a.GIDIndex)
		if err != nil {
			err = fmt.Errorf("%w%s", err, d.suggestGID(plain(a.Dest)))
		}
		return ref, err
	}
	if !d.gids.Owns(a.GIDRef) {
		return nil, fmt.Errorf("GIDRef belongs to another device: get one from the HoldGID of %s", d.Name())
	}
	// A clone would hold nothing if GIDRef was released. While its entry is valid, it is the one in the slot.
	ref, err := d.gids.Hold(a.GIDRef.Index())
	if !a.GIDRef.Valid() {
		ref.Release()
		return nil, deletedGID(a.GIDRef)
	}
	return ref, err
}

// suggestGID returns a clause that names an index from which dst may be reached.
func (d *Device) suggestGID(dst netip.Addr) string {
	if !dst.IsValid() {
		return ""
	}
	if e, ok := d.gidTowards(dst, 0); ok {
		return fmt.Sprintf("; try index %d (%v)", e.Index, e.GID)
	}
	return fmt.Sprintf("; %s has no address like %v", d.Port().Interface.Name, dst)
}

// gidTowards returns the first valid entry of dst's family and scope on the interface
// with that index, or on any if it is 0.
func (d *Device) gidTowards(dst netip.Addr, iface int) (gidtable.Entry, bool) {
	for _, e := range d.GIDs() {
		if e.State == gidtable.StateValid && (iface == 0 || e.Interface.Index == iface) &&
			e.GID.Is4() == dst.Is4() && e.GID.IsLinkLocalUnicast() == dst.IsLinkLocalUnicast() {
			return e, true
		}
	}
	return gidtable.Entry{}, false
}

func (d *Device) nextHop(ctx context.Context, source *gidtable.Ref, dst netip.Addr) (roce.MAC, error) {
	switch {
	case dst.IsMulticast():
		return roce.MulticastMAC(dst), nil
	case dst == source.GID():
		return source.Interface().MAC, nil
	}
	route, err := d.resolveFrom(ctx, source.GID(), source.Interface().Index, dst)
	return route.MAC, d.linkError(err)
}

// resolveFrom has the link resolve dst for the address src of the interface with that index.
func (d *Device) resolveFrom(ctx context.Context, src netip.Addr, iface int, dst netip.Addr) (link.Route, error) {
	var zone string
	shared := false
	for _, e := range d.GIDs() {
		if e.GID == src && e.Interface.Index == iface {
			zone = e.Interface.Name
		} else if e.GID == src {
			shared = true
		}
	}
	if dst.Is6() && dst.IsLinkLocalUnicast() {
		dst = dst.WithZone(zone)
	} else if shared { // an IPv4 address takes a zone only in its mapped form
		src = netip.AddrFrom16(src.As16()).WithZone(zone)
	}
	return d.link.Resolve(ctx, src, dst)
}

// AH is an address handle: the destination of datagrams. [PD.CreateAH] makes
// one. It is safe for concurrent use, by any QPs of its PD.
type AH struct {
	obj    object
	pd     *PD
	attr   AHAttr
	path   transport.Path
	closed atomic.Bool
	held   atomic.Bool // a strict QP has been given a request for it
}

// CreateAH makes an address handle. It blocks only to resolve a missing DestMAC.
func (pd *PD) CreateAH(ctx context.Context, attr AHAttr) (*AH, error) {
	d := pd.Device()
	path, err := d.makePath(ctx, &attr)
	if err != nil {
		return nil, err
	}
	ah := &AH{pd: pd, attr: attr, path: path}
	if err := d.adopt(&ah.obj, trace.KindAH, ah, &pd.obj); err != nil {
		d.releasePath(&path)
		return nil, err
	}
	return ah, nil
}

// ReplyAttr returns the way back to the sender of a datagram, from its
// completion and the start of its receive buffer, which is not kept.
func (d *Device) ReplyAttr(wc WC, grh []byte) (AHAttr, error) {
	var h roce.Header
	if err := h.ParseGRH(grh); err != nil || wc.Flags&WCGRH == 0 {
		return AHAttr{}, invalid(errors.New("ReplyAttr needs a received datagram and the first 40 bytes of its buffer"))
	}
	if wc.QP != nil && wc.QP.dev != d {
		return AHAttr{}, invalid(errors.New("the completion belongs to another device"))
	}
	attr := AHAttr{
		Dest: h.Src, GIDIndex: wc.GIDIndex, DestMAC: wc.SrcMAC, LearnedMAC: wc.SrcMAC,
		TrafficClass: h.TrafficClass &^ roce.ECNMask, FlowLabel: h.FlowLabel,
	}
	if h.Dst.IsMulticast() {
		own, ok := d.gidTowards(h.Src, wc.iface)
		if !ok {
			return AHAttr{}, errorOf(gidtable.ErrNoGID, fmt.Errorf("the interface that got the multicast has no address that reaches %v; add one", h.Src))
		}
		attr.GIDIndex = own.Index
	}
	return attr, nil
}

// Attr returns the address vector, with the DestMAC that datagrams go to now.
func (ah *AH) Attr() AHAttr { return ah.attr.current(&ah.path) }

// current returns the address vector of a path as it is now.
func (a AHAttr) current(path *transport.Path) AHAttr {
	if path.Hop != nil {
		if mac := path.Hop.Load().MAC; mac != a.DestMAC {
			a.DestMAC, a.LearnedMAC = mac, mac
		}
	}
	return a
}

// Close frees the handle. Datagrams that were posted with it are still sent.
func (ah *AH) Close() error {
	if ah.held.Load() {
		ah.pd.Device().startHeldDatagrams()
	}
	first, err := ah.obj.release()
	if first {
		ah.closed.Store(true)
		ah.pd.Device().releasePath(&ah.path)
		ah.obj.traceCall(trace.Event{Name: trace.ObjectDestroy})
	}
	return err
}
