package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"gorxe": patientMain, "on": on})
}

func patientMain() {
	realTime.signalEcho, realTime.stopLimit = time.Minute, time.Minute
	realTime.perfACK = 19 // 2.1 s for each of 8 tries
	main()
}

// TestScripts runs the scripts that need no privileges.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{Dir: "testdata/scripts", Cmds: scriptCommands(), Setup: func(env *testscript.Env) error {
		env.Vars = append(env.Vars, netnstest.QuickExit())
		return nil
	}})
}

// TestLabScripts runs each script with hosts a and b of its own, from netns.NewPair.
func TestLabScripts(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	testscript.Run(t, testscript.Params{Dir: "testdata/lab", Cmds: scriptCommands(), Setup: func(env *testscript.Env) error {
		pair, err := netns.NewPair(0)
		if err != nil {
			return err
		}
		env.Defer(func() { pair.Close() })
		env.Vars = append(env.Vars, netnstest.QuickExit())
		env.Values[pairKey{}] = pair
		env.Setenv("HOST_a", pair.A.Path())
		env.Setenv("HOST_b", pair.B.Path())
		return nil
	}})
}

type pairKey struct{}

// on is the program "on HOST [-no-raw] [>FILE] ARG...", which becomes gorxe in
// the host's namespace. FILE takes both outputs. A client gets a long --timeout,
// unless it has one.
func on() {
	check := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "on:", err)
			os.Exit(99)
		}
	}
	runtime.LockOSThread()
	ns, err := os.Open(os.Getenv("HOST_" + os.Args[1]))
	check(err)
	check(unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET))
	args := os.Args[2:]
	if args[0] == "-no-raw" {
		check(unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_NET_RAW, 0, 0, 0))
		args = args[1:]
	}
	if name, ok := strings.CutPrefix(args[0], ">"); ok {
		fd, err := unix.Open(name, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o600)
		check(err)
		check(errors.Join(unix.Dup3(fd, 1, 0), unix.Dup3(fd, 2, 0)))
		args = args[1:]
	}
	if slices.Contains([]string{"ping", "perf", "probe"}, args[0]) && !slices.Contains(args, "--listen") {
		args = slices.Insert(args, 1, "--timeout=1m") // a later one wins
	}
	path, err := exec.LookPath("gorxe")
	check(err)
	check(unix.Exec(path, append([]string{"gorxe"}, args...), os.Environ()))
}

func scriptCommands() map[string]func(*testscript.TestScript, bool, []string) {
	return map[string]func(*testscript.TestScript, bool, []string){
		"fails": scriptFails, "times-out": scriptTimesOut, "await": scriptAwait, "link": scriptLink,
	}
}

// scriptFails is "fails STATUS PATTERN PROGRAM ARG...". The program must exit with
// that status, and its standard error must be one line that matches.
func scriptFails(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(checkFailure(ts, args[0], args[1], args[2:]))
}

// scriptTimesOut is "times-out PATTERN PROGRAM ARG...", which is "fails 1" for a
// program with a short timeout. A stall can end that at an earlier step, so it may
// take several tries.
func scriptTimesOut(ts *testscript.TestScript, _ bool, args []string) {
	err := checkFailure(ts, "1", args[0], args[1:])
	for deadline := time.Now().Add(time.Minute); err != nil && time.Now().Before(deadline); {
		err = checkFailure(ts, "1", args[0], args[1:])
	}
	ts.Check(err)
}

func checkFailure(ts *testscript.TestScript, status, pattern string, command []string) error {
	if got, want := fmt.Sprint(ts.Exec(command[0], command[1:]...)), "exit status "+status; got != want {
		return fmt.Errorf("got %s, want %s", got, want)
	}
	if text := ts.ReadFile("stderr"); strings.Count(text, "\n") != 1 || !regexp.MustCompile(pattern).MatchString(text) {
		return fmt.Errorf("want one line that matches %s", pattern)
	}
	return nil
}

// scriptAwait is "await PATTERN FILE" or "await PATTERN PROGRAM ARG...". It
// waits until the file or the program's output matches.
func scriptAwait(ts *testscript.TestScript, _ bool, args []string) {
	pattern, text := regexp.MustCompile(args[0]), ""
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if len(args) == 2 {
			b, _ := os.ReadFile(ts.MkAbs(args[1]))
			text = string(b)
		} else {
			ts.Exec(args[1], args[2:]...)
			text = ts.ReadFile("stdout")
		}
		if pattern.MatchString(text) {
			return
		}
	}
	ts.Fatalf("no match for %s in:\n%s", pattern, text)
}

// scriptLink is "link HOST down|flush|restore|delete|create|second", which changes interfaces.
func scriptLink(ts *testscript.TestScript, _ bool, args []string) {
	pair := ts.Value(pairKey{}).(*netns.Pair)
	h, other := pair.A, pair.B
	if args[0] == "b" {
		h, other = other, h
	}
	restore := func() error {
		return errors.Join(h.Restore(), other.Restore(), h.WaitRunning(h.Link), other.WaitRunning(other.Link))
	}
	ts.Check(map[string]func() error{
		"down":    func() error { return h.SetUp(h.Link, false) },
		"flush":   func() error { return h.Flush(h.Link) },
		"restore": restore,
		"delete":  func() error { return h.Remove(h.Link) },
		"create":  func() error { return errors.Join(h.AddVeth(h.Link, other.Namespace, other.Link), restore()) },
		"second":  func() error { return h.AddVeth("eth1", other.Namespace, "eth1") },
	}[args[1]]())
}
