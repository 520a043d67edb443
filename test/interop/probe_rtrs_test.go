//go:build interop && linux && rtrs

package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

func TestProbeRTRS(t *testing.T) {
	modules := rig.StoragePeers(t, "rtrs")
	r := rig.Boot(t, rig.Config{})
	r.Guest.Run(t, `modprobe brd rd_nr=1 rd_size=1024
		head -c 1M /dev/urandom | dd of=/dev/ram0 bs=64k conv=nocreat,fsync
		for name in rtrs-core rtrs-server rnbd-server; do insmod %s/$name.ko; done`, modules)
	testProbes(t, r, []kernelTarget{
		{"rtrs", "--target /dev/ram0", "/dev/ram0", "/dev/ram0, 2048 blocks of 512 bytes", map[string]string{
			"--target /dev/wrong": `RNBD open rejected: "/dev/wrong": no such device on the server`,
		}},
	})
}
