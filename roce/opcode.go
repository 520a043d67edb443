package roce

import "fmt"

// Opcode is the first byte of a packet: a [Service] in the top three bits and
// an operation in the rest.
type Opcode uint8

// Service is the transport service of an opcode.
type Service uint8

// The services that RoCEv2 peers use.
const (
	ServiceRC  Service = 0x00
	ServiceUC  Service = 0x20
	ServiceUD  Service = 0x60
	ServiceCNP Service = 0x80
)

// The operations. Each is also its own RC opcode; [Opcode.In] gives the UC and UD ones.
const (
	SendFirst          Opcode = 0x00
	SendMiddle         Opcode = 0x01
	SendLast           Opcode = 0x02
	SendLastImm        Opcode = 0x03
	SendOnly           Opcode = 0x04
	SendOnlyImm        Opcode = 0x05
	WriteFirst         Opcode = 0x06
	WriteMiddle        Opcode = 0x07
	WriteLast          Opcode = 0x08
	WriteLastImm       Opcode = 0x09
	WriteOnly          Opcode = 0x0a
	WriteOnlyImm       Opcode = 0x0b
	ReadRequest        Opcode = 0x0c
	ReadResponseFirst  Opcode = 0x0d
	ReadResponseMiddle Opcode = 0x0e
	ReadResponseLast   Opcode = 0x0f
	ReadResponseOnly   Opcode = 0x10
	Ack                Opcode = 0x11
	AtomicAck          Opcode = 0x12
	CompareSwap        Opcode = 0x13
	FetchAdd           Opcode = 0x14
	SendLastInvalidate Opcode = 0x16
	SendOnlyInvalidate Opcode = 0x17
	Flush              Opcode = 0x1c
	AtomicWrite        Opcode = 0x1d

	// CNP is the congestion notification packet.
	CNP Opcode = 0x81
)

// Traits says which headers follow an opcode's BTH and what the packet does.
type Traits uint32

// The traits of opcodes. The headers are listed in their order on the wire.
const (
	HasDETH Traits = 1 << iota
	HasFETH
	HasRETH
	HasAtomicETH
	HasAETH
	HasAtomicAckETH
	HasImm
	HasIETH
	HasPayload // the packet may carry data

	IsFirst    // the packet starts a message
	IsLast     // the packet ends a message
	IsResponse // the packet goes from the responder to the requester
	IsSend     // part of a SEND
	IsWrite    // part of an RDMA WRITE
	IsRead     // an RDMA READ request or response
	IsAtomic   // a compare-and-swap or fetch-and-add, or the answer to one

	isOnly = IsFirst | IsLast
)

// Any reports whether t has at least one of the traits in mask.
func (t Traits) Any(mask Traits) bool { return t&mask != 0 }

type opcodeInfo struct {
	name      string
	traits    Traits
	headerLen int
}

var opcodes = opcodeTable()

