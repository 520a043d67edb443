// Package ulp is what the upper-layer protocols of a probe have in common: the
// shape of a session, timed steps, and connections that carry messages.
package ulp

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// ReadSize is how much of a disk a probe reads.
	ReadSize = 4096
	// MaxBlockSize is the largest block that it can read.
	MaxBlockSize = 64 << 10
)

// Session is one login to a target, used by one goroutine. It answers the target's
// keep-alives only inside its methods, so Read must be called every few seconds.
// After an error, all that is left to do is [Attempt.Close].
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

// Config is what all the sessions of one probe share.
type Config struct {
	Manager *cm.Manager
	// PD picks the device.
	PD                *rxe.PD
	Host              netip.AddrPort
	Target, Initiator string
	// Unit is the LUN or namespace to read, or nil for the first disk.
	Unit *uint32
	// Timeout limits each step.
	Timeout time.Duration
	// Hold says that the session will be kept for a while.
	Hold bool
	// ID tells this probe from others by the same initiator.
	ID [4]byte
	// Report is called after each step that succeeds.
	Report func(step, detail string, took time.Duration)
}

// Attempt owns the connections of one session.
type Attempt struct {
	Config
	// Number counts the probe's earlier attempts.
	Number int
	// Orphaned says that the target may still hold the last session, as it was not
	// the one to end it.
	Orphaned bool

	channels []*Channel
}

// Step runs f within the timeout, and reports it with the detail that f returns.
func (a *Attempt) Step(ctx context.Context, name string, f func(context.Context) (detail string, err error)) error {
	limited, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	start := time.Now()
	detail, err := f(limited)
	switch {
	case err == nil:
		a.Report(name, detail, time.Since(start))
		return nil
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return fmt.Errorf("%s: interrupted before %v answered", name, a.Host)
	case err == context.DeadlineExceeded: //nolint:errorlint // one that is wrapped has been explained
		return fmt.Errorf("%s: no reply from %v in %v", name, a.Host, a.Timeout)
	}
	return fmt.Errorf("%s: %w", name, err)
}

// Source returns the address that connections to the target come from.
func (a *Attempt) Source(ctx context.Context) (netip.Addr, error) {
	dev := a.PD.Device()
	path, err := dev.Resolve(ctx, netip.Addr{}, a.Host.Addr())
	if err != nil {
		return netip.Addr{}, err
	}
	for _, entry := range dev.GIDs() {
		if entry.Index == path.GIDIndex {
			return entry.GID, nil
		}
	}
	return netip.Addr{}, fmt.Errorf("%s has just lost its address", dev.Name())
}

// Disconnect ends the connections, the newest first, and waits for the target to
// confirm each.
func (a *Attempt) Disconnect(ctx context.Context) error {
	var first error
	for i := range a.channels {
		if err := a.channels[len(a.channels)-1-i].conn.Disconnect(ctx); first == nil {
			first = err
		}
	}
	return first
}

// Close frees the connections, the newest first, without waiting for the target.
// Each is disconnected and drained before its QP, and then its memory, goes.
func (a *Attempt) Close() error {
	var errs []error
	for i := range a.channels {
		errs = append(errs, a.channels[len(a.channels)-1-i].close())
	}
	a.channels = nil
	return errors.Join(errs...)
}

// Sleep waits for d, or fails when ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
