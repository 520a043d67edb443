//go:build !linux || !(amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"syscall"
)

var errUnsupported = fmt.Errorf("running a program on gorxe needs Linux on amd64 or arm64: %w", errors.ErrUnsupported)

// Process is a program under supervision.
type Process struct{}

// Start fails with [errors.ErrUnsupported] on this system.
func Start(Config) (*Process, error) { return nil, errUnsupported }

// Probe fails with [errors.ErrUnsupported] on this system.
func Probe() (Mode, error) { return "", errUnsupported }

// CheckProvider fails with [errors.ErrUnsupported] on this system.
func CheckProvider() error { return errUnsupported }

// Signal sends sig to the program.
func (*Process) Signal(syscall.Signal) error { return errUnsupported }

// Wait returns the program's status once it has ended.
func (*Process) Wait() (status syscall.WaitStatus) { return status }

// Done is closed once the program and all its descendants have ended.
func (*Process) Done() <-chan struct{} { return nil }

// Close ends the program.
func (*Process) Close() {}

// Front exists only where programs can be supervised.
type Front struct{}
