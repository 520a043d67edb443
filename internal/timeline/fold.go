package timeline

import (
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// foldEvery is how many rows are added between two foldings.
	foldEvery = 2048
	// maxAlike is how many entries of a kind in a row stand out. The rest are routine.
	maxAlike = 3
	// maxFoldConns is how many connections a fold names.
	maxFoldConns = 16
)

// keeping says, for each level, how many of a run's first and last rows are kept, and
// how many packets before and after an entry count as being of its level.
var keeping = [levels]struct{ first, last, before, after int }{
	Detail:    {200, 200, 0, 0},
	Routine:   {100, 200, 0, 0},
	Handshake: {200, 200, 2, 2},
	Trouble:   {250, 250, 4, 2},
	Milestone: {200, 200, 4, 2},
	Failure:   {400, 100, 16, 8},
}

// Counts sums up entries.
type Counts struct {
	Packets int `json:"packets"`
	Bytes   int `json:"bytes"` // of payload, without CM messages
	Lost    int `json:"lost"`
	Repeats int `json:"retransmits"`
	// Events counts the entries that are no packets and above Detail.
	Events int `json:"-"`
	// Problems counts the other packets and events that are trouble or failures.
	Problems int `json:"-"`
}

// Add adds o to c.
func (c *Counts) Add(o Counts) {
	*c = Counts{c.Packets + o.Packets, c.Bytes + o.Bytes, c.Lost + o.Lost, c.Repeats + o.Repeats, c.Events + o.Events, c.Problems + o.Problems}
}

// row is an entry that is still kept, or a fold of those that are not.
type row struct {
	Row
	keep    Level // the highest level that it is kept for
	packet  dissect.Packet
	conn    *conn
	side    int
	subject *subject
	loss    *loss
	fold    *fold
}

type fold struct {
	Counts
	entries int
	end     time.Time
	conns   []*conn
	into    *fold // the earlier fold that it has become part of
}

// loss is a packet that had not arrived when it left the ring. It still may.
type loss struct {
	conn    *conn
	fold    *fold
	arrived bool
}

// likeness is what entries that say the same have in common.
type likeness struct {
	conn   *conn
	name   trace.Name
	status string
	lost   bool
}

// folder keeps a bounded number of rows however many entries it is given: the first
// and the last of each level, with the packets around them. The zero value is ready.
type folder struct {
	owners
	rows    []*row
	spare   []*row
	added   int // since the last folding
	totals  Counts
	overdue recent.Map[packetKey, *loss]

	after   [levels]int // how many more packets are kept for each level
	last    likeness
	alike   int
	hits    int  // since the last packet that met none
	hit     bool // one came after the last packet
	scratch dissect.Packet
}

func (f *folder) newRow(e *Entry) *row {
	if f.added++; f.added > foldEvery {
		f.fold()
	}
	var r *row
	if n := len(f.spare) - 1; n >= 0 {
		r, f.spare = f.spare[n], f.spare[:n]
	} else {
		r = new(row)
	}
	*r = row{Row: Row{Entry: *e}}
	r.Packet.Data = nil
	return r
}

func (f *folder) add(e *Entry) {
	if e.IsPacket() {
		f.scratch.Set(e.Time, &e.Packet.Header, e.Packet.Data)
		if r := f.addPacket(e, &f.scratch); e.Lost {
			r.loss = &loss{conn: r.conn}
			f.overdue.Put(keyOf(&e.Packet), r.loss)
		}
		return
	}
	r := f.newRow(e)
	r.subject, r.Level = f.ofEvent(e), e.level()
	if r.subject != nil {
		r.conn = r.subject.conn
	}
	if r.keep = r.Level; r.Level > Detail {
		r.Events = 1
	}
	switch {
	case r.Level == Failure:
		r.Problems = 1
	case r.Level == Trouble && e.Event != nil:
		r.Problems = 1
		f.demoteIfAlike(r, likeness{conn: r.conn, name: e.Event.Name, status: e.Event.Status})
	case e.Kind == KindHit:
		if f.hit, f.hits = true, f.hits+1; f.hits > maxAlike {
			r.keep = Routine
		}
	}
	f.push(r)
}

