package abi

import (
	"math/bits"
	"sync/atomic"
	"unsafe"
)

const (
	ringProducer = 128
	ringConsumer = 256
	ringSlots    = 384
)

// Geometry is the shape of a ring. Slots are a power of two in size and in
// number, and one stays unused, so Mask is also the capacity.
type Geometry struct {
	SlotShift, Mask uint32
}

// NewGeometry returns the smallest ring for entries slots of slotSize bytes.
func NewGeometry(entries, slotSize uint32) Geometry {
	return Geometry{SlotShift: uint32(bits.Len32(slotSize - 1)), Mask: 1<<bits.Len32(max(entries, 1)) - 1}
}

// Size returns the bytes that the ring takes.
func (g Geometry) Size() int { return ringSlots + int(g.Mask+1)<<g.SlotShift }

// Ring is a queue in memory that is shared with a program. It trusts nothing
// in that memory: the geometry is its own, and every index is masked. Each
// side keeps its own index and publishes it.
type Ring struct {
	Geometry
	mem []byte
}

// OpenRing returns the ring in mem, which must hold g.Size() bytes.
func OpenRing(mem []byte, g Geometry) Ring { return Ring{g, mem[:g.Size()]} }

// Announce writes the geometry where the provider looks for it.
func (r Ring) Announce() {
	le.PutUint32(r.mem, r.SlotShift)
	le.PutUint32(r.mem[4:], r.Mask)
}

func (r Ring) word(offset int) *uint32 { return (*uint32)(unsafe.Pointer(&r.mem[offset])) }

// Producer returns the index of the next slot to be filled.
func (r Ring) Producer() uint32 { return atomic.LoadUint32(r.word(ringProducer)) & r.Mask }

// Consumer returns the index of the next slot to be emptied.
func (r Ring) Consumer() uint32 { return atomic.LoadUint32(r.word(ringConsumer)) & r.Mask }

// SetProducer publishes the slots before i as filled.
func (r Ring) SetProducer(i uint32) { atomic.StoreUint32(r.word(ringProducer), i&r.Mask) }

// SetConsumer publishes the slots before i as free.
func (r Ring) SetConsumer(i uint32) { atomic.StoreUint32(r.word(ringConsumer), i&r.Mask) }

// Between returns the number of slots from index from up to index to.
func (r Ring) Between(from, to uint32) uint32 { return (to - from) & r.Mask }

// Slot returns the shared bytes of slot i.
func (r Ring) Slot(i uint32) []byte {
	return r.mem[ringSlots+int(i&r.Mask)<<r.SlotShift:][:1<<r.SlotShift]
}

// Fill copies n slots of another ring, from index first on, to the start of a new one.
func (r Ring) Fill(from Ring, first, n uint32) {
	for i := range n {
		copy(r.Slot(i), from.Slot(first+i))
	}
	r.SetProducer(n)
}

// The sizes of what rings hold. Requests are followed by their SGEs or inline bytes.
const (
	SendWQESize = 208
	RecvWQESize = 40
	SGESize     = 16
	CQESize     = 48
)

// WRID returns the program's ID from a slot of any ring.
func WRID(slot []byte) uint64 { return le.Uint64(slot) }

// SGE is a piece of registered memory.
type SGE struct {
	Addr         uint64
	Length, LKey uint32
}

// SGEAt reads element i of a list.
func SGEAt(list []byte, i int) SGE {
	b := list[i*SGESize:]
	return SGE{le.Uint64(b), le.Uint32(b[8:]), le.Uint32(b[12:])}
}

// SendWQE is a slot of a send queue. The program may change it at any time, so
// read each field once. Which accessors apply depends on the opcode and the QP.
type SendWQE []byte

// Opcode returns the ibv_wr_opcode.
func (w SendWQE) Opcode() uint32 { return le.Uint32(w[12:]) }

// Flags returns the ibv_send_flags.
func (w SendWQE) Flags() uint32 { return le.Uint32(w[16:]) }

