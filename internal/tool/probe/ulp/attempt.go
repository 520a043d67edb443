package ulp

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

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
	// TOS is the traffic class of every connection.
	TOS uint8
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
	// Orphaned says that the target may still hold an earlier session, whose end it
	// never confirmed.
	Orphaned bool
	// LoggedIn is set by the session as soon as it has something to log out of.
	LoggedIn bool

	channels []*Channel
	// outOfStep means that an answer is overdue or made no sense, so that the next
	// one could not be matched with its request.
	outOfStep bool
}

// Step runs f within the timeout, and reports it with the detail that f returns.
func (a *Attempt) Step(ctx context.Context, name string, f func(context.Context) (detail string, err error)) error {
	limited, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	start := time.Now()
	detail, err := f(limited)
	if err == nil {
		a.Report(name, detail, time.Since(start))
		return nil
	}
	if limited.Err() != nil || errors.Is(err, ErrMalformed) {
		a.outOfStep = true
	}
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return fmt.Errorf("%s: interrupted before %v answered", name, a.Host)
	case err == context.DeadlineExceeded: //nolint:errorlint // one that is wrapped has been explained
		return fmt.Errorf("%s: no reply from %v in %v", name, a.Host, a.Timeout)
	}
	return fmt.Errorf("%s: %w", name, err)
}

// Stalled puts why in the place of a step's timeout, for a wait in which the target
// owes something other than a reply. It returns any other error as it is.
func Stalled(err error, why string) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.New(why)
	}
	return err
}

// CanLogOut reports whether there is a login, and any failure since has been the
// target's orderly refusal, which leaves the session usable.
func (a *Attempt) CanLogOut() bool {
	return a.LoggedIn && !a.outOfStep && !slices.ContainsFunc(a.channels, (*Channel).failed)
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
	for _, c := range slices.Backward(a.channels) {
		if err := c.Disconnect(ctx); first == nil {
			first = err
		}
	}
	return first
}

// Close frees the connections, the newest first, without waiting for the target.
// Each is disconnected and drained before its QP, and then its memory, goes.
func (a *Attempt) Close() error {
	var errs []error
	for _, c := range slices.Backward(a.channels) {
		errs = append(errs, c.close())
	}
	a.channels = nil
	return errors.Join(errs...)
}
