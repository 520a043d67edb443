//go:build linux && (amd64 || arm64)

package supervisor

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// markName is a file that tells a supervisor's directory from one with a like name.
// It holds the directory's own name, so that a copy is not taken for one.
const markName = ".gorxe-supervisor"

// A pattern is the path of a directory, in which each X at the end stands for a random
// letter. Those of a list are tried in turn.
func treePatterns() []string {
	return []string{"/tmp/gorxe-XXXX", "/var/tmp/gxXXXX", "/dev/shm/gxXXXX", filepath.Join(os.TempDir(), "gorxe-XXXX")}
}

// aliasPatterns have the lengths that package redirect takes, the best first.
var aliasPatterns = []string{"/tmp/.X", "/tmp/_X", "/tmp/+X", "/tmp/@X", "/tmp/gx-XXXX", "/var/tmp/XXX", "/dev/shm/XXX"}

func tempPatterns() []string { return append(treePatterns(), aliasPatterns...) }

func splitPattern(pattern string) (prefix string, letters int) {
	prefix = strings.TrimRight(pattern, "X")
	return prefix, len(pattern) - len(prefix)
}

// tempDir is a directory that is locked for as long as its process lives, so that
// another can remove it after a crash.
type tempDir struct {
	dir  string
	lock *os.File // nil where the directory cannot be locked
}

func newTempDir(patterns []string) (d tempDir, err error) {
	for _, pattern := range patterns {
		const tries = 64
		prefix, letters := splitPattern(pattern)
		for range tries {
			d.dir = prefix + rand.Text()[:letters]
			if err = mkdir(d.dir); !errors.Is(err, fs.ErrExist) {
				break
			}
		}
		if err != nil {
			continue
		}
		// The mark follows the lock, so no sweep takes a directory that is being made.
		if d.lock = lockDir(d.dir); d.lock != nil {
			_ = os.WriteFile(filepath.Join(d.dir, markName), []byte(filepath.Base(d.dir)), 0o600)
		}
		return d, nil
	}
	return tempDir{}, fmt.Errorf("cannot make a temporary directory; set TMPDIR to a writable one: %w", err)
}

// lockDir returns nil unless dir is a directory of this user that nobody has locked.
func lockDir(dir string) *os.File {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil
	}
	var st unix.Stat_t
	if fd := int(f.Fd()); unix.Fstat(fd, &st) != nil || int(st.Uid) != os.Geteuid() || unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) != nil {
		_ = f.Close()
		return nil
	}
	return f
}

func (d tempDir) remove() {
	_ = os.RemoveAll(d.dir)
	if d.lock != nil {
		_ = d.lock.Close()
	}
}

// sweep removes this user's directories whose processes have died.
func sweep(patterns []string) {
	listed := map[string][]fs.DirEntry{}
	for _, pattern := range patterns {
		prefix, letters := splitPattern(pattern)
		parent, start := filepath.Split(prefix)
		if listed[parent] == nil {
			listed[parent], _ = os.ReadDir(parent)
		}
		for _, e := range listed[parent] {
			if rest, ok := strings.CutPrefix(e.Name(), start); ok && len(rest) == letters {
				removeIfDead(prefix + rest)
			}
		}
	}
}

func removeIfDead(dir string) {
	if _, err := os.Lstat(filepath.Join(dir, markName)); err != nil {
		return // Its maker may be about to lock it.
	}
	lock := lockDir(dir)
	if lock == nil {
		return
	}
	defer lock.Close()
	// The mark is read through the lock: another sweep may have freed the name for a live supervisor.
	fd, err := unix.Openat(int(lock.Fd()), markName, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer closeFD(fd)
	name := make([]byte, unix.NAME_MAX)
	if n, err := unix.Read(fd, name); err == nil && string(name[:n]) == filepath.Base(dir) {
		_ = os.RemoveAll(dir)
	}
}

// mkdir makes a directory that everyone may read, whatever the umask.
func mkdir(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return os.Chmod(dir, 0o755)
}

func mkdirAll(dir string) error {
	err := mkdir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		if err = mkdirAll(filepath.Dir(dir)); err == nil {
			err = mkdir(dir)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}
