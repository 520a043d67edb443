//go:build interop && linux && rtrs

package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

func TestProbeRTRS(t *testing.T) {
	modules := rig.StoragePeers(t, "rtrs-"+rig.Linux612)
	r := rig.Boot(t, rig.Config{})
	startRTRS(t, r, modules)
	testProbes(t, r, []kernelTarget{
		{"rtrs", "--target /dev/ram0", "/dev/ram0", "/dev/ram0, 2048 blocks of 512 bytes", map[string]string{
			"--target /dev/wrong": `RNBD open rejected: "/dev/wrong": no such device on the server`,
		}},
	})
}
