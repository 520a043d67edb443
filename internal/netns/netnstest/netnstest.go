// Package netnstest runs tests in the sandbox of package netns.
//
// Either the whole test binary moves there, by [Main] in TestMain, or single tests
// do, by starting with
//
//	if !netnstest.Enter(t) {
//		return
//	}
package netnstest

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
)

// Skip skips a test for a missing privilege or tool, which reason names.
// With GORXE_NO_SKIP=1 it fails the test instead.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("GORXE_NO_SKIP") == "1" {
		t.Fatalf("GORXE_NO_SKIP=1 forbids skipping: %s", reason)
	}
	t.Skip(reason)
}

// Tool returns the path of a program, and calls [Skip] if it is not installed.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Skip(t, name+" is not installed")
	}
	return path
}

// Must fails the test on an error from package netns, or calls [Skip] if the error
// is that the system refuses namespaces or lacks a feature.
func Must(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, netns.ErrRefused) || errors.Is(err, errors.ErrUnsupported) {
		Skip(t, err.Error())
	}
	if err != nil {
		t.Fatal(err)
	}
}

// Main moves the test binary into a sandbox; call it first in TestMain. Where
// there can be none it returns all the same, and the tests that need one skip.
// Fuzzing stays outside, as its workers inherit descriptors.
func Main() {
	for _, arg := range os.Args[1:] {
		if strings.HasPrefix(arg, "-test.fuzz=") || arg == "-test.fuzzworker" {
			return
		}
	}
	if !netns.Inside() && netns.Check() != nil {
		return
	}
	if err := netns.Enter(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Enter reports whether the test is in a sandbox. If not, it first runs the test
// again in one and takes over the outcome, and the caller must return.
func Enter(t *testing.T) bool {
	t.Helper()
	if netns.Inside() {
		Must(t, netns.Enter())
		return true
	}
	cmd, err := netns.Command(t.Context(), argsFor(t)...)
	Must(t, err)
	cmd.Env = append(cmd.Env, QuickExit())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	out, err := cmd.CombinedOutput()
	// The prefix keeps "go test" from taking the lines for this process's own.
	log := "| " + strings.ReplaceAll(strings.TrimSpace(string(out)), "\n", "\n| ")
	switch {
	case err != nil:
		t.Fatalf("in the sandbox: %v\n%s", err, log)
	case bytes.Contains(out, []byte("--- SKIP: "+t.Name()+" ")):
		Skip(t, "in the sandbox:\n"+log)
	case !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")):
		t.Fatalf("the test did not run in the sandbox:\n%s", log)
	}
	t.Log("in the sandbox:\n" + log)
	return false
}

// QuickExit returns an environment variable for a child of the test binary. Without it,
// a program that is built with the race detector sleeps for a second as it exits.
func QuickExit() string { return "GORACE=atexit_sleep_ms=0 " + os.Getenv("GORACE") }

// argsFor returns the arguments that run t alone, with this run's other settings.
func argsFor(t *testing.T) []string {
	levels := strings.Split(t.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	if wanted := strings.Split(flag.Lookup("test.run").Value.String(), "/"); len(wanted) > len(levels) {
		levels = append(levels, wanted[len(levels):]...)
	}
	args := []string{"-test.v", "-test.run=" + strings.Join(levels, "/")}
	if deadline, ok := t.Deadline(); ok {
		// Time out first, so that the stacks that are shown are the useful ones.
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)*19/20))
	}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") || f.Name == "test.short" || f.Name == "test.skip" || f.Name == "test.gocoverdir" {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	return args
}

// Require calls [Skip] if there can be no sandbox, and otherwise fails the test
// unless it is in one.
func Require(t testing.TB) {
	t.Helper()
	if !netns.Inside() {
		Must(t, netns.Check())
		t.Fatal("the test is not in a sandbox: call netnstest.Main in TestMain, or netnstest.Enter in the test")
	}
}

// Namespace returns a new namespace that is closed when the test ends.
func Namespace(t testing.TB, name string) *netns.Namespace {
	t.Helper()
	Require(t)
	n, err := netns.NewNamespace(name)
	Must(t, err)
	t.Cleanup(func() { Must(t, n.Close()) })
	return n
}

// Pair returns the hosts of [netns.NewPair], which are closed when the test ends.
func Pair(t testing.TB, mtu int) *netns.Pair {
	t.Helper()
	Require(t)
	p, err := netns.NewPair(mtu)
	Must(t, err)
	t.Cleanup(func() { Must(t, p.Close()) })
	return p
}
