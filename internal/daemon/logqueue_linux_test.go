package daemon

import (
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
)

// The log's reader is a pager, say, or a terminal after Ctrl-S.
func TestUnreadLogHoldsNothingUp(t *testing.T) {
	r, w := io.Pipe()
	defer r.Close()
	works := func() {
		d, target := start(t, Config{Logger: slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.LevelDebug}))})
		for range 2000 {
			d.log.Debug("noise")
		}
		if _, err := FaultAddCall().Ask(t.Context(), target, fault.Rule{Action: fault.LinkDown}, nil); err != nil {
			t.Error(err)
		}
		d.Close()
	}
	if !finishes(works, 10*time.Second) {
		t.Fatal("the daemon waits for its log")
	}
}
