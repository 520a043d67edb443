package roce

// keepAliveAddr, "keepaliv" in ASCII, marks a keep-alive. An empty WRITE has no use for an address.
const keepAliveAddr = 0x6b656570616c6976

// KeepAlive returns the packet by which gorxe asks whether an RC QP is still there: an
// empty WRITE. psn must have been acknowledged, or precede the first. Any responder then
// takes the packet for a duplicate, which it acknowledges and does not execute.
func KeepAlive(destQP uint32, psn PSN) Packet {
	return Packet{Opcode: WriteOnly, PKey: DefaultPKey, DestQP: destQP, PSN: psn, AckReq: true, Addr: keepAliveAddr}
}

// IsKeepAlive reports whether p comes from [KeepAlive].
func (p *Packet) IsKeepAlive() bool {
	return p.Opcode == WriteOnly && p.Addr == keepAliveAddr && p.Length == 0
}
