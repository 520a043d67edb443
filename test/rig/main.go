//go:build interop && linux

// Package rig boots a real kernel with rdma_rxe under QEMU, as a peer for tests.
//
//	Host namespace           Wire namespace            Guest
//	eth0 192.0.2.1/24   ---  bridges, nftables   ---   eth0 192.0.2.2/24, with rxe0
//	     2001:db8::1/64      and the guest's tap0           2001:db8::2/64
//
// A test takes the [Shared] rig, or one of its own from [Boot], and runs scripts
// on any of the three. The guest sees the host's files under a throw-away
// overlay, so the same programs work in both by the same paths. It may miss
// later changes to a file that it has read, except in a [Dir].
//
//	r := rig.Shared(t)
//	server := r.Guest.Start(t, "rping -s -C 1")
//	r.WaitListening(t, 7174)
//	r.Host.Run(t, "%s ping -c 1 %s", rig.Gorxe(t), rig.GuestIPv4)
//	server.Succeed(t)
package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// run is what the tests of one binary share.
var run struct {
	dir string

	mu     sync.Mutex
	shared *Rig
	built  map[string]bool
}

// Main is the whole of TestMain for a package that uses the rig, which must be in
// a directory beside this one. It runs the tests in the sandbox of package netns.
func Main(m *testing.M) {
	if device := os.Getenv(agentEnv); device != "" {
		os.Unsetenv(agentEnv)
		check(serveOn(device))
		return
	}
	if !netns.Inside() {
		check(os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"))
		download()
	}
	netnstest.Main()
	var err error
	run.dir, err = os.MkdirTemp("", "rig")
	check(err)
	defer os.RemoveAll(run.dir)
	check(os.Mkdir(exchangeDir(), 0o755))
	run.built = map[string]bool{}
	m.Run()
	if run.shared != nil {
		run.shared.close()
	}
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "rig:", err)
		os.Exit(1)
	}
}

func serveOn(device string) error {
	if device == "-" {
		serve(os.Stdin, os.Stdout)
		return nil
	}
	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if err == nil {
		serve(f, f)
	}
	return err
}

// download fetches what the sandbox, which has no network, could not. A failure
// is left for the tests that need the thing to report.
func download() {
	for _, args := range [][]string{
		{kernelPeer(), "-p", "-k", Linux73},
		{kernelPeer(), "-p", "-k", Linux612},
		{kernelPeer(), "-p", "-k", Linux61},
		{kernelPeer(), "-p", "-k", Linux510},
		{storagePeers(), "iscsi"},
		{newerPrograms(), "trixie"},
		{newerPrograms(), "conda-forge"},
		{"go", "mod", "download"},
	} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Stderr = os.Stderr
		_ = cmd.Run()
	}
}

// script returns the path of one of this package's scripts, for a test that runs in
// a directory beside it.
func script(name string) string {
	path, err := filepath.Abs(filepath.Join("..", "rig", name))
	check(err)
	return path
}

func kernelPeer() string    { return script("kernel-peer") }
func storagePeers() string  { return script("storage-peers") }
func newerPrograms() string { return script("newer-programs") }

// StoragePeers returns the directory where the script storage-peers keeps "iscsi"
// or "rtrs". The latter must have been prepared outside the sandbox.
func StoragePeers(t testing.TB, name string) string {
	t.Helper()
	return prepared(t, storagePeers(), name)
}

// Trixie returns a command that runs one of Debian 13's programs, such as python3
// with pyverbs, whose name and arguments follow it.
func Trixie(t testing.TB) string {
	t.Helper()
	return filepath.Join(prepared(t, newerPrograms(), "trixie"), "run")
}

// CondaForge returns the prefix of conda-forge's rdma-core, UCX, libfabric and Open MPI.
func CondaForge(t testing.TB) string {
	t.Helper()
	netnstest.Tool(t, "micromamba")
	return prepared(t, newerPrograms(), "conda-forge")
}

// Workload returns the directory where the script workloads keeps "c" or "python".
// It must have been prepared outside the sandbox.
func Workload(t testing.TB, name string) string {
	t.Helper()
	return prepared(t, script("workloads"), name)
}

// prepared returns the directory that a script keeps under name.
func prepared(t testing.TB, script, name string) string {
	t.Helper()
	cmd := exec.Command(script, name)
	cmd.Stderr = os.Stderr
	dir, err := cmd.Output()
	if err != nil {
		netnstest.Skip(t, fmt.Sprintf("`%s %s` needs a run with the network: %v", script, name, err))
	}
	return strings.TrimSpace(string(dir))
}

func exchangeDir() string { return filepath.Join(run.dir, "xchg") }

// Dir returns a new directory that the host and every guest can read and write,
// by the same path.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(exchangeDir(), "")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
