package main

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/tool/probe"
	"github.com/gorxe/gorxe/rxe/link"
)

// The daemon's job stands in for a target, whose side package probe tests.
func TestProbeWritesTheDiskToStandardOutput(t *testing.T) {
	t.Chdir(t.TempDir())
	job := probeJob()
	job.Serve = func(_ context.Context, _ daemon.Env, _ probe.Options, report func(probe.Event)) (probe.Result, error) {
		report(probe.Event{Step: "login"})
		return probe.Result{Logins: 1, Data: []byte("\x00disk")}, nil
	}
	d, err := daemon.Start(daemon.Config{Links: []link.Link{link.NewNetwork().AddHost("eth0")}, Socket: "s", Handlers: []daemon.Handler{job.Handler()}})
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	for flags, want := range map[string]string{"": " login ", "--json": `{"type":"summary","ok":true`} {
		var stdout, stderr strings.Builder
		status := run(t.Context(), strings.Fields("probe iser --socket s --target a -o - 192.0.2.2 "+flags), nil, &stdout, &stderr)
		if status != 0 || stdout.String() != "\x00disk" || !strings.Contains(stderr.String(), want) {
			t.Errorf("status %d\nstdout: %q\nstderr: %s", status, &stdout, &stderr)
		}
	}
	if _, err := os.Stat("-"); err == nil {
		t.Error(`there is a file named "-"`)
	}
}
