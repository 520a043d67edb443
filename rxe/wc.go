package rxe

import (
	"time"

	"github.com/gorxe/gorxe/roce"
)

// WC is a work completion: the outcome of a request. In one that failed, only
// ID, Status, Err, Op, QP and Time are set.
type WC struct {
	ID     uint64
	Status Status
	// Err is nil on success, and otherwise a [*CompletionError] that says why.
	Err error
	Op  WCOp
	QP  *QP
	// ByteLen is the length of the message. For a datagram that was received it
	// includes the [roce.GRHLen] bytes at the start of the buffer.
	ByteLen int
	// Time is when the request completed, if [CQConfig.Timestamps] is set.
	Time time.Time

	// The rest is for receives.
	Flags          WCFlags
	Imm            uint32
	InvalidatedKey uint32
	Solicited      bool
	SrcQP          uint32
	// SrcMAC is where the last frame came from.
	SrcMAC roce.MAC
	// GIDIndex is the GID that the message was addressed to, or 0 for multicast.
	GIDIndex int

	iface int // the index of the interface that the message came in on
}

// WCFlags say what came with a received message.
type WCFlags uint8

// The flags of completions.
const (
	WCGRH            WCFlags = 1 << 0 // the buffer starts with the network header
	WCWithImm        WCFlags = 1 << 1 // Imm is set
	WCWithInvalidate WCFlags = 1 << 3 // InvalidatedKey is set
)

// WCOp is the kind of request that completed.
type WCOp uint8

// The kinds of completed request.
const (
	WCSend            WCOp = 0
	WCWrite           WCOp = 1
	WCRead            WCOp = 2
	WCCompareSwap     WCOp = 3
	WCFetchAdd        WCOp = 4
	WCBindMW          WCOp = 5
	WCLocalInvalidate WCOp = 6
	WCFlush           WCOp = 8
	WCAtomicWrite     WCOp = 9
	WCRegisterMR      WCOp = 32 // libibverbs has no such request
	WCRecv            WCOp = 128
	WCRecvWriteImm    WCOp = 129 // a receive that an RDMA WRITE with immediate data took
)

var sendWCOps = [OpRegisterMR + 1]WCOp{
	OpWrite: WCWrite, OpWriteImm: WCWrite, OpRead: WCRead, OpCompareSwap: WCCompareSwap, OpFetchAdd: WCFetchAdd,
	OpBindMW: WCBindMW, OpLocalInvalidate: WCLocalInvalidate, OpAtomicWrite: WCAtomicWrite, OpRegisterMR: WCRegisterMR,
	OpFlush: WCFlush,
}

var wcOpNames = map[WCOp]string{
	WCSend: "SEND", WCWrite: "RDMA_WRITE", WCRead: "RDMA_READ", WCCompareSwap: "COMP_SWAP", WCFetchAdd: "FETCH_ADD",
	WCBindMW: "BIND_MW", WCLocalInvalidate: "LOCAL_INV", WCAtomicWrite: "ATOMIC_WRITE", WCRegisterMR: "REG_MR",
	WCFlush: "FLUSH", WCRecv: "RECV", WCRecvWriteImm: "RECV_RDMA_WITH_IMM",
}

// String returns the verbs name, such as "RDMA_WRITE".
func (o WCOp) String() string { return nameOf(wcOpNames, o) }

// IsRecv reports whether the request came from a receive queue.
func (o WCOp) IsRecv() bool { return o&WCRecv != 0 }

// Status is the verbs code for the outcome of a request.
//
// On RC, a request that the responder refuses fails the QP at both ends. It touches no
// memory outside the receive, or outside the range that its key allows:
//
//	Mistake                        NAK   Requester        Responder
//	SEND larger than the receive   0x61  REM_INV_REQ_ERR  LOC_LEN_ERR on the receive
//	Invalid request                0x61  REM_INV_REQ_ERR  event QP_REQ_ERR
//	Access violation               0x62  REM_ACCESS_ERR   event QP_ACCESS_ERR
//	Receive with a bad key         0x63  REM_OP_ERR       LOC_PROT_ERR on the receive
//
// A request is invalid for its order of opcodes, length or alignment, if the QP does not allow
// it, if it is one READ too many, or if it is a FLUSH of an unknown placement type or
// selectivity level. An access violation is a wrong key, PD, right or range, or the
// invalidation of a key that does not allow it. A receive that it took gets LOC_ACCESS_ERR.
//
// On UC and UD such packets are dropped, and only the receiver's own mistakes fail its QP:
// a receive with a bad key or, on UC, one that is too small.
type Status uint8

// The outcomes of a request.
const (
	StatusSuccess          Status = 0  // SUCCESS
	StatusLocalLength      Status = 1  // LOC_LEN_ERR
	StatusLocalQPOperation Status = 2  // LOC_QP_OP_ERR
	StatusLocalProtection  Status = 4  // LOC_PROT_ERR
	StatusFlushed          Status = 5  // WR_FLUSH_ERR
	StatusBindFailed       Status = 6  // MW_BIND_ERR
	StatusBadResponse      Status = 7  // BAD_RESP_ERR
	StatusLocalAccess      Status = 8  // LOC_ACCESS_ERR
	StatusRemoteInvalid    Status = 9  // REM_INV_REQ_ERR
	StatusRemoteAccess     Status = 10 // REM_ACCESS_ERR
	StatusRemoteOperation  Status = 11 // REM_OP_ERR
	StatusRetryExceeded    Status = 12 // RETRY_EXC_ERR
	StatusRNRRetryExceeded Status = 13 // RNR_RETRY_EXC_ERR
)

var statusNames = map[Status]string{
	StatusSuccess: "SUCCESS", StatusLocalLength: "LOC_LEN_ERR", StatusLocalQPOperation: "LOC_QP_OP_ERR",
	StatusLocalProtection: "LOC_PROT_ERR", StatusFlushed: "WR_FLUSH_ERR", StatusBindFailed: "MW_BIND_ERR",
	StatusBadResponse: "BAD_RESP_ERR", StatusLocalAccess: "LOC_ACCESS_ERR", StatusRemoteInvalid: "REM_INV_REQ_ERR",
	StatusRemoteAccess: "REM_ACCESS_ERR", StatusRemoteOperation: "REM_OP_ERR", StatusRetryExceeded: "RETRY_EXC_ERR",
	StatusRNRRetryExceeded: "RNR_RETRY_EXC_ERR",
}

var statusWords = map[Status]string{
	StatusSuccess: "success", StatusLocalLength: "local length error", StatusLocalQPOperation: "local QP operation error",
	StatusLocalProtection: "local protection error", StatusFlushed: "request flushed", StatusBindFailed: "window bind error",
	StatusBadResponse: "bad response", StatusLocalAccess: "local access error", StatusRemoteInvalid: "invalid request",
	StatusRemoteAccess: "remote access error", StatusRemoteOperation: "remote operation error",
	StatusRetryExceeded: "retry count exceeded", StatusRNRRetryExceeded: "RNR retry count exceeded",
}

// String returns the verbs name, such as "RETRY_EXC_ERR".
func (s Status) String() string { return nameOf(statusNames, s) }

func (s Status) words() string { return nameOf(statusWords, s) }
