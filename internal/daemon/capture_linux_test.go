package daemon

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe/link"
)

func TestCaptureToANamedPipe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	must(t, syscall.Mkfifo(path, 0o600))
	var err error
	if !finishes(func() { _, err = Start(Config{Links: []link.Link{link.NewNetwork().AddHost("eth0")}, Pcap: path}) }, 10*time.Second) {
		t.Fatal("the daemon waits for ever for a reader")
	}
	wantError(t, err, "start its reader first")

	reader, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	defer reader.Close()
	start(t, Config{Pcap: path})
	_, err = reader.Read(make([]byte, 24))
	must(t, err)
}
