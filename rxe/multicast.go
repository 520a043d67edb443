package rxe

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/rxe/link"
)

// membership is a QP's attachment to a group, joined on one interface.
type membership struct {
	group netip.Addr
	iface int
}

// AttachMulticast makes a UD QP receive the datagrams that are sent to group and
// [roce.MulticastQPN]. It announces the membership, by IGMP or MLD, on the
// interface of the GID at gidIndex; 0 is the device's own. Attaching twice is
// the same as once.
func (qp *QP) AttachMulticast(group netip.Addr, gidIndex int) error {
	group = plain(group)
	l, ok := link.Find[link.Multicaster](qp.dev.link)
	switch {
	case qp.cfg.Type != UD:
		return invalid(fmt.Errorf("multicast needs a UD QP, not %v", qp.cfg.Type))
	case !group.IsMulticast():
		return invalid(fmt.Errorf("%v is not a multicast address", group))
	case !ok:
		return errorOf(errors.ErrUnsupported, errors.New("the device's link cannot receive multicast"))
	}
	ref, err := qp.dev.HoldGID(gidIndex)
	if err != nil {
		return invalid(err)
	}
	defer ref.Release()
	m := membership{group, ref.Interface().Index}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.closed.Load() {
		return qp.closedError()
	}
	if qp.membershipLocked(group) >= 0 {
		return nil
	}
	if err := qp.dev.addMember(group, qp); err != nil {
		return err
	}
	if err := l.Join(m.group, m.iface); err != nil {
		qp.dev.removeMember(group, qp)
		return err
	}
	qp.groups = append(qp.groups, m)
	return nil
}

// DetachMulticast undoes [QP.AttachMulticast].
func (qp *QP) DetachMulticast(group netip.Addr) error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	i := qp.membershipLocked(plain(group))
	switch {
	case qp.closed.Load():
		return qp.closedError()
	case i < 0:
		return invalid(fmt.Errorf("QP %d is not attached to %v", qp.num, group))
	}
	return qp.detachLocked(i)
}

func (qp *QP) membershipLocked(group netip.Addr) int {
	return slices.IndexFunc(qp.groups, func(m membership) bool { return m.group == group })
}

func (qp *QP) detachLocked(i int) error {
	m := qp.groups[i]
	qp.groups = slices.Delete(qp.groups, i, i+1)
	qp.dev.removeMember(m.group, qp)
	l, _ := link.Find[link.Multicaster](qp.dev.link)
	if err := l.Leave(m.group, m.iface); !errors.Is(err, link.ErrRemoved) && !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil // the membership went with the interface
}

func (d *Device) addMember(group netip.Addr, qp *QP) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	members := d.groups[group]
	switch {
	case members == nil && len(d.groups) >= MaxMulticastGroups:
		return errorOf(ErrLimit, fmt.Errorf("%s is in %d multicast groups, the most it can be", d.Name(), MaxMulticastGroups))
	case len(members) >= MaxMulticastQPs:
		return errorOf(ErrLimit, fmt.Errorf("%v has %d QPs attached, the most it can", group, MaxMulticastQPs))
	}
	d.groups[group] = append(slices.Clone(members), qp)
	return nil
}

func (d *Device) removeMember(group netip.Addr, qp *QP) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.groups[group] = slices.DeleteFunc(slices.Clone(d.groups[group]), func(m *QP) bool { return m == qp })
	if len(d.groups[group]) == 0 {
		delete(d.groups, group)
	}
}

func (d *Device) members(group netip.Addr) []*QP {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.groups[group]
}
