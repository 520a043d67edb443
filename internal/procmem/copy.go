package procmem

import (
	"errors"
	"fmt"
	"syscall"
)

// Piece is bytes of a region, and the buffer that they are copied to or from.
type Piece struct {
	Region *Region
	Offset uint64
	Data   []byte
}

func (p Piece) span() span {
	start := p.Region.start + p.Offset
	return span{start, start + uint64(len(p.Data))}
}

// maxPieces is the most that one system call takes. It allows 1,024 buffers, and a write has two for each piece.
const maxPieces = 512

// tailSize is the end of a piece that is written after the rest of it. Programs
// poll those bytes to learn that a message has arrived.
const tailSize = 8

// Read fills pieces from regions of the space, with one system call for up to 512 of them.
// It returns how many were filled, and why the next one was not.
func (s *Space) Read(pieces []Piece) (int, error) { return s.copy(pieces, false) }

// Write is like [Space.Read]. Pieces are written in order, and the last bytes of each
// last. The one that fails may have been written in part.
func (s *Space) Write(pieces []Piece) (int, error) { return s.copy(pieces, true) }

// Prefetch faults in the pages of the region's first length bytes. It fails with EFAULT
// unless they can be read and, if write is set, with EPERM unless they can be written.
func (r *Region) Prefetch(length uint64, write bool) error {
	where := span{r.start, r.start + length}
	err := r.checkMappings(where, false)
	if err == nil && write {
		if refusal, ok := errors.AsType[fault](r.checkMappings(where, true)); ok {
			return fmt.Errorf("%s: %w", string(refusal), syscall.EPERM)
		}
	}
	pieces, discard := make([]Piece, 0, maxPieces), make([]byte, 1)
	for !where.empty() && err == nil {
		pieces = append(pieces, Piece{r, where.start - r.start, discard})
		if where.start = pages(where.start, 1).end; where.empty() || len(pieces) == maxPieces {
			_, err = r.space.Read(pieces)
			pieces = pieces[:0]
		}
	}
	return err
}

func (s *Space) copy(pieces []Piece, write bool) (done int, err error) {
	for done < len(pieces) && err == nil {
		var n int
		var busy *change
		s.copying.RLock()
		n, busy, err = s.admit(pieces[done:min(len(pieces), done+maxPieces)], write)
		if n > 0 {
			n, err = s.transfer(pieces[done:done+n], write)
		}
		s.copying.RUnlock()
		if done += n; busy != nil {
			err = s.await(busy, pieces[done].span().start)
		}
	}
	return done, err
}

// admit returns how many of the first pieces may be copied now. If that is none,
// it returns the change to wait for, or an error.
func (s *Space) admit(pieces []Piece, write bool) (n int, busy *change, err error) {
	if len(s.execs) > 0 {
		return 0, s.execs[0], nil
	}
	checked := 0 // how many pieces have the mappings that they need
	if s.watched.Load() {
		checked = len(pieces)
	}
	for i, p := range pieces {
		r, where := p.Region, p.span()
		if err = r.checkLosses(where); err == nil && i >= checked {
			n, err = checkFirst(pieces[i:], write)
			checked = i + n
		}
		for _, c := range r.changes {
			if err == nil && c.overlaps(where) {
				busy = c
			}
		}
		if busy == nil && err == nil {
			continue
		}
		if i > 0 {
			return i, nil, nil
		}
		if !s.alive() {
			return 0, nil, ErrGone
		}
		return 0, busy, err
	}
	return len(pieces), nil, nil
}

// checkFirst checks the mappings of the first piece and, with the same look if they
// are sound too, those of the pieces that continue it. It returns how many it has checked.
func checkFirst(pieces []Piece, write bool) (int, error) {
	r, run, n := pieces[0].Region, pieces[0].span(), 1
	for ; n < len(pieces) && pieces[n].Region == r && pieces[n].span().start == run.end; n++ {
		run.end = pieces[n].span().end
	}
	if n > 1 && r.checkMappings(run, write) == nil {
		return n, nil
	}
	return 1, r.checkMappings(pieces[0].span(), write)
}

// transfer copies some of the first pieces, and returns how many.
func (s *Space) transfer(pieces []Piece, write bool) (int, error) {
	tid, err := s.thread()
	if err != nil {
		return 0, err
	}
	copied, err := copyVectored(tid, pieces, write)
	if errors.Is(err, syscall.ESRCH) {
		_, err := s.findThread()
		return 0, err
	}
	for i, p := range pieces {
		if copied < len(p.Data) {
			p.Offset, p.Data = p.Offset+uint64(copied), p.Data[copied:]
			if err := s.force(p, write); err != nil {
				return i, err
			}
			return i + 1, nil
		}
		copied -= len(p.Data)
	}
	return len(pieces), nil
}

// force copies a piece that the vectored call refused, or finds out why nobody can.
// /proc/PID/mem reaches pages that were protected after they were pinned, and a
// process that has become non-dumpable.
func (s *Space) force(p Piece, write bool) error {
	where := p.span()
	if err := p.Region.checkMappings(where, write); err != nil {
		return err
	}
	move, head := s.mem.ReadAt, 0
	if write {
		move, head = s.mem.WriteAt, max(len(p.Data)-tailSize, 0)
	}
	for _, part := range [...][]byte{p.Data[:head], p.Data[head:]} {
		n, err := move(part, int64(where.start))
		switch where.start += uint64(n); {
		case err == nil:
		case !s.alive():
			return ErrGone
		default:
			return faultAt(where.start, "is past the end of its file, or is shared and write-protected")
		}
	}
	return nil
}
