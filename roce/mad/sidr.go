package mad

import "fmt"

// SIDRREQ, a service ID resolution request, asks which UD QP offers a service.
type SIDRREQ struct {
	RequestID uint32
	PKey      uint16
	ServiceID ServiceID
	// PrivateData starts with an [IPHeader] if the request comes from RDMA CM.
	PrivateData [216]byte
}

// Attribute returns [AttrSIDRREQ].
func (*SIDRREQ) Attribute() Attribute { return AttrSIDRREQ }

func (m *SIDRREQ) String() string {
	return fmt.Sprintf("SIDR_REQ id=%#x service=%v", m.RequestID, m.ServiceID)
}

func (m *SIDRREQ) layout(c codec) {
	number(c, at{0, 0, 32}, &m.RequestID)
	number(c, at{4, 0, 16}, &m.PKey)
	number(c, at{8, 0, 64}, &m.ServiceID)
	c.bytes(16, m.PrivateData[:])
}

// SIDRStatus is the verdict in a [SIDRREP].
type SIDRStatus uint8

// The verdicts.
const (
	SIDRSuccess SIDRStatus = iota
	SIDRUnsupported
	SIDRRejected
	SIDRNoQP
	SIDRRedirect
	SIDRBadVersion
)

// String describes s in a few words.
func (s SIDRStatus) String() string {
	words := [...]string{
		"success", "nothing listens on that port", "refused by the program",
		"no QP available", "redirected", "unsupported version",
	}
	if int(s) >= len(words) {
		return fmt.Sprintf("unknown status %d", uint8(s))
	}
	return words[s]
}

// SIDRREP answers a [SIDRREQ].
type SIDRREP struct {
	RequestID uint32
	Status    SIDRStatus
	VendorID  uint32
	QPN       uint32
	ServiceID ServiceID
	QKey      uint32
	// InfoLen is the number of bytes in Info, as the sender claims.
	InfoLen     uint8
	Info        [72]byte
	PrivateData [136]byte
}

// Attribute returns [AttrSIDRREP].
func (*SIDRREP) Attribute() Attribute { return AttrSIDRREP }

func (m *SIDRREP) String() string {
	return fmt.Sprintf("SIDR_REP id=%#x status=%d (%v) qpn=%#x qkey=%#x",
		m.RequestID, uint8(m.Status), m.Status, m.QPN, m.QKey)
}

func (m *SIDRREP) layout(c codec) {
	number(c, at{0, 0, 32}, &m.RequestID)
	number(c, at{4, 0, 8}, &m.Status)
	number(c, at{5, 0, 8}, &m.InfoLen)
	c.scattered(&m.VendorID, 6, 7, 11)
	number(c, at{8, 0, 24}, &m.QPN)
	number(c, at{12, 0, 64}, &m.ServiceID)
	number(c, at{20, 0, 32}, &m.QKey)
	c.bytes(24, m.Info[:])
	c.bytes(96, m.PrivateData[:])
}
