package link

import (
	"fmt"
	"log/slog"
	"slices"
)

// Config configures [Open]. The zero value is a good default.
type Config struct {
	// Namespace is the path of a network namespace, such as /run/netns/blue, that
	// holds the interface and every socket of the link. Empty means the caller's.
	Namespace string
	// SuperFrames says whether runs of packets are handed to the kernel as one frame.
	SuperFrames SuperFrames
	// Logger is told which paths the link takes and when it falls back. Nil is silent.
	Logger *slog.Logger
}

// SuperFrames is a choice about sending super-frames. They are always received.
type SuperFrames uint8

// The choices.
const (
	// SuperFramesAuto sends them for RC, whose acknowledgements show whether they arrive,
	// and for UC and UD where the kernel cuts them apart.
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
func (s SuperFrames) String() string {
	if s > SuperFramesOff {
		return fmt.Sprintf("SuperFrames(%d)", uint8(s))
	}
	return superFramesNames()[s]
}

// MarshalText returns the same as String.
func (s SuperFrames) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText accepts "auto", "on" and "off".
func (s *SuperFrames) UnmarshalText(text []byte) error {
	i := slices.Index(superFramesNames(), string(text))
	if i < 0 {
		return fmt.Errorf("unknown super-frame setting %q; use auto, on or off", text)
	}
	*s = SuperFrames(i)
	return nil
}
