package daemon

import (
	"bufio"
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

// A stopped process leaves a socket that takes connections and never answers.
func TestAskGivesUpOnAStoppedDaemon(t *testing.T) {
	target := Target{Socket: filepath.Join(t.TempDir(), "s"), Patience: 50 * time.Millisecond}
	l, err := net.Listen("unix", target.Socket)
	must(t, err)
	defer l.Close()
	if !finishes(func() { _, err = TraceCall().Ask(context.Background(), target, None{}, nil) }, time.Minute) {
		t.Fatal("the client waits for ever")
	}
	wantError(t, err, "in 50ms; check that it is not stopped")
}

func TestInterruptEndsTheWaitForAStoppedDaemon(t *testing.T) {
	target := Target{Socket: filepath.Join(t.TempDir(), "s"), Patience: time.Hour}
	l, err := net.Listen("unix", target.Socket)
	must(t, err)
	defer l.Close()
	for name, call := range map[string]func(context.Context) error{
		"Ask": func(ctx context.Context) error {
			_, err := TraceCall().Ask(ctx, target, None{}, nil)
			return err
		},
		"Dial": func(ctx context.Context) error {
			_, err := target.Dial(ctx, "echo", nil)
			return err
		},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan error, 1)
		go func() { ended <- call(ctx) }()
		conn, err := l.Accept()
		must(t, err)
		defer conn.Close()
		_, err = ctlsock.ReadLine(conn, time.Minute)
		must(t, err)
		cancel()
		select {
		case err := <-ended:
			wantError(t, err, "interrupted before the daemon answered")
		case <-time.After(time.Minute):
			t.Errorf("%s goes on waiting", name)
		}
	}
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
