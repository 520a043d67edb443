package doctor

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
)

// A traffic class is tested in three ways. Questions that are answered only without the
// mark show that it is dropped. An ICMP error quotes a packet as it arrived, which shows
// the mark at each router and at the peer. And most answers copy the mark of their question.

const (
	// maxRouters is how far the way is followed, and maxSilentRouters how many in a row may not tell.
	maxRouters       = 16
	maxSilentRouters = 3
	// quoteTries outlast the second for which Linux may hold ICMP errors back.
	quoteTries = 3
	// closedPort is traceroute's first, on which nothing listens.
	closedPort = 33434

	trustClass = "have the switches and routers on the way trust and keep DSCP %d; on a Linux host see `tc filter show` and `nft list ruleset`"
)

// quote is what an ICMP error shows of a UDP question.
type quote struct {
	from netip.Addr
	port uint16
	dscp uint8
}

func (p *prober) addQuote(q quote) {
	known := slices.ContainsFunc(p.quotes, func(old quote) bool { return old.from == q.from && old.port == q.port })
	if !known && len(p.quotes) <= 2*maxRouters {
		p.quotes = append(p.quotes, q)
	}
}

// unmarked returns q in the default traffic class.
func (p *prober) unmarked(q question) question {
	return func(tag uint16) [][]byte {
		defer func(class uint8) { p.class = class }(p.class)
		p.class = 0
		return q(tag)
	}
}

// expiring returns a DREQ that gets no further than that many hops.
func (p *prober) expiring(hops uint8) question {
	return func(tag uint16) [][]byte {
		defer func() { p.hops = hopLimit }()
		p.hops = hops
		return p.dreq(0)(tag)
	}
}

// toClosedPort is a question that only an ICMP error answers.
func (p *prober) toClosedPort(uint16) [][]byte {
	p.lastID++
	be := binary.BigEndian
	udp := be.AppendUint16(be.AppendUint16(nil, p.srcPort()), closedPort)
	d := datagram{src: p.src, dst: p.dst, class: p.class, id: p.lastID, protocol: protoUDP, payload: append(udp, 0, 8, 0, 0)}
	p.addChecksum(d.payload)
	return [][]byte{d.marshal()}
}

// quoted sends q, and returns the first quote of that port from a host that has not given
// one yet. It is zero if none comes, and answered says whether the peer's CM answered instead.
func (p *prober) quoted(ctx context.Context, q question, port uint16) (found quote, answered bool, err error) {
	tag, seen := p.newTag(), len(p.quotes)
	for try, done := 0, false; try < quoteTries && !done && err == nil; try++ {
		if err = p.send(q, tag); err == nil {
			done, err = p.listen(ctx, contactWait, func() bool {
				for _, got := range p.quotes[seen:] {
					if got.port == port {
						found = cmp.Or(found, got)
					}
				}
				return found.from.IsValid() || p.answered(tag)
			})
		}
	}
	return found, p.answered(tag), err
}

// followRouters returns how marked RoCE packets arrive at the routers on the way, in order.
func (e *examination) followRouters(ctx context.Context) (routers []quote, err error) {
	e.quotes = nil
	for hops, silent := uint8(1), 0; e.routed && hops <= maxRouters && silent < maxSilentRouters; hops++ {
		q, answered, err := e.quoted(ctx, e.expiring(hops), roce.Port)
		switch {
		case err != nil || answered || q.from == e.dst:
			return routers, err
		case q.from.IsValid():
			routers, silent = append(routers, q), 0
		default:
			silent++
		}
	}
	return routers, nil
}

// droppedClass reports whether q, which has had no answer, gets one only when it is unmarked.
func (e *examination) droppedClass(ctx context.Context, q question) (bool, error) {
	if rtt, err := e.contact(ctx, e.unmarked(q)); rtt == 0 {
		return false, err
	}
	a, err := e.ask(ctx, q, e.unmarked(q))
	return err == nil && a.size == 0, err
}

// examineClass reports on the traffic class, once it is known which questions are answered in it.
// If it is dropped, the class becomes the default one.
func (e *examination) examineClass(ctx context.Context) error {
	// A peer without RoCE has quoted the first questions, and may limit further ICMP errors.
	var refusal quote
	if i := slices.IndexFunc(e.quotes, func(q quote) bool { return q.from == e.dst }); i >= 0 {
		refusal = e.quotes[i]
	}
	var cm answer
	var dropped bool
	var err error
	what := "RoCE packets"
	if e.hasCM {
		cm, err = e.ask(ctx, e.dreq(0), e.dreq(0))
	} else {
		dropped, err = e.droppedClass(ctx, e.dreq(0))
	}
	// Pings matter only where the CM's answers do not try the way back.
	if err == nil && !dropped && !e.hasEcho && cm.dscp != e.class>>2 {
		what = "pings"
		dropped, err = e.droppedClass(ctx, e.echo(0, 0))
	}
	if err != nil || !dropped && !e.hasCM && !e.hasEcho {
		return err
	}
	routers, err := e.followRouters(ctx)
	if err != nil {
		return err
	}
	if dropped {
		e.report(e.describeDroppedClass(what, routers))
		e.class = 0
		return nil
	}
	f, err := e.describeMarks(ctx, routers, cm, refusal)
	if err == nil {
		e.report(f)
	}
	return err
}

