// Package perf measures the rate and the round trip of RDMA operations between
// two gorxe hosts.
package perf

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/roce"
)

// DefaultPort is where a server listens unless it is told otherwise.
const DefaultPort = 7175

// Limits on a run, which a server holds its clients to.
const (
	maxSize     = 128 << 20
	maxQPs      = 4096
	maxMemory   = 256 << 20
	atomicSize  = 8
	dialTimeout = 5 * time.Second
)

// What a connection takes besides its buffers, rounded up, and doubled since the heap
// grows to twice what is in use. A client's holds its queued requests.
const (
	clientQPMemory = 128 << 10
	serverQPMemory = 20 << 10
)

// Op is the operation to measure.
type Op string

// The operations.
const (
	Write  Op = "write"
	Read   Op = "read"
	Send   Op = "send"
	Atomic Op = "atomic"
)

// Ops lists the operations.
var Ops = []Op{Write, Read, Send, Atomic}

// Options describe a run. Only Op and Host are needed.
type Options struct {
	Op   Op             `json:"op"`
	Host netip.AddrPort `json:"host"`
	// Size is the bytes in a message: by default 1 MiB, or 64 with Latency.
	Size     int           `json:"size"`
	QPs      int           `json:"qps"`
	Duration time.Duration `json:"duration"`
	// Latency keeps one message in flight on each QP and times its round trip: to
	// the completion or, for Send, to the server's echo.
	Latency bool `json:"latency"`
	// Signalled has both ends ask for a completion of each SEND of a round trip.
	Signalled bool `json:"signalled,omitempty"`
	// Verify compares every message with what it should be, after reading it back
	// or having it echoed. It too keeps one message in flight on each QP.
	Verify bool `json:"verify"`
	// Timeout is how long the server may take to accept each connection.
	Timeout time.Duration `json:"timeout"`
	// DSCP marks the packets of both directions.
	DSCP dscp.Value `json:"dscp,omitzero"`
	// ACKTimeout, if set, replaces that of the QPs.
	ACKTimeout roce.Timeout `json:"-"`
}

// Complete fills in the defaults and checks the options.
func (o *Options) Complete() error {
	size := 1 << 20
	switch {
	case o.Op == Atomic:
		size = atomicSize
	case o.Latency:
		size = 64
	}
	o.Size, o.QPs = cmp.Or(o.Size, size), cmp.Or(o.QPs, 1)
	o.Duration, o.Timeout = cmp.Or(o.Duration, 3*time.Second), cmp.Or(o.Timeout, dialTimeout)
	if o.Duration < 0 || o.Timeout < 0 {
		return errors.New("the duration and the timeout must be positive")
	}
	if err := o.request(0).check(); err != nil {
		return err
	}
	if o.Host.Port() == 0 {
		return errors.New("the port must be from 1 to 65535")
	}
	return nil
}

// Memory returns about the most bytes that [Run] takes, which is none for options that it refuses.
func (o Options) Memory() int {
	if o.Complete() != nil {
		return 0
	}
	return o.request(0).memory() + patternLen + o.QPs*clientQPMemory
}

func (o Options) request(session uint64) request {
	trips := o.Latency || o.Verify
	return request{Session: session, Op: o.Op, Size: o.Size, QPs: o.QPs, RoundTrips: trips, Unsignalled: trips && !o.Signalled}
}

func (r request) check() error {
	switch {
	case !slices.Contains(Ops, r.Op):
		return fmt.Errorf("unknown operation %q: choose write, read, send or atomic", r.Op)
	case r.Op == Atomic && r.Size != atomicSize:
		return fmt.Errorf("atomics are always 8 bytes, not %d", r.Size)
	case r.Size < 1 || r.Size > maxSize:
		return fmt.Errorf("the size is %d, and must be between 1 and %d", r.Size, maxSize)
	case r.QPs < 1 || r.QPs > maxQPs:
		return fmt.Errorf("the number of QPs is %d, and must be between 1 and %d", r.QPs, maxQPs)
	case r.RoundTrips && 2*int64(r.Size)*int64(r.QPs) > maxMemory:
		return fmt.Errorf("timing or verifying %d QPs at %d bytes needs more than %d MiB: use fewer or smaller", r.QPs, r.Size, maxMemory>>20)
	}
	return nil
}

// Progress is the state of a run, reported a few times a second.
type Progress struct {
	Elapsed time.Duration `json:"elapsed"`
	// GbitPerS and MsgsPerS are the rates since the last report.
	GbitPerS float64 `json:"gbit_per_s"`
	MsgsPerS float64 `json:"msgs_per_s"`
}

// Result is the outcome of a run. Rates count the payload of completed messages.
type Result struct {
	Op       Op      `json:"op"`
	Size     int     `json:"size"`
	QPs      int     `json:"qps"`
	PathMTU  int     `json:"path_mtu"`
	Seconds  float64 `json:"seconds"`
	Messages uint64  `json:"messages"`
	GbitPerS float64 `json:"gbit_per_s"`
	MsgsPerS float64 `json:"msgs_per_s"`
	// Retransmits counts the request packets that the client sent again.
	Retransmits uint64 `json:"retransmits"`
	// The fewest and the most messages that one QP completed.
	QPMinMessages uint64 `json:"qp_min_messages"`
	QPMaxMessages uint64 `json:"qp_max_messages"`

	RTTP50us float64 `json:"rtt_p50_us,omitzero"`
	RTTP99us float64 `json:"rtt_p99_us,omitzero"`
	RTTMaxus float64 `json:"rtt_max_us,omitzero"`
	Verified bool    `json:"verified"`
}

func rates(messages uint64, size int, d time.Duration) (gbitPerS, msgsPerS float64) {
	if d <= 0 {
		return 0, 0
	}
	msgsPerS = float64(messages) / d.Seconds()
	return msgsPerS * float64(size) * 8 / 1e9, msgsPerS
}
