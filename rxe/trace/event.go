package trace

import (
	"net/netip"
	"time"
)

// Name says what an [Event] reports, and so which of its fields are set.
type Name string

// Events of the verbs layer. Each has Device, and those about an object have Object.
const (
	// ObjectCreate has Site. For a QP it also has QPN, and Other is its SRQ, if any.
	// For an MR or MW it has Key.
	ObjectCreate Name = "object_create"
	// ObjectDestroy has Site. For a QP it has QPN, State, the requests that are
	// discarded in Sends and Recvs, and Other is its SRQ, whose buffers Recvs then counts.
	ObjectDestroy Name = "object_destroy"
	// ObjectLeak precedes the ObjectDestroy of an object that was still open
	// when its device or manager closed.
	ObjectLeak Name = "object_leak"

	// QPState has QPN, the new State, the Previous one, and Detail if an error
	// caused it. On a reset Sends, Recvs and Other are as for ObjectDestroy.
	QPState Name = "qp_state"
	// QPRetry has QPN, and in Detail why packets are sent again.
	QPRetry Name = "qp_retry"
	// WCError is a failed completion other than a flush. It has QPN, WRID, Status and Detail.
	WCError Name = "wc_error"
	// WCAfterDestroy is a completion that was consumed after its QP was
	// destroyed. Object is the QP. It has QPN, WRID, Status and Site, and under
	// gorxe exec the opcode in Detail.
	WCAfterDestroy Name = "wc_after_destroy"
	// LocalKeyError is a request that named an unregistered local key.
	// Object is the QP. It has QPN and Key.
	LocalKeyError Name = "local_key_error"
	// StaleMemory is an access to pages that a program has unmapped or discarded since it
	// registered them. Object is the MR. It has Detail.
	StaleMemory Name = "stale_memory"
	// ModifyAfterDestroy is an attempt to modify a destroyed QP. It has QPN and Site.
	ModifyAfterDestroy Name = "qp_modify_after_destroy"
	// SRQShort reports that the program goes on using the SRQ in Object after a QP
	// discarded one of its buffers. It comes with the first sign of a new receive.
	SRQShort Name = "srq_short"
	// AsyncEvent has the event's verbs name in Status, and Detail.
	AsyncEvent Name = "async_event"
	// PacketDrop has the reason in Status, and Src, Dst and QPN. Up to 100 a second of
	// each reason have the packet's values in Detail.
	PacketDrop Name = "packet_drop"

	// BufferChanged is a send whose buffer the program changed before a strict device
	// read it. Object is the QP. It has QPN, WRID, Key, and the buffer in Detail.
	BufferChanged Name = "buffer_changed"
	// ReceiverNotReady is a send on a strict device that had long been waiting for a receive
	// when it was flushed or discarded. Object is the QP. It has QPN, WRID and Detail.
	ReceiverNotReady Name = "receiver_not_ready"
	// SendQueueStuck is a post that a strict device refused because the queue holds only
	// unsignalled requests. Object is the QP. It has QPN, and their number in Sends.
	SendQueueStuck Name = "send_queue_stuck"
	// MemlockExceeded is a registration that a strict device refused for RLIMIT_MEMLOCK.
	// Object is the PD. It has Site and Detail.
	MemlockExceeded Name = "memlock_exceeded"

	// GIDAdd has the GID in Src, the slot in Code and the interface's name in Detail.
	GIDAdd Name = "gid_add"
	// GIDDelete is like GIDAdd. State is "pending_del" if the slot is still held.
	GIDDelete Name = "gid_del"
	// PortState has the new State, and the interface's condition in Detail.
	PortState Name = "port_state"
	// DeviceRemoval reports that the device's interface is gone.
	DeviceRemoval Name = "device_removal"
)

// Kind is the type of an [Object].
type Kind string

// The kinds of object.
const (
	KindPD  Kind = "PD"
	KindMR  Kind = "MR"
	KindMW  Kind = "MW"
	KindCQ  Kind = "CQ"
	KindSRQ Kind = "SRQ"
	KindAH  Kind = "AH"
	KindQP  Kind = "QP"
	KindID  Kind = "ID"
)

// Object identifies a verbs object or a connection manager ID. Serial numbers
// come from [Tracer.NewObject], and are never reused.
type Object struct {
	Kind   Kind   `json:"kind"`
	Serial uint64 `json:"serial"`
}

// Event is one thing that happened. Its Name says which fields are set.
// It is a plain value that shares no memory, so a [Recorder] may keep it.
type Event struct {
	Time   time.Time `json:"time"`
	Name   Name      `json:"name"`
	Device string    `json:"device,omitzero"`
	// PID and Process name the program, in a daemon's trace of one of its clients.
	PID     int    `json:"pid,omitzero"`
	Process string `json:"process,omitzero"`
	Object  Object `json:"object,omitzero"`
	Other   Object `json:"other,omitzero"`
	// Site is the file and line of the program's call, from [Site].
	Site string `json:"site,omitzero"`

	Src netip.AddrPort `json:"src,omitzero"`
	Dst netip.AddrPort `json:"dst,omitzero"`
	// TOS is the type of service that an ID was given.
	TOS uint8  `json:"tos,omitzero"`
	QPN uint32 `json:"qpn,omitzero"`
	// RemoteQPN is the peer of a QP that has reached RTR.
	RemoteQPN uint32 `json:"remote_qpn,omitzero"`
	// LocalID and RemoteID are a connection's communication IDs.
	LocalID  uint32 `json:"local_id,omitzero"`
	RemoteID uint32 `json:"remote_id,omitzero"`

	State    string `json:"state,omitzero"`
	Previous string `json:"previous,omitzero"`
	Status   string `json:"status,omitzero"`
	Code     int    `json:"code,omitzero"`
	WRID     uint64 `json:"wr_id,omitzero"`
	Key      uint32 `json:"key,omitzero"`
	Sends    int    `json:"sends,omitzero"`
	Recvs    int    `json:"recvs,omitzero"`
	Detail   string `json:"detail,omitzero"`
}
