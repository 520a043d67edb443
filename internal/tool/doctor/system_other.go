//go:build !linux

package doctor

import (
	"errors"
	"net"
	"net/netip"
	"runtime"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// System reports that interfaces and gorxe exec need Linux.
func System(report func(Finding)) {
	report(checkKernel.is(Fail, "interfaces and gorxe exec need Linux; on %s only demo, repro, decode and the in-memory network work", runtime.GOOS).
		remedy("use a Linux virtual machine or container"))
}

// Survey has nothing to report here.
func Survey(func(Finding)) {}

func surveyOne(string, netip.Addr, func(Finding)) {}

func lookUpRoute(netip.Addr, []gidtable.Interface) (src, gateway netip.Addr) { return src, gateway }

func routeMTU(_, _ netip.Addr, _ int) int { return 0 }

func openWire(int, bool, roce.MAC) (net.PacketConn, net.Addr, error) {
	return nil, nil, errors.ErrUnsupported
}
