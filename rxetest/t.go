package rxetest

import (
	"context"
	"testing"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// T is the part of [testing.TB] that this package needs, and what a body under
// [Explore] reports through. The methods mean what they do there, and must be safe
// for concurrent use as those are.
//
// A T that also has ArtifactDir() string gets a pcap file and an HTML report when it fails.
type T interface {
	Cleanup(func())
	Context() context.Context
	Error(args ...any)
	Errorf(format string, args ...any)
	FailNow()
	Failed() bool
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	Helper()
	Log(args ...any)
	Logf(format string, args ...any)
}

var _ T = testing.TB(nil)

// Main runs the tests where they can make [Veth] networks, and returns what m.Run
// does. Other networks do not need it.
//
//	func TestMain(m *testing.M) { rxetest.Main(m) }
//
// It executes the test binary again in new user, mount and network namespaces, so
// call it before anything that should not happen twice. There, all the package's
// tests seem to run as root, on a machine that has only a loopback interface. If the
// system allows no such namespaces, the tests run as they are, and those that ask
// for Veth are skipped.
func Main(m *testing.M) int {
	netnstest.Main()
	return m.Run()
}

// requireSandbox ends the test unless it can make a Veth network.
func requireSandbox(t T) {
	t.Helper()
	if chans.InBubble() {
		t.Fatalf("rxetest: Veth needs real time: leave it out, or make the network outside the synctest bubble")
	}
	if !netns.Inside() {
		if err := netns.Check(); err != nil {
			skip(t, err)
		}
		t.Fatalf("rxetest: Veth needs this line in the package's tests:\n\tfunc TestMain(m *testing.M) { rxetest.Main(m) }")
	}
}

// skip skips the test for something that the machine lacks, or fails a T that cannot skip.
func skip(t T, err error) {
	t.Helper()
	if tb, ok := t.(testing.TB); ok {
		netnstest.Must(tb, err)
	}
	t.Fatalf("rxetest: %v", err)
}
