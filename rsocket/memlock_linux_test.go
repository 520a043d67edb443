package rsocket

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

// The test runs again in a user namespace, where root too is bound by the limit.
func TestLimitOfLockedMemory(t *testing.T) {
	const inChild = "RSOCKET_TEST_MEMLOCK"
	if os.Getenv(inChild) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env, child.SysProcAttr = append(os.Environ(), inChild+"=1"), &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
		if out, err := child.CombinedOutput(); child.Process == nil {
			t.Skipf("cannot make a user namespace: %v", err)
		} else if err != nil {
			t.Errorf("%v\n%s", err, out)
		}
		return
	}
	limit := func(bytes int) {
		if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: uint64(bytes), Max: uint64(bytes)}); err != nil {
			t.Fatal(err)
		}
	}
	inBubble(t, func(t *testing.T, w *world) {
		l := w.listen(Config{})
		client, server := w.dial(Config{}), w.keep(l.Accept())
		transfer := func(data []byte) {
			done := later(func() error { return second(client.Write(data)) })
			got := make([]byte, len(data))
			w.must(errors.Join(second(io.ReadFull(server, got)), <-done))
			if !bytes.Equal(got, data) {
				t.Error("the data differs")
			}
		}
		for range 40 {
			time.Sleep(time.Second)
			transfer(noise(10_000))
		}
		before := held(client) + held(server)
		limit(2 * firstSegment)
		if transfer(noise(1 << 20)); held(client)+held(server) != before {
			t.Errorf("the buffers went from %d to %d bytes", before, held(client)+held(server))
		}

		other := w.AddHost("other", rxetest.DeviceConfig(func(cfg *rxe.Config) { cfg.Strict = false }))
		w.fails(second(Dial(t.Context(), other.CM(), w.address())), "dial", syscall.ECONNREFUSED)
		_, err := l.Accept()
		if w.fails(err, "accept", syscall.ENOBUFS); !err.(*net.OpError).Temporary() { //nolint:errorlint // as net/http does
			t.Errorf("%v would end a server", err)
		}
	}, rxetest.StrictDevices())
}
