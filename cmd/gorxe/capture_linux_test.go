package main

import (
	"bytes"
	"context"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/rxe/link"
)

// interruptingWriter ends a command at its first output.
type interruptingWriter struct {
	bytes.Buffer
	interrupt func()
}

func (w *interruptingWriter) Write(b []byte) (int, error) {
	w.interrupt()
	return w.Buffer.Write(b)
}

func TestCaptureToStandardOutputSumsUpOnStandardError(t *testing.T) {
	t.Chdir(t.TempDir())
	d, err := daemon.Start(daemon.Config{Links: []link.Link{link.NewNetwork().AddHost("eth0")}, Socket: "s"})
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	for flags, summary := range map[string]string{"": "0 packets captured", "--json": `{"packets":0,"lost":0}`} {
		ctx, cancel := context.WithCancel(t.Context())
		stdout, stderr := interruptingWriter{interrupt: cancel}, strings.Builder{}
		status := run(ctx, strings.Fields("capture --socket s -w - "+flags), nil, &stdout, &stderr)
		cancel()
		const pcapHeader = 24
		if status != 0 || stdout.Len() != pcapHeader || stderr.String() != "capturing; Ctrl-C ends it\n"+summary+"\n" {
			t.Errorf("status %d\nstdout: %q\nstderr: %s", status, &stdout.Buffer, &stderr)
		}
	}
}
