//go:build interop && linux && (rtrs || long)

package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// startRTRS has the guest serve /dev/ram0 over RTRS, with the modules in that directory.
func startRTRS(t *testing.T, r *rig.Rig, modules string) {
	t.Helper()
	r.Guest.Run(t, `modprobe brd rd_nr=1 rd_size=1024
		head -c 1M /dev/urandom | dd of=/dev/ram0 bs=64k conv=nocreat,fsync
		for name in rtrs-core rtrs-server rnbd-server; do insmod %s/$name.ko; done`, modules)
}
