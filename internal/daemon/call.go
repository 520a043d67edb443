package daemon

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

// A client sends one request, as a line of JSON, and reads replies, a line each:
// at once a refusal or an empty one, then any number of events and the end.
// Closing its sending half asks the call to stop and give its result.
//
// The two ends may be different versions, so names and keys are only ever added.
// A client ignores keys that it does not know. A daemon refuses them in arguments,
// since it would do something other than what was asked: a new one needs omitzero.

const versionRemedy = "restart it with the same version of gorxe"

type request struct {
	Call      string          `json:"call"`
	Interface string          `json:"interface,omitzero"`
	Host      netip.Addr      `json:"host,omitzero"`
	Args      json.RawMessage `json:"args,omitzero"`
}

type reply struct {
	Event json.RawMessage `json:"event,omitzero"`
	// BulkLen bytes follow the line as they are; see [bulky].
	BulkLen int `json:"bulk_len,omitzero"`
	bulk    []byte

	End    bool            `json:"end,omitzero"`
	Result json.RawMessage `json:"result,omitzero"`
	Error  string          `json:"error,omitzero"`
	// NotOwned says that Error is [ErrNotOwned].
	NotOwned bool `json:"not_owned,omitzero"`
}

// bulky is an event with too many bytes for JSON to keep up with. At most
// maxBulk of them travel after its line.
type bulky interface{ bulk() *[]byte }

const (
	maxBulk = 2 * clientBacklog
	// maxReply limits the line of a reply. The longest lists every QP of a daemon.
	maxReply = 256 << 20
)

// bulkOf returns the place of an event's bytes, or a place of no use if it has none.
func bulkOf[Event any](e *Event) *[]byte {
	if b, ok := any(e).(bulky); ok {
		return b.bulk()
	}
	return new([]byte)
}

// None stands for the arguments, events or result of a [Call] that has none.
type None struct{}

// Call is something that a client can ask for: it takes arguments, reports
// events as it goes, and has a result. All three travel as JSON.
type Call[Args, Event, Result any] struct {
	Name string
	// OwnerOnly refuses all but root and the user that the daemon runs as.
	OwnerOnly bool
	// Memory returns the most bytes that Serve takes for args, which nothing has
	// checked. A daemon refuses a call that its budget has no room for. Without
	// Memory, a call takes too little to count.
	Memory func(args Args) int
	// Serve does the work. It must check args, which may come from another user.
	// When ctx ends it returns soon, with what it has so far. It may return both
	// a result and an error, and may call report from several goroutines.
	Serve func(ctx context.Context, env Env, args Args, report func(Event)) (Result, error)
}

// Env is what a call works with.
type Env struct {
	Manager *cm.Manager
	// Device is the one that the call's [Target] picks, or nil if it picks none.
	Device *rxe.Device
	// Client is who asks.
	Client Peer

	daemon *Daemon
	slots  []*slot // that of Device, or all
}

// DeviceName returns the name of Device, which outlasts the interface's removal, or "" if that is nil.
func (env Env) DeviceName() string {
	if env.Device == nil {
		return ""
	}
	return env.Device.Name()
}

// Peer is the process at the other end of a control socket, when it connected.
type Peer struct {
	// PID is 0 for a process that is not in this one's PID namespace.
	PID, UID int
	// Groups has its primary and supplementary groups.
	Groups []int
}

// Handler is the daemon's side of a call, for [Config.Handlers].
type Handler struct {
	name      string
	ownerOnly bool
	memory    func(args json.RawMessage) int

	serve    func(ctx context.Context, env Env, args json.RawMessage, report func(reply)) (json.RawMessage, error)
	takeOver func(ctx context.Context, env Env, conn *net.UnixConn) error
}

// Handler returns the daemon's side of c.
func (c Call[Args, Event, Result]) Handler() Handler {
	serve := func(ctx context.Context, env Env, text json.RawMessage, report func(reply)) (json.RawMessage, error) {
		args, err := decodeArgs[Args](text)
		if err != nil {
			return nil, fmt.Errorf("bad arguments for %s: %w; if the daemon is older, %s", c.Name, err, versionRemedy)
		}
		result, err := c.Serve(ctx, env, args, func(e Event) {
			if text, err := json.Marshal(e); err == nil {
				bulk := *bulkOf(&e)
				report(reply{Event: text, BulkLen: len(bulk), bulk: bulk})
			}
		})
		text, encodeErr := json.Marshal(result)
		return text, errors.Join(err, encodeErr)
	}
	h := Handler{name: c.Name, ownerOnly: c.OwnerOnly, serve: serve}
	if c.Memory != nil {
		h.memory = func(text json.RawMessage) int {
			args, _ := decodeArgs[Args](text) // serve reports the error
			return c.Memory(args)
		}
	}
	return h
}

func decodeArgs[Args any](text json.RawMessage) (args Args, err error) {
	if len(text) > 0 {
		in := json.NewDecoder(bytes.NewReader(text))
		in.DisallowUnknownFields()
		err = in.Decode(&args)
	}
	return args, err
}

// Handover returns a handler that takes the connection over from a client that
// called [DialHandover], to speak a protocol of its own. Nothing has been read
// beyond the request. serve must return when ctx ends; conn is then closed.
func Handover(name string, serve func(ctx context.Context, env Env, conn *net.UnixConn) error) Handler {
	return Handler{name: name, takeOver: serve}
}

// decode leaves v as it is if there is no text.
func decode[T any](text json.RawMessage, v *T) error {
	if len(text) == 0 {
		return nil
	}
	return json.Unmarshal(text, v)
}

func (d *Daemon) env(iface string, host netip.Addr, client Peer) (Env, error) {
	slots, err := d.pick(iface, host)
	env := Env{Manager: d.manager, Client: client, daemon: d, slots: slots}
	if len(slots) == 1 && (iface != "" || host.IsValid()) {
		env.Device = slots[0].current().dev
	}
	return env, err
}
