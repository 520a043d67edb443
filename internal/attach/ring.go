package attach

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// The memory file has a page of positions, the ring to the daemon and the ring from it.
const (
	positionsLen = 4096
	sendRingLen  = 4 << 20
	recvRingLen  = 8 << 20
	// FileLen is the size of a port's memory file.
	FileLen = positionsLen + sendRingLen + recvRingLen

	// MaxRecord is the size of the longest record.
	MaxRecord  = 160 << 10
	maxRun     = 128
	recordUnit = 8
)

// ErrCorrupt means that the other end has written something that is no record.
var ErrCorrupt = errors.New("the packet ring is corrupt")

// positions are a ring's shared words, each in a cache line of its own. They count
// bytes for ever, modulo 2³².
type positions struct {
	written atomic.Uint32
	_       [124]byte
	read    atomic.Uint32
	_       [124]byte
	// asleep is set by a reader that wants the doorbell for the next record.
	asleep atomic.Uint32
	_      [124]byte
}

// A record is packets with the same headers: a runHeader, an entry for each packet or
// run, and their bytes back to back. A length of 0 says that the ring starts over.
type runHeader struct {
	length, iface, flowLabel      uint32
	src, dst                      [16]byte
	srcMAC, dstMAC                roce.MAC
	count, vlan, srcPort, surplus uint16
	is4, class, hops, ipFlags     uint8
}

type entry struct{ length, segment, id, altID, checksum, flags, mark uint16 }

const (
	flagAlone = 1 << iota
	flagLoopOnly
	flagLooped
	flagAltID
	flagUnsealed
	flagChecksummed

	runHeaderLen = int(unsafe.Sizeof(runHeader{}))
	entryLen     = int(unsafe.Sizeof(entry{}))
)

// Ring is one end of a queue of packets between two processes. It trusts nothing in
// the shared memory, and keeps its own position to itself. It is not safe for concurrent
// use, except for Queued.
type Ring struct {
	shared   *positions
	data     []byte
	position uint32
}

// Rings returns the rings in the mapping of a new memory file.
func Rings(mem []byte) (toDaemon, fromDaemon *Ring) {
	shared := (*[2]positions)(unsafe.Pointer(&mem[0]))
	return &Ring{shared: &shared[0], data: mem[positionsLen:][:sendRingLen]},
		&Ring{shared: &shared[1], data: mem[positionsLen+sendRingLen:][:recvRingLen]}
}

// Queued returns the bytes that the reader has yet to release.
func (r *Ring) Queued() int {
	read := r.shared.read.Load()
	return int(min(r.shared.written.Load()-read, uint32(len(r.data))))
}

// Full reports whether the longest record would find no room.
func (r *Ring) Full() bool { return r.Queued() > len(r.data)-2*MaxRecord }

func (r *Ring) offset() int { return int(r.position) & (len(r.data) - 1) }

// Write adds packets and runs for as long as they fit. It returns how many did, and whether
// the reader needs waking.
func (r *Ring) Write(packets []link.Packet) (n int, wake bool) {
	for n < len(packets) {
		count, length := nextRun(packets[n:])
		skip := 0
		if tail := len(r.data) - r.offset(); tail < length {
			skip = tail
		}
		if used := r.position - r.shared.read.Load(); count == 0 || uint64(used)+uint64(skip+length) > uint64(len(r.data)) {
			break
		}
		if skip > 0 {
			clear(r.data[r.offset():][:recordUnit])
			r.position += uint32(skip)
		}
		encode(r.data[r.offset():][:length], packets[n:n+count])
		r.position += uint32(length)
		r.shared.written.Store(r.position)
		n += count
	}
	return n, n > 0 && r.shared.asleep.Load() != 0 && r.shared.asleep.Swap(0) != 0
}

// nextRun returns how many packets at the front make one record, and its length.
func nextRun(packets []link.Packet) (count, length int) {
	first := packets[0].Header
	for length = runHeaderLen; count < min(len(packets), maxRun); count++ {
		p := &packets[count]
		first.ID, first.Checksum = p.Header.ID, p.Header.Checksum
		next := length + entryLen + len(p.Data)
		if p.Header != first || p.Interface != packets[0].Interface || next > MaxRecord || len(p.Data) > 0xffff {
			break
		}
		length = next
	}
	return count, (length + recordUnit - 1) &^ (recordUnit - 1)
}

func flagIf(set bool, flag uint16) uint16 {
	if set {
		return flag
	}
	return 0
}

func entriesOf(record []byte, count int) []entry {
	return unsafe.Slice((*entry)(unsafe.Pointer(&record[runHeaderLen])), count)
}

