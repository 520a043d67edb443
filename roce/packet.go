package roce

import "encoding/binary"

const (
	bthLen       = 12
	dethLen      = 8
	fethLen      = 4
	rethLen      = 16
	atomicETHLen = 28
	aethLen      = 4
	atomicAckLen = 8
	immLen       = 4
	iethLen      = 4

	low24 = 1<<24 - 1
)

var be = binary.BigEndian

// The defined bits of [Packet.FlushType].
const (
	FlushGlobal     = 1 << 0 // the placement type for global visibility
	FlushPersistent = 1 << 1 // the placement type for persistence
	FlushRegion     = 1 << 4 // the selectivity level for a whole region, where 0 is a range

	// FlushPlacementMask and FlushSelectivityMask cover the two fields, with their undefined bits.
	FlushPlacementMask   = 0x0f
	FlushSelectivityMask = 0x30
)

// Packet is the transport part of a RoCEv2 packet. The opcode's [Traits] say
// which fields after the BTH are on the wire; the others are ignored when
// encoding and zero after parsing. Other reserved bits are sent as zeros.
//
//	write := roce.Packet{Opcode: roce.WriteOnly, DestQP: 17, Addr: 0x1000, RKey: 7, Length: 5, Payload: []byte("hello")}
//	transport := write.Append(nil, &h)
type Packet struct {
	// The base transport header (BTH).
	Opcode    Opcode
	Solicited bool
	MigReq    bool
	Version   uint8
	PKey      uint16
	FECN      bool
	BECN      bool
	Reserved  uint8 // the six bits after BECN, which some adapters set and the ICRC leaves out
	AckReq    bool
	DestQP    uint32
	PSN       PSN

	QKey  uint32 // DETH
	SrcQP uint32 // DETH

	FlushType uint32 // FETH: selectivity level and placement type, such as FlushGlobal

	Addr   uint64 // RETH and AtomicETH
	RKey   uint32 // RETH and AtomicETH; in an IETH, the key to invalidate
	Length uint32 // RETH

	SwapAdd uint64 // AtomicETH
	Compare uint64 // AtomicETH

	Syndrome Syndrome // AETH
	MSN      uint32   // AETH
	Original uint64   // AtomicAckETH

	Imm uint32 // ImmDt, read as a big-endian number

	// Payload is the data without its padding. After Parse it points into the
	// bytes that were parsed; Append copies it.
	Payload []byte
}

// Parse decodes transport, the bytes from the BTH to the ICRC, which it does
// not check. Payload points into transport. If there is a whole BTH its fields
// are set even when Parse fails, so that a tool can show the packet.
func (p *Packet) Parse(transport []byte) error {
	*p = Packet{}
	b := transport
	if len(b) < bthLen {
		return ErrTruncated
	}
	p.Opcode = Opcode(b[0])
	p.Solicited, p.MigReq, p.Version = b[1]&0x80 != 0, b[1]&0x40 != 0, b[1]&0x0f
	p.PKey = be.Uint16(b[2:])
	p.FECN, p.BECN, p.DestQP = b[4]&0x80 != 0, b[4]&0x40 != 0, be.Uint32(b[4:])&low24
	p.Reserved = b[4] & 0x3f
	p.AckReq, p.PSN = b[8]&0x80 != 0, PSN(be.Uint32(b[8:]))&MaxPSN
	if !p.Opcode.Valid() {
		return ErrOpcode
	}
	start, end := p.Opcode.HeaderLen(), len(b)-ICRCLen-int(b[1]>>4&3)
	if end < start {
		return ErrTruncated
	}
	if start > bthLen {
		p.parseExtensions(b[bthLen:])
	}
	p.Payload = b[start:end]
	return nil
}

func (p *Packet) parseExtensions(b []byte) {
	t := p.Opcode.Traits()
	if t.Any(HasDETH) {
		p.QKey, p.SrcQP, b = be.Uint32(b), be.Uint32(b[4:])&low24, b[dethLen:]
	}
	if t.Any(HasFETH) {
		p.FlushType, b = be.Uint32(b), b[fethLen:]
	}
	if t.Any(HasRETH) {
		p.Addr, p.RKey, p.Length, b = be.Uint64(b), be.Uint32(b[8:]), be.Uint32(b[12:]), b[rethLen:]
	}
	if t.Any(HasAETH) {
		p.Syndrome, p.MSN, b = Syndrome(b[0]), be.Uint32(b)&low24, b[aethLen:]
	}
	switch { // at most one of these, and it comes last
	case t.Any(HasAtomicETH):
		p.Addr, p.RKey, p.SwapAdd, p.Compare = be.Uint64(b), be.Uint32(b[8:]), be.Uint64(b[12:]), be.Uint64(b[20:])
	case t.Any(HasAtomicAckETH):
		p.Original = be.Uint64(b)
	case t.Any(HasImm):
		p.Imm = be.Uint32(b)
	case t.Any(HasIETH):
		p.RKey = be.Uint32(b)
	}
}

// Append appends the packet from its BTH to its ICRC, which depends on the
// header h that will carry it.
func (p *Packet) Append(b []byte, h *Header) []byte {
	start := len(b)
	b = append(p.AppendHeaders(b, len(p.Payload)), p.Payload...)
	b = append(b, make([]byte, PadLen(len(p.Payload))+ICRCLen)...)
	Seal(h, b[start:])
	return b
}

// AppendHeaders appends only the transport headers, for a payload of payloadLen
// bytes that the caller writes in place, followed by [PadLen] zeros and room
// for the ICRC, which [Seal] fills in.
func (p *Packet) AppendHeaders(b []byte, payloadLen int) []byte {
	b = append(b, byte(p.Opcode), bit(p.Solicited, 7)|bit(p.MigReq, 6)|byte(PadLen(payloadLen))<<4|p.Version&0x0f)
	b = be.AppendUint16(b, p.PKey)
	b = be.AppendUint32(b, uint32(bit(p.FECN, 7)|bit(p.BECN, 6)|p.Reserved&0x3f)<<24|p.DestQP&low24)
	b = be.AppendUint32(b, uint32(bit(p.AckReq, 7))<<24|uint32(p.PSN&MaxPSN))
	t := p.Opcode.Traits()
	if t.Any(HasDETH) {
		b = be.AppendUint32(be.AppendUint32(b, p.QKey), p.SrcQP&low24)
	}
	if t.Any(HasFETH) {
		b = be.AppendUint32(b, p.FlushType)
	}
	if t.Any(HasRETH) {
		b = be.AppendUint32(be.AppendUint32(be.AppendUint64(b, p.Addr), p.RKey), p.Length)
	}
	if t.Any(HasAETH) {
		b = be.AppendUint32(b, uint32(p.Syndrome)<<24|p.MSN&low24)
	}
	switch {
	case t.Any(HasAtomicETH):
		b = be.AppendUint32(be.AppendUint64(b, p.Addr), p.RKey)
		b = be.AppendUint64(be.AppendUint64(b, p.SwapAdd), p.Compare)
	case t.Any(HasAtomicAckETH):
		b = be.AppendUint64(b, p.Original)
	case t.Any(HasImm):
		b = be.AppendUint32(b, p.Imm)
	case t.Any(HasIETH):
		b = be.AppendUint32(b, p.RKey)
	}
	return b
}

// PadLen returns how many zeros follow a payload of n bytes.
func PadLen(n int) int { return -n & 3 }

func bit(set bool, position int) byte {
	if set {
		return 1 << position
	}
	return 0
}
