package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// Options say what [Examine] looks at besides the device.
type Options struct {
	// Host is the peer, or zero for none.
	Host netip.Addr `json:"host,omitzero"`
	// DSCP marks the packets to the peer. Any but 0 is itself tested.
	DSCP dscp.Value `json:"dscp,omitzero"`
}

// Examine reports on a device and, if opts names a peer, on the way to it. It
// needs CAP_NET_RAW and the device's network namespace. The error is for what
// kept it from finishing, and not for what it found.
func Examine(ctx context.Context, dev *rxe.Device, opts Options, report func(Finding)) error {
	r, path, ok, err := examineThisEnd(ctx, dev, opts, report)
	if !ok {
		return err
	}
	conn, nextHop, err := openWire(r.source.Interface.Index, path.Dest.Is4(), path.DestMAC)
	if err != nil {
		return fmt.Errorf("cannot send probes: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	e := examination{
		prober: newProber(conn, nextHop, r.source.GID, path.Dest),
		iface:  r.source.Interface, mtu: dev.Port().MTU, routed: r.nextHop != path.Dest, report: report,
	}
	e.class = opts.DSCP.TrafficClass()
	before := dev.Counters()
	if err = e.run(ctx); err == nil && e.hasCM {
		if f := describeFirewall(ctx, dev.Counters, before, path.Dest); ctx.Err() == nil {
			report(f)
		}
	}
	return cmp.Or(ctx.Err(), err)
}

// examineThisEnd reports on all up to the neighbour, and whether there is a peer to ask.
func examineThisEnd(ctx context.Context, dev *rxe.Device, opts Options, report func(Finding)) (r route, path rxe.AHAttr, ok bool, err error) {
	host := opts.Host.Unmap()
	if dev == nil {
		return r, path, false, errors.New("there is no device to examine; name an interface or a host")
	}
	if host.IsMulticast() || host.IsUnspecified() {
		return r, path, false, fmt.Errorf("%v is not the address of one host", host)
	}
	port, gids := dev.Port(), dev.GIDs()
	usable := describePort(port, gids, dev.MissingGIDs(), Fail, report)
	machine{root: os.DirFS("/")}.adapters(port.Interface.Name, port.Interface.MAC.String(), Fail, report)
	describeDrops(dev.Counters(), report)
	if !usable || !host.IsValid() {
		return r, path, false, nil
	}
	if r, ok = describeRoute(gids, host, report); !ok {
		return r, path, false, nil
	}
	path, err = dev.Resolve(ctx, r.source.GID, host)
	if ctx.Err() != nil {
		return r, path, false, ctx.Err()
	}
	if errors.Is(err, link.ErrIPsec) {
		report(checkIPsec.is(Fail, "%v", err))
		return r, path, false, nil
	}
	if err != nil {
		report(checkNeighbour.is(Fail, "%v", err))
		return r, path, false, nil
	}
	report(checkNeighbour.is(OK, "%v is at %v", r.nextHop, path.DestMAC))
	return r, path, true, nil
}

type route struct {
	source  gidtable.Entry
	nextHop netip.Addr
}

// describeRoute finds the GID and the next hop for host. It reports false if
// there is nothing to go on with.
func describeRoute(gids []gidtable.Entry, host netip.Addr, report func(Finding)) (route, bool) {
	dst := host.WithZone("")
	find := func(addr netip.Addr) int {
		return slices.IndexFunc(gids, func(e gidtable.Entry) bool { return e.GID == addr && e.State == gidtable.StateValid })
	}
	if loopback.Is(dst) || find(dst) >= 0 {
		report(checkRoute.is(OK, "%v is this host, so packets for it stay inside the device", dst))
		return route{}, false
	}
	// The device's own interface comes first, and then those stacked on it.
	var tried []gidtable.Interface
	for _, e := range gids {
		if !slices.Contains(tried, e.Interface) && (host.Zone() == "" || inZone(e.Interface, host.Zone())) {
			tried = append(tried, e.Interface)
		}
	}
	src, gateway := lookUpRoute(dst, tried)
	i := find(src)
	if i < 0 {
		report(checkRoute.is(Fail, "no route leads to %v from an address of this interface", host).
			remedy("add an address of the peer's network or a route, or choose another interface with -i"))
		return route{}, false
	}
	source, way := gids[i], "directly"
	if gateway.IsValid() {
		way = "through " + gateway.String()
	}
	detail := fmt.Sprintf("%s reaches %v %s, from %v: use GID index %d", source.Interface.Name, dst, way, src, source.Index)
	if source.Index != 0 {
		detail += ", not 0, which many programs default to"
	}
	report(checkRoute.is(OK, "%s", detail).using(source.Index))
	return route{source, cmp.Or(gateway, dst)}, true
}

func inZone(iface gidtable.Interface, zone string) bool {
	return zone == iface.Name || zone == fmt.Sprint(iface.Index)
}

// examination is the part of [Examine] that sends packets.
type examination struct {
	*prober
	iface  gidtable.Interface
	mtu    roce.MTU
	routed bool
	report func(Finding)

	// Which kinds of question the peer answers.
	hasCM, hasEcho bool
	// needsChecksum says that only a DREQ with a UDP checksum is answered.
	needsChecksum bool
}

// findQuestions finds out which kinds the peer answers, and returns the round trip to its CM.
func (e *examination) findQuestions(ctx context.Context) (time.Duration, error) {
	rtt, err := e.contact(ctx, e.dreq(0))
	if err != nil {
		return 0, err
	}
	echoRTT, err := e.contact(ctx, e.echo(0, 0))
	e.hasCM, e.hasEcho = rtt > 0, echoRTT > 0
	return rtt, err
}

func (e *examination) run(ctx context.Context) error {
	rtt, err := e.findQuestions(ctx)
	if err == nil && e.class != 0 {
		if err = e.examineClass(ctx); err == nil && e.class == 0 {
			e.refused = complaint{}
			rtt, err = e.findQuestions(ctx)
		}
	}
	if err == nil && !e.hasCM && e.hasEcho && e.dst.Is6() {
		var a answer
		a, err = e.ask(ctx, e.checksummedDREQ, e.echo(0, 0))
		e.needsChecksum = a.size > 0
	}
	if err == nil {
		e.report(e.describeCM(rtt))
		err = e.measurePath(ctx)
	}
	if errors.Is(err, errWentSilent) {
		e.report(checkPath.is(Fail, "%v stopped answering even small packets", e.dst).
			remedy("look for heavy loss or a flapping link, and run this again"))
		return nil
	}
	return err
}

func (e *examination) describeCM(rtt time.Duration) Finding {
	const openPort = "let UDP port 4791 through in both directions"
	switch {
	case e.hasCM && e.badICRC:
		return checkCM.is(Warn, "a connection manager at %v answers, but some packets come with a wrong ICRC", e.dst).
			remedy("look for a bad cable or a device that rewrites packets")
	case e.hasCM:
		return checkCM.is(OK, "a connection manager at %v answers in %v", e.dst, rtt.Round(time.Microsecond))
	case e.badICRC && e.mistake != "":
		return checkCM.is(Fail, "%v answers with a wrong ICRC: %s", e.dst, e.mistake).remedy("correct the peer's ICRC")
	case e.badICRC:
		return checkCM.is(Fail, "%v answers with a wrong ICRC that fits none of the usual mistakes", e.dst).
			remedy("check the peer's ICRC, and that nothing on the way rewrites addresses, ports or the IPv4 ID, as NAT does")
	case e.needsChecksum:
		return checkCM.is(Fail, "%v answers only packets with a UDP checksum, and RoCE sends none", e.dst).
			remedy("have the path and the peer accept a zero UDP checksum on IPv6, or use IPv4")
	case e.refused.noPort && e.refused.from == e.dst:
		return checkCM.is(Fail, "%v refuses UDP port 4791: no RoCE device runs there, or its firewall rejects the port", e.dst).
			remedy("start one there, with `gorxe daemon -i IFACE` or `rdma link add rxe0 type rxe netdev IFACE`, or %s", openPort)
	case e.refused.from.IsValid() && (e.hasEcho || e.refused.noPort):
		return checkCM.is(Fail, "a firewall at %v rejects UDP port 4791", e.refused.from).remedy(openPort)
	case e.refused.from.IsValid():
		return checkCM.is(Fail, "%v reports that %v is unreachable", e.refused.from, e.dst).
			remedy("check the address, and that router's routes and firewall")
	case e.hasEcho:
		return checkCM.is(Fail, "%v answers ping but is silent on UDP port 4791: a firewall drops the port, or the peer discards the packets, which looks the same from here", e.dst).
			remedy("%s; if it is open, check that the peer has a RoCE device with this address as a GID, and its ICRC errors; "+
				"kernel rxe must be made again after its link was down", openPort)
	}
	return checkCM.is(Fail, "%v answers neither ping nor on UDP port 4791", e.dst).
		remedy("check that it runs and has a route back to %v, and that no firewall is in the way", e.src)
}
