package cm

import (
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// options are what a program may set on an ID. A listener's requests inherit them.
type options struct {
	tos           uint8
	hasTOS        bool
	ackTimeout    roce.Timeout
	hasACKTimeout bool
	minRNRTimer   roce.RNRTimer
	reuse         bool
	v6Only        bool
	fallback      bool
	linux         bool   // see [privateID.FollowLinux]
	device        string // the only one that a listener serves
}

// packetLifetime returns the bound on a packet's way that leads to the ACK timeout.
func (o *options) packetLifetime() roce.Timeout {
	if o.ackTimeout != 0 {
		return o.ackTimeout - 1
	}
	return ibcm.PacketLifetime
}

// SetTOS sets the traffic class of the connection's packets, ECN bits included.
// Call it before ResolveRoute, Listen or JoinMulticast. The active side's value
// counts for both directions, unless the listener has one too.
func (id *ID) SetTOS(tos uint8) error {
	return id.set(false, func(o *options) { o.tos, o.hasTOS = tos, true })
}

// SetACKTimeout sets how long an RC QP waits for an acknowledgement, in place of
// the 537 ms that the handshake would settle on. Call it before Connect or Accept.
func (id *ID) SetACKTimeout(t roce.Timeout) error {
	if id.qpType != rxe.RC || t > 31 {
		return invalid("an ACK timeout is a code from 0 to 31, and only for RC")
	}
	return id.set(false, func(o *options) { o.ackTimeout, o.hasACKTimeout = t, true })
}

// SetMinRNRTimer sets how long the peer of an RC QP waits when it finds no
// receive, in place of code 0, which is 655 ms. Call it before Connect or Accept.
func (id *ID) SetMinRNRTimer(t roce.RNRTimer) error {
	if id.qpType != rxe.RC || t > 31 {
		return invalid("an RNR timer is a code from 0 to 31, and only for RC")
	}
	return id.set(false, func(o *options) { o.minRNRTimer = t })
}

// SetReuseAddr lets IDs that all set it bind the same address and port, as long
// as none listens. Call it before Bind.
func (id *ID) SetReuseAddr(on bool) error {
	return id.set(!on, func(o *options) { o.reuse = on })
}

// SetV6Only keeps a bind to the IPv6 wildcard from covering IPv4 too. Call it before Bind.
func (id *ID) SetV6Only(on bool) error {
	return id.set(true, func(o *options) { o.v6Only = on })
}

// SetFallback makes the ID give way: other IDs may bind its port, and while one
// is bound, it gets no request for that ID's address. Call it before Bind.
func (id *ID) SetFallback(on bool) error {
	return id.set(true, func(o *options) { o.fallback = on })
}

// set changes an option. early says that the change would break a port that is in use.
func (id *ID) set(early bool, change func(*options)) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	err := id.usable()
	if early {
		err = id.expect("this option must be set before the ID is bound", idIdle)
	}
	if err == nil {
		change(&id.options)
	}
	return err
}
