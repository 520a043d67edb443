package procmem

import (
	"fmt"
	"slices"
	"time"
)

// Call is a system call that can take pages from a process.
type Call struct {
	Kind Kind
	// Args are its first arguments.
	Args [5]uint64
}

// Kind is the name of a [Call].
type Kind string

// The kinds. Only the calls of mmap, shmat and madvise that can replace or discard pages are announced.
const (
	Munmap         Kind = "munmap"
	Mremap         Kind = "mremap"
	Mmap           Kind = "mmap"
	RemapFilePages Kind = "remap_file_pages"
	Madvise        Kind = "madvise"
	Shmat          Kind = "shmat"
	Shmdt          Kind = "shmdt"
	Brk            Kind = "brk"
	Execve         Kind = "execve"
)

// Linux's values in the arguments and results of those calls.
const (
	mremapFixed = 2
	madvRemove  = 9
	resultNoMem = -12
)

// reach returns the addresses whose pages the call may take.
func (c Call) reach() [2]span {
	const rest = 1<<64 - 1
	switch a := c.Args; {
	case c.Kind == Mremap && a[3]&mremapFixed != 0:
		return [2]span{pages(a[0], a[1]), pages(a[4], a[2])}
	case c.Kind == Shmat:
		return [2]span{pages(a[1], rest)}
	case c.Kind == Shmdt:
		return [2]span{pages(a[0], rest)}
	case c.Kind == Brk: // all above the page of the new break
		return [2]span{pages(pages(a[0], 0).end, rest)}
	case c.Kind == Execve:
		return [2]span{}
	default:
		return [2]span{pages(a[0], a[1])}
	}
}

// change is a call that has been announced, and whose result is yet to come.
type change struct {
	Call
	tid      int
	spans    [2]span
	regions  []*Region // that were registered when it began
	deadline time.Time
	ended    chan struct{}
}

func (c *change) overlaps(where span) bool {
	return c.spans[0].overlaps(where) || c.spans[1].overlaps(where)
}

const (
	// patience is how long after its start a change is waited for. The thread may be stopped in a debugger.
	patience = time.Second
	// maxChanges bounds those under way in a process. A thread can leave one by longjmp, and never end it.
	maxChanges = 4096
)

// Affected returns the address space of thread tid if the call that this is about to
// make may take pages from a region, and otherwise nil. It does not wait.
func (all *Spaces) Affected(tid int, c Call) *Space {
	all.mu.RLock()
	defer all.mu.RUnlock()
	for _, s := range all.byPID {
		if (c.Kind == Execve || !s.eachRegion(c.reach(), func(*Region) bool { return false })) && s.Has(tid) {
			all.unsettled.Store(int64(time.Since(epoch) + 2*patience))
			return s
		}
	}
	return nil
}

// CopiesMayWait reports whether a copy may be waiting for [Spaces.End], or begin to
// before the next call of [Spaces.Affected].
func (all *Spaces) CopiesMayWait() bool { return int64(time.Since(epoch)) < all.unsettled.Load() }

func (s *Space) eachRegion(spans [2]span, visit func(*Region) bool) bool {
	s.indexMu.Lock()
	defer s.indexMu.Unlock()
	return s.index.root.each(spans[0], visit) &&
		s.index.root.each(spans[1], func(r *Region) bool { return r.node.overlaps(spans[0]) || visit(r) })
}

// Begin waits for the copies under way, and holds back later ones that the call may concern.
// Unless the token is 0, [Spaces.End] must be given it with the call's result.
func (s *Space) Begin(tid int, call Call) (token uint64) {
	c := &change{Call: call, tid: tid, spans: call.reach(), ended: make(chan struct{})}
	switch c.Kind {
	case Shmdt:
		c.spans[0] = s.segment(c.Args[0])
	case Brk:
		if c.spans[0] = s.heapFrom(c.spans[0].start); c.spans[0].empty() { // it grows
			return 0
		}
	default:
	}
	s.eachRegion(c.spans, func(r *Region) bool {
		c.regions = append(c.regions, r)
		return true
	})
	s.copying.Lock()
	defer s.copying.Unlock()
	for id, o := range s.changes {
		// A signal can make an older kernel repeat an announcement that was answered.
		if o.tid == tid && o.Call == call {
			s.dropLocked(id)
		}
	}
	if len(s.changes) >= maxChanges { // so assume the worst
		for _, r := range c.regions {
			r.lose(c.spans[0], string(c.Kind))
			r.lose(c.spans[1], string(c.Kind))
		}
		return 0
	}
	c.deadline = time.Now().Add(patience)
	for _, r := range c.regions {
		r.changes = append(r.changes, c)
	}
	if c.Kind == Execve {
		s.execs = append(s.execs, c)
	}
	for s.lastChange++; s.changes[s.lastChange] != nil; {
		s.lastChange++
	}
	s.changes[s.lastChange] = c
	return uint64(s.pid)<<32 | uint64(s.lastChange)
}

