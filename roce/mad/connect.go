package mad

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// Transport is the service that a [REQ] asks for.
type Transport uint8

// The transports of a REQ.
const (
	TransportRC Transport = 0
	TransportUC Transport = 1
	TransportRD Transport = 2
)

// String returns "RC", "UC", "RD" or "reserved".
func (t Transport) String() string { return [...]string{"RC", "UC", "RD", "reserved"}[min(t, 3)] }

// PermissiveLID stands for both LIDs of a path that may cross a router.
const PermissiveLID = 0xffff

// Path is the way between two ports, as a [REQ] or a [LAP] proposes it.
type Path struct {
	LocalLID, RemoteLID uint16
	// LocalGID and RemoteGID are IP addresses without zone or IPv4 mapping.
	// The zero Addr stands for a GID of zeros.
	LocalGID, RemoteGID netip.Addr

	FlowLabel    uint32
	PacketRate   uint8
	TrafficClass uint8
	HopLimit     uint8
	ServiceLevel uint8
	SubnetLocal  bool
	// ACKTimeout is the timeout that the receiver's QP is to use.
	ACKTimeout roce.Timeout
}

// layout takes the places of the two fields that a LAP has elsewhere than a REQ.
func (p *Path) layout(c codec, rate, class at) {
	number(c, at{0, 0, 16}, &p.LocalLID)
	number(c, at{2, 0, 16}, &p.RemoteLID)
	c.gid(4, &p.LocalGID)
	c.gid(20, &p.RemoteGID)
	number(c, at{36, 0, 20}, &p.FlowLabel)
	number(c, rate, &p.PacketRate)
	number(c, class, &p.TrafficClass)
	number(c, at{42, 0, 4}, &p.ServiceLevel)
	c.flag(42, 4, &p.SubnetLocal)
	number(c, at{43, 0, 5}, &p.ACKTimeout)
}

func (p *Path) layoutInREQ(c codec) {
	p.layout(c, at{39, 2, 6}, at{40, 0, 8})
	number(c, at{41, 0, 8}, &p.HopLimit)
}

// REQ asks for a connection.
type REQ struct {
	LocalID   uint32
	VendorID  uint32
	ServiceID ServiceID
	GUID      uint64
	QKey      uint32
	QPN       uint32
	// StartingPSN is the first sequence number that the sender expects to receive.
	StartingPSN roce.PSN

	Transport          Transport
	ExtendedTransport  uint8
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        bool
	SRQ                bool
	RetryCount         uint8
	RNRRetryCount      uint8
	PKey               uint16
	// PathMTU is 0 if the code on the wire names no MTU.
	PathMTU roce.MTU

	// RemoteResponseTimeout is how long the receiver may take to answer, and
	// LocalResponseTimeout how long the sender may.
	RemoteResponseTimeout, LocalResponseTimeout roce.Timeout
	MaxCMRetries                                uint8

	// LocalEECN, RemoteEECN and RDCExists belong to the RD transport.
	LocalEECN, RemoteEECN uint32
	RDCExists             bool

	// Alternate is present if its LocalLID is not 0.
	Primary, Alternate Path
	// PrivateData starts with an [IPHeader] if the request comes from RDMA CM.
	PrivateData [92]byte
}

// Attribute returns [AttrREQ].
func (*REQ) Attribute() Attribute { return AttrREQ }

func (m *REQ) String() string {
	return fmt.Sprintf("REQ id=%#x service=%v %v qpn=%#x psn=%#x mtu=%d",
		m.LocalID, m.ServiceID, m.Transport, m.QPN, uint32(m.StartingPSN), int(m.PathMTU))
}

func (m *REQ) layout(c codec) {
	number(c, at{0, 0, 32}, &m.LocalID)
	number(c, at{5, 0, 24}, &m.VendorID)
	number(c, at{8, 0, 64}, &m.ServiceID)
	number(c, at{16, 0, 64}, &m.GUID)
	number(c, at{28, 0, 32}, &m.QKey)
	number(c, at{32, 0, 24}, &m.QPN)
	number(c, at{35, 0, 8}, &m.ResponderResources)
	number(c, at{36, 0, 24}, &m.LocalEECN)
	number(c, at{39, 0, 8}, &m.InitiatorDepth)
	number(c, at{40, 0, 24}, &m.RemoteEECN)
	number(c, at{43, 0, 5}, &m.RemoteResponseTimeout)
	number(c, at{43, 5, 2}, &m.Transport)
	c.flag(43, 7, &m.FlowControl)
	number(c, at{44, 0, 24}, &m.StartingPSN)
	number(c, at{47, 0, 5}, &m.LocalResponseTimeout)
	number(c, at{47, 5, 3}, &m.RetryCount)
	number(c, at{48, 0, 16}, &m.PKey)
	c.mtu(at{50, 0, 4}, &m.PathMTU)
	c.flag(50, 4, &m.RDCExists)
	number(c, at{50, 5, 3}, &m.RNRRetryCount)
	number(c, at{51, 0, 4}, &m.MaxCMRetries)
	c.flag(51, 4, &m.SRQ)
	number(c, at{51, 5, 3}, &m.ExtendedTransport)
	m.Primary.layoutInREQ(c.from(52))
	m.Alternate.layoutInREQ(c.from(96))
	c.bytes(140, m.PrivateData[:])
}

