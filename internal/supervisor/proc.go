//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/escape"
)

// thread is the ID of a thread, by which /proc tells about it and its process.
type thread uint32

func (t thread) file(name string) string { return "/proc/" + strconv.Itoa(int(t)) + "/" + name }

// read returns the text of one of the thread's files, or "" if the thread has ended.
// os.ReadFile would take ten system calls, and this takes four.
func (t thread) read(name string) string {
	fd, err := unix.Open(t.file(name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer closeFD(fd)
	var text strings.Builder
	for part := make([]byte, 2048); ; {
		n, _ := ignoringEINTR(func() (int, error) { return unix.Read(fd, part) })
		if n <= 0 {
			return text.String()
		}
		text.Write(part[:n])
	}
}

func (t thread) name() string { return strings.TrimSpace(t.read("comm")) }

// String names the thread for a message.
func (t thread) String() string {
	if name := t.name(); name != "" {
		return fmt.Sprintf("%s[%d]", escape.Line(name), uint32(t))
	}
	return fmt.Sprintf("process %d", uint32(t))
}

// ID returns the thread's ID.
func (t thread) ID() uint32 { return uint32(t) }

// Process returns the name and the ID of the thread's process, or 0 if it has ended.
func (t thread) Process() (name string, pid int) {
	pid = t.pid()
	return thread(pid).name(), pid
}

// field returns the first word of the line of a /proc file that has that key.
func (t thread) field(file, key string) string {
	for line := range strings.Lines(t.read(file)) {
		if rest, ok := strings.CutPrefix(line, key+":"); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			return word
		}
	}
	return ""
}

// pid returns the ID of the thread's process, or 0 if it has ended.
func (t thread) pid() int {
	pid, _ := strconv.Atoi(t.field("status", "Tgid"))
	return pid
}

// inode identifies an open file across fork and dup.
type inode struct{ dev, ino uint64 }

func inodeOf(fd int) (inode, error) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return inode{st.Dev, st.Ino}, err
}

func (t thread) descriptorPath(fd uint32) string { return t.file("fd/" + strconv.Itoa(int(fd))) }

// descriptor returns what the thread has open as fd.
func (t thread) descriptor(fd uint32) (inode, error) {
	var st unix.Stat_t
	err := unix.Stat(t.descriptorPath(fd), &st)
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
	for entry := range strings.SplitSeq(t.read("environ"), "\x00") {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}