func encode(record []byte, run []link.Packet) {
	h := &run[0].Header
	*(*runHeader)(unsafe.Pointer(&record[0])) = runHeader{
		length: uint32(len(record)), iface: uint32(run[0].Interface), flowLabel: h.FlowLabel,
		src: h.Src.As16(), dst: h.Dst.As16(), srcMAC: h.SrcMAC, dstMAC: h.DstMAC,
		count: uint16(len(run)), vlan: h.VLAN, srcPort: h.SrcPort, surplus: h.Surplus,
		is4: uint8(flagIf(h.Dst.Is4(), 1)), class: h.TrafficClass, hops: h.HopLimit, ipFlags: h.IPFlags,
	}
	entries, data := entriesOf(record, len(run)), record[runHeaderLen+len(run)*entryLen:]
	for i := range run {
		p := &run[i]
		entries[i] = entry{
			length: uint16(len(p.Data)), segment: uint16(p.Segment), id: p.Header.ID, altID: p.AltID, checksum: p.Header.Checksum, mark: private.Of(p),
			flags: flagIf(p.Alone, flagAlone) | flagIf(p.LoopOnly, flagLoopOnly) | flagIf(p.Looped, flagLooped) |
				flagIf(p.HasAltID, flagAltID) | flagIf(p.Unsealed, flagUnsealed) | flagIf(p.Checksummed, flagChecksummed),
		}
		data = data[copy(data, p.Data):]
	}
}

// Next returns the next record, or nil. It lies in the shared memory, where the writer
// may change it, until Release.
func (r *Ring) Next() ([]byte, error) {
	for range 2 {
		queued, offset := r.shared.written.Load()-r.position, r.offset()
		if queued == 0 {
			return nil, nil
		}
		length, tail := (*atomic.Uint32)(unsafe.Pointer(&r.data[offset])).Load(), uint32(len(r.data)-offset)
		switch {
		case queued > uint32(len(r.data)):
		case length == 0 && tail <= queued:
			r.position += tail
			continue
		case length%recordUnit == 0 && length > uint32(runHeaderLen) && length <= min(queued, tail, MaxRecord):
			r.position += length
			return r.data[offset:][:length], nil
		}
		break
	}
	return nil, ErrCorrupt
}

// Release gives the writer back the records that Next has returned.
func (r *Ring) Release() {
	if r.shared.read.Load() != r.position {
		r.shared.read.Store(r.position)
	}
}

// Sleep asks for the doorbell, unless more has been written than upTo. It reports
// whether the reader may wait for it.
func (r *Ring) Sleep(upTo uint32) bool {
	r.shared.asleep.Store(1)
	return r.shared.written.Load() == upTo
}

// Position returns how far Next has read.
func (r *Ring) Position() uint32 { return r.position }

// Decode appends the packets and runs of a record, which must be aligned to 4 bytes. Their
// data lies in the record.
func Decode(packets []link.Packet, record []byte) ([]link.Packet, error) {
	if len(record) <= runHeaderLen {
		return packets, ErrCorrupt
	}
	run := *(*runHeader)(unsafe.Pointer(&record[0]))
	count := int(run.count)
	if count == 0 || count > maxRun || runHeaderLen+count*entryLen > len(record) {
		return packets, ErrCorrupt
	}
	p := link.Packet{Interface: int(int32(run.iface)), Header: roce.Header{
		Src: netip.AddrFrom16(run.src), Dst: netip.AddrFrom16(run.dst), SrcMAC: run.srcMAC, DstMAC: run.dstMAC, VLAN: run.vlan,
		TrafficClass: run.class, HopLimit: run.hops, FlowLabel: run.flowLabel, IPFlags: run.ipFlags, SrcPort: run.srcPort, Surplus: run.surplus,
	}}
	if run.is4 != 0 {
		p.Header.Src, p.Header.Dst = p.Header.Src.Unmap(), p.Header.Dst.Unmap()
	}
	data := record[runHeaderLen+count*entryLen:]
	for _, e := range entriesOf(record, count) {
		if int(e.length) > len(data) {
			return packets, ErrCorrupt
		}
		p.Data, data = data[:e.length:e.length], data[e.length:]
		p.Segment, p.Unsealed, p.Checksummed = int(e.segment), e.flags&flagUnsealed != 0, e.flags&flagChecksummed != 0
		p.Header.ID, p.AltID, p.Header.Checksum = e.id, e.altID, e.checksum
		p.Alone, p.LoopOnly = e.flags&flagAlone != 0, e.flags&flagLoopOnly != 0
		p.Looped, p.HasAltID = e.flags&flagLooped != 0, e.flags&flagAltID != 0
		packets = append(packets, p)
		private.Set(&packets[len(packets)-1], e.mark)
	}
	return packets, nil
}
