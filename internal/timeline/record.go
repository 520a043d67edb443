package timeline

import (
	"cmp"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
)

// maxListed is how many connections a record lists.
const maxListed = 200

// Record is a whole run in a few thousand rows at most.
type Record struct {
	// Hosts are those with a tap, in order.
	Hosts []string
	// Rows are in the order of their times.
	Rows []Row
	// Connections are in the order of their first packets. If there are too many to
	// list, those that went wrong are preferred.
	Connections []Connection
	Totals      Totals
}

// Totals counts all that a run held.
type Totals struct {
	Counts
	Connections       int `json:"connections"`
	FailedConnections int `json:"failed_connections"`
}

// Party is a process, or a host where the process is not known. A host without a tap
// goes by its address.
type Party struct {
	Host    string `json:"host,omitzero"`
	Process string `json:"process,omitzero"`
}

// Connection is the traffic between two QPs.
type Connection struct {
	conntrack.Connection
	Ends [2]Party
	Lost int
}

// Row is one entry, or a fold: the counts of entries that were not kept.
type Row struct {
	// Entry has no packet data. The Note of a captured packet is its origin.
	Entry
	Counts
	Level Level
	// Notable says that the row stands out, or is near one that does.
	Notable bool
	// From is whom the row is about, and Dest a packet's receiver.
	From, Dest Party
	// Dissected is the packet, if the row is one, without its payload.
	Dissected *dissect.Packet
	// Why is what the packet shows to be wrong, if anything.
	Why string
	// Conns are places in the record's Connections. AnyConn says that a fold has others too.
	Conns   []int
	AnyConn bool
	// Folded is the number of entries in a fold, and End the time of its last.
	Folded int
	End    time.Time
}

// FirstFailure returns the place of the first row that is a failure, or -1.
func (r *Record) FirstFailure() int {
	return slices.IndexFunc(r.Rows, func(row Row) bool { return row.Level == Failure })
}

// record folds once more, and resolves what the rows point to.
func (f *folder) record(hosts []string) *Record {
	failed := f.addSilentFailures()
	f.fold()
	slices.SortStableFunc(f.rows, func(a, b *row) int { return a.Time.Compare(b.Time) })
	record := &Record{Hosts: slices.Clone(hosts), Totals: Totals{f.totals, f.seen, f.failed + failed}}
	for _, r := range f.rows {
		if r.subject != nil && r.conn == nil {
			r.conn = r.subject.conn
		}
	}
	places := f.list(record)
	for _, r := range f.rows {
		record.Rows = append(record.Rows, r.resolve(places))
	}
	return record
}

// addSilentFailures adds a row for each connection that was left without an answer and has
// no failure yet, as in a capture. It returns how many connections have failed in any way.
func (f *folder) addSilentFailures() int {
	var failed []*conn
	for flow, c := range f.conns {
		if flow.Summary().Failed {
			failed = append(failed, c)
		}
	}
	slices.SortFunc(failed, func(a, b *conn) int { return cmp.Or(a.last.Compare(b.last), cmp.Compare(a.order, b.order)) })
	for _, c := range failed[:min(len(failed), maxListed)] {
		if !c.failed {
			r := f.newRow(&Entry{Time: c.last, Kind: KindFailure, Note: c.flow.Summary().Outcome})
			r.conn, r.Level, r.keep, r.Events = c, Failure, Failure, 1
			f.push(r)
		}
	}
	return len(failed)
}

// list fills in the record's connections, and returns their places.
func (f *folder) list(record *Record) map[*conn]int {
	rank := map[*conn]Level{}
	for _, c := range f.conns {
		rank[c] = Detail
	}
	for _, r := range f.rows {
		if c, _ := r.conn.whole(0); c != nil {
			rank[c] = max(rank[c], r.Level)
		}
	}
	var conns []*conn
	for c := range rank {
		if conns = append(conns, c); c.flow.Summary().Failed {
			rank[c] = Failure
		}
	}
	slices.SortFunc(conns, func(a, b *conn) int { return cmp.Or(cmp.Compare(rank[b], rank[a]), cmp.Compare(a.order, b.order)) })
	conns = conns[:min(len(conns), maxListed)]
	slices.SortFunc(conns, func(a, b *conn) int { return cmp.Compare(a.order, b.order) })
	places := map[*conn]int{}
	for i, c := range conns {
		places[c] = i
		record.Connections = append(record.Connections, Connection{c.flow.Summary(), [2]Party{c.party(0), c.party(1)}, c.lost})
	}
	return places
}

func (c *conn) party(side int) Party {
	return Party{cmp.Or(c.hosts[side], c.flow.End(side).Addr.String()), c.process(side)}
}

func (r *row) resolve(places map[*conn]int) Row {
	out, conns := r.Row, []*conn{r.conn}
	out.Counts, out.Notable = r.counts(), r.keep > Routine
	switch {
	case r.fold != nil:
		out.Counts, out.Folded, out.End = r.fold.Counts, r.fold.entries, r.fold.end
		conns, out.AnyConn = r.fold.conns, len(r.fold.conns) > maxFoldConns
	case r.Packets > 0:
		c, side := r.conn.whole(r.side)
		out.Dissected, out.Entry.Lost = &r.packet, out.Counts.Lost > 0
		out.From = Party{cmp.Or(r.Host, r.packet.Header.Src.String()), c.process(side)}
		out.Dest = Party{cmp.Or(r.To, r.packet.Header.Dst.String()), c.process(1 - side)}
		if r.Entry.Lost && !out.Entry.Lost && r.Why == "" {
			out.Level = Routine
		}
	default:
		out.From = Party{r.Host, r.Process}
		if s := r.subject; s != nil {
			if c, side := s.conn.whole(s.side); c != nil {
				out.From.Process = cmp.Or(c.process(side), r.Process)
			}
			out.From.Process = cmp.Or(s.process, out.From.Process)
		}
	}
	for _, c := range conns {
		c, _ = c.whole(0)
		if place, listed := places[c]; listed && !slices.Contains(out.Conns, place) {
			out.Conns = append(out.Conns, place)
		}
	}
	return out
}
