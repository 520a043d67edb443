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
	plainLen     = 12 + roce.ICRCLen // what a middle packet adds to its payload
	// BatchPackets is the most packets that a [Batch] holds.
	BatchPackets = 2 * framePackets
)

// PacketList is the driver's list of a batch's packets, in the form that its link takes.
type PacketList interface {
	// Set makes data packet i, and returns that one's header for the caller to fill in.
	// alone asks for a frame of its own.
	Set(i int, data []byte, iface int, alone bool) *roce.Header
}

// Batch collects packets on their way to the link, back to back in one buffer.
// All of them take the same path.
type Batch struct {
	List PacketList
	Len  int
	Path *Path

	used int
	// A link would put the last inFrame packets in one frame, to which it would add
	// one of up to segment bytes.
	inFrame, segment int
	// room is how many bytes the link takes, once asked. held says that it takes none.
	room        int
	asked, held bool

	buf [2*frameBytes + 2*roce.MaxTransportLen]byte
}

// Reset empties the batch.
func (b *Batch) Reset() {
	b.Len, b.Path, b.used, b.segment = 0, nil, 0, 0
	b.asked, b.held = false, false
}

// endsInPair reports whether the last packet is the second of its frame.
func (b *Batch) endsInPair() bool { return b.inFrame == 2 }

// HasRoom reports whether out takes another of the QP's packets.
func (q *QP) HasRoom(out *Batch) bool { return q.fits(out.Len, out.used) }

// linkTakes reports whether out and the link take another packet of data. If not,
// and the link is not holding the QP back, they will once out has left.
// Acknowledgements and probes do not ask.
func (q *QP) linkTakes(out *Batch, path *Path) bool {
	if !out.asked {
		room := q.Driver.LinkRoom(path)
		out.room, out.asked, out.held = out.used+room, true, room <= 0
	}
	return out.used < out.room && q.HasRoom(out)
}

// fillsUp reports whether the next packet may be the last that out takes.
func (q *QP) fillsUp(out *Batch) bool {
	const longest = roce.MaxTransportLen - roce.MaxPayload
	used := out.used + q.MTU + longest
	return used >= out.room || !q.fits(out.Len+1, used)
}

func (q *QP) fits(packets, used int) bool {
	size := q.MTU + plainLen
	return packets < BatchPackets && used+size <= 2*(frameBytes/size)*size+size/2
}

// stage writes p's headers into the batch, and returns the packet's bytes and
// the part of them that the caller fills with n bytes of payload.
func (b *Batch) stage(p *roce.Packet, n int) (data, payload []byte) {
	p.PKey = roce.DefaultPKey
	data = p.AppendHeaders(b.buf[b.used:b.used], n)
	start := len(data)
	data = data[:start+n+roce.PadLen(n)+roce.ICRCLen]
	clear(data[start+n:])
	return data, data[start : start+n]
}

// add seals the staged packet, makes it part of the batch and returns its header.
func (q *QP) add(b *Batch, path *Path, data []byte, alone bool) *roce.Header {
	alone = alone || q.share != nil && q.share.peer.gso.refused()
	h := b.List.Set(b.Len, data, path.Interface, alone)
	b.Len, b.Path, b.used = b.Len+1, path, b.used+len(data)
	if alone || len(data) > b.segment {
		b.inFrame, b.segment = 0, len(data)
	}
	if b.inFrame++; alone || len(data) < b.segment {
		b.segment = 0
	}
	*h = path.Header
	path.Hop.address(h)
	h.SrcPort = q.Path.Header.SrcPort // a datagram's too, whatever its path
	if h.Dst.Is4() {
		h.ID = q.ipID
		q.ipID++
	}
	roce.Seal(h, data)
	return h
}
