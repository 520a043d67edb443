package attach

import (
	"encoding/json"
	"errors"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Call is the name of the control socket's call that hands a connection to the switch.
// It changes with every change to the rings or the messages.
const Call = "attach/1"

// Op says what a [Message] is. A reply has none.
type Op string

// From the client. Those with a Seq get a reply.
const (
	OpLease   Op = "lease"   // replied to with Number, a block of QP numbers
	OpRelease Op = "release" // Number
	OpBind    Op = "bind"    // Key and Binding
	OpUnbind  Op = "unbind"  // Key
	OpEnded   Op = "ended"   // Dst and Number, the peer's communication ID
	OpResolve Op = "resolve" // Src and Dst; replied to with Route
	OpLookUp  Op = "look up" // also Interface and Flag, for in use
	OpSync    Op = "sync"
	OpJoin    Op = "join"    // Dst and Interface
	OpLeave   Op = "leave"   // Dst and Interface
	OpEvent   Op = "event"   // Event, after Number lost ones
	OpJudge   Op = "judge"   // Call; replied to with Failure
	OpGoodbye Op = "goodbye" // the last Counters and CMCounters; replied to by hanging up
)

// From the daemon.
const (
	OpHello      Op = "hello"       // Identity, Number for the tag, and Changes
	OpChanges    Op = "changes"     // Changes
	OpRoute      Op = "route"       // RouteChange
	OpStale      Op = "stale"       // Number, a communication ID
	OpTrace      Op = "trace"       // Flag, for on
	OpKeepEvents Op = "keep events" // the engine is to wait for the daemon, and not lose events
	OpWatch      Op = "watch"       // Calls, the ones to ask about with OpJudge
	OpFailQPs    Op = "fail qps"    // QPs; replied to with Number
	OpQPs        Op = "qps"         // replied to with a part for each QP
	OpConns      Op = "conns"       // replied to with a part for each Conn
	OpCounters   Op = "counters"    // replied to with Counters and CMCounters
)

// Message is a line of JSON on the control connection.
type Message struct {
	Op  Op     `json:",omitzero"`
	Seq uint64 `json:",omitzero"`
	// More marks a part of a reply.
	More  bool     `json:",omitzero"`
	Error *Failure `json:",omitzero"`

	Key       uint64     `json:",omitzero"`
	Number    uint32     `json:",omitzero"`
	Flag      bool       `json:",omitzero"`
	Src       netip.Addr `json:",omitzero"`
	Dst       netip.Addr `json:",omitzero"`
	Interface int        `json:",omitzero"`

	Identity    *Identity         `json:",omitzero"`
	Changes     *Changes          `json:",omitzero"`
	Binding     *cmports.Binding  `json:",omitzero"`
	Route       *link.Route       `json:",omitzero"`
	RouteChange *link.RouteChange `json:",omitzero"`
	Event       *trace.Event      `json:",omitzero"`
	QP          *QP               `json:",omitzero"`
	Conn        *Conn             `json:",omitzero"`
	Calls       []string          `json:",omitzero"`
	Call        *inject.Call      `json:",omitzero"`
	Failure     inject.Failure    `json:",omitzero"`
	QPs         *inject.QPs       `json:",omitzero"`
	Counters    json.RawMessage   `json:",omitzero"`
	CMCounters  json.RawMessage   `json:",omitzero"`
}

// Changes are interface events, and the state that they lead to.
type Changes struct {
	Events   []gidtable.Event
	GIDs     []GID
	Excluded []gidtable.Exclusion
}

// GID is a valid entry of the daemon's table.
type GID struct {
	Index     int
	Addr      netip.Addr
	Interface int
}

// ErrLimit means that a user holds as much of something as the daemon allows.
var ErrLimit = errors.New("limit reached")

// kinds are the errors that keep their identity on the way.
var kinds = []error{
	link.ErrDown, link.ErrRemoved, link.ErrNoAddress, link.ErrNoRoute, link.ErrNoNeighbor, errors.ErrUnsupported,
	gidtable.ErrNoGID, cmports.ErrInUse, ErrLimit, link.ErrIPsec, cmports.ErrAnyInUse,
}

// Failure is an error in a reply.
type Failure struct {
	Text  string
	Kinds []int `json:",omitzero"`
}

// Fail returns err for a reply, or nil if that is nil.
func Fail(err error) *Failure {
	if err == nil {
		return nil
	}
	f := &Failure{Text: err.Error()}
	for i, kind := range kinds {
		if errors.Is(err, kind) {
			f.Kinds = append(f.Kinds, i)
		}
	}
	return f
}

func (f *Failure) Error() string { return f.Text }

// Is reports whether the original error was of that kind.
func (f *Failure) Is(kind error) bool {
	i := slices.Index(kinds, kind)
	return i >= 0 && slices.Contains(f.Kinds, i)
}
