package peer

import (
	"cmp"
	"fmt"
	"math/bits"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// shownBytes is how much data a line has.
const shownBytes = 8

// ready returns the first line, which has every number that the host must use.
func (p *peer) ready(local netip.Addr, path rxe.AHAttr, reply bool) Line {
	own := p.dev.Port().Interface
	for _, e := range p.dev.GIDs() {
		if e.Index == path.GIDIndex {
			own = e.Interface
		}
	}
	text := fmt.Sprintf("%v QP %#x at %v, %v on %s, path MTU %d; ", qpTypes[p.Type], p.QPN, local, own.MAC, own.Name, int(p.MTU))
	if p.Type == "ud" {
		text += fmt.Sprintf("Q_Key %#x", p.QKey)
	} else {
		text += fmt.Sprintf("%s at %#x with R_Key %#x; expects PSN %#x from %v", plural.Count(p.Size, "byte"), p.VA, p.RKey, p.RemotePSN, p.Host)
	}
	switch {
	case len(p.Ops) == 0 && p.Type != "rc":
	case reply:
		text += fmt.Sprintf("; answers QP %#x at the MAC that its frames come from, as it does not answer ARP", p.RemoteQPN)
	default:
		text += fmt.Sprintf("; sends to QP %#x at %v from PSN %#x on", p.RemoteQPN, path.DestMAC, p.PSN)
	}
	return Line{Type: Ready, Src: local, Dst: p.Host, SrcMAC: own.MAC, Detail: text}
}

func (l *log) describe(s *diagnose.Sighting, p *roce.Packet, seen taken) Line {
	line := Line{Type: Received, Src: s.Header.Src, Dst: s.Header.Dst, SrcMAC: s.Header.SrcMAC}
	var shown dissect.Packet
	if shown.Set(time.Time{}, &s.Header, s.Transport); shown.HasBTH {
		line.Opcode, line.QPN, line.PSN = p.Opcode.String(), new(p.DestQP), new(uint32(p.PSN))
	}
	switch {
	case s.Sent:
		line.Type = Sent
	case s.Reason != drop.None:
		shown.ICRC, shown.Malformed = dissect.ICRCUnchecked, "" // The detail has them.
		line.Reason, line.Detail = s.Reason.String(), l.explainDrop(s, p)
	case p.DestQP == roce.GSIQPN:
		line.Detail = "for the connection manager, which has no part in this QP"
	case p.DestQP != l.o.QPN:
		line.Detail = fmt.Sprintf("for another QP of the device; this one is %#x", l.o.QPN)
	case seen.mismatch != "":
		line.Reason, line.Detail = WrongData, seen.mismatch
	default:
		line.Detail = l.explainTaken(s, p, seen)
	}
	if line.Text = shown.String(); s.Header.VLAN != 0 {
		line.Text += fmt.Sprintf(" vlan=%d priority=%d", s.Header.VLAN&0xfff, s.Header.VLAN>>13)
	}
	switch {
	case !l.o.Frames || s.Reason == drop.ForeignFrame:
	case s.ByLink && s.Frame != nil:
		line.Frame = s.AppendFrame(nil)
	case s.Header.Dst.IsValid():
		line.Frame = append(append(s.Header.AppendFrame(nil, len(s.Transport)), s.Transport...), make([]byte, s.Header.Surplus)...)
	}
	return line
}

// explainDrop adds to the device's explanation what only the fixed numbers tell.
func (l *log) explainDrop(s *diagnose.Sighting, p *roce.Packet) string {
	o, t := &l.o, p.Opcode.Traits()
	text := cmp.Or(s.Detail(), s.Reason.Meaning())
	if s.ByQP && p.DestQP != o.QPN { // It has reached another QP of a daemon, which has other numbers.
		return text
	}
	switch s.Reason {
	case drop.UnknownQP:
		why := diagnose.Swapped(uint64(p.DestQP), uint64(o.QPN), 3)
		if p.DestQP == o.RemoteQPN {
			why = ": that is the sender's own"
		}
		return fmt.Sprintf("the destination QP is %#x, and should be %#x%s", p.DestQP, o.QPN, why)
	case drop.AccessDenied:
		if !t.Any(roce.HasRETH | roce.HasAtomicETH) {
			break
		}
		if p.RKey != o.RKey {
			text = fmt.Sprintf("the R_Key is %#x, and should be %#x%s", p.RKey, o.RKey, diagnose.Swapped(uint64(p.RKey), uint64(o.RKey), 4))
		} else if p.Addr-o.VA >= uint64(o.Size) && bits.ReverseBytes64(p.Addr)-o.VA < uint64(o.Size) {
			text += ": the address's bytes are in the wrong order"
		} else if p.Length > uint32(o.Size) && bits.ReverseBytes32(p.Length) <= uint32(o.Size) {
			text += ": the length's bytes are in the wrong order"
		}
	case drop.InvalidRequest:
		if n := len(p.Payload); t.Any(roce.IsWrite) && t.Any(roce.IsFirst) && t.Any(roce.IsLast) && int(p.Length) != n {
			why := diagnose.Swapped(uint64(p.Length), uint64(n), 4)
			if pad := roce.PadLen(int(p.Length)); int(p.Length)+pad == n {
				why = fmt.Sprintf(": the BTH's pad count should be %d", pad)
			}
			text = fmt.Sprintf("the RETH's length is %d, and the packet has %d bytes of data%s", p.Length, n, why)
		}
	default:
		return text
	}
	if o.Type == "rc" && s.ByQP {
		text += fmt.Sprintf("; an adapter's QP would now fail, but this one expects a new message with PSN %#x", uint32(s.NextPSN))
	}
	return text
}

// explainTaken says what the QP has done with a packet.
func (l *log) explainTaken(s *diagnose.Sighting, p *roce.Packet, seen taken) string {
	t, size := p.Opcode.Traits(), plural.Count(len(p.Payload), "byte")
	var done string
	switch {
	case p.Opcode == roce.CNP:
		return "a congestion notification"
	case p.Opcode == roce.Ack && !p.Syndrome.IsAck():
		return fmt.Sprintf("the host has not taken PSN %#x: %v", uint32(p.PSN), p.Syndrome)
	case t.Any(roce.IsResponse):
		return fmt.Sprintf("answers PSN %#x%s", uint32(p.PSN), showData(p.Payload))
	case t.Any(roce.IsWrite):
		done = fmt.Sprintf("wrote %s at %#x%s", size, l.message.addr+uint64(seen.offset), l.describeData(p.Payload))
	case t.Any(roce.IsSend):
		done = "received " + size + l.describeData(p.Payload)
	case p.Opcode == roce.ReadRequest:
		done = fmt.Sprintf("read %s at %#x", plural.Count(int(p.Length), "byte"), p.Addr)
	default:
		done = fmt.Sprintf("executed at %#x", p.Addr)
	}
	switch {
	case l.o.Type == "ud":
		return done
	case p.PSN != l.expected:
		done = fmt.Sprintf("PSN %#x was expected, but UC starts afresh with any first packet; %s", uint32(l.expected), done)
	case l.o.Type == "rc" && t.Any(roce.IsSend|roce.IsWrite) && t.Any(roce.IsLast) && !p.AckReq:
		done += "; its AckReq bit is clear, so it need not be acknowledged"
	}
	return fmt.Sprintf("%s; expects PSN %#x", done, uint32(s.NextPSN))
}

// describeData is for data that has passed the check, if there is one.
func (l *log) describeData(data []byte) string {
	if l.o.Expect != "" && len(data) > 0 {
		return showData(data) + " as expected"
	}
	return showData(data)
}

func showData(data []byte) string {
	switch {
	case len(data) == 0:
		return ""
	case len(data) > shownBytes:
		return fmt.Sprintf(" (% x ...)", data[:shownBytes])
	}
	return fmt.Sprintf(" (% x)", data)
}
