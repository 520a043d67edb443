package diagnose

import (
	"fmt"
	"slices"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

const (
	etherTypeAt = 12
	etherIPv4   = 0x0800
	etherIPv6   = 0x86dd
	etherVLAN   = 0x8100
	etherQinQ   = 0x88a8
	vlanIDMask  = 0x0fff
)

// The EtherTypes that are a mistake.
const (
	EtherRoCEv1      = 0x8915
	EtherSwappedIPv4 = 0x0008
	EtherSwappedIPv6 = 0xdd86
)

// Broadcast is the MAC address of every host.
var Broadcast = roce.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// Refusal is a frame that a link has not passed on.
type Refusal struct {
	Reason drop.Reason
	// Packets is more than 1 for a super-frame.
	Packets int
	// Header has what could be read, with the tag that Frame lacks.
	Header roce.Header
	// Frame is the Ethernet frame, and Transport what follows its UDP header. Both are lent, and may be nil.
	Frame, Transport []byte
	// MAC and VLAN are where Header.Dst is, if that is the device's.
	MAC  roce.MAC
	VLAN uint16
}

// network returns what follows a frame's Ethernet header and tags.
func network(frame []byte) (etherType uint16, rest []byte) {
	for at := etherTypeAt; at+2 <= len(frame); at += 4 {
		if etherType = be.Uint16(frame[at:]); etherType != etherVLAN && etherType != etherQinQ {
			return etherType, frame[at+2:]
		}
	}
	return etherIPv4, nil
}

// Check sets the Reason, the Transport and the IP addresses from the Frame. The reason
// is [drop.None] if the headers are right. Check reports false if the frame is not meant as RoCE.
func (r *Refusal) Check() (isRoCE bool) {
	etherType, ip := network(r.Frame)
	if etherType == EtherRoCEv1 {
		r.Reason = drop.WrongEtherType
		return true
	}
	var h roce.Header
	d, isRoCE := Headers(&h, ip, 0)
	r.Reason, r.Transport, r.Header.Src, r.Header.Dst = d.Reason, d.Transport, h.Src, h.Dst
	switch etherType {
	case etherIPv4, etherIPv6:
		if isRoCE && h.Dst.IsValid() && h.Dst.Is4() != (etherType == etherIPv4) {
			r.Reason = drop.WrongEtherType
		}
		return isRoCE
	case EtherSwappedIPv4, EtherSwappedIPv6:
		r.Reason = drop.WrongEtherType
		return isRoCE && d.Reason != drop.BadFrame
	}
	return false
}

// IsMisaddressed reports whether the reason is the frame's MAC address or VLAN, which the Header is enough to explain.
func (r *Refusal) IsMisaddressed() bool {
	return r.Reason >= drop.ForeignFrame && r.Reason <= drop.UnknownVLAN
}

// DestQP returns the QP that the frame is for, or 0 if it does not say.
func (r *Refusal) DestQP() uint32 {
	if len(r.Transport) < bthLen {
		return 0
	}
	return be.Uint32(r.Transport[4:]) & roce.MulticastQPN
}

// AppendFrame appends the frame as the wire had it, with its tag.
func (r *Refusal) AppendFrame(b []byte) []byte {
	if r.Header.VLAN == 0 || len(r.Frame) < etherTypeAt {
		return append(b, r.Frame...)
	}
	b = be.AppendUint16(be.AppendUint16(append(b, r.Frame[:etherTypeAt]...), etherVLAN), r.Header.VLAN)
	return append(b, r.Frame[etherTypeAt:]...)
}

// Explain says what is wrong, with the values that came and those that should have.
func (r *Refusal) Explain() string {
	h := &r.Header
	etherType, ip := network(r.Frame)
	switch r.Reason {
	case drop.ForeignFrame:
		to := h.DstMAC.String()
		if h.Dst.IsMulticast() {
			return fmt.Sprintf("the packet is for the group %v, %s, which was not joined", h.Dst, onVLAN(h.VLAN))
		}
		if h.DstMAC == (roce.MAC{}) && h.Dst.IsValid() { // as on a UDP socket, which has no MACs
			return fmt.Sprintf("the packet for %v is for another interface or host", h.Dst)
		}
		if h.Dst.IsValid() {
			to = fmt.Sprintf("%v at %s", h.Dst, to)
		}
		return fmt.Sprintf("the frame from %v is for %s, %s, which is not this device", h.SrcMAC, to, onVLAN(h.VLAN))
	case drop.WrongMAC, drop.BroadcastMAC:
		return r.explainMAC()
	case drop.UnknownVLAN:
		return fmt.Sprintf("the frame is %s, and should be %s, as %v is", onVLAN(h.VLAN), onVLAN(r.VLAN), h.Dst)
	case drop.WrongEtherType:
		if etherType == EtherRoCEv1 {
			return fmt.Sprintf("the frame from %v is RoCEv1 (EtherType %#04x), and should be RoCEv2: on Linux, choose a GID index of that type", h.SrcMAC, etherType)
		}
		want := uint64(etherIPv6)
		if h.Dst.Is4() {
			want = etherIPv4
		}
		return fmt.Sprintf("the EtherType is %#04x, and should be %#04x%s", etherType, want, Swapped(uint64(etherType), want, 2))
	}
	if r.Frame == nil {
		return ""
	}
	var parsed roce.Header
	d, _ := Headers(&parsed, ip, 0)
	if d.Reason == drop.BadFrame {
		return fmt.Sprintf("%s; it is from %v", d.Explain(), h.SrcMAC)
	}
	return d.Explain()
}

func (r *Refusal) explainMAC() string {
	if r.MAC == (roce.MAC{}) {
		return fmt.Sprintf("the destination MAC is %v, and should be that of %v or of the router to it", r.Header.DstMAC, r.Header.Dst)
	}
	reversed, why := r.MAC, ""
	slices.Reverse(reversed[:])
	switch r.Header.DstMAC {
	case reversed:
		why = WrongOrder
	case r.Header.SrcMAC:
		why = ": it is the sender's own"
	}
	return fmt.Sprintf("the destination MAC is %v, and should be %v, which has %v%s", r.Header.DstMAC, r.MAC, r.Header.Dst, why)
}

func onVLAN(tag uint16) string {
	if tag&vlanIDMask == 0 {
		return "on no VLAN"
	}
	return fmt.Sprintf("on VLAN %d", tag&vlanIDMask)
}

// Sighting is a frame that a device has sent or received, with its fate. Its Reason is
// [drop.None] unless it was dropped.
type Sighting struct {
	Refusal
	Sent bool
	// ByLink says that the link has refused it, and ByQP that it has reached its QP, whose
	// responder then expected NextPSN.
	ByLink, ByQP bool
	NextPSN      roce.PSN
	// Detail is set for a frame that was dropped. It may return "", and is lent like the bytes.
	Detail func() string
}

// Source is a link that shows the frames which it refuses.
type Source interface {
	// Watch has show called for each, for the rest of the link's life. The call is made
	// under the link's locks or within its Receive, so it must be quick.
	Watch(show func(*Refusal))
	// KeepOrder has the link end its batch at a refused frame until stop is called, so that the
	// frame is shown after the packets that came before it have been handled.
	KeepOrder() (stop func())
}