func opcodeTable() *[256]opcodeInfo {
	const (
		send     = IsSend | HasPayload
		write    = IsWrite | HasPayload
		response = IsRead | IsResponse | HasPayload
	)
	rc := map[Opcode]struct {
		name   string
		traits Traits
	}{
		SendFirst:          {"SEND_FIRST", send | IsFirst},
		SendMiddle:         {"SEND_MIDDLE", send},
		SendLast:           {"SEND_LAST", send | IsLast},
		SendLastImm:        {"SEND_LAST_IMM", send | IsLast | HasImm},
		SendOnly:           {"SEND_ONLY", send | isOnly},
		SendOnlyImm:        {"SEND_ONLY_IMM", send | isOnly | HasImm},
		WriteFirst:         {"WRITE_FIRST", write | IsFirst | HasRETH},
		WriteMiddle:        {"WRITE_MIDDLE", write},
		WriteLast:          {"WRITE_LAST", write | IsLast},
		WriteLastImm:       {"WRITE_LAST_IMM", write | IsLast | HasImm},
		WriteOnly:          {"WRITE_ONLY", write | isOnly | HasRETH},
		WriteOnlyImm:       {"WRITE_ONLY_IMM", write | isOnly | HasRETH | HasImm},
		ReadRequest:        {"READ_REQUEST", IsRead | isOnly | HasRETH},
		ReadResponseFirst:  {"READ_RESPONSE_FIRST", response | IsFirst | HasAETH},
		ReadResponseMiddle: {"READ_RESPONSE_MIDDLE", response},
		ReadResponseLast:   {"READ_RESPONSE_LAST", response | IsLast | HasAETH},
		ReadResponseOnly:   {"READ_RESPONSE_ONLY", response | isOnly | HasAETH},
		Ack:                {"ACK", IsResponse | isOnly | HasAETH},
		AtomicAck:          {"ATOMIC_ACK", IsAtomic | IsResponse | isOnly | HasAETH | HasAtomicAckETH},
		CompareSwap:        {"COMPARE_SWAP", IsAtomic | isOnly | HasAtomicETH},
		FetchAdd:           {"FETCH_ADD", IsAtomic | isOnly | HasAtomicETH},
		SendLastInvalidate: {"SEND_LAST_INV", send | IsLast | HasIETH},
		SendOnlyInvalidate: {"SEND_ONLY_INV", send | isOnly | HasIETH},
		Flush:              {"FLUSH", isOnly | HasFETH | HasRETH},
		AtomicWrite:        {"ATOMIC_WRITE", isOnly | HasRETH | HasPayload},
	}
	var table [256]opcodeInfo
	add := func(op Opcode, name string, t Traits) { table[op] = opcodeInfo{name, t, t.headerLen()} }
	for op, o := range rc {
		add(op, "RC_"+o.name, o.traits)
		if op <= WriteOnlyImm {
			add(op.In(ServiceUC), "UC_"+o.name, o.traits)
		}
		if op == SendOnly || op == SendOnlyImm {
			add(op.In(ServiceUD), "UD_"+o.name, o.traits|HasDETH)
		}
	}
	add(CNP, "CNP", isOnly|HasPayload)
	return &table
}

func (t Traits) headerLen() int {
	n := bthLen
	for i, size := range [...]int{dethLen, fethLen, rethLen, atomicETHLen, aethLen, atomicAckLen, immLen, iethLen} {
		if t.Any(1 << i) {
			n += size
		}
	}
	return n
}

// Service returns the transport service that o belongs to.
func (o Opcode) Service() Service { return Service(o & 0xe0) }

// Operation returns o without its service, for comparison with constants such as [SendOnly].
func (o Opcode) Operation() Opcode { return o & 0x1f }

// In returns the opcode of o's operation in service s.
func (o Opcode) In(s Service) Opcode { return o.Operation() | Opcode(s) }

// Valid reports whether o is an opcode of RC, UC or UD, or the CNP.
func (o Opcode) Valid() bool { return opcodes[o].traits != 0 }

// Traits returns the traits of o, or none if it is not valid.
func (o Opcode) Traits() Traits { return opcodes[o].traits }

// HeaderLen returns the size of the BTH and the extension headers that o needs.
func (o Opcode) HeaderLen() int { return max(opcodes[o].headerLen, bthLen) }

// String returns a name such as "RC_SEND_ONLY".
func (o Opcode) String() string {
	if !o.Valid() {
		return fmt.Sprintf("OPCODE_0x%02x", uint8(o))
	}
	return opcodes[o].name
}

// String returns "RC", "UC", "UD" or "CNP".
func (s Service) String() string {
	switch s {
	case ServiceRC:
		return "RC"
	case ServiceUC:
		return "UC"
	case ServiceUD:
		return "UD"
	case ServiceCNP:
		return "CNP"
	}
	return fmt.Sprintf("SERVICE_0x%02x", uint8(s))
}
