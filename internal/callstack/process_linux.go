package callstack

import (
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
)

// maxObjects and maxProcesses bound what a Reader remembers.
const maxObjects, maxProcesses = 512, 1024

// code is an executable mapping.
type code struct {
	procmem.Mapping
	object *object // nil unless it is a file's
}

// build tells apart the files that have had one path.
type build struct {
	path        string
	inode       uint64
	size, mtime int64
}

// process is a view of one process, for the time of one stack.
type process struct {
	reader *Reader
	pid    int
	dir    string
	code   []code
	// fresh says that code was read for this stack. Until then, checked has the mappings that are still there.
	fresh   bool
	checked []uint64

	window   [4096]byte // of the stack
	windowAt uint64
}

// codeAt returns the mapping that holds addr, or nil. A process may have tens of thousands
// of mappings, so they are read again only when those that are known prove wrong.
func (p *process) codeAt(addr uint64) *code {
	for {
		i := slices.IndexFunc(p.code, func(c code) bool { return c.Start <= addr && addr < c.End })
		if i >= 0 && (p.fresh || p.stillHas(&p.code[i])) {
			return &p.code[i]
		}
		if p.fresh {
			return nil
		}
		p.readCode()
	}
}

func (p *process) stillHas(c *code) bool {
	if c.Inode == 0 || slices.Contains(p.checked, c.Start) {
		return true
	}
	p.checked = append(p.checked, c.Start)
	target, err := os.Readlink(fmt.Sprintf("%s/map_files/%x-%x", p.dir, c.Start, c.End))
	return err == nil && target == c.Path
}

func (p *process) readCode() {
	p.code, p.fresh = nil, true
	maps, err := procmem.Mappings(p.pid)
	if err != nil {
		return
	}
	for _, m := range maps {
		if m.Exec {
			p.code = append(p.code, code{m, p.objectOf(m)})
		}
	}
	r := p.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.processes == nil || len(r.processes) >= maxProcesses {
		r.processes = map[int][]code{}
	}
	r.processes[p.pid] = p.code
}

func (p *process) root() string { return p.dir + "/root" }

func (p *process) objectOf(m procmem.Mapping) *object {
	if m.Inode == 0 {
		return nil
	}
	name := path.Base(strings.TrimSuffix(m.Path, " (deleted)"))
	info, err := os.Stat(p.root() + m.Path)
	if err != nil || !info.Mode().IsRegular() {
		return &object{name: name, loaded: true}
	}
	r, key := p.reader, build{m.Path, m.Inode, info.Size(), info.ModTime().UnixNano()}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.objects[key] == nil {
		if r.objects == nil || len(r.objects) >= maxObjects {
			r.objects = map[build]*object{}
		}
		r.objects[key] = &object{name: name}
	}
	return r.objects[key]
}

// word returns the value at an address of the stack, or 0 if it cannot be read.
func (p *process) word(addr uint64) uint64 {
	start := addr &^ uint64(len(p.window)-1)
	if start == 0 || addr%8 != 0 {
		return 0
	}
	if start != p.windowAt {
		local := []unix.Iovec{{Base: &p.window[0]}}
		local[0].SetLen(len(p.window))
		if _, err := unix.ProcessVMReadv(p.pid, local, []unix.RemoteIovec{{Base: uintptr(start), Len: len(p.window)}}, 0); err != nil {
			return 0
		}
		p.windowAt = start
	}
	return binary.LittleEndian.Uint64(p.window[addr-start:])
}

// registers returns those of a thread that is not running.
func (p *process) registers(tid int) (regs registers, running bool) {
	text, _ := os.ReadFile(p.dir + "/task/" + strconv.Itoa(tid) + "/syscall")
	fields := strings.Fields(string(text))
	if n := len(fields); n >= 3 {
		regs.sp, _ = strconv.ParseUint(fields[n-2], 0, 64)
		regs.pc, _ = strconv.ParseUint(fields[n-1], 0, 64)
	}
	return regs, len(fields) == 1
}
