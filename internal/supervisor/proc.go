//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bufio"
	"bytes"
	"fmt"
	"iter"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// thread is the ID of a thread, by which /proc tells about it and its process.
type thread uint32

func (t thread) file(name string) string { return "/proc/" + strconv.Itoa(int(t)) + "/" + name }

// String names the thread for a message.
func (t thread) String() string {
	name, err := os.ReadFile(t.file("comm"))
	if err != nil {
		return fmt.Sprintf("process %d", uint32(t))
	}
	return fmt.Sprintf("%s[%d]", strings.ToValidUTF8(strings.Map(printable, string(bytes.TrimSpace(name))), "?"), uint32(t))
}

func printable(r rune) rune {
	if strconv.IsPrint(r) {
		return r
	}
	return '?'
}

// field returns the first word of the line of a /proc file that has that key.
func (t thread) field(file, key string) string {
	text, _ := os.ReadFile(t.file(file))
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, key+":"); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			return word
		}
	}
	return ""
}

// inode identifies an open file across fork and dup.
type inode struct{ dev, ino uint64 }

func inodeOf(fd int) (inode, error) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return inode{st.Dev, st.Ino}, err
}

// descriptor returns what the thread has open as fd.
func (t thread) descriptor(fd uint32) (inode, error) {
	var st unix.Stat_t
	err := unix.Stat(t.file("fd/"+strconv.Itoa(int(fd))), &st)
	return inode{st.Dev, st.Ino}, err
}

func (t thread) nonblocking(fd uint32) bool {
	flags, _ := strconv.ParseUint(t.field("fdinfo/"+strconv.Itoa(int(fd)), "flags"), 8, 64)
	return flags&unix.O_NONBLOCK != 0
}

// signalled reports whether a thread that waits for an answer has a signal to
// handle or has been told to stop. The kernel then moves it from an
// interruptible sleep to one that only SIGKILL ends.
func (t thread) signalled() bool { return t.field("status", "State") == "D" }

func (t thread) getenv(name string) string {
	environ, _ := os.ReadFile(t.file("environ"))
	for entry := range strings.SplitSeq(string(environ), "\x00") {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// mapping is a line of /proc/PID/maps.
type mapping struct {
	start, end  uint64
	perms, path string
}

func parseMapping(line string) (m mapping, ok bool) {
	fields := strings.SplitN(line, " ", 6)
	if len(fields) < 5 || len(fields[1]) != 4 {
		return m, false
	}
	from, to, _ := strings.Cut(fields[0], "-")
	start, err1 := strconv.ParseUint(from, 16, 64)
	end, err2 := strconv.ParseUint(to, 16, 64)
	m = mapping{start: start, end: end, perms: fields[1]}
	if len(fields) == 6 {
		m.path = strings.TrimSpace(fields[5])
	}
	return m, err1 == nil && err2 == nil && start < end
}

// mappings yields the process's mappings in order of address.
func (t thread) mappings() iter.Seq[mapping] {
	return func(yield func(mapping) bool) {
		f, err := os.Open(t.file("maps"))
		if err != nil {
			return
		}
		defer f.Close()
		for lines := bufio.NewScanner(f); lines.Scan(); {
			if m, ok := parseMapping(lines.Text()); ok && !yield(m) {
				return
			}
		}
	}
}

// checkRange fails unless the process can read the memory from next to end, and
// reports whether it can write it. /proc/PID/mem ignores page protections.
func checkRange(maps iter.Seq[mapping], next, end uint64) (writable bool, err error) {
	writable = true
	for m := range maps {
		if next >= end || m.start > next {
			break
		}
		if m.end <= next {
			continue
		}
		if m.perms[0] != 'r' {
			return false, fmt.Errorf("the memory at %#x cannot be read", next)
		}
		writable, next = writable && m.perms[1] == 'w', m.end
	}
	if next < end {
		return false, fmt.Errorf("no memory is mapped at %#x", next)
	}
	return writable, nil
}

// explainAccess says why a program's memory or descriptors cannot be reached.
func explainAccess(err error) error {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	return explainAccessUnder(string(bytes.TrimSpace(scope)), err)
}

func explainAccessUnder(yamaScope string, err error) error {
	if yamaScope == "2" || yamaScope == "3" {
		return fmt.Errorf("cannot reach the program's memory (%w): Yama forbids it, as kernel.yama.ptrace_scope is %s; "+
			"it must be 0 or 1, or 2 with CAP_SYS_PTRACE", err, yamaScope)
	}
	return fmt.Errorf("cannot reach the program's memory (%w): the program must not make itself non-dumpable, "+
		"and the seccomp or security policy must allow process_vm_readv and process_vm_writev", err)
}

// reopen opens a file of this process anew, to get a description of its own.
func reopen(fd, flags int) (int, error) {
	return unix.Open("/proc/self/fd/"+strconv.Itoa(fd), flags|unix.O_CLOEXEC, 0)
}
