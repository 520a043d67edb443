package rxe

import "github.com/gorxe/gorxe/rxe/internal/transport"

// The limits of a device. Queues take memory as they fill, not when they are made.
const (
	// MaxObjects limits each of PDs, CQs, SRQs, QPs, MRs, MWs and AHs.
	MaxObjects = 1 << 20
	// MaxDepth limits the size of work queues and completion queues.
	MaxDepth = 1 << 20
	// MaxSGE limits the entries of a request's scatter-gather list.
	MaxSGE = 32
	// MaxInline limits [SendWR.Inline].
	MaxInline = 512
	// MaxRdAtomic limits the READs and atomics in flight in each direction of a QP.
	MaxRdAtomic = 128
	// MaxMessage is the length of the longest message: 2 GiB, or a little less
	// where an int has 32 bits.
	MaxMessage int64 = transport.MaxMessage
	// MaxMulticastGroups limits the groups that have QPs attached.
	MaxMulticastGroups = 8192
	// MaxMulticastQPs limits the QPs attached to one group.
	MaxMulticastQPs = 56
)

// defaultDepth is the size of a queue whose configuration names none.
const defaultDepth = 256
