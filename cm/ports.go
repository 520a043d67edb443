package cm

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce/mad"
)

// The ephemeral ports, as in Linux.
const (
	firstEphemeral = 32768
	ephemeralPorts = 28232
)

// portTable knows which IDs are bound to each port of each space.
type portTable struct {
	bound map[mad.ServiceID][]*ID
	next  uint32 // where the search for an ephemeral port goes on
}

func (id *ID) service() mad.ServiceID { return mad.NewServiceID(id.space, id.local.Port()) }

// covers reports whether a request for addr is one for the ID's bound address.
func (id *ID) covers(addr netip.Addr) bool {
	switch own := id.local.Addr(); {
	case !own.IsUnspecified():
		return own.WithZone("") == addr.WithZone("") &&
			(own.Zone() == addr.Zone() || own.Zone() == "" || addr.Zone() == "")
	case own.Is4():
		return addr.Is4()
	}
	return addr.Is6() || !id.options.v6Only
}

// avoids reports whether the ID is a listener for another device than the one named.
func (id *ID) avoids(device string) bool {
	return id.options.device != "" && device != "" && device != id.options.device
}

// conflict returns an error if id cannot share its port with those who have it.
// dev has id's address, or is nil.
func (t *portTable) conflict(id *ID, dev *device, listen bool) error {
	on := id.options.device
	if dev != nil {
		on = dev.Name()
	}
	for _, other := range t.bound[id.service()] {
		apart := id.avoids(other.deviceName()) || other.avoids(on)
		overlap := !apart && (id.covers(other.local.Addr()) || other.covers(id.local.Addr()))
		shared := id.options.reuse && other.options.reuse && !listen && other.state != idListening
		if other != id && overlap && !shared && id.options.fallback == other.options.fallback {
			return fmt.Errorf("%w: another ID is bound to %v in the %v port space; choose another port",
				ErrAddrInUse, other.local, id.space)
		}
	}
	return nil
}

// claim binds id to its local address, and chooses the port if that is 0.
func (t *portTable) claim(id *ID, dev *device) error {
	if id.local.Port() != 0 {
		if err := t.conflict(id, dev, false); err != nil {
			return err
		}
	} else if !t.choose(id) {
		return fmt.Errorf("%w: every ephemeral port of the %v port space is taken", ErrAddrInUse, id.space)
	}
	t.bound[id.service()] = append(t.bound[id.service()], id)
	id.holdsPort = true
	return nil
}

// choose finds a free port. Outgoing connections are told apart by their
// communication IDs, so when ports are scarce they share.
func (t *portTable) choose(id *ID) bool {
	const triesBeforeSharing = 64
	for try := range ephemeralPorts + triesBeforeSharing {
		t.next = (t.next + 1) % ephemeralPorts
		port := uint16(firstEphemeral + t.next)
		holders := t.bound[mad.NewServiceID(id.space, port)]
		if len(holders) == 0 || id.ephemeral && try >= triesBeforeSharing && holders[0].ephemeral {
			id.local = netip.AddrPortFrom(id.local.Addr(), port)
			return true
		}
	}
	return false
}

func (t *portTable) release(id *ID) {
	if !id.holdsPort {
		return
	}
	id.holdsPort = false
	service := id.service()
	t.bound[service] = slices.DeleteFunc(t.bound[service], func(other *ID) bool { return other == id })
	if len(t.bound[service]) == 0 {
		delete(t.bound, service)
	}
}

// listener returns who takes a request for addr that came in on d, or else why nobody does.
func (t *portTable) listener(service mad.ServiceID, addr netip.Addr, d *device) (*ID, mad.RejectReason) {
	var fallback *ID
	reason, taken := mad.RejectInvalidServiceID, false
	for _, id := range t.bound[service] {
		listens, covers := id.state == idListening && (id.dev == nil || id.dev == d), id.covers(addr)
		switch {
		case id.avoids(d.Name()):
		case listens && covers && id.options.fallback:
			fallback = id
		case listens && covers:
			return id, 0
		case listens:
			reason = mad.RejectConsumer // as in Linux, for the right port at the wrong address
		case covers && !id.options.fallback && !id.ephemeral:
			taken = true
		}
	}
	if fallback != nil && !taken {
		return fallback, 0
	}
	return nil, reason
}
