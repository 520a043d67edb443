package transport

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/roce"
)

var be = binary.BigEndian

// arrival is a packet, and the run that it came at the front of. The middle packets of a
// message differ only in PSN and AckReq, so a stretch of them is handled as one.
type arrival struct {
	*roce.Packet
	run roce.Run
	// taken is the number of packets that were handled.
	taken int
}

// extend takes the packets that continue a middle packet, up to limit in all, and
// returns their payloads. If any of them has AckReq, the packet gets it.
func (a *arrival) extend(limit int, out *Batch) (payloads [][]byte) {
	payloads = append(out.parts[:0], a.Payload)
	data, size := a.run.Data, a.run.Segment
	if size == 0 || a.Opcode.Traits().Any(roce.IsFirst|roce.IsLast) {
		return payloads
	}
	same := be.Uint64(data)
	for limit = min(limit, len(out.parts)); len(payloads) < limit && len(data) >= 2*size; {
		data = data[size:]
		if be.Uint64(data) != same || roce.PSN(be.Uint32(data[8:]))&roce.MaxPSN != a.PSN.Add(len(payloads)) {
			break
		}
		a.AckReq = a.AckReq || data[8]&0x80 != 0
		payloads = append(payloads, data[bthLen:][:len(a.Payload)])
	}
	a.taken = len(payloads)
	return payloads
}