// Immediate returns the immediate data, which is kept in network order.
func (w SendWQE) Immediate() uint32 { return bits.ReverseBytes32(le.Uint32(w[20:])) }

// InvalidateKey returns the key to invalidate.
func (w SendWQE) InvalidateKey() uint32 { return le.Uint32(w[20:]) }

// RDMA returns the target of a read or write.
func (w SendWQE) RDMA() (addr uint64, rkey uint32) { return le.Uint64(w[24:]), le.Uint32(w[32:]) }

// Atomic returns the target and operands of an atomic operation.
func (w SendWQE) Atomic() (addr uint64, rkey uint32, compareAdd, swap uint64) {
	return le.Uint64(w[24:]), le.Uint32(w[48:]), le.Uint64(w[32:]), le.Uint64(w[40:])
}

// FlushRequest is the range, placement type and selectivity level of a FLUSH.
type FlushRequest struct {
	Addr         uint64
	RKey, Length uint32
	Type, Level  uint8
}

// Flush returns the operands of a FLUSH.
func (w SendWQE) Flush() FlushRequest {
	return FlushRequest{le.Uint64(w[24:]), le.Uint32(w[36:]), le.Uint32(w[184:]), w[40], w[41]}
}

// UD returns the destination of a datagram.
func (w SendWQE) UD() (ah, qpn, qkey uint32) {
	return le.Uint32(w[36:]), le.Uint32(w[24:]), le.Uint32(w[28:])
}

// BindRequest binds a memory window.
type BindRequest struct {
	Addr, Length                 uint64
	MRKey, MWKey, NewKey, Access uint32
}

// Bind returns the operands of a bind.
func (w SendWQE) Bind() BindRequest {
	return BindRequest{
		le.Uint64(w[24:]), le.Uint64(w[32:]),
		le.Uint32(w[40:]), le.Uint32(w[44:]), le.Uint32(w[48:]), le.Uint32(w[52:]),
	}
}

// Inline returns the inline bytes; ok is false if they would overrun the slot.
func (w SendWQE) Inline() (data []byte, ok bool) {
	return payload(w[SendWQESize:], le.Uint32(w[184:]), 1)
}

// SGEs returns the bytes of the gather list; ok is false if it would overrun the slot.
func (w SendWQE) SGEs() (list []byte, ok bool) {
	return payload(w[SendWQESize:], le.Uint32(w[196:]), SGESize)
}

// RecvWQE is a slot of a receive queue.
type RecvWQE []byte

// SGEs returns the bytes of the scatter list; ok is false if it would overrun the slot.
func (w RecvWQE) SGEs() (list []byte, ok bool) {
	return payload(w[RecvWQESize:], le.Uint32(w[28:]), SGESize)
}

func payload(room []byte, count, size uint32) ([]byte, bool) {
	n := uint64(count) * uint64(size)
	if n > uint64(len(room)) {
		return nil, false
	}
	return room[:n], true
}

// CQE is a completion.
type CQE struct {
	WRID                    uint64
	Status, Opcode, ByteLen uint32
	// Extra is the immediate data in network order, or the invalidated key.
	Extra              uint32
	QPN, SrcQPN, Flags uint32
	SL                 uint8
}

// Put writes e into a slot of a completion queue.
func (e *CQE) Put(slot []byte) {
	clear(slot[:CQESize])
	le.PutUint64(slot, e.WRID)
	for i, v := range [...]uint32{e.Status, e.Opcode, 0, e.ByteLen, e.Extra, e.QPN, e.SrcQPN, e.Flags} {
		le.PutUint32(slot[8+4*i:], v)
	}
	slot[44], slot[46] = e.SL, 1
}

// ReadCQE returns the completion in a slot.
func ReadCQE(slot []byte) CQE {
	word := func(offset int) uint32 { return le.Uint32(slot[offset:]) }
	return CQE{WRID(slot), word(8), word(12), word(20), word(24), word(28), word(32), word(36), slot[44]}
}
