package decode

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/roce"
)

// maxUndecided is how many packets may pass before a connection's second QP is known.
const maxUndecided = 4096

// Filter chooses connections. The nil filter takes all.
type Filter struct {
	// QPs and Peers, if there are any, must have one of the connection's ends.
	QPs   []uint32
	Peers []netip.Prefix
}

func (f *Filter) hasPeer(c *conntrack.Connection) bool {
	return len(f.Peers) == 0 || slices.ContainsFunc(f.Peers, func(p netip.Prefix) bool { return p.Contains(c.From.Addr) || p.Contains(c.To.Addr) })
}

func (f *Filter) takes(c *conntrack.Connection) bool {
	return f == nil || f.hasPeer(c) && (len(f.QPs) == 0 || slices.Contains(f.QPs, c.From.QP) || slices.Contains(f.QPs, c.To.QP))
}

// entry is an item and what its connection makes of it. The item is lent.
type entry struct {
	*item
	flow   *conntrack.Flow // nil for a pause frame
	stall  string
	origin string
}

// chooser passes on the entries that a filter takes, in order. A packet names only its
// destination QP, and a REQ only its sender's, so an entry may have to wait for an answer.
type chooser struct {
	*Filter
	pass    func(*entry)
	waiting []entry
}

// decide reports whether the filter takes an entry, and whether that is final.
func (c *chooser) decide(e *entry) (takes, final bool) {
	if c.Filter == nil || e.pause != nil {
		return true, true
	}
	conn := &conntrack.Connection{From: conntrack.Endpoint{Addr: e.Header.Src, QP: e.SrcQP}, To: conntrack.Endpoint{Addr: e.Header.Dst, QP: e.DestQP}}
	if e.flow != nil {
		conn = &e.flow.Whole().Connection
	}
	takes = c.takes(conn)
	named := conn.From.QP != 0 && conn.To.QP != 0 || e.flow == nil || e.DestQP != roce.GSIQPN && e.Opcode.Service() != roce.ServiceRC
	return takes, takes || named || !c.hasPeer(conn)
}

func (c *chooser) add(e *entry) {
	if takes, final := c.decide(e); len(c.waiting) == 0 && final {
		if takes {
			c.pass(e)
		}
		return
	} else if takes || !final {
		kept := *e
		kept.item = new(*e.item)
		c.waiting = append(c.waiting, kept)
	}
	for len(c.waiting) > 0 {
		takes, final := c.decide(&c.waiting[0])
		if !final && len(c.waiting) <= maxUndecided {
			return
		}
		if takes {
			c.pass(&c.waiting[0])
		}
		c.waiting = c.waiting[1:]
	}
}

// flush passes on all that the filter takes by now, ahead of what is still undecided.
func (c *chooser) flush() {
	undecided := c.waiting[:0]
	for i := range c.waiting {
		if takes, final := c.decide(&c.waiting[i]); takes {
			c.pass(&c.waiting[i])
		} else if !final {
			undecided = append(undecided, c.waiting[i])
		}
	}
	c.waiting = undecided
}

// choice counts the connections that a filter has taken, and remembers some others.
type choice struct {
	filtered   bool
	taken, all int
	others     []string
}

func (c *choice) add(conn *conntrack.Connection, taken bool) {
	const maxOthers = 5
	if c.all++; taken {
		c.taken++
	} else if len(c.others) < maxOthers {
		c.others = append(c.others, fmt.Sprintf("%v to %v", conn.From, conn.To))
	}
}

func (c *choice) lines() []string {
	switch {
	case !c.filtered || c.all == 0:
		return nil
	case c.taken > 0:
		return []string{fmt.Sprintf("%d of %s shown; the totals are of all", c.taken, plural.Count(c.all, "connection"))}
	}
	line := "no connection has that QP or peer; there is " + strings.Join(c.others, ", ")
	if c.all > len(c.others) {
		line += fmt.Sprintf(" and %d more", c.all-len(c.others))
	}
	return []string{line}
}
