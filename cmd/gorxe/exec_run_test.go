//go:build linux && (amd64 || arm64)

package main

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/rxe/trace"
)

func TestExecTraceCannotSteerATerminal(t *testing.T) {
	const text = "a\x1b[2J\u009b\nb"
	for _, asJSON := range []bool{false, true} {
		var stderr strings.Builder
		opts := (&execOptions{trace: true}).deviceOptions(&app{stderr: &stderr, json: asJSON}, nil)
		opts.Trace.Record(trace.Event{Name: trace.WCAfterDestroy, Device: text, Site: text, State: text, Status: text})
		line, whole := strings.CutSuffix(stderr.String(), "\n")
		if !whole || !strings.Contains(line, "[2J") || strings.ContainsAny(line, "\x1b\u009b\n") {
			t.Errorf("with json=%v it prints %q", asJSON, &stderr)
		}
	}
}
