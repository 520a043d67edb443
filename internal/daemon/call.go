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
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

const versionRemedy = "restart it with the same version of gorxe"

type reply struct {
	Event json.RawMessage `json:"event,omitzero"`
	// BulkLen bytes follow the line as they are; see [bulky].
	BulkLen int `json:"bulk_len,omitzero"`
	bulk    []byte

	End    bool            `json:"end,omitzero"`
	Result json.RawMessage `json:"result,omitzero"`
	ctlsock.Outcome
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
	// Input, if set, returns the part of args that is too large for a request, and that JSON
	// leaves out. It may have 64 MiB.
	Input func(args *Args) *[]byte
	// lists marks a call that collects the programs' QPs or connections, of which
	// there are as many as they say. A user's calls of that kind take turns.
	lists bool
	// Serve does the work. It must check args, which may come from another user.
	// When ctx ends it returns soon, with what it has so far. It may return both
	// a result and an error, and may call report from several goroutines.
	Serve func(ctx context.Context, env Env, args Args, report func(Event)) (Result, error)

	link link.Config // from Over
}

// Env is what a call works with.
type Env struct {
	Manager *cm.Manager
	// Device is the one that the call's [Target] picks, or nil if it picks none.
	Device *rxe.Device
	// Client is who asks.
	Client ctlsock.Peer

	daemon *Daemon
	slots  []*slot // that of Device, or all
	input  []byte
}

// DeviceName returns the name of Device, which outlasts the interface's removal, or "" if that is nil.
func (env Env) DeviceName() string {
	if env.Device == nil {
		return ""
	}
	return env.Device.Name()
}

// Link returns the kind of Device's link, or [link.KindAuto] if that is on no interface of its own.
func (env Env) Link() link.Kind {
	if env.Device == nil {
		return link.KindAuto
	}
	return env.slots[0].status().Link
}

// Within runs f in the network namespace of the daemon's interfaces. Goroutines that f starts are outside.
func (env Env) Within(f func() error) error {
	if within := env.daemon.cfg.Within; within != nil {
		return within(f)
	}
	return f()
}

// Handler is the daemon's side of a call, for [Config.Handlers].
type Handler struct {
	name      string
	ownerOnly bool
	lists     bool
	hasInput  bool
	memory    func(args json.RawMessage) int

	serve func(ctx context.Context, env Env, args json.RawMessage, report func(reply)) (json.RawMessage, error)
	// takeOver, in place of serve, returns what gets the connection, with nothing read beyond the request.
	takeOver func(env Env) (serve func(context.Context, *net.UnixConn) error, refusal error)
}

// Handler returns the daemon's side of c.
func (c Call[Args, Event, Result]) Handler() Handler {
	serve := func(ctx context.Context, env Env, text json.RawMessage, report func(reply)) (json.RawMessage, error) {
		args, err := decodeArgs[Args](text)
		if err != nil {
			return nil, fmt.Errorf("bad arguments for %s: %w; if the daemon is older, %s", c.Name, err, versionRemedy)
		}
		if c.Input != nil {
			*c.Input(&args) = env.input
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
	h := Handler{name: c.Name, ownerOnly: c.OwnerOnly, lists: c.lists, hasInput: c.Input != nil, serve: serve}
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

// decode leaves v as it is if there is no text.
func decode[T any](text json.RawMessage, v *T) error {
	if len(text) == 0 {
		return nil
	}
	return json.Unmarshal(text, v)
}

func (d *Daemon) env(iface string, host netip.Addr, client ctlsock.Peer) (Env, error) {
	slots, err := d.pick(iface, host)
	env := Env{Manager: d.host.CM, Client: client, daemon: d, slots: slots}
	if len(slots) == 1 && (iface != "" || host.IsValid()) {
		env.Device = slots[0].current().Device.Device
	}
	return env, err
}
