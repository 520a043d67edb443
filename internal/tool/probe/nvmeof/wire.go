package nvmeof

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

var le = binary.LittleEndian

// Opcodes, and what their first arguments select.
const (
	opRead = 0x02 // on an I/O queue

	opGetLogPage = 0x02
	logDiscovery = 0x70

	opIdentify         = 0x06
	identifyNamespace  = 0
	identifyController = 1
	identifyActive     = 2

	opSetFeatures = 0x09
	featureQueues = 7

	opKeepAlive = 0x18

	opFabrics      = 0x7f
	fabricsSet     = 0
	fabricsConnect = 1
	fabricsGet     = 4
)

// The controller's properties and their bits.
const (
	propertyCAP = 0x00

	propertyCC     = 0x14
	configShutdown = 1 << 14

	propertyCSTS       = 0x1c
	statusReady        = 1
	statusFatal        = 2
	statusShutdownMask = 3 << 2
	statusShutdownDone = 2 << 2
)

const (
	completionSize = 16
	pageSize       = 4096
	maxTransfer    = 2 * ulp.MaxBlockSize

	// In the data and the result of Connect.
	anyController             = 0xffff
	offsetSubsystemNQN        = 256
	offsetHostNQN             = 512
	resultNeedsAuthentication = 3 << 17
)

type command [64]byte

// newCommand makes a command with no data. second is its namespace or its fabrics
// type, and words are its arguments from dword 10 on.
func newCommand(op byte, second uint32, words ...uint32) *command {
	c := &command{0: op, 1: 0x40, 39: 0x40} // a keyed descriptor
	le.PutUint32(c[4:], second)
	for i, word := range words {
		le.PutUint32(c[40+4*i:], word)
	}
	return c
}

func (c *command) setData(at rxe.Remote, length int) {
	le.PutUint64(c[24:], at.Addr)
	le.PutUint32(c[32:], uint32(length)) // three bytes: the key takes the fourth
	le.PutUint32(c[35:], at.RKey)
}

type completion struct {
	result uint64
	id     uint16
	status status
}

func parseCompletion(b []byte) (completion, error) {
	if len(b) != completionSize {
		return completion{}, ulp.Malformed("an NVMe completion has %d bytes, not %d", len(b), completionSize)
	}
	return completion{le.Uint64(b), le.Uint16(b[12:]), status(le.Uint16(b[14:]) >> 1 & 0x7ff)}, nil
}

// status is a status code and, above it, its type.
type status uint16

var statuses = map[status]string{
	0x001: "invalid opcode",
	0x002: "invalid field in the command",
	0x004: "data transfer error",
	0x006: "internal error",
	0x00b: "invalid namespace or format",
	0x00c: "command out of sequence",
	0x015: "operation denied",
	0x019: "the keep-alive timer has expired",
	0x080: "block address out of range",
	0x082: "the namespace is not ready",
	0x083: "another host has reserved the namespace",
	0x109: "invalid log page",
	0x180: "incompatible format",
	0x181: "the controller is busy",
	0x182: "invalid parameter",
	0x183: "discovery must be run again",
	0x191: "authentication is required, which the probe does not offer",
	0x281: "unrecovered read error",
	0x286: "access denied",
	0x301: "this path to the namespace is lost",
	0x302: "the namespace is inaccessible on this path",
	0x303: "this path to the namespace is changing state",
}

func (s status) String() string {
	return fmt.Sprintf("%s (status %#x)", cmp.Or(statuses[s], "unknown status"), uint16(s))
}

func connectRefusal(done completion, subsystem, host string) error {
	const invalidParameter, invalidHost, inData = 0x182, 0x184, 1 << 16
	words, field := done.status.String(), done.result&(inData|0xffff)
	switch {
	case done.status == invalidParameter && field == inData|offsetSubsystemNQN:
		words = fmt.Sprintf("no subsystem %q on this port; leave out --target to list them", subsystem)
	case done.status == invalidParameter && field == inData|offsetHostNQN:
		words = fmt.Sprintf("%q is not a valid host NQN", host)
	case done.status == invalidHost:
		words = fmt.Sprintf("host %q is not allowed on this subsystem", host)
	}
	return errors.New("NVMe-oF login rejected: " + words)
}

func queueRefusal(b []byte) error {
	reasons := []string{
		1: "invalid length", "invalid format", "invalid queue ID", "invalid send queue size", "invalid receive queue size",
		"no resources", "invalid inbound read depth", "invalid outbound read depth", "invalid controller ID",
	}
	words := "no known reason; check that the port is an NVMe-oF target's"
	if len(b) >= 4 && le.Uint16(b) == 0 && int(le.Uint16(b[2:])) < len(reasons) {
		words = cmp.Or(reasons[le.Uint16(b[2:])], words)
	}
	return errors.New("NVMe-oF queue rejected: " + words)
}

// parseUUIDNQN returns the UUID that a host NQN is made from, if it is.
func parseUUIDNQN(nqn string) ([]byte, bool) {
	text, ok := strings.CutPrefix(nqn, uuidNQN)
	uuid, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	return uuid, ok && err == nil && len(uuid) == 16
}

// capabilities is the property CAP.
type capabilities uint64

// configuration enables the controller, with the NVM command set, its smallest
// page size and the standard sizes of queue entries.
func (c capabilities) configuration() uint32 { return 0x00460001 | uint32(c>>48&0xf)<<7 }

func parseController(b []byte) (id ulp.Identity, discovery bool, err error) {
	if len(b) < pageSize {
		return id, false, ulp.Malformed("the NVMe controller's description has %d bytes", len(b))
	}
	return ulp.Identity{
		Serial: ulp.Text(b[4:24]), Model: ulp.Text(b[24:64]), Revision: ulp.Text(b[64:72]),
		Version: fmt.Sprintf("NVMe %d.%d", le.Uint16(b[82:]), b[81]),
	}, b[111] == 2, nil
}

func parseNamespaceList(b []byte) (ids []uint32) {
	for ; len(b) >= 4 && le.Uint32(b) != 0; b = b[4:] {
		ids = append(ids, le.Uint32(b))
	}
	return ids
}

type namespace struct {
	ulp.Disk
	id uint32
	// stride is the size of a block with the metadata that travels inside it.
	stride int
}

func parseNamespace(b []byte, id uint32) (namespace, error) {
	if len(b) < pageSize {
		return namespace{}, ulp.Malformed("the NVMe namespace's description has %d bytes", len(b))
	}
	index := int(b[26]&0x0f | b[26]&0x60>>1)
	if index > int(b[25]) {
		return namespace{}, ulp.Malformed("namespace %d uses block format %d of %d", id, index, int(b[25])+1)
	}
	format := b[128+4*index:]
	ns := namespace{id: id, Disk: ulp.Disk{Name: fmt.Sprint("namespace ", id), Blocks: le.Uint64(b), BlockSize: 1 << min(format[2], 31)}}
	if err := ns.Check(); err != nil {
		return namespace{}, err
	}
	if ns.stride = int(ns.BlockSize); b[26]&0x10 != 0 {
		ns.stride += int(le.Uint16(format))
	}
	if ns.FirstBlocks()*ns.stride > maxTransfer {
		return namespace{}, ulp.Malformed("namespace %d has %d bytes of metadata to a block", id, le.Uint16(format))
	}
	return ns, nil
}

func (ns *namespace) withoutMetadata(b []byte) (data []byte) {
	for block := range slices.Chunk(b, ns.stride) {
		data = append(data, block[:min(len(block), int(ns.BlockSize))]...)
	}
	return data
}
