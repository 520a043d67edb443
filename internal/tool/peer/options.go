package peer

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// MaxSize is the largest memory.
	MaxSize = 64 << 20

	atomicLen = 8
)

// Options describe the QP, its memory and what it asks of the host.
type Options struct {
	Host netip.Addr `json:"host"`
	// MAC is the next hop's, or zero to ask by ARP or neighbour discovery.
	MAC  roce.MAC   `json:"mac,omitzero"`
	DSCP dscp.Value `json:"dscp,omitzero"`
	// Type is "rc", "uc" or "ud".
	Type string `json:"type"`
	// MTU is the path MTU, or 0 for the largest that the interface allows.
	MTU roce.MTU `json:"mtu,omitzero"`

	QPN       uint32 `json:"qpn"`
	RemoteQPN uint32 `json:"remote_qpn"`
	// PSN is the first that the QP sends, and RemotePSN the first that it expects.
	PSN       uint32 `json:"psn"`
	RemotePSN uint32 `json:"remote_psn"`
	QKey      uint32 `json:"qkey"`

	// The memory has Size bytes at VA. It starts as Pattern or zeros, with Fill on top.
	RKey    uint32  `json:"rkey"`
	VA      uint64  `json:"va"`
	Size    int     `json:"size"`
	Pattern Pattern `json:"pattern,omitzero"`
	Fill    []byte  `json:"-"`
	// ReceiveAt is where in the memory each SEND is stored. Nil keeps them out of it.
	ReceiveAt *uint64 `json:"receive_at,omitzero"`
	// Expect is what the data of every message from the host must be.
	Expect Pattern `json:"expect,omitzero"`

	// Ops are the requests to make, one at a time, by the names in [OpNames].
	Ops        []string `json:"ops,omitzero"`
	Length     int      `json:"length"`
	RemoteRKey uint32   `json:"remote_rkey"`
	RemoteVA   uint64   `json:"remote_va"`
	Imm        uint32   `json:"imm"`
	Add        uint64   `json:"add"`
	Compare    uint64   `json:"compare"`
	Swap       uint64   `json:"swap"`
	// AckTimeout is the wait before a request is sent again.
	AckTimeout time.Duration `json:"ack_timeout"`

	// Count is how often to make the Ops or, without any, how many of the host's requests
	// end the run. With 0 a responder goes on until it is stopped.
	Count   int           `json:"count,omitzero"`
	Timeout time.Duration `json:"timeout,omitzero"`

	// Frames asks for the bytes of each frame, and KeepMemory for the memory at the end.
	Frames     bool `json:"frames,omitzero"`
	KeepMemory bool `json:"keep_memory,omitzero"`
}

var (
	qpTypes = map[string]rxe.QPType{"rc": rxe.RC, "uc": rxe.UC, "ud": rxe.UD}
	// ops has the requests. Each exists on the types up to upTo, in the order RC, UC, UD.
	ops = map[string]struct {
		op   rxe.Op
		upTo rxe.QPType
	}{
		"send": {rxe.OpSend, rxe.UD}, "send-imm": {rxe.OpSendImm, rxe.UD},
		"write": {rxe.OpWrite, rxe.UC}, "write-imm": {rxe.OpWriteImm, rxe.UC},
		"read": {rxe.OpRead, rxe.RC}, "fetch-add": {rxe.OpFetchAdd, rxe.RC}, "compare-swap": {rxe.OpCompareSwap, rxe.RC},
	}
)

// OpNames lists the requests.
func OpNames() string { return strings.Join(slices.Sorted(maps.Keys(ops)), ", ") }

// Memory returns the most bytes that a run takes.
func (o Options) Memory() int {
	const copies = 6 // the memory, the receive buffer, the fill, and the result as JSON
	return copies*min(max(o.Size, 0), MaxSize) + 3*maxBacklog
}

// Validate checks the options, and names them as the flags do.
func (o Options) Validate() error {
	const largestQPN = roce.MulticastQPN - 1
	t, known := qpTypes[o.Type]
	switch {
	case !o.Host.IsValid():
		return errors.New("HOST is missing")
	case !known:
		return fmt.Errorf("--type is %q, and must be rc, uc or ud", o.Type)
	case o.QPN <= roce.GSIQPN || o.QPN > largestQPN:
		return fmt.Errorf("--qpn is %#x, and must be from 2 to %#x: 0 and 1 are for management", o.QPN, largestQPN)
	case o.RemoteQPN > largestQPN:
		return fmt.Errorf("--remote-qpn is %#x, and must be at most %#x", o.RemoteQPN, largestQPN)
	case max(o.PSN, o.RemotePSN) > uint32(roce.MaxPSN):
		return fmt.Errorf("--psn and --remote-psn have 24 bits, and %#x has more", max(o.PSN, o.RemotePSN))
	case o.MTU != 0 && !o.MTU.Valid():
		return fmt.Errorf("--mtu is %d, and must be 256, 512, 1024, 2048 or 4096", int(o.MTU))
	case o.MAC[0]&1 != 0:
		return fmt.Errorf("--mac is %v, which is a group's address and not one host's", o.MAC)
	case o.Size < 1 || o.Size > MaxSize:
		return fmt.Errorf("--size is %d, and must be from 1 byte to %d MiB", o.Size, MaxSize>>20)
	case o.VA > math.MaxUint64-uint64(o.Size):
		return fmt.Errorf("--size %d at --va %#x passes the end of the address space", o.Size, o.VA)
	case len(o.Fill) > o.Size:
		return fmt.Errorf("the file of --fill is longer than the memory's %d bytes; raise --size", o.Size)
	case o.ReceiveAt != nil && *o.ReceiveAt-o.VA >= uint64(o.Size):
		return fmt.Errorf("--receive-at is %#x, and must be in the memory, from %#x to %#x", *o.ReceiveAt, o.VA, o.VA+uint64(o.Size)-1)
	case o.Count < 0 || o.Timeout < 0 || o.AckTimeout <= 0:
		return errors.New("--count and --timeout cannot be negative, and --ack-timeout must be positive")
	case len(o.Ops) > 0 && (o.Length < 0 || o.Length > o.Size):
		return fmt.Errorf("--length is %d, and the memory has only %d bytes; raise --size", o.Length, o.Size)
	}
	for _, name := range o.Ops {
		switch op, known := ops[name]; {
		case !known:
			return fmt.Errorf("--op is %q, and must be one of %s", name, OpNames())
		case t > op.upTo:
			return fmt.Errorf("a %v QP has no %s; use --type rc", t, name)
		}
	}
	return errors.Join(o.Pattern.validate(), o.Expect.validate())
}

// ackTimeout returns the shortest timeout that a QP can have which is at least o.AckTimeout.
func (o Options) ackTimeout() roce.Timeout {
	t := roce.Timeout(1)
	for t < 31 && t.Duration() < o.AckTimeout {
		t++
	}
	return t
}
