package roce

// Run is packets that lie back to back, each from its BTH to its ICRC, as in a
// datagram under UDP segmentation offload. They have one [Header], except that
// the IPv4 ID counts up from packet to packet.
type Run struct {
	Data []byte
	// Segment is the length of each packet but the last, which may be shorter.
	// With 0, Data is one packet.
	Segment int
}

// Len returns the number of packets, which is at least 1.
func (r Run) Len() int {
	if r.Segment <= 0 || len(r.Data) <= r.Segment {
		return 1
	}
	return (len(r.Data) + r.Segment - 1) / r.Segment
}

// First returns the first packet, which is the longest.
func (r Run) First() []byte {
	first, _ := r.Cut(1)
	return first.Data
}

// Cut returns the first n packets, and the rest, whose Data is empty if there are no more.
func (r Run) Cut(n int) (head, rest Run) {
	at := n * r.Segment
	if n > 0 && (at <= 0 || at > len(r.Data)) {
		at = len(r.Data)
	}
	return Run{r.Data[:at:at], r.Segment}, Run{r.Data[at:], r.Segment}
}

// Seal is [Seal] for every packet. h is the header of the first.
func (r Run) Seal(h *Header) { r.checksum(h, true, nil) }

// Fill copies consecutive parts of payload between each packet's BTH and its ICRC, and seals
// the packets, in one pass where the processor allows. payload must be long enough.
func (r Run) Fill(h *Header, payload []byte) { r.checksum(h, true, payload) }

// Verify returns how many packets at the front pass [Verify]. h is the header of the first.
func (r Run) Verify(h *Header) int { return r.checksum(h, false, nil) }

// checksum writes or compares ICRCs, and returns the number of packets before the first wrong one.
func (r Run) checksum(h *Header, seal bool, payload []byte) (good int) {
	var crcs [16]uint64
	for data := r.Data; len(data) >= bthLen+ICRCLen; {
		size, count := len(data), 1
		if r.Segment > 0 && r.Segment < size {
			size, count = r.Segment, size/r.Segment
		}
		if size < bthLen+ICRCLen {
			break
		}
		// The CRC is linear, so one for the headers serves all packets of a length.
		for base := headerCRC(h, size); count > 0; {
			some := crcs[:min(count, len(crcs))]
			for i := range some {
				some[i] = uint64(base ^ idCRC(h, good+i))
			}
			if transportCRCs(some, data, size, payload); payload != nil {
				payload = payload[len(some)*(size-bthLen-ICRCLen):]
			}
			for _, crc := range some {
				if icrc := data[size-ICRCLen:]; seal {
					le.PutUint32(icrc, ^uint32(crc))
				} else if le.Uint32(icrc) != ^uint32(crc) {
					return good
				}
				data, good = data[size:], good+1
			}
			count -= len(some)
		}
	}
	return good
}
