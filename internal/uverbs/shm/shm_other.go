//go:build !linux

package shm

import "errors"

func mapFile(int, uint64, int) ([]byte, error) { return nil, errors.ErrUnsupported }
func unmap([]byte)                             {}
func punch(int, int64, int64)                  {}
func readAt(int, []byte, int64) int            { return 0 }

// Watcher does not exist on this system.
type Watcher struct{}

// NewWatcher fails on this system.
func NewWatcher() (*Watcher, error) { return nil, errors.ErrUnsupported }

// Add fails on this system.
func (*Watcher) Add(*File) (int32, error) { return 0, errors.ErrUnsupported }

// Remove does nothing on this system.
func (*Watcher) Remove(int32) {}

// Written finds nothing on this system.
func (*Watcher) Written(watches []int32) []int32 { return watches }

// Wait returns false on this system.
func (*Watcher) Wait() bool { return false }

// Interrupt does nothing on this system.
func (*Watcher) Interrupt() {}

// RunPromptly does nothing on this system.
func RunPromptly() {}

// Close does nothing on this system.
func (*Watcher) Close() {}
