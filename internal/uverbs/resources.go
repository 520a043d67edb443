package uverbs

import (
	"cmp"
	"io"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// ResourceKind is the kind of a [Resource].
type ResourceKind uint8

// The kinds, in the order of the kernel's summary.
const (
	PDResource ResourceKind = iota
	CQResource
	QPResource
	IDResource
	MRResource
	ContextResource
	SRQResource
)

// Resource is what "rdma res" shows of an object. The fields that its kind lacks are zero.
type Resource struct {
	Kind ResourceKind
	// Number names the object among those of its kind. That of a QP is its QP number.
	Number uint32
	// Creator is the thread that made the object, or 0 for the connection manager's own.
	Creator uint32
	// Context, PD and SRQ are the Numbers of other resources.
	Context, PD, SRQ uint32
	// Users counts the objects that use a PD or a CQ.
	Users int
	// Size is the entries of a CQ or the bytes of an MR.
	Size uint64
	Key  uint32

	// Type is that of a QP, or of an ID's QP. State is in the kernel's numbers for either.
	Type  rxe.QPType
	State uint8
	// QPN is the QP of an ID, and the peer of a QP.
	QPN              uint32
	SendPSN, RecvPSN roce.PSN

	PortSpace     uint32
	Local, Remote abi.SockAddr
}

// Resources returns the objects that the session has on the device, by kind and number.
func (p *port) Resources() []Resource {
	dev := p.dev.Load()
	all := p.s.cm.resources(dev)
	if qp := private.Of(dev).QP(roce.GSIQPN); qp != nil {
		for _, engine := range []io.Closer{qp.PD(), qp.Config().SendCQ, qp} {
			if r, ok := resourceOf(dev, engine); ok {
				all = append(all, r)
			}
		}
	}
	for _, c := range p.s.contexts() {
		if c.dev == dev {
			all = c.appendResources(all)
		}
	}
	slices.SortFunc(all, func(a, b Resource) int { return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Number, b.Number)) })
	return all
}

func (c *verbsContext) appendResources(all []Resource) []Resource {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state != contextReady {
		return all
	}
	all = append(all, Resource{Kind: ContextResource, Number: uint32(c.file), Creator: c.creator})
	for _, o := range c.objects.all() {
		if r, ok := resourceOf(c.dev, o.engine); ok {
			r.Creator, r.Context = o.creator, uint32(c.file)
			all = append(all, r)
		}
	}
	return all
}

// resourceOf describes an object of the engine, unless the kernel does not list its kind.
func resourceOf(dev *rxe.Device, engine io.Closer) (r Resource, ok bool) {
	serial, pd, users := private.Of(dev).Describe(engine)
	r = Resource{Number: uint32(serial), PD: uint32(pd)}
	switch o := engine.(type) {
	case *rxe.PD:
		r.Kind, r.Users = PDResource, users
	case *rxe.CQ:
		r.Kind, r.Users, r.Size = CQResource, users, uint64(o.Depth())
	case *rxe.MR:
		r.Kind, r.Key, r.Size = MRResource, o.Key(), uint64(o.Len())
	case *rxe.SRQ:
		r.Kind = SRQResource
	case *rxe.QP:
		info, err := o.Query()
		if err != nil {
			return r, false
		}
		r.Kind, r.Number, r.Type, r.State = QPResource, o.Num(), o.Config().Type, uint8(info.State)
		r.QPN, r.SendPSN, r.RecvPSN = info.DestQP, info.SQPSN, info.RQPSN
		if srq := o.Config().SRQ; srq != nil {
			serial, _, _ = private.Of(dev).Describe(srq)
			r.SRQ = uint32(serial)
		}
	default:
		return r, false
	}
	return r, true
}

// idStates has the kernel's number for each state of an ID.
var idStates = map[string]uint8{
	"IDLE": 0, "ADDR_QUERY": 1, "ADDR_RESOLVED": 2, "ROUTE_RESOLVED": 4, "CONNECT": 5, "DISCONNECT": 6,
	"ADDR_BOUND": 7, "LISTEN": 8, "DEVICE_REMOVAL": 9, "CLOSED": 10,
}

// resources returns the IDs of a device. A listener on a wildcard address is on all devices.
func (t *cmTables) resources(dev *rxe.Device) (all []Resource) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for handle, e := range t.ids.all() {
		info, own := e.id.Info(), e.id.Device()
		if own != dev && (own != nil || info.State != "LISTEN") {
			continue
		}
		r := Resource{
			Kind: IDResource, Number: handle, Creator: e.creator, Type: rxe.RC, QPN: info.QPN,
			State: idStates[private.Of(e.channel.s.server.manager).State(e.id)], PortSpace: uint32(info.PortSpace),
			Local: encodeAddr(info.Local, dev), Remote: encodeAddr(info.Remote, dev),
		}
		if e.datagram {
			r.Type = rxe.UD
		}
		if !info.Remote.IsValid() && info.Local.IsValid() {
			r.Remote = abi.NewSockAddr(netip.AddrPortFrom(unspecified(info.Local.Addr()), 0), 0)
		}
		all = append(all, r)
	}
	return all
}

func unspecified(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
