package doctor

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// ExamineUDP is [Examine] for a device of m on the UDP link. It needs no privilege, and so
// can ask the peer only through the device: for a connection to port 0, where nothing listens.
func ExamineUDP(ctx context.Context, m *cm.Manager, dev *rxe.Device, opts Options, report func(Finding)) error {
	r, _, ok, err := examineThisEnd(ctx, dev, opts, report)
	if !ok {
		return err
	}
	host, before := opts.Host.Unmap(), dev.Counters()
	cfg := cm.ConnConfig{LocalAddr: netip.AddrPortFrom(r.source.GID.WithZone(host.Zone()), 0), TOS: opts.DSCP.TrafficClass()}
	rtt, err := askForPortZero(ctx, m, host, cfg)
	if cfg.TOS != 0 && rtt > 0 {
		report(checkDSCP.is(Unknown, "RoCE packets with DSCP %d reach %v, but the UDP link cannot try whether they keep the mark", opts.DSCP, host).
			remedy("run this with CAP_NET_RAW and --link packet"))
	} else if cfg.TOS != 0 {
		cfg.TOS = 0
		if rtt, err = askForPortZero(ctx, m, host, cfg); rtt > 0 {
			report(droppedClass("RoCE packets", uint8(opts.DSCP), host, ""))
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	after := dev.Counters()
	dropped := func(reason string) bool { return after.Dropped(reason) > before.Dropped(reason) }
	switch {
	case rtt > 0:
		report(checkCM.is(OK, "a connection manager at %v answers in %v", host, rtt.Round(time.Microsecond)))
		report(describeRouteMTU(r, dev.Port().MTU, host))
	case errors.Is(err, link.ErrAltered):
		report(checkCM.is(Fail, "%v", err))
	case dropped("firewall"):
		report(checkFirewall.is(Fail, "this host drops its own packets to UDP port %d of %v", roce.Port, host).
			remedy("let them out: see `nft list ruleset` and `ip xfrm policy`"))
	case dropped("bad_icrc"):
		report(checkCM.is(Fail, "packets come with a wrong ICRC, or without the DF flag, and %v gives no other answer", host).
			remedy("check the peer's ICRC, and that no NAT is on the way"))
	default:
		report(checkCM.is(Fail, "%v does not answer on UDP port %d: no RoCE device runs there, a firewall there or here drops the port, "+
			"or NAT on the way, as from a container's bridge network, spoils the ICRC", host, roce.Port).
			remedy("check those; with CAP_NET_RAW and --link packet, doctor can tell them apart"))
	}
	return nil
}

// askForPortZero returns how long a refusal took, or else 0 and the last error.
func askForPortZero(ctx context.Context, m *cm.Manager, host netip.Addr, cfg cm.ConnConfig) (rtt time.Duration, err error) {
	for try := 0; try < contactTries && ctx.Err() == nil && !errors.Is(err, link.ErrAltered); try++ {
		limited, cancel := context.WithTimeout(ctx, contactWait<<(try/2))
		start := time.Now()
		var conn *cm.Conn
		conn, err = m.Dial(limited, netip.AddrPortFrom(host, 0).String(), cfg)
		if cancel(); err == nil {
			_ = conn.Close() // It has answered.
		}
		if _, refused := errors.AsType[*cm.RejectError](err); refused || err == nil {
			return max(time.Since(start), time.Microsecond), nil
		}
	}
	return 0, err
}

// describeRouteMTU says what the host's own tables know of the largest packet.
func describeRouteMTU(r route, mtu roce.MTU, host netip.Addr) Finding {
	iface := r.source.Interface
	if known, need := routeMTU(r.source.GID, host, iface.Index), min(packetSize(mtu, host), iface.MTU); known > 0 && known < need {
		return checkPath.is(Fail, "the route to %v has an MTU of %d, and path MTU %d needs %d", host, known, mtu, need).
			remedy("run `ip link set %s mtu %d`", iface.Name, known)
	}
	return checkPath.is(Unknown, "the largest packet cannot be tried on the UDP link").remedy("try `gorxe ping -s 8k %v`", host)
}
