// Package ladder is the notation of the tests that play a QP's peer packet by packet.
package ladder

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/roce"
)

// Both directions start just before the wrap, and the tests count from there.
const (
	OutPSN roce.PSN = 0xfffffe // the QP's first request
	InPSN  roce.PSN = 0xfffffd // the first request to it
)

// Describe gives the opcode, the relative PSN, the payload's length, the length
// asked for, and "!" for AckReq.
func Describe(p roce.Packet) string {
	t, first := p.Opcode.Traits(), OutPSN
	if t.Any(roce.IsResponse) {
		first = InPSN
	}
	text := fmt.Sprintf("%s %d", strings.TrimPrefix(p.Opcode.String(), "RC_"), p.PSN.Sub(first))
	switch {
	case p.Opcode == roce.CNP:
		return "CNP"
	case p.Opcode.Service() == roce.ServiceUD:
		text = p.Opcode.String()
	case p.Opcode == roce.Ack && p.Syndrome.IsRNR():
		return fmt.Sprintf("RNR %d", p.PSN.Sub(first))
	case p.Opcode == roce.Ack && !p.Syndrome.IsAck():
		return fmt.Sprintf("NAK %#x %d", uint8(p.Syndrome), p.PSN.Sub(first))
	case p.Opcode == roce.ReadRequest:
		text += fmt.Sprintf(" for %d", p.Length)
	}
	if len(p.Payload) > 0 {
		text += fmt.Sprintf(" [%d]", len(p.Payload))
	}
	if p.AckReq {
		text += "!"
	}
	return text
}

// Ack is an ACK.
func Ack(psn roce.PSN) roce.Packet { return Nak(roce.SyndromeAck, psn) }

// Nak is an acknowledgement with that syndrome.
func Nak(s roce.Syndrome, psn roce.PSN) roce.Packet {
	return roce.Packet{Opcode: roce.Ack, Syndrome: s, PSN: psn}
}

// Data is a packet with n bytes, each one more than its PSN, that asks for an ACK if it is last.
func Data(op roce.Opcode, psn roce.PSN, n int) roce.Packet {
	return roce.Packet{
		Opcode: op, PSN: psn, Payload: slices.Repeat([]byte{byte(psn + 1)}, n),
		AckReq: op.Traits()&(roce.IsLast|roce.IsResponse) == roce.IsLast,
	}
}
