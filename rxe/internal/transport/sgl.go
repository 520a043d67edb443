package transport

// sglLength returns the number of bytes in a scatter-gather list.
func sglLength(sgl []SGE) int64 {
	var n int64
	for _, s := range sgl {
		n += int64(s.Length)
	}
	return n
}

// checkLocal checks a request's buffers before any of it is sent.
func (q *QP) checkLocal(sgl []SGE, access Access) error {
	for _, s := range sgl {
		if s.Length == 0 {
			continue
		}
		if err := q.Memory.Check(s.LKey, s.Addr, int(s.Length), access); err != nil {
			return err
		}
	}
	return nil
}

// copyList copies between the parts, which it may change, and a list from offset on.
// The list is long enough.
func (q *QP) copyList(why purpose, parts [][]byte, sgl []SGE, offset int, out *Batch) error {
	access := [...]Access{storeRequest: LocalWrite | ForRecv, storeAnswer: LocalWrite}[why.kind]
	for i := 0; len(parts) > 0 && len(parts[0]) > 0; i++ {
		s := sgl[i]
		left := int(min(s.Length, MaxMessage)) - offset
		if left <= 0 {
			offset = -left
			continue
		}
		n := 0
		for ; n < len(parts) && left > 0; n++ {
			left -= len(parts[n])
		}
		var beyond []byte // of a part that the entry ends in
		if last := parts[n-1]; left < 0 {
			parts[n-1], beyond = last[:len(last)+left], last[len(last)+left:]
		}
		if err := q.copyParts(why, parts[:n], s.LKey, s.Addr+uint64(offset), access, out); err != nil {
			return err
		}
		if beyond != nil {
			n--
			parts[n] = beyond
		}
		parts, offset = parts[n:], 0
	}
	return nil
}

// packetsFor returns how many packets carry a message. An empty one takes one.
func (q *QP) packetsFor(length int) int { return max(1, (length+q.MTU-1)/q.MTU) }
