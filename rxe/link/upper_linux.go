package link

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
)

// upperClaims makes a link the one owner of each upper that it serves. Interfaces
// can be joined after they were opened, so a check in Open is not enough.
// Only the watcher's goroutine changes it.
type upperClaims struct {
	all   gidtable.Model // what the watcher has reported
	owned map[int]ownership
	// refused describes the uppers that another gorxe has. It is replaced, never changed.
	refused atomic.Pointer[[]gidtable.Exclusion]
}

// claimUppers claims new uppers, and returns the events of the interfaces that are
// the link's. One that was refused is tried again with every change.
func (s *Socket) claimUppers(events []gidtable.Event) (ours []gidtable.Event) {
	c := &s.sys.uppers
	added := map[int]bool{}
	for _, e := range events {
		c.all.Apply(e)
		index := e.Interface.Index
		if _, owned := c.owned[index]; owned || !e.Interface.Upper {
			ours = append(ours, e)
		}
		if e.Kind == gidtable.LinkRemoved {
			c.release(index)
		}
	}
	var refused []gidtable.Exclusion
	for _, iface := range c.all.Interfaces() {
		if _, owned := c.owned[iface.Index]; owned || !iface.Upper {
			continue
		}
		if err := s.sys.ns.do(func() error { return s.claimUpper(iface) }); err != nil {
			addrs := netdev.WithoutIPv6LinkLocal(c.all.Addrs(iface.Index))
			refused = append(refused, gidtable.Exclusion{Index: iface.Index, Name: iface.Name, Addrs: addrs, Reason: err.Error()})
		} else {
			added[iface.Index] = true
		}
	}
	c.refused.Store(&refused)
	if len(added) == 0 {
		return ours
	}
	return append(ours, slices.DeleteFunc(c.all.Events(), func(e gidtable.Event) bool { return !added[e.Interface.Index] })...)
}

func (s *Socket) claimUpper(iface gidtable.Interface) error {
	c := &s.sys.uppers
	owned, err := claim(&netlink.LinkAttrs{Index: iface.Index, Name: iface.Name})
	if err != nil {
		return err
	}
	if u := s.sys.udp; u != nil {
		if err := u.rx.addUpper(iface.Index, iface.Name); err != nil {
			return errors.Join(err, owned.Close())
		}
	}
	if c.owned == nil {
		c.owned = map[int]ownership{}
	}
	c.owned[iface.Index] = owned
	return nil
}

func (c *upperClaims) release(index int) {
	if owned, ok := c.owned[index]; ok {
		_ = owned.Close() // it is released either way
		delete(c.owned, index)
	}
}

func (c *upperClaims) close() {
	for index := range c.owned {
		c.release(index)
	}
}

// Excluded implements [Excluder]. It has the uppers that are not of a kind that a
// [gidtable.Watcher] follows, and those that another gorxe had first.
func (s *Socket) Excluded() []gidtable.Exclusion {
	return slices.Concat(s.sys.watcher.Excluded(), *s.sys.uppers.refused.Load())
}
