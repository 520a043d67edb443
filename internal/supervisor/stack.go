//go:build linux && (amd64 || arm64)

package supervisor

import (
	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs"
)

var stacks = callstack.Reader{StubFrame: patch.StubFrame}

var _ uverbs.Locator = thread(0)

// Leader returns the first thread of the thread's process.
func (t thread) Leader() uverbs.Locator { return thread(t.pid()) }

// Call returns the library call whose system call the thread waits in.
func (t thread) Call(name string) *callstack.Call {
	program, pid := t.Process()
	return &callstack.Call{Program: program, PID: pid, Name: name, Stack: stacks.Stack(pid, int(t))}
}

// Blocked returns the calls in which the threads of the thread's process sleep.
func (t thread) Blocked() []callstack.Call { return stacks.Blocked(t.Process()) }
