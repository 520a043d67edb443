package daemon

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

func TestJobsShareAMemoryBudget(t *testing.T) {
	c := newControl(t, "")
	running := make(chan string)
	heavy := Call[None, None, None]{Name: "perf", Serve: func(ctx context.Context, _ Env, _ None, _ func(None)) (None, error) {
		running <- "running"
		<-ctx.Done()
		return None{}, nil
	}}
	heavy.Memory = func(None) int { return maxMemberMemory / 2 }
	c.handlers[heavy.Name] = heavy.Handler()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(t.TempDir(), "u")})
	must(t, err)
	defer l.Close()
	// try starts the job for a user, and expects it to run or to be refused.
	try := func(uid int, want string) (end func()) {
		t.Helper()
		ctx, cancel := context.WithCancel(t.Context())
		ended, served := make(chan error, 1), make(chan struct{})
		go func() {
			_, err := heavy.Ask(ctx, Target{Socket: l.Addr().String()}, None{}, nil)
			ended <- err
		}()
		conn, err := l.AcceptUnix()
		must(t, err)
		go func() {
			defer close(served)
			defer conn.Close()
			c.serveClient(conn, ctlsock.Peer{UID: uid})
		}()
		var got string
		select {
		case got = <-running:
		case err := <-ended:
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("uid %d: got %q, want %q", uid, got, want)
		}
		return func() { cancel(); <-served }
	}
	try(70001, "running")
	end := try(70001, "running")
	try(70001, "512 MiB, and uid 70001's jobs have 1024 of the 1024 MiB")
	try(70002, "running")
	for _, uid := range []int{70002, 70003, 70003} {
		try(uid, "running")
	}
	try(70004, "the daemon's jobs have 3072 of the 3072 MiB")
	try(0, "running") // Members cannot keep the owner out.
	try(0, "running")
	try(0, "the daemon's jobs have 4096 of the 4096 MiB")
	go c.serve()
	_, err = StatusCall().Ask(t.Context(), Target{Socket: c.cfg.Socket}, None{}, nil) // A question takes nothing.
	must(t, err)
	end()
	try(0, "running")
}
