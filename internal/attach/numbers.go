package attach

import "sync"

// QP numbers are leased in blocks, so that making a QP seldom waits for the daemon.
const (
	blockBits = 8
	blockSize = 1 << blockBits
)

// Block returns the block of a QP number.
func Block(qpn uint32) uint16 { return uint16(qpn >> blockBits) }

// Numbers hands out the QP numbers of leased blocks. It uses each once and then gives the
// block back, so that a number is reused as late as possible. It is safe for concurrent use.
type Numbers struct {
	Lease   func() (uint16, error)
	Release func(uint16)

	taking sync.Mutex // held during Lease, which ReturnQPN must not wait for
	mu     sync.Mutex
	next   uint32 // a multiple of blockSize if a new block is needed
	inUse  map[uint16]*numberSet
}

type numberSet struct {
	taken [blockSize]bool
	count int
}

// TakeQPN implements [Member]. If no block can be had, it reuses a number.
func (n *Numbers) TakeQPN() (uint32, error) {
	n.taking.Lock()
	defer n.taking.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.next%blockSize == 0 {
		n.mu.Unlock()
		block, err := n.Lease()
		if n.mu.Lock(); err != nil {
			return n.reuseLocked(err)
		}
		if n.inUse == nil {
			n.inUse = map[uint16]*numberSet{}
		}
		n.next, n.inUse[block] = uint32(block)<<blockBits, new(numberSet)
	}
	n.next++
	return n.markLocked(n.next - 1), nil
}

func (n *Numbers) markLocked(qpn uint32) uint32 {
	set := n.inUse[Block(qpn)]
	set.taken[qpn%blockSize] = true
	set.count++
	return qpn
}

func (n *Numbers) reuseLocked(otherwise error) (uint32, error) {
	for block, set := range n.inUse {
		for i := 0; set.count < blockSize; i++ {
			if !set.taken[i] {
				return n.markLocked(uint32(block)<<blockBits | uint32(i)), nil
			}
		}
	}
	return 0, otherwise
}

// ReturnQPN implements [Member].
func (n *Numbers) ReturnQPN(qpn uint32) {
	n.mu.Lock()
	defer n.mu.Unlock()
	block := Block(qpn)
	set := n.inUse[block]
	set.taken[qpn%blockSize] = false
	if set.count--; set.count == 0 && (n.next%blockSize == 0 || Block(n.next) != block) {
		delete(n.inUse, block)
		n.Release(block)
	}
}
