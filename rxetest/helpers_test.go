package rxetest_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

const port = 7174

func TestMain(m *testing.M) {
	if os.Getenv("RXETEST_WITHOUT_MAIN") != "" {
		os.Exit(m.Run())
	}
	if rxetest.Main(m) != 0 {
		return
	}
	if err := goleak.Find(goleak.IgnoreAnyFunction("github.com/gorxe/gorxe/rxetest_test.blockForEver")); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// everywhere runs one body in memory, in virtual time, and on veth.
func everywhere(t *testing.T, body func(rxetest.T, *rxetest.Network)) {
	t.Parallel()
	t.Run("memory", func(t *testing.T) { t.Parallel(); body(t, rxetest.NewNetwork(t)) })
	t.Run("veth", func(t *testing.T) { t.Parallel(); body(t, rxetest.NewNetwork(t, rxetest.Veth())) })
	t.Run("synctest", func(t *testing.T) { virtual(t, body) })
}

func virtual(t *testing.T, body func(rxetest.T, *rxetest.Network)) {
	synctest.Test(t, func(t *testing.T) { body(t, rxetest.NewNetwork(t)) })
}

func ok(t rxetest.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[V any](v V, err error) V {
	if err != nil {
		panic(err)
	}
	return v
}

func contains(t rxetest.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// write copies size bytes from one end's buffer to the other's.
func write(t rxetest.T, from, to *rxetest.End, size int) error {
	_, err := from.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{from.MR.SGE(0, size)}, Remote: to.MR.Remote(0)})
	return err
}

// serve accepts connections on a host, and holds each until it ends.
func serve(t rxetest.T, h *rxetest.Host) {
	listener, err := h.CM().Listen(fmt.Sprint(":", port), cm.ListenConfig{})
	ok(t, err)
	h.Go(func(ctx context.Context) {
		defer listener.Close()
		for {
			conn, err := listener.Accept(ctx)
			if err != nil {
				return
			}
			defer conn.Close()
		}
	})
}

func dial(t rxetest.T, from *rxetest.Host, address string) error {
	conn, err := from.CM().Dial(t.Context(), address, cm.ConnConfig{})
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Disconnect(t.Context())
}

// verdict returns what a body reports when it meets no fault.
func verdict(t *testing.T, body func(rxetest.T, *rxetest.Network), opts ...rxetest.Option) rxetest.Failure {
	t.Helper()
	if r := rxetest.Survey(t, body, append(opts, rxetest.Only("no-faults"))...); len(r.Failures) > 0 {
		return r.Failures[0]
	}
	return rxetest.Failure{}
}

// child runs tests of this binary in another process, as go test would with those flags.
func child(t *testing.T, flags ...string) (output string, passed bool) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, must(os.Executable()), append(flags, "-test.v")...)
	cmd.Env = append(os.Environ(), "RXETEST_CHILD=1", netnstest.QuickExit())
	out, err := cmd.CombinedOutput()
	return string(out), err == nil
}

func isChild() bool { return os.Getenv("RXETEST_CHILD") != "" }
