package attach

import (
	"context"
	"errors"
	"net/netip"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/rxe/link"
)

// Find returns a link for an interface, or for a daemon's device, of that name. If socket
// names a daemon, the link is a port of that. Otherwise it is the interface itself, unless
// the default daemon owns it. An empty name means a daemon's first device, or else any
// interface that is up.
func Find(ctx context.Context, name, socket string, cfg link.Config) (l link.Link, err error) {
	own := func() (link.Link, error) { return link.Open(name, cfg) }
	shared := func() (link.Link, error) { return Dial(ctx, ctlsock.Target{Socket: socket, Interface: name}) }
	if socket != "" || name == "" {
		if l, err = shared(); socket != "" || !ctlsock.NotServed(err) {
			return l, err
		}
		if name, err = link.InterfaceFor(netip.IPv6Loopback(), cfg); err != nil {
			return nil, err
		}
	}
	if cfg.Namespace != "" {
		return own()
	}
	return OwnOrShared(own, shared)
}

// OwnOrShared calls own, which opens an interface, and then shared if a daemon may have
// that. If none has, the error is own's.
func OwnOrShared[T any](own, shared func() (T, error)) (T, error) {
	result, err := own()
	// A name that is no interface's may be that of a daemon's device.
	if errors.Is(err, link.ErrInUse) || errors.Is(err, link.ErrNoInterface) {
		if result, err := shared(); !ctlsock.NotServed(err) {
			return result, err
		}
	}
	return result, err
}

// Dial returns a port on the daemon's device that the target picks, or on its first.
// ctx limits only the wait for the daemon.
func Dial(ctx context.Context, t ctlsock.Target) (*Port, error) {
	conn, err := t.Dial(ctx, Call, nil)
	if shared, ok := errors.AsType[*ctlsock.SharedError](err); ok {
		// The gorxe exec that says so is attached to that daemon, and has checked who it is.
		conn, err = ctlsock.Target{Socket: ctlsock.Default, Interface: shared.Device}.Dial(ctx, Call, nil)
	}
	if err != nil {
		return nil, err
	}
	return Open(ctx, conn)
}
