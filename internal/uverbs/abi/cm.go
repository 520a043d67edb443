package abi

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
)

// CMOp is the number of a ucma command.
type CMOp uint32

// The ucma commands.
const (
	CreateID CMOp = iota
	DestroyID
	BindIP
	ResolveIP
	ResolveRoute
	QueryRoute
	Connect
	Listen
	Accept
	Reject
	Disconnect
	InitQPAttr
	GetEvent
	getOption
	SetOption
	Notify
	JoinIPMcast
	LeaveMcast
	MigrateID
	query
	Bind
	resolveAddr
	JoinMcast
	resolveService
	WriteEvent
)

// cmOps names each command, and has a decoder for those that are served.
var cmOps = [...]struct {
	name   string
	decode func([]byte) (Args, error)
}{
	CreateID:       {"rdma_create_id", complete[CreateIDRequest]},
	DestroyID:      {"rdma_destroy_id", complete[IDQuery]},
	BindIP:         {"rdma_bind_addr", complete[BindIPRequest]},
	ResolveIP:      {"rdma_resolve_addr", complete[ResolveIPRequest]},
	ResolveRoute:   {"rdma_resolve_route", complete[IDRequest]},
	QueryRoute:     {"the route query", complete[IDQuery]},
	Connect:        {"rdma_connect", withECE[ConnectRequest]},
	Listen:         {"rdma_listen", complete[IDRequest]},
	Accept:         {"rdma_accept", withECE[AcceptRequest]},
	Reject:         {"rdma_reject", complete[RejectRequest]},
	Disconnect:     {"rdma_disconnect", complete[Handle]},
	InitQPAttr:     {"rdma_init_qp_attr", complete[IDQuery]},
	GetEvent:       {"rdma_get_cm_event", complete[GetEventRequest]},
	getOption:      {name: "the option query"},
	SetOption:      {"rdma_set_option", complete[SetOptionRequest]},
	Notify:         {"rdma_notify", complete[IDRequest]},
	JoinIPMcast:    {"rdma_join_multicast", complete[JoinIPRequest]},
	LeaveMcast:     {"rdma_leave_multicast", complete[IDQuery]},
	MigrateID:      {"rdma_migrate_id", complete[IDQuery]},
	query:          {name: "the AF_IB query"},
	Bind:           {name: "the AF_IB bind"},
	resolveAddr:    {name: "AF_IB resolution"},
	JoinMcast:      {"rdma_join_multicast_ex", complete[JoinRequest]},
	resolveService: {name: "the InfiniBand service query"},
	WriteEvent:     {"rdma_write_cm_event", complete[WriteEventRequest]},
}

func complete[T Args](body []byte) (Args, error) { return Decode[T](body) }

// withECE takes an [ECE] that is left out as zero.
func withECE[T Args](body []byte) (Args, error) {
	return Decode[T](append(slices.Clip(body), make([]byte, binary.Size(ECE{}))...))
}

// String returns the name of the library call that sends the command.
func (o CMOp) String() string {
	if uint64(o) < uint64(len(cmOps)) {
		return cmOps[o].name
	}
	return fmt.Sprintf("ucma command %d", uint32(o))
}

// CMCommand is a decoded ucma command. Args is nil for one that is not served. Room
// is the most that may be written in reply.
type CMCommand struct {
	Op   CMOp
	Args Args
	Room int
}

// ParseCMCommand decodes the bytes of one write to an event channel.
func ParseCMCommand(b []byte) (c CMCommand, err error) {
	if len(b) < headerSize {
		return c, ErrMalformed
	}
	c = CMCommand{Op: CMOp(le.Uint32(b)), Room: int(le.Uint16(b[6:]))}
	in := int(le.Uint16(b[4:]))
	if in > len(b)-headerSize || uint64(c.Op) >= uint64(len(cmOps)) {
		return c, ErrMalformed
	}
	if decode := cmOps[c.Op].decode; decode != nil {
		c.Args, err = decode(b[headerSize:][:in])
	}
	return c, err
}

// SockAddr is a sockaddr_in or a sockaddr_in6.
type SockAddr [28]byte

const (
	familyIPv4 = 2
	familyIPv6 = 10
)

// NewSockAddr encodes a. The zone of a link-local address is given as an
// interface's index. The zero value gives an address of no family.
func NewSockAddr(a netip.AddrPort, scope int) (s SockAddr) {
	if !a.IsValid() {
		return s
	}
	binary.BigEndian.PutUint16(s[2:], a.Port())
	if a.Addr().Is4() {
		s[0] = familyIPv4
		copy(s[4:], a.Addr().AsSlice())
		return s
	}
	s[0] = familyIPv6
	copy(s[8:], a.Addr().AsSlice())
	if a.Addr().IsLinkLocalUnicast() {
		le.PutUint32(s[24:], uint32(scope))
	}
	return s
}

// AddrPort decodes s, with an interface's index as the zone of a link-local
// address. No family gives the zero value; ok is false for an unknown one.
func (s SockAddr) AddrPort() (a netip.AddrPort, ok bool) {
	port := binary.BigEndian.Uint16(s[2:])
	switch le.Uint16(s[:]) {
	case 0:
		return a, true
	case familyIPv4:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:8])), port), true
	case familyIPv6:
		ip := netip.AddrFrom16([16]byte(s[8:24]))
		if scope := le.Uint32(s[24:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
		return netip.AddrPortFrom(ip, port), true
	}
	return a, false
}