// End records what a call has done. result is what the kernel returned: an errno is negative.
func (all *Spaces) End(token uint64, result int64) {
	all.mu.RLock()
	s := all.byPID[int(token>>32)]
	all.mu.RUnlock()
	if s == nil {
		return
	}
	s.copying.Lock()
	defer s.copying.Unlock()
	c := s.changes[uint32(token)]
	if c == nil {
		return
	}
	s.dropLocked(uint32(token))
	taken := s.taken(c, result)
	var now []Mapping
	if c.Kind == Mmap || c.Kind == Shmat || c.Kind == RemapFilePages {
		now, _ = s.mappings(taken[0], nil)
	}
	for _, r := range c.regions {
		for _, old := range r.pinned {
			for _, where := range taken {
				c.take(r, old, where.within(old.span()), now)
			}
		}
	}
}

func (s *Space) dropLocked(id uint32) {
	c := s.changes[id]
	delete(s.changes, id)
	isThis := func(o *change) bool { return o == c }
	s.execs = slices.DeleteFunc(s.execs, isThis)
	for _, r := range c.regions {
		r.changes = slices.DeleteFunc(r.changes, isThis)
	}
	close(c.ended)
}

// taken returns the addresses that a call with that result has acted on.
func (s *Space) taken(c *change, result int64) [2]span {
	switch a := c.Args; {
	case c.Kind == Madvise && result == resultNoMem: // it has skipped what is not mapped
	case result < 0:
		return [2]span{}
	case c.Kind == Mremap && uint64(result) == a[0]:
		return [2]span{{pages(a[0], a[2]).end, c.spans[0].end}}
	case c.Kind == Shmat:
		return [2]span{s.segment(uint64(result))}
	case c.Kind == Brk && uint64(result) != a[0]: // it fails by returning the old break
		return [2]span{}
	case c.Kind == Brk: // the heap ended where the next mapping starts, if not before
		where := c.spans[0]
		_, _ = s.mappings(where, func(m Mapping) bool {
			where.end = m.Start
			return false
		})
		return [2]span{where}
	}
	return c.spans
}

// take records the loss of where, which the region pinned in the mapping old, unless
// the same pages are still there. now is what the call has mapped.
func (c *change) take(r *Region, old Mapping, where span, now []Mapping) {
	// A file's own pages, and shared ones, come back at the next access.
	if c.Kind == Madvise && uint32(c.Args[2]) != madvRemove && (old.Shared || !old.Write && !old.anonymous()) {
		return
	}
	for _, m := range now {
		if kept := where.within(m.span()); !kept.empty() && old.Shared && old.sameSource(m) {
			r.lose(span{where.start, kept.start}, string(c.Kind))
			where.start = kept.end
		}
	}
	r.lose(where, string(c.Kind))
}

// segment returns the addresses of the System V segment that is attached at addr.
func (s *Space) segment(addr uint64) span {
	var first *Mapping
	parts, _ := s.mappings(pages(addr, 1<<64-1), func(m Mapping) bool {
		if first == nil {
			first = &m
		}
		return m.Shared && m.Start-m.Offset == addr && m.sameSource(*first)
	})
	if len(parts) == 0 {
		return span{}
	}
	return span{parts[0].Start, parts[len(parts)-1].End}
}

// heapFrom returns the anonymous memory that runs on from addr without a gap.
func (s *Space) heapFrom(addr uint64) span {
	heap := span{addr, addr}
	_, _ = s.mappings(pages(addr, 1<<64-1), func(m Mapping) bool {
		if m.Start > heap.end || !m.anonymous() {
			return false
		}
		heap.end = m.End
		return true
	})
	return heap
}

// await waits for the end of a change that holds back an access to addr. That of an execve that succeeds never comes.
func (s *Space) await(c *change, addr uint64) error {
	for s.alive() {
		if !time.Now().Before(c.deadline) {
			return fmt.Errorf("the memory at %#x is in the middle of a call of %s, which has not returned in %v", addr, c.Kind, patience)
		}
		select {
		case <-c.ended:
			return nil
		case <-time.After(time.Millisecond):
		}
	}
	return ErrGone
}
