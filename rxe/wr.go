package rxe

// Op is the operation of a [SendWR].
type Op uint8

// The operations. UD has only OpSend and OpSendImm. UC adds the WRITEs and the
// local operations, and RC has them all.
const (
	OpWrite    Op = 0
	OpWriteImm Op = 1 // also takes a receive at the peer
	OpSend     Op = 2
	OpSendImm  Op = 3
	OpRead     Op = 4
	// OpCompareSwap and OpFetchAdd work on 8 aligned bytes in the peer's byte
	// order, and store their earlier value in the 8 bytes of SGL.
	OpCompareSwap Op = 5
	OpFetchAdd    Op = 6
	// OpLocalInvalidate revokes InvalidateKey once all earlier requests are complete.
	OpLocalInvalidate Op = 7
	OpBindMW          Op = 8
	// OpSendInvalidate is a SEND that revokes InvalidateKey at the peer.
	OpSendInvalidate Op = 9
	// OpFlush waits until earlier writes have the placement that [SendWR.Flush] names.
	OpFlush Op = 14
	// OpAtomicWrite stores 8 aligned bytes at once.
	OpAtomicWrite Op = 15
	OpRegisterMR  Op = 32 // libibverbs has no such request
)

var opNames = map[Op]string{
	OpWrite: "RDMA_WRITE", OpWriteImm: "RDMA_WRITE_WITH_IMM", OpSend: "SEND", OpSendImm: "SEND_WITH_IMM",
	OpRead: "RDMA_READ", OpCompareSwap: "ATOMIC_CMP_AND_SWP", OpFetchAdd: "ATOMIC_FETCH_AND_ADD",
	OpLocalInvalidate: "LOCAL_INV", OpBindMW: "BIND_MW", OpSendInvalidate: "SEND_WITH_INV",
	OpFlush: "FLUSH", OpAtomicWrite: "ATOMIC_WRITE", OpRegisterMR: "REG_MR",
}

// String returns the verbs name, such as "RDMA_WRITE".
func (o Op) String() string { return nameOf(opNames, o) }

// SendFlags modify a [SendWR].
type SendFlags uint8

// The flags of send requests.
const (
	// SendFence holds the request back until earlier READs, atomics and FLUSHes are complete.
	SendFence SendFlags = 1 << 0
	// SendUnsignaled leaves out the completion if the request succeeds. It is the
	// opposite of libibverbs's flag with this value.
	SendUnsignaled SendFlags = 1 << 1
	// SendSolicited wakes a peer whose CQ is armed for solicited completions.
	SendSolicited SendFlags = 1 << 2
)

// SGE is a range of local registered memory. [MR.SGE] makes one.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// Remote is a place in a peer's memory. [MR.Remote] makes one there.
type Remote struct {
	Addr uint64
	RKey uint32
}

// SendWR is a request for the send queue. Fields that Op does not use are ignored.
// The zero value is a WRITE of no bytes. It may be reused once PostSend returns, but
// the memory that SGL names is the device's until the request completes.
type SendWR struct {
	// ID comes back in the completion.
	ID    uint64
	Op    Op
	Flags SendFlags

	// SGL is the data to send, or the place for the data to read.
	SGL []SGE
	// Inline is data to send in place of SGL. It is copied at once, needs no MR,
	// and is at most [MaxInline] bytes.
	Inline []byte

	// Remote is the target of a WRITE, READ, atomic or FLUSH. A WRITE or READ of no
	// bytes needs none.
	Remote Remote
	// Imm is sent in big-endian order, and arrives in [WC.Imm].
	Imm           uint32
	InvalidateKey uint32
	// Compare and Swap are for OpCompareSwap, and Add is for OpFetchAdd.
	Compare, Swap, Add uint64
	Flush              Flush

	// AH, DestQP and QKey address a datagram. A QKey with its top bit set stands
	// for the QP's own.
	AH     *AH
	DestQP uint32
	QKey   uint32

	Bind     *Binding
	Register *Registration
}

// RecvWR is a request for a receive queue: the place for one message. The zero
// value takes one of no bytes. It may be reused once PostRecv returns, but the memory
// that SGL names is the device's until the request completes.
type RecvWR struct {
	// ID comes back in the completion.
	ID  uint64
	SGL []SGE
}
