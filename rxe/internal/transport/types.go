package transport

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// Time is a reading of the device's monotonic clock. As a deadline, 0 means none.
type Time = time.Duration

// State is a QP's state. The values here and below are those of verbs.
type State uint8

// The states.
const (
	Reset State = iota
	Init
	RTR
	RTS
	SQD
	SQE
	Error
)

// Op is the operation of a send request.
type Op uint8

// The operations.
const (
	OpWrite Op = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpLocalInvalidate
	OpBindMW
	OpSendInvalidate
	OpFlush       Op = 14
	OpAtomicWrite Op = 15
	OpRegisterMR  Op = 32
)

// Local reports whether the operation sends no packet.
func (o Op) Local() bool { return o == OpLocalInvalidate || o == OpBindMW || o == OpRegisterMR }

// Answered reports whether the operation needs a response of its own, not just
// an acknowledgement, and so takes one of the responder's resources.
func (o Op) Answered() bool { return o.Fills() || o == OpAtomicWrite || o == OpFlush }

// Fills reports whether the operation writes to its local buffers.
func (o Op) Fills() bool { return o == OpRead || o == OpCompareSwap || o == OpFetchAdd }

// Status is the outcome of a request.
type Status uint8

// The outcomes.
const (
	Success          Status = 0
	LocalLength      Status = 1
	LocalQPOperation Status = 2
	LocalProtection  Status = 4
	Flushed          Status = 5
	BindFailed       Status = 6
	BadResponse      Status = 7
	LocalAccess      Status = 8
	RemoteInvalid    Status = 9
	RemoteAccess     Status = 10
	RemoteOperation  Status = 11
	RetryExceeded    Status = 12
	RNRRetryExceeded Status = 13
)

// Access is a set of rights to memory. Local reading needs none.
type Access uint32

// The rights.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic

	FlushGlobal     Access = 1 << 8
	FlushPersistent Access = 1 << 9

	// AnyRange marks a FLUSH of a whole region, whose address and length do not count.
	AnyRange Access = 1 << 30
	// ForRecv marks a local write to a receive's buffer, whose keys may belong to
	// the protection domain of a shared receive queue.
	ForRecv Access = 1 << 31
)

// Event is something that a QP reports outside its completions.
type Event uint8

// The events.
const (
	Established  Event = iota // the first packet arrived in RTR
	SendDrained               // in SQD, the last started request completed
	RequestError              // the peer sent an invalid request
	AccessError               // the peer named memory that it may not use
	Fatal                     // a valid request could not be carried out
	TimedOut                  // the ACK timeout expired and packets are sent again
	Retrying                  // packets are sent again for another reason
	GSORefused                // the peer does not take super-frames
	Oversized                 // a datagram was too long to send
	PeerSilent                // no keep-alive was answered, and the QP is about to fail
)

// SGE is a range of registered memory.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// Send is a request in the send queue.
type Send struct {
	ID        uint64
	Op        Op
	Signaled  bool
	Solicited bool
	Fence     bool
	IsInline  bool
	Length    int
	SGL       []SGE
	Inline    []byte

	Addr             uint64
	RKey             uint32 // also the key to invalidate
	Imm              uint32
	Compare, SwapAdd uint64
	// A FLUSH moves no data, so its Length is 0 and that of its range is here.
	FlushType, FlushLength uint32

	Path         *Path // of a datagram
	DestQP, QKey uint32

	Local   LocalOp // of a bind or registration
	Failure Status  // the outcome if Local fails

	first   roce.PSN
	packets int
	status  Status
	cause   error
	// transmissions counts how often a FLUSH has been sent.
	transmissions int
}

// LocalOp is a bind or registration that the send queue runs in its turn.
type LocalOp interface {
	Run() error
}

// Recv is a receive request.
type Recv struct {
	ID  uint64
	SGL []SGE
}

// Completion is the outcome of a request.
type Completion struct {
	ID     uint64
	Status Status
	// Cause explains a failure. It is nil for a flush, whose cause is the QP's.
	Cause  error
	IsRecv bool
	// Op is the request's operation or, for a receive, the peer's.
	Op     Op
	Length int

	// The rest is for successful receives.
	Imm       uint32 // or the invalidated key
	Solicited bool
	SrcQP     uint32
}

// ErrWordBusy is for [Memory.Atomic] to return if the request should be sent again later.
var ErrWordBusy = errors.New("the word is locked")

// ErrOwnerGone is among the errors of a [Memory] whose program has ended.
var ErrOwnerGone = errors.New("the program that registered it has ended")

// ErrNotPersisted is among the errors of a FLUSH that was allowed and then failed.
var ErrNotPersisted = errors.New("the memory could not be made persistent")

// Memory is the registered memory that a QP may reach.
type Memory interface {
	// Check reports whether the key grants access to the range.
	Check(key uint32, addr uint64, length int, access Access) error
	// Copy fills the parts from the bytes at addr or, with store, the reverse. It may
	// check the access and queue the copy, and then keeps the parts' bytes but not the list.
	Copy(parts [][]byte, key uint32, addr uint64, access Access, store bool) (queued bool, err error)
	// Fill is [roce.Run.Fill] with length bytes at addr. It may decline, and needs an empty queue.
	Fill(run roce.Run, h *roce.Header, key uint32, addr uint64, length int, access Access) bool
	// Commit runs the queued copies in order. If one fails, it discards the rest and returns
	// how many came before that. The methods below need an empty queue.
	Commit() (done int, err error)
	// Atomic performs OpCompareSwap or OpFetchAdd and returns the earlier value.
	Atomic(op Op, key uint32, addr, compare, swapAdd uint64) (uint64, error)
	// Flush gives committed writes to the range the placement that access names.
	Flush(key uint32, addr uint64, length int, access Access) error
	// Invalidate revokes a window's or a fast registration's key.
	Invalidate(key uint32) error
}

// Host is the verbs layer around a QP. Its methods must not call the QP.
type Host interface {
	// TakeRecv moves the next posted receive into r, reusing its SGL.
	TakeRecv(r *Recv) bool
	// Complete delivers a completion, and does not keep c.
	Complete(c *Completion)
	// StateChanged follows a change that an error caused, and the flush.
	StateChanged(from State)
	// Raise reports an event. detail is nil or explains it.
	Raise(e Event, detail error)
	// Dropped counts packets that Receive had accepted, and that were discarded later.
	Dropped(reason drop.Reason, n int)
}

// Counters count the rare events of all the QPs of a device.
type Counters struct {
	Retransmits, Probes, Timeouts       atomic.Uint64
	SeqNaksSent, SeqNaksReceived        atomic.Uint64
	RNRNaksSent, RNRNaksReceived        atomic.Uint64
	CNPsSent, CNPsReceived              atomic.Uint64
	RetriesExceeded, RNRRetriesExceeded atomic.Uint64
}