func (e *examination) describeDroppedClass(what string, routers []quote) Finding {
	where := ""
	if e.hasCM {
		where = ", on the way back"
	} else if len(routers) > 0 {
		where = fmt.Sprintf(", though they get as far as the router %v", routers[len(routers)-1].from)
	}
	return droppedClass(what, e.class>>2, e.dst, where)
}

func droppedClass(what string, dscp uint8, peer netip.Addr, where string) Finding {
	return checkDSCP.is(Fail, "%s with DSCP %d are dropped between here and %v%s; unmarked ones get through, and the other lines are about those", what, dscp, peer, where).
		remedy("remove the filter or policer for DSCP %d, give its queue bandwidth, or use the class that the network has for RoCE", dscp)
}

// describeMarks says whether the mark lasts. cm is the answer of the peer's CM, and
// arrived the peer's quote of a DREQ. Either may be zero.
func (e *examination) describeMarks(ctx context.Context, routers []quote, cm answer, arrived quote) (f Finding, err error) {
	sent, last := e.class>>2, "here"
	remarked := func(q quote) Finding {
		what := "UDP packets"
		if q.port == roce.Port {
			what = "RoCE packets"
		}
		return checkDSCP.is(Fail, "%s with DSCP %d are remarked to %d between %s and %v", what, sent, q.dscp, last, q.from).remedy(trustClass, sent)
	}
	for _, q := range routers {
		if q.dscp != sent {
			return remarked(q), nil
		}
		last = "the router " + q.from.String()
	}
	if e.hasCM && cm.dscp == sent {
		return checkDSCP.is(OK, "RoCE packets keep DSCP %d to %v and back", sent, e.dst), nil
	}
	if !arrived.from.IsValid() {
		if arrived, _, err = e.quoted(ctx, e.toClosedPort, closedPort); err != nil {
			return f, err
		}
	}
	if arrived.from == e.dst && arrived.dscp != sent {
		return remarked(arrived), nil
	}
	return e.describeAnswers(ctx, cm, arrived.from == e.dst)
}

// describeAnswers judges by the marks of the peer's answers, where those of its CM differ
// from the questions'. arrives says that UDP packets get there as sent.
func (e *examination) describeAnswers(ctx context.Context, cm answer, arrives bool) (f Finding, err error) {
	sent := e.class >> 2
	var isGorxe bool // whose CM copies the mark
	var echo answer
	if e.hasCM {
		isGorxe, err = e.rejectsMTU(ctx, 0)
	}
	if err == nil && e.hasEcho {
		echo, err = e.ask(ctx, e.echo(0, 0), e.echo(0, 0))
	}
	pingKeeps, way := echo.size > 0 && echo.dscp == sent, "on the way to or from"
	switch {
	case pingKeeps:
		way = "by a rule for UDP port 4791 on the way to or from"
	case arrives && echo.size > 0:
		way = "on the way back from"
	}
	const watch = "watch `tcpdump -vn udp port 4791` at the peer during `gorxe ping --dscp %d %v`"
	switch {
	case err != nil:
	case isGorxe && cm.size > 0:
		f = checkDSCP.is(Fail, "RoCE packets with DSCP %d are remarked to %d %s %v", sent, cm.dscp, way, e.dst).remedy(trustClass, sent)
	case echo.size > 0 && !pingKeeps:
		f = checkDSCP.is(Warn, "pings with DSCP %d are remarked to %d %s %v, or else that host, unlike Linux, does not copy the mark", sent, echo.dscp, way, e.dst).
			remedy(trustClass, sent)
	// Over IPv4, Linux's CM does not mark an answer that belongs to no connection.
	case cm.size > 0 && (cm.dscp != 0 || e.dst.Is6()):
		f = checkDSCP.is(Warn, "RoCE packets with DSCP %d are remarked to %d %s %v, or else its connection manager does not copy the mark", sent, cm.dscp, way, e.dst).
			remedy(trustClass, sent)
	case pingKeeps:
		f = checkDSCP.is(OK, "pings keep DSCP %d to %v and back; a rule that remarks only UDP port 4791 would not show", sent, e.dst)
	default:
		f = checkDSCP.is(Unknown, "RoCE packets with DSCP %d reach %v, but its answers do not show whether they keep the mark", sent, e.dst).remedy(watch, sent, e.dst)
	}
	return f, err
}
