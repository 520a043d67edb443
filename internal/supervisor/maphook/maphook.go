//go:build linux && (amd64 || arm64)

// Package maphook makes a running process announce the system calls by which it can
// give up pages.
//
// It hooks the system call instructions themselves, and not imports or the entries of
// functions. So free is covered, and so are UCX and Open MPI, which overwrite munmap
// and its like with jumps to code that ends in the C library's syscall.
//
// A hook does this:
//
//	if the call cannot replace or discard pages, make it, and stop
//	token := madvise(argument 0, argument 1, Advice|number, arguments 2 to 4)
//	make the call
//	if token > 0: madvise(result, token, Advice|0xffff)
//
// It repeats either madvise after EINTR. The call itself is never trapped, so neither
// a signal nor the loss of the supervisor can fail it.
//
// The hooks go into the C library, the loader and the program at a process's first
// registration, which takes about 10 ms. From then on each such call costs a round trip to
// the supervisor, which strace shows as madvise with an advice of 0x6772xxxx.
package maphook

import (
	"cmp"
	"debug/buildinfo"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/supervisor/patch"
)

// Advice is the bits, of those in AdviceMask, that tell a hook's madvise from a real one.
const (
	Advice     = 0x67720000
	AdviceMask = 0xffff0000
)

// kinds are the calls that a hook announces.
var kinds = map[uint32]procmem.Kind{
	unix.SYS_MUNMAP: procmem.Munmap, unix.SYS_MREMAP: procmem.Mremap, unix.SYS_MMAP: procmem.Mmap,
	unix.SYS_REMAP_FILE_PAGES: procmem.RemapFilePages, unix.SYS_MADVISE: procmem.Madvise,
	unix.SYS_SHMAT: procmem.Shmat, unix.SYS_SHMDT: procmem.Shmdt, unix.SYS_BRK: procmem.Brk,
	unix.SYS_EXECVE: procmem.Execve, unix.SYS_EXECVEAT: procmem.Execve,
}

// Announced returns the call that a hook's madvise announces. If there is none, that
// madvise has a result and its token as its first arguments.
func Announced(args [6]uint64) (procmem.Call, bool) {
	kind, ok := kinds[uint32(args[2])&^AdviceMask]
	return procmem.Call{Kind: kind, Args: [5]uint64{args[0], args[1], args[3], args[4], args[5]}}, ok
}

// site is a system call instruction.
type site struct {
	call uint64
	// moved is the code that runs in the hook in place of where it is. It starts at
	// from, where a jump to the hook goes. It is nil if the call is not to be hooked.
	from  uint64
	moved []byte
	// diverted says that there is a jump to another object's code, or to a hook, already.
	diverted bool
}

// ownCalls matches the libraries that make system calls without the C library: the
// loader, and the sanitizers' allocators.
var ownCalls = regexp.MustCompile(`^(ld-|lib[a-z]+san\.so|libclang_rt\.)`)

// Install hooks the process of a thread, whose other threads may run meanwhile, and returns
// the address of its munmap. An error says why some of its calls will go unannounced.
func Install(tid int) (munmap uint64, err error) {
	p, err := patch.Open(tid)
	if err != nil {
		return 0, err
	}
	defer p.Close()
	if libc := p.Libc(); libc != nil {
		function, _ := libc.Symbol("munmap")
		munmap = function.Start
	}
	return munmap, install(p, tid)
}

func install(p *patch.Process, tid int) error {
	exe := fmt.Sprintf("/proc/%d/exe", tid)
	program, _ := os.Readlink(exe)
	_, err := buildinfo.ReadFile(exe)
	isGo, libc := err == nil, p.Libc()
	var failure error
	covered := libc != nil
	for _, o := range p.Objects {
		// The program may be static, or have a sanitizer in it, or be valgrind.
		if o != libc && !ownCalls.MatchString(filepath.Base(o.Path)) && (o.Path != program || isGo) {
			continue
		}
		sites := findSites(p, o)
		for _, s := range sites {
			if err := hook(p, s); err != nil {
				failure = fmt.Errorf("%s cannot be hooked: %w", o.Path, err)
			}
		}
		if o == libc {
			failure = cmp.Or(failure, checkWrappers(p, o, sites))
		}
		covered = covered || slices.ContainsFunc(sites, site.hooked)
	}
	switch {
	case isGo:
		return errors.New("the Go runtime makes its system calls itself")
	case !covered:
		return errors.New("it has no C library that gorxe knows")
	}
	return failure
}

func (s site) hooked() bool { return s.moved != nil || s.diverted }

func findSites(p *patch.Process, o *patch.Object) (sites []site) {
	for _, call := range o.Find(callInstruction) {
		text, isCode := o.TextAt(call)
		if !isCode {
			continue
		}
		before := make([]byte, min(call-text.Start, lookBack))
		if p.Read(call-uint64(len(before)), before) != nil {
			continue
		}
		if s, ok := examine(before, call, text); ok {
			sites = append(sites, s)
		}
	}
	return sites
}

// checkWrappers fails if one of the C library's main mapping functions has a call that is
// not hooked, unless another library has overwritten its start and so left that call dead.
func checkWrappers(p *patch.Process, libc *patch.Object, sites []site) error {
	for _, name := range []string{"munmap", "mremap", "mmap", "shmdt"} {
		function, _ := libc.Symbol(name)
		if start := make([]byte, 32); p.Read(function.Start, start) == nil && jumpsAway(start) {
			continue
		}
		if slices.ContainsFunc(sites, func(s site) bool { return function.Start <= s.call && s.call < function.End && !s.hooked() }) {
			return fmt.Errorf("%s in %s has a breakpoint, or code that gorxe does not know", name, libc.Path)
		}
	}
	return nil
}

// hook places the code that all sites share and this site's own, and then the jump to that.
func hook(p *patch.Process, s site) error {
	if s.moved == nil {
		return nil
	}
	shared, err := p.Place(s.call, func(uint64) []byte { return announce })
	if err != nil {
		return err
	}
	own, err := p.Place(s.call, func(at uint64) []byte { return s.entry(at, shared) })
	if err != nil {
		return err
	}
	// The jump replaces one instruction, so no thread can be stopped inside it. The
	// kernel writes a whole word with one store, so none fetches half of it.
	code, word := jump(s.from, own), make([]byte, 8)
	const cacheLine = 64
	at := min(s.from, s.from|(cacheLine-1)+1-uint64(len(word)))
	if at+uint64(len(word)) < s.from+uint64(len(code)) {
		at = s.from
	}
	if err := p.Read(at, word); err != nil {
		return err
	}
	copy(word[s.from-at:], code)
	return p.Write(at, word)
}
