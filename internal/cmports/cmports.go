// Package cmports has the rules by which RDMA CM ports are shared, both among the IDs
// of one connection manager and among the programs on a daemon's device. It also
// tells which IDs a message is between.
package cmports

import (
	"fmt"
	"iter"
	"net/netip"
	"syscall"

	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
)

// ErrInUse means that another binding has the port.
var ErrInUse = private.ErrorKind("address is in use", syscall.EADDRINUSE)

// ErrAnyInUse is an [ErrInUse] in which one of the two has a wildcard or loopback address.
// Linux gives another error number for that.
var ErrAnyInUse = fmt.Errorf("%w", ErrInUse)

// IsAny reports whether ip is a wildcard or loopback address, which ties an ID to no device.
func IsAny(ip netip.Addr) bool { return ip.IsUnspecified() || loopback.Is(ip) }

// Binding is an ID's hold on a port.
type Binding struct {
	Space mad.PortSpace
	Local netip.AddrPort
	// V6Only keeps IPv4 from the IPv6 wildcard, and Reuse shares the port with other
	// such bindings until one listens. A Fallback gives way to every other binding.
	V6Only, Reuse, Fallback bool
	// Ephemeral says that the port was chosen for an outgoing connection.
	Ephemeral bool
	Listening bool
	// Linux says that a loopback address takes the port like a wildcard, and that an
	// IPv6 address without V6Only takes it for IPv4 too.
	Linux bool `json:",omitzero"`
}

// Service returns the service ID of the port.
func (b Binding) Service() mad.ServiceID { return mad.NewServiceID(b.Space, b.Local.Port()) }

// Covers reports whether a request for addr is one for the bound address.
func (b Binding) Covers(addr netip.Addr) bool {
	switch own := b.Local.Addr(); {
	case !own.IsUnspecified():
		return own.WithZone("") == addr.WithZone("") &&
			(own.Zone() == addr.Zone() || own.Zone() == "" || addr.Zone() == "")
	case own.Is4():
		return addr.Is4()
	}
	return addr.Is6() || !b.V6Only
}

// Conflict returns an error if b cannot share its port with other, whose holder is named.
func (b Binding) Conflict(other Binding, holder string) error {
	own, theirs := b.Local.Addr(), other.Local.Addr()
	kind, overlap := ErrInUse, b.Covers(theirs) || other.Covers(own)
	if IsAny(own) || IsAny(theirs) {
		apart := own.Is4() && theirs.Is6() && other.V6Only || own.Is6() && theirs.Is4() && b.V6Only
		kind, overlap = ErrAnyInUse, overlap || b.Linux && other.Linux && !apart
	}
	shared := b.Reuse && other.Reuse && !b.Listening && !other.Listening
	if !overlap || shared || b.Fallback != other.Fallback {
		return nil
	}
	return fmt.Errorf("%w: %s is bound to %v in the %v port space; choose another port", kind, holder, other.Local, b.Space)
}

// Listener returns which of a port's holders takes a request for addr, or else why none does.
func Listener[T any](holders iter.Seq2[*T, Binding], addr netip.Addr) (*T, mad.RejectReason) {
	var fallback *T
	reason, taken := mad.RejectInvalidServiceID, false
	for holder, b := range holders {
		switch covers := b.Covers(addr); {
		case b.Listening && covers && b.Fallback:
			fallback = holder
		case b.Listening && covers:
			return holder, 0
		case b.Listening:
			reason = mad.RejectConsumer // as in Linux, for the right port at the wrong address
		case covers && !b.Fallback && !b.Ephemeral:
			taken = true
		}
	}
	if fallback != nil && !taken {
		return fallback, 0
	}
	return nil, reason
}
