package cm

import (
	"encoding/json"
	"slices"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/link"
)

// On a daemon's device a manager is one of several. The daemon holds the ports of
// them all, and routes their messages by the tag in each communication ID.

// staleBacklog bounds the stale connections that wait to be ended. Their peers ask again.
const staleBacklog = 64

// sharedPort is an ID's port at the daemons.
type sharedPort struct {
	key     uint64
	devices []*device
}

// share prepares the engine of a device that is a daemon's.
func (d *device) share(cfg *ibcm.Config) {
	if d.member, _ = link.Find[attach.Member](private.Of(d.Device).Link()); d.member == nil {
		return
	}
	cfg.TagID, cfg.Ended = d.member.CommID, d.member.EndConnection
	d.stale = make(chan uint32, staleBacklog)
	d.member.ServeManager(attach.Manager{Conns: d.describeIDs, Counters: d.countersJSON, Stale: func(localID uint32) {
		select {
		case d.stale <- localID:
		default:
		}
	}})
}

// bindShared takes the ID's port at the daemon of dev or, if that is nil, of every device.
// It may wait for them, for a few seconds at most.
func (id *ID) bindShared(dev *device, b cmports.Binding) error {
	for _, d := range id.m.devices {
		if d.member == nil || dev != nil && d != dev || id.avoids(d.Name()) {
			continue
		}
		if err := id.bindOn(d, b); err != nil {
			id.undoBind()
			return err
		}
	}
	return nil
}

func (id *ID) bindOn(d *device, b cmports.Binding) error {
	if id.shared == nil {
		id.m.ports.lastKey++
		id.shared = &sharedPort{key: id.m.ports.lastKey}
	}
	if !slices.Contains(id.shared.devices, d) { // a daemon that does not answer may still do it
		id.shared.devices = append(id.shared.devices, d)
	}
	return d.member.Bind(id.shared.key, b)
}

// undoBind returns the daemons to how the ID had its port before.
func (id *ID) undoBind() {
	if !id.holdsPort {
		id.unbindShared()
		return
	}
	for _, d := range id.shared.devices {
		_ = d.member.Bind(id.shared.key, id.binding()) // it asks for less than it has
	}
}

func (id *ID) unbindShared() {
	if id.shared == nil {
		return
	}
	for _, d := range id.shared.devices {
		d.member.Unbind(id.shared.key, !id.ephemeral)
	}
	id.shared = nil
}

// bindWildcards extends the IDs without a device to a new one. Where another program has
// the port, the ID goes without that device.
func (d *device) bindWildcards() {
	if d.member == nil {
		return
	}
	for _, id := range d.m.allIDs() {
		if id.holdsPort && id.dev == nil && !id.avoids(d.Name()) {
			_ = id.bindOn(d, id.binding())
		}
	}
}

// unshare gives up the ports on a device that the manager no longer has.
func (d *device) unshare() {
	for _, id := range d.m.allIDs() {
		if id.shared != nil && slices.Contains(id.shared.devices, d) {
			d.member.Unbind(id.shared.key, false)
			id.shared.devices = slices.DeleteFunc(id.shared.devices, func(other *device) bool { return other == d })
		}
	}
}

// describeIDs lists the IDs on the device, and those on none.
func (d *device) describeIDs() (all []attach.Conn) {
	for _, id := range d.m.IDs() {
		if id.Device != "" && id.Device != d.Name() {
			continue
		}
		c := attach.Conn{
			Device: id.Device, State: id.State, Local: id.Local, Remote: id.Remote, Passive: id.Passive,
			BuiltIn: id.State == attach.StateListen && id.Fallback, QPN: id.QPN, RemoteQPN: id.RemoteQPN, Created: id.Created,
		}
		if id.Err != nil {
			if c.Error = id.Err.Error(); c.State == attach.StateEstablished {
				c.State = attach.StateFailed
			}
		}
		all = append(all, c)
	}
	return all
}

// countersJSON has the device's counts, and for the first device the manager's own too.
func (d *device) countersJSON() json.RawMessage {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	var c Counters
	if len(d.m.devices) == 0 || d.m.devices[0] == d {
		c.BacklogFull, c.Evicted = d.m.counters.BacklogFull, d.m.counters.Evicted
	}
	c.add(d.agent.Counters())
	text, _ := json.Marshal(c) // it has only numbers
	return text
}
