package diagnose

import (
	"fmt"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// BTH returns what is wrong with a packet for which Parse has returned err, or [drop.None].
func BTH(p *roce.Packet, err error) drop.Reason {
	switch {
	case err == roce.ErrOpcode: //nolint:errorlint // never wrapped
		return drop.BadOpcode
	case err != nil:
		return drop.Truncated
	case p.Version != 0:
		return drop.BadVersion
	}
	return drop.None
}

// IsDefaultPKey reports whether a P_Key is that of a full or limited member of the default partition.
func IsDefaultPKey(pkey uint16) bool { return pkey|0x8000 == roce.DefaultPKey }

// Transport explains a reason from [BTH], or a bad ICRC or P_Key, with the values of
// the packet. For other reasons it returns "".
func Transport(reason drop.Reason, h *roce.Header, transport []byte) string {
	var p roce.Packet
	_ = p.Parse(transport) // reason says how that ends
	switch reason {
	case drop.BadOpcode:
		return fmt.Sprintf("the BTH starts with the unknown opcode %#02x", uint8(p.Opcode))
	case drop.Truncated:
		return explainTruncated(&p, transport)
	case drop.BadVersion:
		return fmt.Sprintf("the transport version is %d, and should be 0: it is the low four bits of the BTH's second byte", p.Version)
	case drop.BadPKey:
		return fmt.Sprintf("the P_Key is %#04x, and should be %#04x", p.PKey, roce.DefaultPKey)
	case drop.BadICRC:
		got, want := transport[len(transport)-roce.ICRCLen:], le.AppendUint32(nil, roce.ICRC(h, transport))
		return fmt.Sprintf("the ICRC is % x, and should be % x: %s", got, want, BadICRC(ICRCMistake(h, transport)))
	}
	return ""
}

func explainTruncated(p *roce.Packet, transport []byte) string {
	if len(transport) < bthLen {
		return fmt.Sprintf("the UDP payload of %d bytes is shorter than a BTH", len(transport))
	}
	pad := int(transport[1] >> 4 & 3)
	return fmt.Sprintf("the UDP payload of %d bytes is shorter than the %d that %v needs: %d of headers, %d of padding and 4 of ICRC",
		len(transport), p.Opcode.HeaderLen()+pad+roce.ICRCLen, p.Opcode, p.Opcode.HeaderLen(), pad)
}
