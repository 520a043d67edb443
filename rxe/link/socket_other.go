//go:build !linux

package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
)

var errNotLinux = fmt.Errorf("real interfaces need Linux's AF_PACKET; use the in-memory network here: %w", errors.ErrUnsupported)

// Without AF_PACKET, Open returns no Socket, so none of its methods is reached.
type system struct{}

func open(string, Config) (*Socket, error)            { return nil, errNotLinux }
func interfaceFor(netip.Addr, Config) (string, error) { return "", errNotLinux }

func (*Socket) send([]Packet) (int, error)             { return 0, errNotLinux }
func (*Socket) receive()                               {}
func (*Socket) wait() error                            { return errNotLinux }
func (*Socket) wake()                                  {}
func (*Socket) spin(int) bool                          { return false }
func (*Socket) sync(context.Context) error             { return errNotLinux }
func (*Socket) announce(membership) (io.Closer, error) { return nil, errNotLinux }
func (*Socket) countKernelDrops()                      {}
func (*Socket) bareRun(p []Packet) (int, error)        { return len(p), nil }
func (*Socket) screenConnected([]Packet)               {}
func (*Socket) unfiltered() []string                   { return nil }
func (*Socket) excluded() []gidtable.Exclusion         { return nil }
func (*Socket) close() error                           { return nil }

func (*Socket) resolve(context.Context, netip.Addr, netip.Addr) (Route, error) {
	return Route{}, errNotLinux
}

func (*Socket) lookUp(netip.Addr, netip.Addr, int, bool) (Route, error) { return Route{}, errNotLinux }
