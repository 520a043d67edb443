package daemon

import (
	"context"
	"net"
	"path/filepath"
	"testing"
	"time"
)

// A stopped process leaves a socket that takes connections and never answers.
func TestAskGivesUpOnAStoppedDaemon(t *testing.T) {
	target := Target{Socket: filepath.Join(t.TempDir(), "s"), patience: 50 * time.Millisecond}
	l, err := net.Listen("unix", target.Socket)
	must(t, err)
	defer l.Close()
	if !finishes(func() { _, err = TraceCall().Ask(context.Background(), target, None{}, nil) }, 5*time.Second) {
		t.Fatal("the client waits for ever")
	}
	wantError(t, err, "check that it is not stopped")
}