func (f *folder) addPacket(e *Entry, p *dissect.Packet) *row {
	r := f.newRow(e)
	if !f.hit && !e.Lost {
		f.hits = 0
	}
	r.packet, f.hit = *p, false
	r.packet.Payload = nil // it is the caller's, and a page is for passing on
	c, seen := f.ofPacket(p, e.Host, e.To)
	r.conn, r.side, r.Why, r.Packets = c, seen.Side, seen.Fault, 1
	if p.CM == nil {
		r.Bytes = p.Size
	}
	if e.Lost {
		r.Counts.Lost = 1
		c.lost++
	}
	if seen.Repeat {
		r.Repeats = 1
	} else if seen.Fault != "" {
		r.Problems = 1
	}
	switch r.Level = Routine; {
	case seen.Fatal:
		r.Level = Failure
	case e.Lost || seen.Fault != "":
		r.Level = Trouble
	case p.CM != nil || p.CutCM != 0:
		r.Level = Handshake
	}
	if r.keep = r.Level; r.Level == Trouble {
		f.demoteIfAlike(r, likeness{conn: c, status: string(p.ICRC), lost: e.Lost})
	} else {
		f.last = likeness{}
	}
	f.push(r)
	for level := Handshake; level < levels; level++ {
		if f.after[level] > 0 && level != r.Level {
			f.after[level]--
			r.keep = max(r.keep, level)
		}
	}
	return r
}

// demoteIfAlike makes the rest of a burst routine.
func (f *folder) demoteIfAlike(r *row, like likeness) {
	if like != f.last {
		f.last, f.alike = like, 0
	}
	if f.alike++; f.alike > maxAlike {
		r.keep = Routine
	}
}

// push appends r, and keeps what surrounds it.
func (f *folder) push(r *row) {
	f.totals.Add(r.Counts)
	if level := r.keep; level >= Handshake {
		f.after[level] = keeping[level].after
		f.keepBefore(level, nil, 4*keeping[level].before)
		if c := r.conn; level == Failure && c != nil && !c.failed {
			c.failed = true
			f.keepBefore(level, c, len(f.rows))
		}
	}
	f.rows = append(f.rows, r)
}

// keepBefore raises the last packets of c, or of any connection, to a level, and with
// them the entries among them that stand out. It looks at depth rows at most.
func (f *folder) keepBefore(level Level, c *conn, depth int) {
	left := keeping[level].before
	for _, r := range slices.Backward(f.rows[max(len(f.rows)-depth, 0):]) {
		if left == 0 {
			return
		}
		if r.fold == nil && r.Level > Detail && (c == nil || r.conn == c) {
			r.keep = max(r.keep, level)
			left -= r.Packets
		}
	}
}

// fold replaces the rows between the first and the last of each level with counts.
func (f *folder) fold() {
	var total, seen [levels]int
	for _, r := range f.rows {
		if r.fold == nil {
			total[r.keep]++
		}
	}
	kept := f.rows[:0]
	for _, r := range f.rows {
		if r.fold == nil {
			quota := keeping[r.keep]
			if seen[r.keep]++; seen[r.keep] <= quota.first || seen[r.keep] > total[r.keep]-quota.last {
				kept = append(kept, r)
				continue
			}
		}
		if n := len(kept) - 1; n >= 0 && kept[n].fold != nil {
			kept[n].fold.take(r)
			*r = row{}
			f.spare = append(f.spare, r)
			continue
		}
		if r.fold == nil {
			into := new(fold)
			into.take(r)
			*r = row{Row: Row{Entry: Entry{Time: r.Time}}, fold: into}
		}
		kept = append(kept, r)
	}
	clear(f.rows[len(kept):])
	f.rows, f.added = kept, 0
}

// take adds the row that follows the fold.
func (f *fold) take(r *row) {
	if later := r.fold; later != nil {
		f.Add(later.Counts)
		f.entries, f.end, later.into = f.entries+later.entries, later.end, f
		for _, c := range later.conns {
			f.name(c)
		}
		return
	}
	if r.loss != nil {
		r.loss.fold = f
	}
	f.Add(r.counts())
	f.entries, f.end = f.entries+1, r.Time
	f.name(r.conn)
}

func (f *fold) name(c *conn) {
	if c != nil && len(f.conns) <= maxFoldConns && !slices.Contains(f.conns, c) {
		f.conns = append(f.conns, c)
	}
}

func (r *row) counts() Counts {
	counts := r.Counts
	if r.loss != nil && r.loss.arrived {
		counts.Lost = 0
	}
	return counts
}

// arrive reports whether a packet that has left the ring was in flight.
func (f *folder) arrive(key packetKey) bool {
	l, ok := f.overdue.Get(key)
	if !ok {
		return false
	}
	f.overdue.Remove(key)
	c, _ := l.conn.whole(0)
	l.arrived = true
	c.lost--
	f.totals.Lost--
	for in := l.fold; in != nil; in = in.into {
		in.Lost--
	}
	return true
}
