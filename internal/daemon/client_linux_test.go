package daemon

import (
	"bufio"
	"context"
	"net"
	"path/filepath"
	"strings"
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

func TestReplyLinesAreLimited(t *testing.T) {
	line := `{"error":"` + strings.Repeat("x", 10_000) + `"}` + "\n"
	r, err := readReply(bufio.NewReader(strings.NewReader(line)), len(line), nil)
	if err != nil || len(r.Error) != 10_000 {
		t.Errorf("a line at the limit gave %d bytes, %v", len(r.Error), err)
	}
	endless := strings.NewReader(strings.Repeat("x", 1<<20))
	_, err = readReply(bufio.NewReader(endless), len(line), nil)
	if wantError(t, err, "longer than"); endless.Len() == 0 {
		t.Error("the line was read to its end")
	}
}
