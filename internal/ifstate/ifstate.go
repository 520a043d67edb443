// Package ifstate says whether a packet may leave by an interface, and explains why not.
package ifstate

import (
	"fmt"
	"syscall"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/private"
)

// The errors that package link exports under the same names.
var (
	ErrDown   = private.ErrorKind("interface is down", syscall.ENETDOWN)
	ErrTooBig = private.ErrorKind("packet is larger than the interface's MTU", syscall.EMSGSIZE)
)

// MaxIPLen is the size of the largest IP packet that a link carries.
const MaxIPLen = 65535

// Check returns an error if an IP packet of that size cannot leave by via, which is base
// or an upper of it. Lost carrier is loss, not an error.
func Check(base, via *gidtable.Interface, size int, simulated bool) error {
	switch {
	case !base.Up:
		return DownError(base.Name, simulated)
	case !via.Up:
		return DownError(via.Name, simulated)
	case size > min(via.MTU, MaxIPLen):
		return fmt.Errorf("%s: %w (%d > %d bytes); lower the path MTU or raise the interface's", via.Name, ErrTooBig, size, via.MTU)
	}
	return nil
}

// DownError wraps [ErrDown] in the interface's name and the remedy.
func DownError(name string, simulated bool) error {
	_, remedy := Trouble(gidtable.Interface{Name: name}, simulated)
	return fmt.Errorf("%s: %w; %s", name, ErrDown, remedy)
}

// Trouble says why an interface carries no traffic and what to do, or nothing if it does.
func Trouble(iface gidtable.Interface, simulated bool) (cause, remedy string) {
	switch {
	case !iface.Up:
		return iface.Name + " is down", "bring it up" + With("ip link set "+iface.Name+" up", simulated)
	case !iface.Carrier:
		return iface.Name + " has no carrier", "check the cable and the other end"
	}
	return "", ""
}

// With ends a remedy with its command, unless the interface is simulated. There the
// command would fail, or change a real interface of the same name.
func With(command string, simulated bool) string {
	if simulated {
		return ""
	}
	return " with `" + command + "`"
}
