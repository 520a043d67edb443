// Package ulp is what the upper-layer protocols of a probe have in common: the
// shape of a session, timed steps, and connections that carry messages.
package ulp

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
)

const (
	// ReadSize is how much of a disk a probe reads.
	ReadSize = 4096
	// MaxBlockSize is the largest block that it can read.
	MaxBlockSize = 64 << 10
)

// Session is one login to a target, used by one goroutine. It answers the target's
// keep-alives only inside its methods, so Read must be called every few seconds.
// After an error only Logout may be called, and only if [Attempt.CanLogOut].
type Session interface {
	// Login connects, logs in and finds out what the target is, in steps.
	Login(ctx context.Context) (Identity, error)
	// Read returns the first [ReadSize] bytes of the disk, or all of a smaller one.
	// Without a disk it makes a round trip and returns nothing.
	Read(ctx context.Context) ([]byte, error)
	// Logout says goodbye, in a step, if the protocol has a way to.
	Logout(ctx context.Context) error
}

// Identity is what a target says of itself. Its text is the target's own, and is
// not safe to print as it is.
type Identity struct {
	Version  string `json:"version,omitzero"`
	Vendor   string `json:"vendor,omitzero"`
	Model    string `json:"model,omitzero"`
	Revision string `json:"revision,omitzero"`
	Serial   string `json:"serial,omitzero"`
	// Disk is the one that Read reads, if there is one.
	Disk *Disk `json:"disk,omitzero"`
	// Subsystems is what a discovery service offers.
	Subsystems []Subsystem `json:"subsystems,omitzero"`
}

// Subsystem is an entry of an NVMe discovery log.
type Subsystem struct {
	NQN       string `json:"nqn"`
	Type      string `json:"type"`
	Transport string `json:"transport"`
	Address   string `json:"address"`
	Service   string `json:"service"`
}

// Disk is a namespace, a logical unit or a block device.
type Disk struct {
	Name      string `json:"name"`
	Blocks    uint64 `json:"blocks"`
	BlockSize uint32 `json:"block_size"`
}

// Check fails if the start of the disk cannot be read.
func (d *Disk) Check() error {
	switch {
	case d.BlockSize < 256 || d.BlockSize > MaxBlockSize:
		return Malformed("%s has blocks of %d bytes", d.Name, d.BlockSize)
	case d.Blocks == 0:
		return fmt.Errorf("%s is empty", d.Name)
	}
	return nil
}

// FirstBlocks returns how many blocks hold the first [ReadSize] bytes.
func (d *Disk) FirstBlocks() int {
	return int(min(d.Blocks, uint64((ReadSize+d.BlockSize-1)/d.BlockSize)))
}

// Head checks that data holds the FirstBlocks, and cuts it to [ReadSize].
func (d *Disk) Head(data []byte) ([]byte, error) {
	if want := d.FirstBlocks() * int(d.BlockSize); len(data) < want {
		return nil, Malformed("the read succeeded, but only %d of its %d bytes came", len(data), want)
	}
	return data[:min(len(data), ReadSize)], nil
}

// ErrMalformed means that a target broke the rules of its protocol.
var ErrMalformed = errors.New("malformed reply")

// Malformed returns an error that wraps [ErrMalformed].
func Malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

// Text returns a field that is padded with NULs or spaces.
func Text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return strings.TrimSpace(string(field))
}

// Random returns n unpredictable bytes.
func Random(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}
