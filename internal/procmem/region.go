package procmem

import (
	"errors"
	"fmt"
	"slices"
	"sort"
	"syscall"
)

// ErrLost says that the process has given up pages of a pinned region.
var ErrLost = errors.New("while it was registered")

// fault is an access that the process's mappings do not allow.
type fault string

func (f fault) Error() string { return string(f) }
func (fault) Unwrap() error   { return syscall.EFAULT }

func faultAt(addr uint64, why string) error {
	return fault(fmt.Sprintf("the memory at %#x %s", addr, why))
}

// Region is registered memory. Offsets count from its start, and the caller keeps within its length.
type Region struct {
	space *Space
	start uint64
	// pinned is the mappings at the time of registration, and node the region's place
	// in the index. A region that follows its addresses has neither.
	pinned []Mapping
	node   *node

	lost    []loss    // in order, and apart
	changes []*change // under way
}

// loss is pages that the process gave up, and the system call by which it did.
type loss struct {
	span
	call string
}

// Follow returns a region that is whatever the process has at its addresses at the
// time of an access, as with on-demand paging. The caller releases it.
func (s *Space) Follow(start uint64) *Region {
	s.Hold()
	return &Region{space: s, start: start}
}

// Pin returns a region of the pages that the process has now for length bytes at
// start. Where the kernel could not pin them, for writing if write is set, the error
// is EFAULT. The caller releases the region.
func (s *Space) Pin(start, length uint64, write bool) (*Region, error) {
	where := pages(start, length)
	mappings, err := s.mappings(where, nil)
	if err == nil {
		err = s.allow(mappings, span{start, where.end}, write)
	}
	if err != nil {
		return nil, err
	}
	for _, m := range mappings {
		// Only the end of a mapping can lie past the end of its file.
		if last := min(m.End, where.end) - pageSize; !m.anonymous() {
			if _, err := s.mem.ReadAt(make([]byte, 1), int64(last)); err != nil {
				return nil, faultAt(max(last, start), "is past the end of the file that is mapped there, or is a device's")
			}
		}
	}
	r := s.Follow(start)
	r.pinned = mappings
	s.indexMu.Lock()
	defer s.indexMu.Unlock()
	r.node = s.index.add(where, r)
	return r, nil
}

// allow fails unless the mappings let the process itself read or write all of where.
func (s *Space) allow(mappings []Mapping, where span, write bool) error {
	for _, m := range mappings {
		switch addr := max(m.Start, where.start); {
		case write && !m.Write:
			return faultAt(addr, "is not writable")
		case !write && !m.Read:
			return faultAt(addr, "is not readable")
		}
	}
	switch addr, found := firstHole(mappings, where); {
	case !found:
		return nil
	case !s.alive():
		return ErrGone
	default:
		return faultAt(addr, "is not mapped")
	}
}

// Release ends the use of the region.
func (r *Region) Release() {
	if s := r.space; r.node != nil {
		s.indexMu.Lock()
		s.index.remove(r.node)
		s.indexMu.Unlock()
	}
	r.space.Release()
}

// Space returns the address space that the region is in.
func (r *Region) Space() *Space { return r.space }

// Writable reports whether all the pages that were pinned could be written.
func (r *Region) Writable() bool {
	return !slices.ContainsFunc(r.pinned, func(m Mapping) bool { return !m.Write })
}

// lossesFrom returns the position of the first loss that ends after addr.
func (r *Region) lossesFrom(addr uint64) int {
	return sort.Search(len(r.lost), func(i int) bool { return r.lost[i].end > addr })
}

// lose records a loss. Pages that were lost before keep their cause.
func (r *Region) lose(where span, call string) {
	where = where.within(r.node.span)
	for i := r.lossesFrom(where.start); !where.empty(); {
		gap := where
		if i < len(r.lost) {
			gap.end = min(gap.end, r.lost[i].start)
		}
		switch {
		case gap.empty():
			where.start = r.lost[i].end
			i++
		case i > 0 && r.lost[i-1].end == gap.start && r.lost[i-1].call == call:
			r.lost[i-1].end, where.start = gap.end, gap.end
		default:
			r.lost = slices.Insert(r.lost, i, loss{gap, call})
		}
	}
}

// checkLosses fails if the process has announced that it gave up any of where.
func (r *Region) checkLosses(where span) error {
	if i := r.lossesFrom(where.start); i < len(r.lost) && r.lost[i].overlaps(where) {
		return lostAt(max(where.start, r.lost[i].start), "given up by "+r.lost[i].call)
	}
	return nil
}

func lostAt(addr uint64, how string) error {
	return fmt.Errorf("the memory at %#x was %s %w", addr, how, ErrLost)
}

// checkMappings fails unless where can be read or written as the region was registered.
// Pinned pages stay usable whatever protection the process gives them later.
func (r *Region) checkMappings(where span, write bool) error {
	now, err := r.space.mappings(where, nil)
	switch {
	case err != nil:
		return err
	case r.node == nil:
		return r.space.allow(now, where, write)
	}
	if addr, found := firstHole(now, where); found && r.space.alive() {
		return lostAt(addr, "unmapped")
	} else if found {
		return ErrGone
	}
	for _, m := range now {
		for _, old := range r.pinned {
			if both := old.span().within(m.span()).within(where); !both.empty() && !old.sameSource(m) {
				return lostAt(both.start, "replaced by another mapping")
			}
		}
	}
	return nil
}
