//go:build !linux

package link

import (
	"errors"
	"fmt"
	"net/netip"
)

var errNotLinux = fmt.Errorf("real interfaces need Linux; use the in-memory network here: %w", errors.ErrUnsupported)

// Socket is a link to a real interface. [Open] returns none on this system.
type Socket struct{ socketMethods }

// socketMethods lets a program that uses a Socket build here.
type socketMethods interface {
	Multicaster
	RunCarrier
	Offloader
	Spinner
	DropCounter
	RouteWatcher
	Excluder
	Kind() Kind
	SuperFrames() bool
	Unfiltered() []string
}

// Open fails with [errors.ErrUnsupported] on this system.
func Open(string, Config) (*Socket, error) { return nil, errNotLinux }

// InterfaceFor fails with [errors.ErrUnsupported] on this system.
func InterfaceFor(netip.Addr, Config) (string, error) { return "", errNotLinux }
