package doctor

import (
	"context"
	"fmt"

	"github.com/gorxe/gorxe/roce"
)

const (
	// smallest is a packet that every path takes: IPv6's and ICMP's headers and a little.
	smallest = 68
	// minIPv6MTU is a size of fragment that every IPv6 path takes.
	minIPv6MTU = 1280
	// headroom is what Linux keeps for headers when it derives a path MTU.
	headroom = 96
)

// largest returns the largest size up to the interface's MTU that is answered whole.
func (e *examination) largest(ctx context.Context, ofSize func(int) question) (int, error) {
	passes, fails := smallest, e.iface.MTU+1
	for size := e.iface.MTU; passes+1 < fails; size = (passes + fails) / 2 {
		a, err := e.ask(ctx, ofSize(size), ofSize(0))
		if err != nil {
			return 0, err
		}
		if a.size > 0 && !a.fragmented {
			passes = size
		} else {
			fails = size
		}
	}
	return passes, nil
}

// limit is the largest packet that gets through, and how that was found.
type limit struct {
	size   int
	method string
	// roceOnly says that larger pings do get through.
	roceOnly bool
	// pingOnly says that the peer's CM takes no padding that gets there.
	pingOnly bool
}

func (e *examination) findLimit(ctx context.Context) (l limit, err error) {
	if e.hasEcho {
		l.method = "both ways, by ping"
		if l.size, err = e.largest(ctx, func(size int) question { return e.echo(size, 0) }); err != nil {
			return l, err
		}
	}
	if !e.hasCM {
		return l, nil
	}
	padded, err := e.largestMessage(ctx)
	switch {
	case err != nil || padded == 0:
		l.pingOnly = true
	case !e.hasEcho:
		l = limit{size: padded, method: "towards the peer only, by padded CM messages, as it ignores ping"}
	case padded < l.size:
		l = limit{size: padded, method: "by padded CM messages", roceOnly: true}
	default:
		l.method += " and padded CM messages"
	}
	return l, err
}

// largestMessage returns the size of the largest padded CM message that is answered.
// That is 0 if the peer refuses padding as such, which says nothing about the path.
func (e *examination) largestMessage(ctx context.Context) (int, error) {
	kinds := []func(int) question{e.dreq}
	if !e.routed {
		kinds = append(kinds, e.framedDREQ)
	}
	for _, padded := range kinds {
		switch a, err := e.ask(ctx, padded(e.messageSize()+4), e.dreq(0)); {
		case err != nil:
			return 0, err
		case a.size > 0:
			return e.largest(ctx, padded)
		}
	}
	return 0, nil
}

func (e *examination) measurePath(ctx context.Context) error {
	l, err := e.findLimit(ctx)
	if err != nil {
		return err
	}
	if l.size == 0 {
		e.report(checkPath.is(Unknown, "the largest packet cannot be told, since %v ignores ping and padded CM messages cannot stand in for it here", e.dst).
			remedy("allow ICMP echo, or try `gorxe ping -s 8k %v`", e.dst))
		return nil
	}
	need := min(packetSize(e.mtu, e.dst), e.iface.MTU)
	if l.size < need {
		f, err := e.explainLimit(ctx, l, need)
		if f.LargestPacket = l.size; err == nil {
			e.report(f)
		}
		return err
	}
	f := checkPath.is(OK, "packets of %d bytes get through (%s), and path MTU %d needs %d", l.size, l.method, e.mtu, need)
	f.LargestPacket = l.size
	e.report(f)
	if l.pingOnly {
		e.report(checkPath.is(Unknown, "a size limit on UDP port 4791 alone cannot be seen, since %v answers no padded CM message", e.dst).
			remedy("try `gorxe ping -s 8k %v`", e.dst))
	}
	if !e.hasEcho || e.mtu == roce.MaxPayload {
		return nil
	}
	return e.comparePeerMTU(ctx, l.size)
}

// agreedMTU returns the path MTU that a connection from here would have.
func (e *examination) agreedMTU(ctx context.Context) (mtu roce.MTU, err error) {
	for mtu = e.mtu; e.hasCM && (mtu / 2).Valid(); mtu /= 2 {
		if rejected, err := e.rejectsMTU(ctx, mtu); !rejected {
			return mtu, err
		}
	}
	return mtu, nil
}

