//go:build interop && long && linux

package interop

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// The commands of docs/explore.md show the bugs that it lists for tgt and fi_pingpong.
func TestExploreRealPrograms(t *testing.T) {
	tgt, err := filepath.Abs("testdata/explore_tgt.sh")
	orFatal(t, err)
	tgt = fmt.Sprintf("env PATH=%s/usr/sbin:$PATH LD_LIBRARY_PATH=%[1]s/usr/lib/x86_64-linux-gnu %s", rig.StoragePeers(t, "iscsi"), tgt)
	const pingpong = `sh -ec 'ping="fi_pingpong -p verbs -e msg -I 2 -S 64"
		gorxe exec --host server -- $ping &
		gorxe wait --host server listening 47592
		gorxe exec --host client -- $ping $GORXE_ADDR_SERVER'`
	for name, c := range map[string]struct{ flags, command, want string }{
		"tgt's login":        {"--only drop:client:ack:1", tgt, "non-login pdu during login phase"},
		"tgt's leak":         {"--only crash:server:rep:1", tgt, "tgtd on server still holds 1 ID after UNREACHABLE"},
		"fi_pingpong's end":  {"--only drop:server:ack:3", pingpong, "transport retry counter exceeded"},
		"fi_pingpong's wait": {"--timeout 20s --only crash:client:rtu:1", pingpong, "hung: "},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newExecHost(t, "fi_pingpong").expect(t, 1, exploreEcho+c.flags+" -- "+c.command, c.want)
		})
	}
}
