//go:build !linux

package attach

import (
	"errors"
	"fmt"
	"net"
	"os"
)

var errNeedsLinux = fmt.Errorf("sharing a daemon's device needs Linux: %w", errors.ErrUnsupported)

// Files is the daemon's end of what it shares with one client.
type Files struct {
	ToDaemon, FromDaemon *Ring
	Bell                 *Bell
}

// Offer needs Linux.
func Offer(*net.UnixConn, *WordLocks) (*Files, error) { return nil, errNeedsLinux }

// Close has nothing to do.
func (*Files) Close() {}

func receiveFiles(*net.UnixConn) ([]byte, *Bell, *os.File, error) {
	return nil, nil, nil, errNeedsLinux
}

func unmap([]byte)     {}
func ringBell(uintptr) {}

// WordLocks make atomics exclusive among the engines of one user.
type WordLocks struct{ file *os.File }

// NewWordLocks needs Linux.
func NewWordLocks() (*WordLocks, error) { return nil, errNeedsLinux }

// LockWord implements [Member].
func (*WordLocks) LockWord(int) bool { return true }

// UnlockWord implements [Member].
func (*WordLocks) UnlockWord(int) {}

// Close releases the file.
func (l *WordLocks) Close() error { return l.file.Close() }
