package link

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
)

// Config configures [Open]. The zero value is a good default.
type Config struct {
	// Namespace is the path of a network namespace, such as /run/netns/blue, that
	// holds the interface and every socket of the link. Empty means the caller's.
	Namespace string
	// Kind says which sockets carry the packets.
	Kind Kind
	// SuperFrames says whether runs of packets are handed to the kernel as one frame.
	SuperFrames SuperFrames
	// Logger is told which paths the link takes and when it falls back. Nil is silent.
	Logger *slog.Logger
}

// Kind is a way to reach a real interface.
type Kind uint8

// The kinds.
const (
	// KindAuto is KindPacket where that is possible, and otherwise KindUDP, which it logs.
	KindAuto Kind = iota
	// KindPacket uses AF_PACKET sockets. It needs CAP_NET_RAW and an Ethernet interface.
	KindPacket
	// KindUDP uses UDP sockets, behind the host's firewall. It needs no privilege, but
	// UDP port 4791 must be free. The host chooses each packet's source port, IPv4 ID and
	// MACs, and the ICRC of a received IPv4 packet has 16 bits left to detect damage. So a
	// chosen destination MAC is ignored, and senders show as 02:75:64:70:00:00.
	//
	// A received IPv4 packet without the DF flag counts as bad_icrc. Sending fails with
	// [ErrTooBig] above a route's MTU, and with [ErrAltered] if the host changes what the ICRC
	// covers. To see NAT the link needs net.core.tstamp_allow_data, and warns if that is 0.
	KindUDP
)

func kindNames() []string { return []string{KindAuto: "auto", KindPacket: "packet", KindUDP: "udp"} }

// String returns "auto", "packet" or "udp".
func (k Kind) String() string { return nameOf(k, "Kind", kindNames()) }

// MarshalText returns the same as String.
func (k Kind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText accepts "auto", "packet" and "udp".
func (k *Kind) UnmarshalText(text []byte) error { return parseName(k, text, "link", kindNames()) }

// SuperFrames is a choice about sending super-frames. They are always received.
type SuperFrames uint8

// The choices.
const (
	// SuperFramesAuto sends them for RC, whose acknowledgements show whether they arrive,
	// and for UC and UD where the kernel cuts them apart: where tx-udp-segmentation is off on
	// the link's interfaces, or on all that those lie on. A change is noticed within a second.
	SuperFramesAuto SuperFrames = iota
	// SuperFramesOn sends them for UC and UD everywhere too.
	SuperFramesOn
	// SuperFramesOff sends each packet in a frame of its own.
	SuperFramesOff
)

func superFramesNames() []string {
	return []string{SuperFramesAuto: "auto", SuperFramesOn: "on", SuperFramesOff: "off"}
}

// String returns "auto", "on" or "off".
func (s SuperFrames) String() string { return nameOf(s, "SuperFrames", superFramesNames()) }

// MarshalText returns the same as String.
func (s SuperFrames) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText accepts "auto", "on" and "off".
func (s *SuperFrames) UnmarshalText(text []byte) error {
	return parseName(s, text, "super-frame setting", superFramesNames())
}

func nameOf[T ~uint8](value T, typeName string, names []string) string {
	if int(value) >= len(names) {
		return fmt.Sprintf("%s(%d)", typeName, uint8(value))
	}
	return names[value]
}

func parseName[T ~uint8](value *T, text []byte, what string, names []string) error {
	i, last := slices.Index(names, string(text)), len(names)-1
	if i < 0 {
		return fmt.Errorf("unknown %s %q; use %s or %s", what, text, strings.Join(names[:last], ", "), names[last])
	}
	*value = T(i)
	return nil
}
