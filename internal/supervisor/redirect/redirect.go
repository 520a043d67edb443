//go:build linux && (amd64 || arm64)

// Package redirect changes the paths of RDMA devices among the constants of a running
// process, so that they lead to another directory. No file changes.
//
// Only the start of a path changes, and its length stays. Compilers copy short strings
// in pieces of 8 bytes or more, which they store apart, so a directory whose name has
// 8 bytes, such as /tmp/.A/, serves the most programs.
//
// The supervisor does this as a program starts and whenever it loads a library, before any
// constructor runs. The loader reports a library with the system call set_tid_address.
package redirect

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/recent"
)

// The directories that are redirected. Classes whose names start as ClassDir does follow it.
const (
	NodeDir  = "/dev/infiniband"
	ClassDir = "/sys/class/infiniband"
)

// A Redirector's directory has between ShortestDir and LongestDir bytes, its last slash included.
const (
	ShortestDir = 8
	LongestDir  = 13
)

// Redirector edits processes. It remembers what it has found in each file.
type Redirector struct {
	dir string

	mu    sync.Mutex
	files recent.Map[version, func() *findings]
}

// version names a file's contents.
type version struct {
	device, inode uint64
	size          int64
	changed       unix.Timespec
}

// New returns a Redirector to a directory.
func New(dir string) *Redirector {
	return &Redirector{dir: dir + "/"}
}

// Path returns what becomes of a path.
func (r *Redirector) Path(path string) string { return r.dir + path[len(r.dir):] }

// Apply edits the objects that a thread's process has loaded. If one of them can load
// more, it has the loader make [LoadedCall] whenever it does. Apply may be repeated.
func (r *Redirector) Apply(tid int) error {
	proc := "/proc/" + strconv.Itoa(tid) + "/"
	objects, err := loadedObjects(tid)
	if err != nil {
		return err
	}
	var edits, hooks []edit
	loads := false
	root, _ := os.Readlink(proc + "root") // with which the paths in maps start, after a chroot
	for _, o := range objects {
		found := r.inspect(proc, strings.TrimPrefix(o[0].Path, root), o[0].Inode)
		edits, hooks, loads = o.locate(edits, found.paths), o.locate(hooks, found.hooks), loads || found.loads
	}
	if loads {
		edits = append(edits, hooks...)
	}
	if len(edits) == 0 {
		return nil
	}
	mem, err := unix.Open(proc+"mem", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open", err)
	}
	defer unix.Close(mem)
	for _, e := range edits {
		// It differs after an earlier edit, and where a debugger has set a breakpoint.
		now := make([]byte, len(e.old))
		if _, err := unix.Pread(mem, now, int64(e.at)); err != nil || !bytes.Equal(now, e.old) {
			continue
		}
		if _, err := unix.Pwrite(mem, e.new, int64(e.at)); err != nil {
			return fmt.Errorf("cannot change the process's memory at %#x: %w", e.at, err)
		}
	}
	return nil
}

// edit replaces bytes at an offset in a file, or at an address.
type edit struct {
	at       uint64
	old, new []byte
}

// object is the private mappings of one loaded file.
type object []procmem.Mapping

// loadedObjects leaves out files that are mapped only as data, as a linker maps its inputs.
func loadedObjects(tid int) (all []object, err error) {
	maps, err := procmem.Mappings(tid)
	if err != nil {
		return nil, err
	}
	var last procmem.Mapping
	for _, m := range maps {
		if m.Inode == 0 || m.Shared || !m.Read {
			continue
		}
		if m.Inode != last.Inode || m.Device != last.Device || m.Offset < last.Offset {
			all = append(all, nil)
		}
		all[len(all)-1], last = append(all[len(all)-1], m), m
	}
	return slices.DeleteFunc(all, func(o object) bool {
		return !slices.ContainsFunc(o, func(m procmem.Mapping) bool { return m.Exec })
	}), nil
}

// locate appends the edits of the file with their addresses.
func (o object) locate(located, edits []edit) []edit {
	for _, e := range edits {
		for _, m := range o {
			if e.at >= m.Offset && e.at-m.Offset < m.End-m.Start {
				located = append(located, edit{m.Start + e.at - m.Offset, e.old, e.new})
			}
		}
	}
	return located
}

// inspect returns what there is to edit in a mapped file.
func (r *Redirector) inspect(proc, name string, inode uint64) *findings {
	var st unix.Stat_t
	path := proc + "root/" + name
	if unix.Stat(path, &st) != nil { // a program may have been deleted, or be a memory file
		if path = proc + "exe"; unix.Stat(path, &st) != nil || st.Ino != inode {
			return new(findings)
		}
	}
	key := version{st.Dev, st.Ino, st.Size, st.Ctim}
	r.mu.Lock()
	find, known := r.files.Get(key)
	if !known {
		find = sync.OnceValue(func() *findings { return scan(path, r.dir) })
		r.files.Put(key, find)
	}
	r.mu.Unlock()
	found := find()
	if found == nil { // the process may have ended, which says nothing about the file
		r.mu.Lock()
		r.files.Remove(key)
		r.mu.Unlock()
	}
	return cmp.Or(found, new(findings))
}