// explainLimit says who keeps packets of need bytes from getting through.
func (e *examination) explainLimit(ctx context.Context, l limit, need int) (Finding, error) {
	effect := fmt.Sprintf("the largest packet that gets through has %d bytes (%s), and path MTU %d needs %d, so connections open and then fail on large messages",
		l.size, l.method, e.mtu, need)
	lower := fmt.Sprintf("`ip link set %s mtu %d`", e.iface.Name, l.size)
	switch agreed, err := e.agreedMTU(ctx); {
	case err != nil:
		return Finding{}, err
	case agreed < e.mtu && packetSize(agreed, e.dst) <= l.size:
		return checkPath.is(Warn, "the MTUs differ: %s has %d, and %v rejects a path MTU above %d. Connections from gorxe settle on that, which gets through; QPs that are connected by hand must be given it",
			e.iface.Name, e.iface.MTU, e.dst, agreed).remedy("run %s here, or give the peer MTU %d", lower, e.iface.MTU), nil
	case l.roceOnly:
		return checkPath.is(Fail, "the path drops large packets for UDP port 4791, though not large pings: %s", effect).
			remedy("remove the filter, or run %s at both ends", lower), nil
	case e.tooBig.from.IsValid():
		return checkPath.is(Fail, "the path drops large packets at the router %v, whose next link has MTU %d: %s", e.tooBig.from, e.tooBig.mtu, effect).
			remedy("raise that link's MTU, or run %s at both ends", lower), nil
	}
	if e.hasEcho {
		cut, told, err := e.peerCuts(ctx, need, l.size)
		switch {
		case err != nil:
			return Finding{}, err
		case told && cut:
			return checkPath.is(Fail, "the MTUs differ: %s has %d, and %v cuts its packets to fit about %d; %s", e.iface.Name, e.iface.MTU, e.dst, l.size, effect).
				remedy("run %s here, or give the peer MTU %d", lower, e.iface.MTU), nil
		case told:
			return checkPath.is(Fail, "the path drops large packets, although the peer's own MTU is large enough: %s", effect).
				remedy("raise the MTU of the switches, bridges and tunnels between, or run %s at both ends", lower), nil
		}
	}
	return checkPath.is(Fail, "the path drops large packets or the MTUs differ, which cannot be told apart from here: %s", effect).
		remedy("give the peer and everything between MTU %d, or run %s at both ends", e.iface.MTU, lower), nil
}

// comparePeerMTU looks for a peer that would choose a larger path MTU than this
// side can receive.
func (e *examination) comparePeerMTU(ctx context.Context, passes int) error {
	next := max(2*int(e.mtu)+headroom, e.iface.MTU+headroom)
	switch cut, told, err := e.peerCuts(ctx, next, passes); {
	case err != nil:
		return err
	case !told:
		e.report(checkPeerMTU.is(Unknown, "%v ignores pings in fragments, so its MTU may be larger than %s's", e.dst, e.iface.Name).
			remedy("compare the two with `ip link`"))
	case cut:
		e.report(checkPeerMTU.is(OK, "%v sends no packets that are too large for path MTU %d", e.dst, e.mtu))
	default:
		return e.explainLargerPeer(ctx, next)
	}
	return nil
}

// explainLargerPeer is about a peer with an MTU of at least size. Linux neither checks
// a request's path MTU nor asks again with a smaller one, and gorxe does both.
func (e *examination) explainLargerPeer(ctx context.Context, size int) error {
	verdict, effect := Fail, "connections that it opens are rejected"
	if e.hasCM {
		checks, err := e.rejectsMTU(ctx, 0)
		if err != nil {
			return err
		}
		if checks {
			verdict = Warn
			effect = fmt.Sprintf("connections that it opens must ask again with path MTU %d. gorxe does, and the peer checks MTUs as gorxe does", e.mtu)
		}
	}
	e.report(checkPeerMTU.is(verdict, "the MTUs differ: %s has %d, and %v has %d or more, so %s", e.iface.Name, e.iface.MTU, e.dst, size, effect).
		remedy("give both ends the same MTU"))
	return nil
}

// peerCuts reports whether the peer's MTU is below size, by whether it cuts an
// echo of that size up. Packets of passes bytes are known to get through. told is
// false if fragments are not answered at all.
func (e *examination) peerCuts(ctx context.Context, size, passes int) (cut, told bool, err error) {
	fragmentSize := min(minIPv6MTU, passes)
	control := e.echo(passes, fragmentSize)
	if a, err := e.ask(ctx, control, e.echo(0, 0)); a.size == 0 {
		return false, false, err
	}
	e.tails = 0
	a, err := e.ask(ctx, e.echo(size, fragmentSize), control)
	// If the first fragment is itself too large for the path, only the last arrives.
	return a.fragmented || e.tails > 0, true, err
}