// REP accepts a [REQ].
type REP struct {
	LocalID, RemoteID uint32
	VendorID          uint32
	GUID              uint64
	QKey              uint32
	QPN               uint32
	EECN              uint32
	// StartingPSN is the first sequence number that the sender expects to receive.
	StartingPSN roce.PSN

	ResponderResources uint8
	InitiatorDepth     uint8
	// TargetACKDelay is the longest that the sender takes to acknowledge a packet.
	TargetACKDelay roce.Timeout
	Failover       uint8
	FlowControl    bool
	SRQ            bool
	RNRRetryCount  uint8
	PrivateData    [196]byte
}

// Attribute returns [AttrREP].
func (*REP) Attribute() Attribute { return AttrREP }

func (m *REP) String() string {
	return fmt.Sprintf("%s qpn=%#x psn=%#x", describe(m, m.LocalID, m.RemoteID), m.QPN, uint32(m.StartingPSN))
}

func (m *REP) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{8, 0, 32}, &m.QKey)
	number(c, at{12, 0, 24}, &m.QPN)
	number(c, at{16, 0, 24}, &m.EECN)
	number(c, at{20, 0, 24}, &m.StartingPSN)
	c.scattered(&m.VendorID, 15, 19, 23)
	number(c, at{24, 0, 8}, &m.ResponderResources)
	number(c, at{25, 0, 8}, &m.InitiatorDepth)
	number(c, at{26, 0, 5}, &m.TargetACKDelay)
	number(c, at{26, 5, 2}, &m.Failover)
	c.flag(26, 7, &m.FlowControl)
	number(c, at{27, 0, 3}, &m.RNRRetryCount)
	c.flag(27, 3, &m.SRQ)
	number(c, at{28, 0, 64}, &m.GUID)
	c.bytes(36, m.PrivateData[:])
}

// RTU, "ready to use", confirms a [REP].
type RTU struct {
	LocalID, RemoteID uint32
	PrivateData       [224]byte
}

// Attribute returns [AttrRTU].
func (*RTU) Attribute() Attribute { return AttrRTU }

func (m *RTU) String() string { return describe(m, m.LocalID, m.RemoteID) }

func (m *RTU) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	c.bytes(8, m.PrivateData[:])
}

// Subject is the message that an [MRA] or a [REJ] answers.
type Subject uint8

// The subjects.
const (
	SubjectREQ   Subject = 0
	SubjectREP   Subject = 1
	SubjectOther Subject = 2
)

// String returns "REQ", "REP" or "other".
func (s Subject) String() string { return [...]string{"REQ", "REP", "other"}[min(s, 2)] }

// MRA, "message receipt acknowledgement", asks for more time to answer.
type MRA struct {
	LocalID, RemoteID uint32
	Subject           Subject
	ServiceTimeout    roce.Timeout
	PrivateData       [222]byte
}

// Attribute returns [AttrMRA].
func (*MRA) Attribute() Attribute { return AttrMRA }

func (m *MRA) String() string {
	return fmt.Sprintf("%s of=%v wait=%v", describe(m, m.LocalID, m.RemoteID), m.Subject, m.ServiceTimeout.Duration())
}

func (m *MRA) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{8, 0, 2}, &m.Subject)
	number(c, at{9, 0, 5}, &m.ServiceTimeout)
	c.bytes(10, m.PrivateData[:])
}

// REJ refuses or abandons a connection. LocalID is 0 if the sender has not
// told the receiver an ID yet.
type REJ struct {
	LocalID, RemoteID uint32
	Subject           Subject
	Reason            RejectReason
	// InfoLen is the number of bytes in Info, as the sender claims: it may
	// exceed Info's size. With [RejectTimeout], Info is the sender's GUID.
	InfoLen     uint8
	Info        [72]byte
	PrivateData [148]byte
}

// Attribute returns [AttrREJ].
func (*REJ) Attribute() Attribute { return AttrREJ }

func (m *REJ) String() string {
	return fmt.Sprintf("%s of=%v reason=%d (%v)", describe(m, m.LocalID, m.RemoteID), m.Subject, uint16(m.Reason), m.Reason)
}

func (m *REJ) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{8, 0, 2}, &m.Subject)
	number(c, at{9, 0, 7}, &m.InfoLen)
	number(c, at{10, 0, 16}, &m.Reason)
	c.bytes(12, m.Info[:])
	c.bytes(84, m.PrivateData[:])
}

// DREQ asks to end a connection.
type DREQ struct {
	LocalID, RemoteID uint32
	// RemoteQPN is the receiver's QP.
	RemoteQPN   uint32
	PrivateData [220]byte
}

// Attribute returns [AttrDREQ].
func (*DREQ) Attribute() Attribute { return AttrDREQ }

func (m *DREQ) String() string {
	return fmt.Sprintf("%s remote_qpn=%#x", describe(m, m.LocalID, m.RemoteID), m.RemoteQPN)
}

func (m *DREQ) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{8, 0, 24}, &m.RemoteQPN)
	c.bytes(12, m.PrivateData[:])
}

// DREP confirms a [DREQ].
type DREP struct {
	LocalID, RemoteID uint32
	PrivateData       [224]byte
}

// Attribute returns [AttrDREP].
func (*DREP) Attribute() Attribute { return AttrDREP }

func (m *DREP) String() string { return describe(m, m.LocalID, m.RemoteID) }

func (m *DREP) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	c.bytes(8, m.PrivateData[:])
}

func describe(m Message, local, remote uint32) string {
	return fmt.Sprintf("%v id=%#x remote_id=%#x", m.Attribute(), local, remote)
}
