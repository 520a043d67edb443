package mad

import "fmt"

// MaxVendorID is the largest vendor ID: an IEEE OUI has 24 bits.
const MaxVendorID = 1<<24 - 1

// ECE, "enhanced connection establishment", is the options that a [REQ] offers and
// a [REP] or a [SIDRREP] agrees to. Only the vendor knows what they mean. The zero
// value stands for none.
type ECE struct {
	VendorID uint32
	Options  uint32
}

func (e ECE) String() string { return fmt.Sprintf("vendor=0x%06x options=%#x", e.VendorID, e.Options) }

// vendorID returns the place of a message's vendor ID, or nil if it has none.
func vendorID(m Message) *uint32 {
	switch m := m.(type) {
	case *REQ:
		return &m.VendorID
	case *REP:
		return &m.VendorID
	case *SIDRREP:
		return &m.VendorID
	}
	return nil
}

// ECE returns the vendor options of m, which lie in its header and its message.
func (m MAD) ECE() ECE {
	if id := vendorID(m.Message); id != nil {
		return ECE{*id, m.Modifier}
	}
	return ECE{}
}

// SetECE sets the vendor options, unless the message is of a type without them.
func (m *MAD) SetECE(e ECE) {
	if id := vendorID(m.Message); id != nil {
		*id, m.Modifier = e.VendorID, e.Options
	}
}
