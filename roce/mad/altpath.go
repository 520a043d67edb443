package mad

import (
	"fmt"

	"github.com/gorxe/gorxe/roce"
)

// LAP, "load alternate path", proposes a path to fail over to.
// Linux neither sends nor answers it on RoCE.
type LAP struct {
	LocalID, RemoteID     uint32
	RemoteQPN             uint32
	RemoteResponseTimeout roce.Timeout
	Path                  Path
	PrivateData           [168]byte
}

// Attribute returns [AttrLAP].
func (*LAP) Attribute() Attribute { return AttrLAP }

func (m *LAP) String() string { return describe(m, m.LocalID, m.RemoteID) }

func (m *LAP) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{12, 0, 24}, &m.RemoteQPN)
	number(c, at{15, 0, 5}, &m.RemoteResponseTimeout)
	path := c.from(20)
	m.Path.layout(path, at{41, 2, 6}, at{39, 0, 8})
	number(path, at{40, 0, 8}, &m.Path.HopLimit)
	c.bytes(64, m.PrivateData[:])
}

// APR, "alternate path response", answers a [LAP].
type APR struct {
	LocalID, RemoteID uint32
	// Status is 0 if the path was loaded.
	Status uint8
	// InfoLen is the number of bytes in Info, as the sender claims.
	InfoLen     uint8
	Info        [72]byte
	PrivateData [148]byte
}

// Attribute returns [AttrAPR].
func (*APR) Attribute() Attribute { return AttrAPR }

func (m *APR) String() string {
	return fmt.Sprintf("%s status=%d", describe(m, m.LocalID, m.RemoteID), m.Status)
}

func (m *APR) layout(c codec) {
	c.ids(&m.LocalID, &m.RemoteID)
	number(c, at{8, 0, 8}, &m.InfoLen)
	number(c, at{9, 0, 8}, &m.Status)
	c.bytes(12, m.Info[:])
	c.bytes(84, m.PrivateData[:])
}
