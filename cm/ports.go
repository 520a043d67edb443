package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/roce/mad"
)

// The ephemeral ports, as in Linux.
const (
	firstEphemeral = 32768
	ephemeralPorts = 28232
)

// portTable knows which IDs are bound to each port of each space.
type portTable struct {
	bound   map[mad.ServiceID][]*ID
	next    uint32 // where the search for an ephemeral port goes on
	lastKey uint64 // of the IDs that are bound at a daemon
}

func (id *ID) service() mad.ServiceID { return mad.NewServiceID(id.space, id.local.Port()) }

func (id *ID) binding() cmports.Binding {
	return cmports.Binding{
		Space: id.space, Local: id.local, V6Only: id.options.v6Only, Reuse: id.options.reuse, Fallback: id.options.fallback,
		Ephemeral: id.ephemeral, Listening: id.state == idListening, Linux: id.options.linux,
	}
}

// avoids reports whether the ID is a listener for another device than the one named.
func (id *ID) avoids(device string) bool {
	return id.options.device != "" && device != "" && device != id.options.device
}

// reserve returns an error if id cannot have its port as b says, and otherwise takes it at
// the daemons of its devices. dev has id's address, or is nil.
func (t *portTable) reserve(id *ID, dev *device, b cmports.Binding) error {
	on := id.options.device
	if dev != nil {
		on = dev.Name()
	}
	for _, other := range t.bound[id.service()] {
		if other == id || id.avoids(other.deviceName()) || other.avoids(on) {
			continue
		}
		if err := b.Conflict(other.binding(), "another ID"); err != nil {
			return err
		}
	}
	return id.bindShared(dev, b)
}

// claim binds id to its local address, and chooses the port if that is 0.
func (t *portTable) claim(id *ID, dev *device) (err error) {
	if id.local.Port() != 0 {
		err = t.reserve(id, dev, id.binding())
	} else {
		err = t.choose(id, dev)
	}
	if err != nil {
		return err
	}
	t.bound[id.service()] = append(t.bound[id.service()], id)
	id.holdsPort = true
	return nil
}

// choose finds a free port. Outgoing connections are told apart by their
// communication IDs, so when ports are scarce they share.
func (t *portTable) choose(id *ID, dev *device) error {
	const triesBeforeSharing, maxRefusals = 64, 256
	refusals := 0
	for try := range ephemeralPorts + triesBeforeSharing {
		t.next = (t.next + 1) % ephemeralPorts
		port := uint16(firstEphemeral + t.next)
		holders := t.bound[mad.NewServiceID(id.space, port)]
		if len(holders) == 0 || id.ephemeral && try >= triesBeforeSharing && holders[0].ephemeral {
			id.local = netip.AddrPortFrom(id.local.Addr(), port)
			if err := id.bindShared(dev, id.binding()); !errors.Is(err, ErrAddrInUse) {
				return err
			}
			if refusals++; refusals == maxRefusals {
				break
			}
			t.next = ibcm.Random() // another program may have a whole range
		}
	}
	return fmt.Errorf("%w: every ephemeral port of the %v port space is taken", ErrAddrInUse, id.space)
}

func (t *portTable) release(id *ID) {
	if !id.holdsPort {
		return
	}
	id.holdsPort = false
	id.unbindShared()
	service := id.service()
	t.bound[service] = slices.DeleteFunc(t.bound[service], func(other *ID) bool { return other == id })
	if len(t.bound[service]) == 0 {
		delete(t.bound, service)
	}
}

// listener returns who takes a request for addr that came in on d, or else why nobody does.
func (t *portTable) listener(service mad.ServiceID, addr netip.Addr, d *device) (*ID, mad.RejectReason) {
	return cmports.Listener(func(yield func(*ID, cmports.Binding) bool) {
		for _, id := range t.bound[service] {
			b := id.binding()
			b.Listening = b.Listening && (id.dev == nil || id.dev == d)
			if !id.avoids(d.Name()) && !yield(id, b) {
				return
			}
		}
	}, addr)
}
