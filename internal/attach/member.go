// Package attach is the way from a program's engine to the daemon that owns its interface.
//
// A [Port] is a link whose packets cross a pair of rings in a memory file, and whose
// other business crosses a control connection. Package vswitch is the far end, and
// shares this package's rings and messages.
package attach

import (
	"context"
	"encoding/json"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Member is a link that shares its interface with other engines, and so must take its
// names from the daemon. Packages rxe and cm look for one under each device.
type Member interface {
	link.Link

	// TakeQPN returns a QP number that no other engine has, and ReturnQPN gives it back.
	TakeQPN() (uint32, error)
	ReturnQPN(uint32)
	// CommID makes random bits into a communication ID that no other engine has.
	CommID(random uint32) uint32
	// Bind takes a port, or changes how the holder with that key has it.
	Bind(key uint64, b cmports.Binding) error
	// Unbind gives the port up. With wait, others can have it on return.
	Unbind(key uint64, wait bool)
	// EndConnection says that the peer's connection with that ID is over.
	EndConnection(peer netip.Addr, remoteID uint32)

	// LockWord keeps the user's other engines from atomics on words with that offset
	// in their page. It reports false if one has held the lock for too long.
	LockWord(offset int) bool
	UnlockWord(offset int)

	// ServeDevice and ServeManager give the daemon its way to ask about the engine.
	ServeDevice(Device)
	ServeManager(Manager)
}

// Follower is a [Member] whose device takes its identity from the daemon's.
type Follower interface {
	Member
	Identity() Identity
	// GIDIndex returns the daemon's index for an address, as of the last Events.
	GIDIndex(gid netip.Addr, iface int) (index int, ok bool)
	// Lost returns why the daemon is gone, or nil.
	Lost() error
}

// Leader is the [Member] of the daemon's own device.
type Leader interface {
	Member
	// Applied passes on interface events, and the GID table that they led to.
	Applied(events []gidtable.Event, gids []gidtable.Entry)
}

// Identity is what all the engines on a device have in common.
type Identity struct {
	Name   string
	GUID   uint64
	Quirks uint32
	Strict bool
	// NICSegments is what the daemon's [link.Offloader] says.
	NICSegments bool
}

// Device is an engine's device, as the daemon sees it.
type Device struct {
	Identity
	Tracer  *trace.Tracer
	QPs     func() []QP
	FailQPs func(inject.QPs) int
	// Counters returns an rxe.Counters as JSON.
	Counters func() json.RawMessage
	Sync     func(context.Context) error
}

// Manager is the connection manager of an engine's device, as the daemon sees it.
type Manager struct {
	Conns func() []Conn
	// Counters returns a cm.Counters as JSON.
	Counters func() json.RawMessage
	// Stale ends a connection whose peer has asked another engine for a new one with
	// the same QP. It must not block.
	Stale func(localID uint32)
}

// Owner is the process that something belongs to.
type Owner struct {
	PID     int    `json:"pid,omitzero"`
	Process string `json:"process,omitzero"`
}

// QP describes a queue pair.
type QP struct {
	Device string `json:"device"`
	QPN    uint32 `json:"qpn"`
	Type   string `json:"type"`
	State  string `json:"state"`
	// The path of a connected QP.
	Local     netip.Addr `json:"local,omitzero"`
	Remote    netip.Addr `json:"remote,omitzero"`
	RemoteQPN uint32     `json:"remote_qpn,omitzero"`
	PathMTU   int        `json:"path_mtu,omitzero"`
	// The next sequence numbers to send and to expect.
	SendPSN uint32 `json:"sq_psn"`
	RecvPSN uint32 `json:"rq_psn"`
	// The requests that have not completed.
	Sends       int    `json:"sends"`
	Recvs       int    `json:"recvs"`
	Retransmits uint64 `json:"retransmits"`
	Error       string `json:"error,omitzero"`
	Owner
}

// The states of a [Conn] that others than the connection manager name.
const (
	StateListen      = "LISTEN"
	StateEstablished = "ESTABLISHED"
	// StateFailed counts as established, but its QP does not work.
	StateFailed = "FAILED"
)

// Conn describes a connection, or an attempt at one, or a listener.
type Conn struct {
	// Device is empty for a listener on every device.
	Device  string         `json:"device"`
	State   string         `json:"state"`
	Local   netip.AddrPort `json:"local"`
	Remote  netip.AddrPort `json:"remote,omitzero"`
	Passive bool           `json:"passive"`
	// BuiltIn marks a listener that gives way to a program.
	BuiltIn   bool      `json:"built_in,omitzero"`
	QPN       uint32    `json:"qpn,omitzero"`
	RemoteQPN uint32    `json:"remote_qpn,omitzero"`
	Created   time.Time `json:"created"`
	// Error says why the QP does not work.
	Error string `json:"error,omitzero"`
	Owner
}

// Communication IDs end in the tag of their engine.
const (
	TagBits = 12
	tagMask = 1<<TagBits - 1
)

// Tag returns the tag of a communication ID.
func Tag(id uint32) uint16 { return uint16(id & tagMask) }

// Tagged returns the communication ID with a tag and otherwise the bits of random.
func Tagged(tag uint16, random uint32) uint32 { return random&^tagMask | uint32(tag) }
