package transport

import (
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Path is the way to a peer.
type Path struct {
	Header    roce.Header
	Interface int
	// Source is the GID that packets leave from, which must still be valid.
	Source *gidtable.Ref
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
	batchPackets = 2 * framePackets
)

// Batch collects packets on their way to the link, back to back in one buffer.
// All of them take the same path.
type Batch struct {
	Packets []link.Packet
	Path    *Path

	used int
	// room is how many bytes the link takes, once asked. held says that it takes none.
	room        int
	asked, held bool

	packets [batchPackets]link.Packet
	buf     [2*frameBytes + 2*roce.MaxTransportLen]byte
}

// Reset empties the batch.
func (b *Batch) Reset() {
	b.Packets, b.Path, b.used = b.packets[:0], nil, 0
	b.asked, b.held = false, false
}

// HasRoom reports whether out takes another of the QP's packets.
func (q *QP) HasRoom(out *Batch) bool { return q.fits(len(out.Packets), out.used) }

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
	return used >= out.room || !q.fits(len(out.Packets)+1, used)
}

func (q *QP) fits(packets, used int) bool {
	size := q.MTU + plainLen
	return packets < batchPackets && used+size <= 2*(frameBytes/size)*size+size/2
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

// add seals the staged packet and makes it part of the batch.
func (q *QP) add(b *Batch, path *Path, data []byte, alone bool) {
	n := len(b.Packets)
	b.Packets, b.Path = b.packets[:n+1], path
	b.used += len(data)
	p := &b.Packets[n]
	p.Header, p.Data, p.Interface = path.Header, data, path.Interface
	path.Hop.address(&p.Header)
	p.Header.SrcPort = q.Path.Header.SrcPort // a datagram's too, whatever its path
	p.Alone = alone || q.share != nil && q.share.peer.gso.refusesPacking()
	if path.Header.Dst.Is4() {
		p.Header.ID = q.ipID
		q.ipID++
	}
	roce.Seal(&p.Header, data)
}

// endsInRun reports whether a link would put the last two packets in one frame.
func (b *Batch) endsInRun() bool {
	n := len(b.Packets)
	if n < 2 {
		return false
	}
	previous, last := &b.Packets[n-2], &b.Packets[n-1]
	return !previous.Alone && !last.Alone && len(last.Data) <= len(previous.Data)
}
