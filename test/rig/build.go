//go:build interop && linux

package rig

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// Gorxe builds the command once and returns its path, which works on every [Machine].
// On a machine without Go, it is the one beside the test binary.
func Gorxe(t testing.TB) string {
	t.Helper()
	if _, err := exec.LookPath("go"); err != nil {
		self, err := os.Executable()
		netnstest.Must(t, err)
		return netnstest.Tool(t, filepath.Join(filepath.Dir(self), "gorxe"))
	}
	return CompileGo(t, "github.com/gorxe/gorxe/cmd/gorxe")
}

// CompileGo builds a Go program once and returns its path, which works on every [Machine].
func CompileGo(t testing.TB, pkg string) string {
	t.Helper()
	return build(t, filepath.Base(pkg), func(out string) *exec.Cmd {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-o", out, pkg)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		return cmd
	})
}

// CompileC builds a C program once, against libibverbs and librdmacm, and returns
// its path, which works on every [Machine]. Any flags are for gcc.
func CompileC(t testing.TB, source string, flags ...string) string {
	t.Helper()
	gcc := netnstest.Tool(t, "gcc")
	return build(t, filepath.Base(source)+strings.Join(flags, "")+".out", func(out string) *exec.Cmd {
		args := []string{"-O2", "-Wall", "-Werror", "-pthread", "-o", out, source, "-libverbs", "-lrdmacm"}
		return exec.Command(gcc, append(args, flags...)...)
	})
}

func build(t testing.TB, name string, command func(out string) *exec.Cmd) string {
	t.Helper()
	run.mu.Lock()
	defer run.mu.Unlock()
	path := filepath.Join(run.dir, name)
	if !run.built[name] {
		if out, err := command(path).CombinedOutput(); err != nil {
			t.Fatalf("building %s: %v\n%s", name, err, out)
		}
		run.built[name] = true
	}
	return path
}
