package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
)

// Responder is a built-in server.
type Responder struct {
	Name string
	Port uint16
	// Serve listens on Port of every address until ctx ends. It should listen as
	// a fallback, so that a program can take the port over. If it fails later,
	// it is started again.
	Serve func(ctx context.Context, m *cm.Manager, log *slog.Logger) error
}

// startResponder returns once r listens.
func (d *Daemon) startResponder(r Responder) error {
	log := d.log.With("responder", r.Name)
	failed := make(chan error, 1)
	d.workers.Go(func() {
		for {
			err := r.Serve(d.ctx, d.host.CM, log)
			if d.ctx.Err() != nil {
				return
			}
			select {
			case failed <- err:
			default:
			}
			log.Warn("responder stopped", "error", err)
			if chans.Sleep(d.ctx, reopenInterval) != nil {
				return
			}
		}
	})
	listening := func(id cm.IDInfo) bool { return id.State == attach.StateListen && id.Local.Port() == r.Port }
	for !slices.ContainsFunc(d.host.CM.IDs(), listening) {
		select {
		case err := <-failed:
			return fmt.Errorf("starting the %s responder: %w", r.Name, err)
		case <-time.After(time.Millisecond):
		}
	}
	return nil
}
