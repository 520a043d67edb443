//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"os"
)

// Process returns the name and the ID of the thread's process, or 0 if it has ended.
func (t thread) Process() (name string, pid int) {
	pid = t.pid()
	comm, _ := os.ReadFile(thread(pid).file("comm"))
	return string(bytes.TrimSpace(comm)), pid
}

// ID returns the thread's ID.
func (t thread) ID() uint32 { return uint32(t) }
