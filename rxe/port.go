package rxe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Port returns the state of the device's port and interface.
func (d *Device) Port() gidtable.Port { return d.gids.Port() }

// GIDs returns the occupied slots of the GID table, by index.
func (d *Device) GIDs() []gidtable.Entry { return d.gids.Entries() }

// MissingGIDs returns the addresses of the interface and its uppers that have no GID, and why.
func (d *Device) MissingGIDs() []gidtable.Missing {
	var excluded []gidtable.Exclusion
	if l, ok := link.Find[link.Excluder](d.link); ok {
		excluded = l.Excluded()
	}
	return d.gids.Missing(excluded)
}

// HoldGID returns a reference to the valid entry at index. The slot is not
// reused until the caller releases it.
func (d *Device) HoldGID(index int) (*gidtable.Ref, error) { return d.gids.Hold(index) }

// FindGID returns the index of one of the device's own addresses.
func (d *Device) FindGID(addr netip.Addr) (int, error) {
	for _, e := range d.GIDs() {
		if e.State == gidtable.StateValid && e.GID == plain(addr) && (addr.Zone() == "" || addr.Zone() == e.Interface.Name) {
			return e.Index, nil
		}
	}
	for _, m := range d.MissingGIDs() {
		if m.Addr == plain(addr) {
			return 0, errorOf(gidtable.ErrNoGID, errors.New(m.String()))
		}
	}
	return 0, errorOf(gidtable.ErrNoGID, fmt.Errorf("%v is not an address of %s", addr, d.Port().Interface.Name))
}

// plain returns an address as it appears in the GID table and in headers.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// Sync returns once the device has applied every change to its interface that
// was made before the call.
func (d *Device) Sync(ctx context.Context) error {
	if d.ctx.Err() != nil {
		return errDeviceClosed
	}
	if err := d.link.Sync(ctx); err != nil {
		return d.linkError(err)
	}
	d.applyChanges()
	return nil
}

// applyChanges brings the GID table up to date with the link.
func (d *Device) applyChanges() {
	d.changes.Lock()
	defer d.changes.Unlock()
	events := d.link.Events()
	for _, e := range events {
		for _, c := range d.gids.Apply(e) {
			d.announce(c)
		}
		iface := d.Port().Interface
		if d.wasUp && !iface.Up && d.cfg.Quirks&QuirkFlushOnLinkDown != 0 {
			d.failQPs(fmt.Errorf("%s: %w", iface.Name, link.ErrDown))
		}
		if !d.wasUp && iface.Up && d.cfg.Quirks&QuirkStuckCursor != 0 {
			for _, qp := range d.QPs() {
				qp.mu.Lock()
				qp.proto.LinkReturned()
				qp.mu.Unlock()
			}
		}
		d.wasUp = iface.Up
	}
	if leader, ok := d.member.(attach.Leader); ok && len(events) > 0 {
		leader.Applied(events, d.gids.Entries())
	}
}

func (d *Device) announce(c gidtable.Change) {
	switch c.Kind {
	case gidtable.GIDAdded, gidtable.GIDDeleted:
		e := trace.Event{Name: trace.GIDAdd, Src: netip.AddrPortFrom(c.Entry.GID, 0), Code: c.Entry.Index, Detail: c.Entry.Interface.Name}
		if c.Kind == gidtable.GIDDeleted {
			e.Name = trace.GIDDelete
			if c.Entry.Refs > 0 {
				e.State = gidtable.StatePendingDel.String()
			}
		}
		d.trace(e)
		d.cfg.Logger.Debug(string(e.Name), "index", c.Entry.Index, "gid", c.Entry.GID, "netdev", c.Entry.Interface.Name)
		d.raise(Event{Type: EventGIDChange})
	case gidtable.PortChanged:
		state, event := "ACTIVE", Event{Type: EventPortActive}
		if !c.Port.Active {
			state, event = "DOWN", Event{Type: EventPortError, Err: errors.New(condition(c.Port))}
		}
		d.trace(trace.Event{Name: trace.PortState, State: state, Detail: condition(c.Port)})
		d.cfg.Logger.Info("port "+state, "reason", condition(c.Port))
		d.raise(event)
	case gidtable.PortRemoved:
		err := fmt.Errorf("%s: %w", d.Port().Interface.Name, link.ErrRemoved)
		if follower, ok := d.member.(attach.Follower); ok {
			err = cmp.Or(follower.Lost(), err)
		}
		d.trace(trace.Event{Name: trace.DeviceRemoval, Detail: err.Error()})
		d.cfg.Logger.Warn("device removed", "reason", err)
		d.raise(Event{Type: EventDeviceFatal, Err: err})
		d.failQPs(err)
	}
}

// condition says in words how the port's interface is.
func condition(p gidtable.Port) string {
	if p.Active {
		return p.Interface.Name + " is up"
	}
	cause, _ := ifstate.Trouble(p.Interface, false)
	return cause
}

func (d *Device) failQPs(cause error) {
	for _, qp := range d.QPs() {
		qp.fail(cause)
	}
}
