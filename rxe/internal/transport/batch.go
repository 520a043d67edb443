package transport

import "github.com/gorxe/gorxe/roce"

// Path is the way to a peer.
type Path struct {
	Header    roce.Header
	Interface int
	// Source is the GID that packets leave from, which must still be valid.
	Source interface{ Valid() bool }
	// Hop, if set, has a more recent destination MAC than Header.
	Hop *Hop
}

// Addressed returns the header as a packet would get it now.
func (p *Path) Addressed() roce.Header {
	h := p.Header
	p.Hop.address(&h)
	return h
}

const (
	// A batch holds what fills two super-frames.
	frameBytes   = 65400
	framePackets = 64
	bthLen       = 12
	plainLen     = bthLen + roce.ICRCLen // what a middle packet adds to its payload
	// BatchPackets is the most packets that a [Batch] holds.
	BatchPackets = 2 * framePackets
)

// Frame is packets that may leave as one super-frame. Its Segment is 0 if there is only one.
type Frame struct {
	roce.Run
	ID uint16 // of the first packet, with IPv4
	// Alone says that the packet must share its frame with no other.
	Alone bool
	// Sealed says that the packets have their ICRCs. The others' are left to the link.
	Sealed bool
}

// Batch collects packets on their way to the link, back to back in one buffer.
// All of them take the same path.
type Batch struct {
	Frames []Frame
	Len    int // in packets
	Path   *Path
	Header roce.Header // its ID is scratch space
	// Checksummed says that packets of the QP may have shared a frame, and so had a UDP checksum.
	Checksummed bool

	used int
	// The last frame has inFrame packets, and takes more of up to segment bytes.
	inFrame, segment int
	// second is the place, among the packets that were last added, of the first that is the
	// second of its frame, or -1.
	second int
	// room is how many bytes the link takes, once asked. held says that it takes none.
	room        int
	asked, held bool

	// The number of the staged packets, and the length of each.
	staged, stagedLen int
	filled            bool // they have their ICRCs

	unkept roce.Packet // the one that executeKept is at
	copyQueue
	buf [2*frameBytes + 2*roce.MaxTransportLen]byte
}

// Reset empties the batch.
func (b *Batch) Reset() {
	b.Frames, b.Len, b.Path, b.used, b.segment = b.Frames[:0], 0, nil, 0, 0
	b.asked, b.held = false, false
}

// truncate keeps the packets in the first used bytes.
func (b *Batch) truncate(used int) {
	b.Len, b.used, b.segment = 0, used, 0
	kept := 0
	for ; used > 0; kept++ {
		f := &b.Frames[kept]
		if f.Data = f.Data[:min(len(f.Data), used)]; len(f.Data) <= f.Segment {
			f.Segment = 0
		}
		b.Len, used = b.Len+f.Len(), used-len(f.Data)
	}
	b.Frames = b.Frames[:kept]
}

// HasRoom reports whether out takes another of the QP's packets.
func (q *QP) HasRoom(out *Batch) bool { return out.Len < BatchPackets && out.used <= q.lastStart() }

// lastStart returns the last place in a batch where a packet may start.
func (q *QP) lastStart() int {
	size := q.MTU + plainLen
	return (2*(frameBytes/size)-1)*size + size/2
}

// linkTakes reports whether out and the link take another packet of data. If not,
// and the link is not holding the QP back, they will once out has left.
// Acknowledgements and probes do not ask.
func (q *QP) linkTakes(out *Batch, path *Path) bool {
	if !out.asked {
		room := q.Driver.LinkRoom(path)
		out.room, out.asked, out.held = out.used+min(room, len(out.buf)), true, room <= 0
	}
	return out.used < out.room && q.HasRoom(out)
}

// packetsTaken follows linkTakes, and returns how many packets out is sure to take. The last
// of them may fill it.
func (q *QP) packetsTaken(out *Batch) int {
	const longest = roce.MaxTransportLen - roce.MaxPayload
	spare := min(out.room-1, q.lastStart()) - out.used - (longest - plainLen)
	return min(max(spare, 0)/(q.MTU+plainLen)+1, BatchPackets-out.Len)
}

// stage writes the headers of count packets with n bytes of payload each into the batch,
// and returns the payloads for the caller to fill. Several must be middle packets. Their
// PSNs count up from p's, and only the last has its AckReq.
func (b *Batch) stage(p *roce.Packet, count, n int) (payloads [][]byte) {
	p.PKey = roce.DefaultPKey
	buf := b.buf[b.used:]
	start := len(p.AppendHeaders(buf[:0], n))
	size := start + n + roce.PadLen(n) + roce.ICRCLen
	b.staged, b.stagedLen, b.filled, payloads = count, size, false, b.parts[:count]
	same, ackReq := be.Uint64(buf), buf[8]
	for i := range payloads {
		data := buf[i*size:][:size]
		be.PutUint64(data, same)
		be.PutUint32(data[8:], uint32(p.PSN.Add(i)))
		be.PutUint64(data[size-8:], be.Uint64(data[size-8:])&^(1<<(8*(size-start-n))-1)) // the padding and the ICRC
		payloads[i] = data[start : start+n]
	}
	buf[(count-1)*size+8] = ackReq
	return payloads
}

// address gives an empty batch its path.
func (q *QP) address(b *Batch, path *Path) {
	if b.Len == 0 {
		b.Path, b.Header = path, path.Addressed()
		b.Header.SrcPort = q.Path.Header.SrcPort // a datagram's too, whatever its path
	}
}

func (b *Batch) headerWith(id uint16) *roce.Header {
	if b.Header.Dst.Is4() {
		b.Header.ID = id
	}
	return &b.Header
}

// matchSeals keeps f wholly sealed or unsealed, before it gets the next n staged packets.
func (q *QP) matchSeals(b *Batch, f *Frame, n int) {
	switch {
	case b.filled == f.Sealed:
	case b.filled:
		f.Seal(b.headerWith(f.ID))
		f.Sealed = true
	case q.queue != nil: // their payloads may be yet to come
		f.Sealed = false
	default:
		roce.Run{Data: b.buf[b.used:][:n*b.stagedLen], Segment: b.stagedLen}.Seal(b.headerWith(q.ipID))
	}
}

// add makes the staged packets part of the batch.
func (q *QP) add(b *Batch, path *Path, alone bool) {
	q.address(b, path)
	alone = alone || q.avoidsGSO()
	q.packed = q.packed || !alone && b.Len+b.staged > 1
	b.second, b.Checksummed = -1, q.packed
	for added, size := 0, b.stagedLen; added < b.staged; {
		n := 1
		if alone || size > b.segment || q.Service == roce.ServiceUD { // datagrams are no run, but a link may join them
			b.Frames = append(b.Frames, Frame{Run: roce.Run{Data: b.buf[b.used:b.used]}, ID: q.ipID, Alone: alone})
			b.inFrame, b.segment = 0, size
		} else if left := b.staged - added; left > 1 && size == b.segment {
			n = min(left, min(framePackets, frameBytes/size)-b.inFrame)
		}
		f := &b.Frames[len(b.Frames)-1]
		q.matchSeals(b, f, n)
		if f.Data = f.Data[:len(f.Data)+n*size]; b.inFrame == 1 {
			if f.Segment = b.segment; b.second < 0 {
				b.second = added
			}
		}
		if b.inFrame += n; alone || size < b.segment || b.inFrame == framePackets || len(f.Data)+size > frameBytes {
			b.segment = 0
		}
		added, b.Len, b.used, q.ipID = added+n, b.Len+n, b.used+n*size, q.ipID+uint16(n)
	}
}
