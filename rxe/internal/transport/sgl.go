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

// gather fills dst from offset on in a list that is long enough.
func (q *QP) gather(dst []byte, sgl []SGE, offset int) error {
	for i := 0; len(dst) > 0; i++ {
		s := sgl[i]
		left := int(min(s.Length, MaxMessage)) - offset
		if left <= 0 {
			offset = -left
			continue
		}
		n := min(left, len(dst))
		if err := q.Memory.Read(dst[:n], s.LKey, s.Addr+uint64(offset), left, 0); err != nil {
			return err
		}
		dst, offset = dst[n:], 0
	}
	return nil
}

// scatter stores src from offset on in a list that is long enough.
func (q *QP) scatter(by side, src []byte, sgl []SGE, offset int) error {
	q.writer = by
	access := LocalWrite
	if by != requesterSide {
		access |= ForRecv
	}
	for i := 0; len(src) > 0; i++ {
		s := sgl[i]
		left := int(min(s.Length, MaxMessage)) - offset
		if left <= 0 {
			offset = -left
			continue
		}
		n := min(left, len(src))
		if err := q.Memory.Write(src[:n], s.LKey, s.Addr+uint64(offset), access); err != nil {
			return err
		}
		src, offset = src[n:], 0
	}
	return nil
}

// packetsFor returns how many packets carry a message. An empty one takes one.
func (q *QP) packetsFor(length int) int { return max(1, (length+q.MTU-1)/q.MTU) }
