package cm

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// JoinMode says what a member of a multicast group does.
type JoinMode uint8

// The ways to join.
const (
	JoinFull     JoinMode = iota // send and receive
	JoinSendOnly                 // send
)

// JoinMulticast joins a UD ID that is bound to a device to a group of its own IP
// version. If the ID has a QP, that is attached; a QP of the caller's own needs
// [rxe.QP.AttachMulticast]. [EventMulticastJoin], which says where to send, or
// [EventMulticastError] is queued when it returns.
func (id *ID) JoinMulticast(group netip.Addr, mode JoinMode) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	group = group.Unmap().WithZone("")
	_, joined := id.groups[group]
	switch err := id.expectDevice("JoinMulticast"); {
	case err != nil:
		return err
	case id.qpType != rxe.UD:
		return invalid("multicast needs an ID for UD, not for %v", id.qpType)
	case mode > JoinSendOnly:
		return invalid("the mode is JoinFull or JoinSendOnly")
	case !group.IsMulticast() || group.Is4() != id.path.GIDRef.GID().Is4():
		return invalid("%v is not a multicast group that %v can reach", group, id.path.GIDRef.GID())
	case joined:
		return fmt.Errorf("%w: the ID has already joined %v", ErrAddrInUse, group)
	}
	attach := mode == JoinFull && id.liveQP() != nil
	if attach {
		if err := id.checkUnread("JoinMulticast"); err != nil {
			return err
		}
		if err := id.qp.AttachMulticast(group, id.path.GIDIndex); err != nil {
			id.deliver(Event{Type: EventMulticastError, Status: statusInvalid, Err: err, Group: group})
			return nil
		}
	}
	if id.groups == nil {
		id.groups = map[netip.Addr]bool{}
	}
	id.groups[group] = attach
	id.deliver(Event{Type: EventMulticastJoin, Group: group, UD: Destination{
		AH: rxe.AHAttr{
			Dest: group, DestMAC: roce.MulticastMAC(group), GIDIndex: id.path.GIDIndex,
			TrafficClass: id.options.tos, HopLimit: hopLimit,
		},
		QPN: roce.MulticastQPN, QKey: DatagramQKey,
	}})
	return nil
}

// LeaveMulticast undoes JoinMulticast, and withdraws its event if that still waits.
func (id *ID) LeaveMulticast(group netip.Addr) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.usable(); err != nil {
		return err
	}
	group = group.Unmap().WithZone("")
	if _, joined := id.groups[group]; !joined {
		return fmt.Errorf("%w: the ID has not joined %v", ErrAddrNotAvailable, group)
	}
	for _, at := range slices.Clone(id.queued) {
		if at.Value.(*Event).Group == group {
			id.queue.remove(at)
		}
	}
	return id.leave(group)
}

func (id *ID) leave(group netip.Addr) error {
	attached := id.groups[group]
	delete(id.groups, group)
	if attached && id.liveQP() != nil {
		return id.qp.DetachMulticast(group)
	}
	return nil
}
