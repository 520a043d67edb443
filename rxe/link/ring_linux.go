package link

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

const (
	ringBlock  = 64 << 10
	ringBlocks = 128
	// slotOverhead covers the kernel's headers in a slot and the frame's own.
	slotOverhead = 192
)

// ring is a TPACKET_V2 receive ring, whose size net.core.rmem_max does not limit.
// A slot holds one packet. The kernel queues a larger frame on the socket as usual,
// and leaves a marker in the ring that keeps the order.
type ring struct {
	memory   []byte
	slotSize int
	block    int // where the next slot is
	offset   int
}

func newRing(fd, mtu int) (*ring, error) {
	r := &ring{slotSize: (min(mtu, roce.MaxTransportLen) + slotOverhead) &^ (unix.TPACKET_ALIGNMENT - 1)}
	request := unix.TpacketReq{
		Block_size: ringBlock, Block_nr: ringBlocks,
		Frame_size: uint32(r.slotSize), Frame_nr: uint32(ringBlock / r.slotSize * ringBlocks),
	}
	err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2)
	if err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_COPY_THRESH, 1)
	}
	if err == nil {
		err = unix.SetsockoptTpacketReq(fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &request)
	}
	if err == nil {
		r.memory, err = unix.Mmap(fd, 0, ringBlock*ringBlocks, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, os.NewSyscallError("set up the receive ring", err)
	}
	return r, nil
}

func (r *ring) slot() []byte { return r.memory[r.block*ringBlock+r.offset:][:r.slotSize] }

func (r *ring) advance() {
	if r.offset += r.slotSize; r.offset+r.slotSize > ringBlock {
		r.block, r.offset = (r.block+1)%ringBlocks, 0
	}
}

// readRing copies frames out of the ring. That frees their slots at once, so the
// socket polls as readable only for new ones, and a batch outlives Close.
func (s *Socket) readRing(r *packetSocket) {
	v, size := s.view.Load(), 0
	for i := 0; i < receiveFrames && size < (receiveSuperFrames-1)*frameRoom; i++ {
		slot := r.ring.slot()
		h := (*unix.Tpacket2Hdr)(unsafe.Pointer(&slot[0]))
		from := (*unix.RawSockaddrLinklayer)(unsafe.Pointer(&slot[unix.SizeofTpacket2Hdr]))
		status := atomic.LoadUint32(&h.Status)
		switch {
		case status&unix.TP_STATUS_USER == 0:
			return
		case status&unix.TP_STATUS_COPY != 0:
			if s.recvmmsg(uintptr(r.descriptor), r.msgs[i:i+1]) == 1 {
				size += s.unpackMessage(r, v, i, from) // The message itself has no address.
			}
		case h.Snaplen < h.Len: // too large for the slot, and the socket's buffer was full
			s.receiveFull.Add(1)
		default:
			frame := r.buffers[i*frameRoom:][:vnetLen+h.Snaplen]
			copy(frame, slot[h.Mac-vnetLen:])
			s.unpack(v, frame, int(from.Ifindex), vlanTag(status, h.Vlan_tci))
		}
		atomic.StoreUint32(&h.Status, unix.TP_STATUS_KERNEL)
		r.ring.advance()
	}
}