// CreateIDRequest is the body of CreateID.
type CreateIDRequest struct {
	User, Response uint64
	PortSpace      uint16
	QPType         uint8
	_              [5]byte
}

// IDQuery is the body of the commands that name an ID and have a reply. Arg is
// the state in InitQPAttr, and the old channel's descriptor in MigrateID.
type IDQuery struct {
	Response uint64
	ID, Arg  uint32
}

// IDRequest is the body of the commands that name an ID and give a number: the
// backlog of Listen, or the event of Notify.
type IDRequest struct {
	ID, Arg uint32
}

// BindIPRequest is the body of BindIP.
type BindIPRequest struct {
	Response uint64
	Addr     SockAddr
	ID       uint32
}

// ResolveIPRequest is the body of ResolveIP.
type ResolveIPRequest struct {
	Src, Dst      SockAddr
	ID, TimeoutMS uint32
}

// PathRecord is the way between two ports.
type PathRecord struct {
	DGID, SGID                   [16]byte
	_                            [2]uint32
	FlowLabel                    [4]byte
	Reversible, MTU              uint32
	PKey                         [2]byte
	HopLimit, TrafficClass       uint8
	Paths, SL                    uint8
	MTUSelector, RateSelector    uint8
	Rate, LifeSelector, Lifetime uint8
	_                            uint8
}

// RouteReply answers QueryRoute.
type RouteReply struct {
	NodeGUID [8]byte
	Path     [2]PathRecord
	Src, Dst SockAddr
	Paths    uint32
	Port     uint8
	_        [3]byte
	// DeviceIndex is the device's index in netlink, or [NoHandle] for an ID without a device.
	DeviceIndex uint32
	_           uint32
}

// ConnParam is what each side of a connection tells the other.
type ConnParam struct {
	QPN, QKey                          uint32
	Private                            [256]byte
	PrivateLen, SRQ                    uint8
	ResponderResources, InitiatorDepth uint8
	FlowControl, RetryCount, RNRRetry  uint8
	Valid                              uint8
}

// UDParam says how to reach a UD QP or a multicast group.
type UDParam struct {
	QPN, QKey  uint32
	AH         AHAttr
	Private    [256]byte
	PrivateLen uint8
	_          [7]byte
}

// ECE is a connection's vendor options.
type ECE struct {
	VendorID, Options uint32
}

// ConnectRequest is the body of Connect. A library from before ECE leaves that out.
type ConnectRequest struct {
	Param ConnParam
	ID    uint32
	_     uint32
	ECE   ECE
}

// AcceptRequest is the body of Accept.
type AcceptRequest struct {
	User uint64
	ConnectRequest
}

// RejectRequest is the body of Reject.
type RejectRequest struct {
	ID                 uint32
	PrivateLen, Reason uint8
	_                  [2]byte
	Private            [256]byte
}

// QPAttrReply answers InitQPAttr.
type QPAttrReply struct {
	Mask, State, CurState, PathMTU, MigState uint32
	QKey, RQPSN, SQPSN, DestQPN, Access      uint32
	AH, AltAH                                AHAttr
	_                                        QPCaps
	PKeyIndex, AltPKeyIndex                  uint16
	_                                        [2]uint8
	MaxRdAtomic, MaxDestRdAtomic             uint8
	MinRNRTimer, Port, Timeout               uint8
	RetryCount, RNRRetry                     uint8
	_                                        [7]uint8
}

// JoinIPRequest is the body of JoinIPMcast.
type JoinIPRequest struct {
	Response, User uint64
	Addr           SockAddr
	ID             uint32
}

// JoinRequest is the body of JoinMcast.
type JoinRequest struct {
	Response, User uint64
	ID             uint32
	AddrSize       uint16
	SendOnly       uint16
	Addr           SockAddr
}

// GetEventRequest is the body of GetEvent.
type GetEventRequest struct {
	Response uint64
}

// CMEvent answers GetEvent. Param holds a [ConnParam] or a [UDParam].
type CMEvent struct {
	User     uint64
	ID, Type uint32
	Status   int32
	Param    [304]byte
	_        uint32
	ECE      ECE
}

// The events that a program may write. librdmacm keeps the second for itself.
const (
	UserEvent     = 18
	InternalEvent = 19
)

// WriteEventRequest is the body of WriteEvent. Arg comes back at the start of the event's parameters.
type WriteEventRequest struct {
	ID     uint32
	_      uint32
	Type   uint32
	Status int32
	Arg    [8]byte
}

// SetOptionRequest is the body of SetOption. Value is an address in the program.
type SetOptionRequest struct {
	Value                   uint64
	ID, Level, Name, Length uint32
}

// The options of level 0, the ID's own.
const (
	OptionTOS = iota
	OptionReuseAddr
	OptionAFOnly
	OptionAckTimeout
)

func (CreateIDRequest) isArgs()   {}
func (IDQuery) isArgs()           {}
func (IDRequest) isArgs()         {}
func (BindIPRequest) isArgs()     {}
func (ResolveIPRequest) isArgs()  {}
func (ConnectRequest) isArgs()    {}
func (RejectRequest) isArgs()     {}
func (JoinIPRequest) isArgs()     {}
func (JoinRequest) isArgs()       {}
func (GetEventRequest) isArgs()   {}
func (WriteEventRequest) isArgs() {}
func (SetOptionRequest) isArgs()  {}

// The level of InfiniBand's options, and its only one.
const (
	LevelIB      = 1
	OptionIBPath = 1
)
