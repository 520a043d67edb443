//go:build interop && linux

package interop

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// execPrelude defines, for a script and its descendants:
//
//	await COMMAND...     repeats the command until it succeeds
//	pair SERVER CLIENT   runs the server and, once it listens, the client
const execPrelude = `set -eu -o pipefail
await() { until "$@" >/dev/null 2>&1; do sleep 0.05; done; }
listening() { [[ $(ss -Hltn) || $(gorxe conns --all) == *LISTEN* ]]; }
pair() { eval "$1" & local server=$!; await listening; eval "$2"; wait $server; }
export -f await listening pair
`

// execHost is a network namespace with eth0 at 192.0.2.1, in which scripts run
// with gorxe, exec_user and exec_confine on the PATH.
type execHost struct {
	*netns.Host
	dir string
	// root keeps the sandbox's capabilities, which scripts otherwise lack.
	root bool
}

func newExecHost(t testing.TB, tools ...string) *execHost {
	t.Helper()
	for _, tool := range append(tools, "unshare", "ss") {
		netnstest.Tool(t, tool)
	}
	h := &execHost{Host: netnstest.Pair(t, 0).A, dir: t.TempDir()}
	for name, path := range map[string]string{
		"gorxe":        rig.Gorxe(t),
		"exec_user":    rig.CompileC(t, "testdata/exec_user.c"),
		"exec_confine": rig.CompileC(t, "testdata/exec_confine.c"),
	} {
		netnstest.Must(t, os.Symlink(path, filepath.Join(h.dir, name)))
	}
	return h
}

// try returns a script's exit status and its two outputs together.
func (h *execHost) try(t testing.TB, script string) (int, string) {
	t.Helper()
	args := []string{"bash", "-c", execPrelude + script}
	if !h.root {
		args = append([]string{"unshare", "--map-user=1000", "--map-group=1000"}, args...)
	}
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	var output bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = h.dir, &output, &output
	cmd.Env = append(os.Environ(), "PATH="+h.dir+":"+os.Getenv("PATH"), "MAKEFLAGS=", "MAKELEVEL=")
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, 10*time.Second
	netnstest.Must(t, h.Start(cmd))
	err := cmd.Wait()
	syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	if _, exited := err.(*exec.ExitError); ctx.Err() != nil || err != nil && !exited { //nolint:errorlint // Wait does not wrap it
		t.Fatalf("%s\ndoes not end (%v):\n%s", script, err, &output)
	}
	return cmd.ProcessState.ExitCode(), output.String()
}

// run fails the test unless the script succeeds and prints each of want.
func (h *execHost) run(t testing.TB, script string, want ...string) string {
	t.Helper()
	return h.expect(t, 0, script, want...)
}

func (h *execHost) expect(t testing.TB, status int, script string, want ...string) string {
	t.Helper()
	got, output := h.try(t, script)
	if got != status {
		t.Fatalf("%s\nended with status %d, want %d:\n%s", script, got, status, output)
	}
	for _, text := range want {
		if !strings.Contains(output, text) {
			t.Fatalf("%s\ndid not print %q:\n%s", script, text, output)
		}
	}
	return output
}

func (h *execHost) write(t testing.TB, name, content string) {
	t.Helper()
	netnstest.Must(t, os.WriteFile(filepath.Join(h.dir, name), []byte(content), 0o755))
}

// underExec returns the command that runs script under gorxe exec with flags.
func underExec(flags, script string) string {
	return "gorxe exec " + flags + " -- bash -eu -o pipefail -c '" + strings.ReplaceAll(script, "'", `'\''`) + "'"
}
