package cm

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// EventType says what an [Event] reports. The values are those of librdmacm.
type EventType int

// The events.
const (
	// EventAddrResolved follows [ID.ResolveAddr]. The ID now has a device.
	EventAddrResolved EventType = iota
	// EventAddrError follows [ID.ResolveAddr], which may be called again.
	EventAddrError
	// EventRouteResolved follows [ID.ResolveRoute].
	EventRouteResolved
	// EventRouteError never occurs on RoCE, where ResolveRoute returns the error.
	EventRouteError
	// EventConnectRequest brings a new ID, which the receiver must close in the end.
	EventConnectRequest
	// EventConnectResponse means that the peer accepted an ID without a QP of
	// its own. Make the QP ready and call [ID.Establish].
	EventConnectResponse
	// EventConnectError means that the peer accepted, but the QP could not be
	// made ready or the confirmation could not be sent.
	EventConnectError
	// EventUnreachable means that the handshake got no answer or could not be
	// sent, or that a datagram service was refused.
	EventUnreachable
	// EventRejected means that the peer refused or abandoned the connection.
	// The ID's QP is already in the error state.
	EventRejected
	// EventEstablished means that the connection is up, or that a datagram service was found.
	EventEstablished
	// EventDisconnected comes once, and leaves the QP as it is. If the peer
	// began, it waits until this side calls [ID.Disconnect] or [ID.Close].
	EventDisconnected
	// EventDeviceRemoval means that the ID's device is gone, and that all it
	// can still do is close. A listener without a device gets it when the
	// manager loses its last one, and goes on listening for new ones.
	EventDeviceRemoval
	// EventMulticastJoin follows [ID.JoinMulticast].
	EventMulticastJoin
	// EventMulticastError follows [ID.JoinMulticast] if the QP could not be attached.
	EventMulticastError
	// EventAddrChange means that the MAC of the ID's interface changed, so that
	// peers must resolve it again.
	EventAddrChange
	// EventTimewaitExit means that no packet of the connection is left in the
	// network. It comes only after EventDisconnected.
	EventTimewaitExit
)

var eventNames = [...]string{
	"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST",
	"CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED", "DISCONNECTED",
	"DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT",
}

// String returns a name such as "DISCONNECTED".
func (t EventType) String() string {
	if t < 0 || int(t) >= len(eventNames) {
		return fmt.Sprintf("EventType(%d)", int(t))
	}
	return eventNames[t]
}

// The statuses of failures: Linux's error numbers, negated, on every system.
const (
	statusNoDevice    = -19
	statusInvalid     = -22
	statusUnreachable = -101
	statusNoBuffers   = -105
	statusTimedOut    = -110
)

// Event is something that happened to an ID. It needs no acknowledgement, and
// its receiver owns all of it.
type Event struct {
	Type EventType
	// ID is the new ID in an [EventConnectRequest].
	ID *ID
	// Listener is set in an [EventConnectRequest].
	Listener *ID
	// Status is as in Linux: 0, a negated error number such as -110 for a
	// timeout, or the peer's positive reason for a refusal.
	Status int
	// Err explains a Status other than 0, and a removal. It may be a
	// [*RejectError] or a [*TimeoutError].
	Err error
	// Param is what the peer sent with its request, acceptance or refusal. The
	// two depths are already swapped, so that they can be used to answer, and
	// PrivateData is the whole field, padded with zeros.
	Param ConnParam
	// UD is set in [EventMulticastJoin], and in a UD ID's [EventEstablished].
	UD Destination
	// Group is set in the two multicast events.
	Group netip.Addr
}

// String returns the event's type and, if there is one, its error.
func (e Event) String() string {
	if e.Err != nil {
		return fmt.Sprintf("%v: %v", e.Type, e.Err)
	}
	return e.Type.String()
}

// Destination is where to send datagrams.
type Destination struct {
	AH   rxe.AHAttr
	QPN  uint32
	QKey uint32
}

// DatagramQKey is the Q_Key of every UD ID's QP and multicast group.
const DatagramQKey = 0x01234567

// The most private data that each call takes.
const (
	MaxConnectData         = 56
	MaxAcceptData          = 196
	MaxRejectData          = 148
	MaxDatagramConnectData = 180
	MaxDatagramAnswerData  = 136 // to accept or reject
)

// ConnParam is one side's terms for a connection. Every field is taken as it
// stands, zero included.
type ConnParam struct {
	// PrivateData is copied by the call that takes it. In an [Event] it is the receiver's.
	PrivateData []byte
	// ResponderResources is how many reads and atomics the peer may have
	// outstanding. With 0 it may do none.
	ResponderResources uint8
	// InitiatorDepth is how many this side may have outstanding.
	InitiatorDepth uint8
	FlowControl    bool
	// RetryCount, at most 7, counts for both QPs. Only Connect reads it.
	RetryCount uint8
	// RNRRetryCount is how often the peer repeats a send that finds no receive
	// here. 7 means without end.
	RNRRetryCount uint8
	// SRQ and QPN describe the QP if the ID has none of its own.
	SRQ bool
	QPN uint32
	// ECE is the vendor options, which gorxe passes on and does not act on. A UD ID's
	// request carries none. To refuse the peer's, reject with [mad.RejectVendorOption].
	ECE mad.ECE
}
