//go:build linux && (amd64 || arm64)

package supervisor

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// fdRange is a run of descriptor numbers, from First up to but not including End.
type fdRange struct{ First, End uint32 }

// numbers are the descriptors for the devices of programs whose calls cannot be
// marked, such as statically linked ones. The filter knows those calls by these
// numbers, which are the last that a process can have.
type numbers struct {
	// Only fstat is intercepted on Verbs, and write too on Channels.
	Verbs, Channels fdRange
	// Everywhere extends that from code below 4 GiB, where only a program with
	// fixed addresses lies, to all code.
	Everywhere bool
}

// chooseNumbers returns those for a hard limit on open files. With unmarked set
// there are programs at any address whose calls cannot be marked.
func chooseNumbers(limit uint64, unmarked bool) numbers {
	const outOfReach = 1 << 18
	end := uint32(min(limit, 1<<20))
	size := min(end/8, 8192)
	split := end - size*3/4
	return numbers{fdRange{end - size, split}, fdRange{split, end}, unmarked || end >= outOfReach}
}

// isStaticPIE reports whether a program is statically linked and may lie at any address.
func isStaticPIE(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	return f.Type == elf.ET_DYN && !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}

// intercept notifies of a call whose first argument is in r, if its code is covered.
func (n numbers) intercept(r fdRange) []bpf.Instruction {
	inRange := []bpf.Instruction{
		loadArg(0),
		bpf.JumpIf{Cond: bpf.JumpLessThan, Val: r.First, SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: r.End, SkipTrue: 1},
		notify,
	}
	if n.Everywhere {
		return inRange
	}
	return append([]bpf.Instruction{bpf.LoadAbsolute{Off: dataAddress + 4, Size: 4}}, ifEqual(0, inRange)...)
}

// onChannels intercepts a call that is marked, or is on one of the Channels.
func (n numbers) onChannels() []bpf.Instruction {
	return append(ifMarked(notify), n.intercept(n.Channels)...)
}

// onAll intercepts a call that is marked, or is on any of the numbers.
func (n numbers) onAll() []bpf.Instruction {
	return append(ifMarked(notify), n.intercept(fdRange{n.Verbs.First, n.Channels.End})...)
}

// cover reports whether the code that made a call has its calls intercepted by number.
func (n numbers) cover(c *call) bool { return n.Everywhere || c.address>>32 == 0 }

// place gives the program fd at a free number of r.
func (p *Process) place(c *call, fd int, r fdRange) (int, error) {
	p.placing.Lock()
	defer p.placing.Unlock()
	for range r.End - r.First {
		p.placed++ // so that a program's many channels are not passed each time
		n := r.First + p.placed%(r.End-r.First)
		// The kernel would silently replace an occupant.
		if _, err := thread(c.tid).descriptor(n); errors.Is(err, os.ErrPermission) {
			return -1, explainAccess(err)
		} else if !errors.Is(err, unix.ENOENT) {
			continue
		}
		number, err := c.giveAt(fd, n)
		if errors.Is(err, unix.EBADF) {
			return -1, fmt.Errorf("the next free descriptor for devices, %d, is beyond its limit: %w", n, unix.EMFILE)
		}
		if !errors.Is(err, unix.EBUSY) { // as when another thread is opening a file there
			return number, err
		}
	}
	return -1, fmt.Errorf("all %d descriptors for its devices are in use: %w", r.End-r.First, unix.EMFILE)
}

// lifting keeps a limit that is lifted from being taken for the program's own.
var lifting sync.Mutex

// giveAt gives the program fd at a number, which may be beyond its soft limit.
func (c *call) giveAt(fd int, number uint32) (int, error) {
	n, err := c.give(fd, int(number))
	if !errors.Is(err, unix.EBADF) {
		return n, err
	}
	lifting.Lock()
	defer lifting.Unlock()
	var limit unix.Rlimit
	if unix.Prlimit(int(c.tid), unix.RLIMIT_NOFILE, nil, &limit) != nil ||
		unix.Prlimit(int(c.tid), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}, nil) != nil {
		return n, err
	}
	n, err = c.give(fd, int(number))
	return n, errors.Join(err, unix.Prlimit(int(c.tid), unix.RLIMIT_NOFILE, &limit, nil))
}
