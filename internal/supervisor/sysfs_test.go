//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/supervisor/redirect"
	"github.com/gorxe/gorxe/internal/uverbs"
)

func TestTreeFollowsTheDevice(t *testing.T) {
	tree, err := newTree()
	netnstest.Must(t, err)
	defer tree.remove()
	expect := func(name, want string, wantErr error) {
		t.Helper()
		if got, err := os.ReadFile(tree.dir + "/" + portDir("rxe0") + name); string(got) != want || !errors.Is(err, wantErr) {
			t.Errorf("%s holds %q (%v), want %q (%v)", name, got, err, want, wantErr)
		}
	}
	show := func(removed bool, gid uverbs.GID, count uint64) {
		netnstest.Must(t, errors.Join(
			tree.update([]uverbs.Device{{Name: "rxe0", Removed: removed, GIDs: []uverbs.GID{gid}}}),
			tree.count("rxe0", []uverbs.Counter{{Group: "counters", Name: "n", Value: count}})))
	}
	const slot, counter = "gid_attrs/types/0", "counters/n"
	gid := uverbs.GID{Value: [16]byte{1}, Interface: "lo"}
	show(false, gid, 100)
	expect(slot, "RoCE v2\n", nil)
	show(false, uverbs.GID{}, 7)
	expect(slot, "", unix.EINVAL)
	expect(counter, "7\n", nil)
	show(true, gid, 8)
	expect(counter, "", fs.ErrNotExist)
	if left := tree.netlinkDevices(); len(left) != 0 {
		t.Errorf("netlink shows a removed device: %v", left)
	}
	show(false, gid, 8)
	expect(slot, "RoCE v2\n", nil)
	expect(counter, "8\n", nil)
}

// Later patterns serve when /tmp is read-only or the short names are all taken.
func TestEachAliasLeadsIntoTheTree(t *testing.T) {
	all := aliasPatterns
	defer func() { aliasPatterns = all }()
	for _, pattern := range all {
		if n := len(pattern + "/"); n < redirect.ShortestDir || n > redirect.LongestDir {
			t.Errorf("%s has %d bytes", pattern, n)
		}
	}
	for _, pattern := range []string{"/tmp/_X", "/tmp/gx-XXXX"} {
		aliasPatterns = []string{pattern}
		tree, err := newTree()
		netnstest.Must(t, err)
		netnstest.Must(t, errors.Join(tree.update([]uverbs.Device{{Name: "rxe0"}}), tree.makeAlias()))
		node := deviceDir + "/" + tree.nodeName(0)
		for _, path := range []string{node, redirect.ClassDir + "/rxe0", redirect.ClassDir + "_verbs/abi_version"} {
			if _, err := os.Stat(tree.redirector.Path(path)); err != nil {
				t.Error(err)
			}
		}
		if _, ok := tree.lookup(tree.redirector.Path(node)); !ok {
			t.Errorf("%s is not taken for a node", tree.redirector.Path(node))
		}
		tree.remove()
		if _, err := os.Lstat(tree.alias.dir); err == nil {
			t.Errorf("%s is left behind", tree.alias.dir)
		}
	}
}
