package fault

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/rxe/link"
)

var errNoMulticast = fmt.Errorf("%w: the link cannot receive multicast", errors.ErrUnsupported)

// Join implements [link.Multicaster]. It fails after [RemoveDevice], and with
// [errors.ErrUnsupported] if the inner link has no multicast.
func (l *Link) Join(group netip.Addr, iface int) error {
	inner, ok := link.Find[link.Multicaster](l.inner)
	if !ok {
		return errNoMulticast
	}
	var err error
	l.mu.Lock()
	if l.outage.removed { // a link that is only down can join
		err = l.refusalLocked()
	}
	l.mu.Unlock()
	if err != nil {
		return err
	}
	return inner.Join(group, iface)
}

// Leave implements [link.Multicaster].
func (l *Link) Leave(group netip.Addr, iface int) error {
	inner, ok := link.Find[link.Multicaster](l.inner)
	if !ok {
		return errNoMulticast
	}
	return inner.Leave(group, iface)
}
