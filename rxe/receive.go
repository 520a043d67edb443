package rxe

import (
	"math"
	"net/netip"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/runsize"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
)

// bulkBatch is the size of a batch that promises another soon.
const bulkBatch = 16

// run is the device's one goroutine. It does whatever work no caller has done.
//
// It does not spin on behalf of a caller, which it would then have to wake. But
// in a bulk transfer it stays for the next batch, since the sender, who sets the
// pace, pays for waking it.
func (d *Device) run() {
	for try, bulk := 0, false; d.ctx.Err() == nil; try++ {
		if d.applyChanges(); (d.spinner != nil || d.schedule.polled.Load()) && d.handoff.pause(d.ctx) {
			continue
		}
		d.rx.Lock()
		packets, busy := d.serveLocked()
		d.rx.Unlock()
		switch {
		case busy:
			try, bulk = -1, d.spinner != nil && (packets >= bulkBatch || bulk && packets == 0) && d.handoff.waiters.Load() == 0
		case bulk && d.spinner.Spin(try):
		case d.link.Wait() != nil:
			return
		default:
			bulk = false
		}
	}
}

// Progress handles a batch of the packets that have arrived, unless another goroutine
// is at it, and reports whether there was any work. It never blocks. The device
// does this by itself, but the owner of a [CompletionSink] gets an answer sooner
// by calling Progress than by waiting for the device's goroutine to wake.
func (d *Device) Progress() bool { return d.tryServe(false) }

// help is Progress for a goroutine that polls a CQ, on a link where that is quicker
// than being woken. One that may block can take a stream over.
func (d *Device) help(mayBlock bool) bool {
	return d.spinner != nil && d.tryServe(mayBlock && d.handoff.takesOver())
}

func (d *Device) tryServe(insist bool) bool {
	if insist {
		d.rx.Lock()
	} else if !d.rx.TryLock() {
		return false
	}
	defer d.rx.Unlock()
	_, busy := d.serveLocked()
	return busy
}

// serveLocked handles a batch of packets, then the timers and the QPs that wait
// to send. Packets come first, since an ACK among them may make a timer moot.
func (d *Device) serveLocked() (received int, busy bool) {
	if d.ctx.Err() != nil {
		return 0, false
	}
	runs := d.runs.ReceiveRuns()
	now := d.now()
	if len(runs) > 0 {
		received = d.receive(runs, now)
	}
	for range servedPerRound {
		qp := d.schedule.next(now)
		if qp == nil {
			break
		}
		qp.serve(now)
		busy = true
	}
	end := now
	if busy = busy || received > 0; busy {
		end = d.now()
	}
	d.handoff.note(now, end)
	return received, busy
}

// receiver hands the packets of a batch to their QPs. It keeps a QP locked for
// as long as the packets are for it, so that it answers them all at once.
type receiver struct {
	dev *Device
	now transport.Time
	qp  *QP
	// observers are the fixed QPs, which see every packet.
	observers []*fixedQP

	// The last destination that was found in the GID table.
	dst      netip.Addr
	iface    int
	gidIndex int
}

// receive returns the number of packets in the runs.
func (d *Device) receive(runs []link.Packet, now transport.Time) int {
	r := receiver{dev: d, now: now, observers: d.observers()}
	packets, bytes := runsize.Measure(runs, math.MaxInt)
	for i := range runs {
		if len(r.observers) > 0 {
			r.handleObserved(&runs[i])
		} else {
			r.handleRun(&runs[i])
		}
	}
	r.switchTo(nil)
	d.counters.packetsReceived.Add(uint64(packets))
	d.counters.bytesReceived.Add(uint64(bytes))
	d.counters.changed()
	return packets
}

// handleRun handles a packet or a run. From a wrong ICRC on it goes packet by packet, as
// that may be right for another IPv4 ID.
func (r *receiver) handleRun(from *link.Packet) {
	if from.Unsealed || from.Segment == 0 {
		r.handleAll(from, from.Run(), from.Unsealed || verify(from))
		return
	}
	if good := from.Run().Verify(&from.Header); good > 0 {
		intact := from.Take(good)
		r.handleAll(from, intact.Run(), true)
	}
	for len(from.Data) > 0 {
		single := from.Take(1)
		intact := verify(&single)
		r.handleAll(from, single.Run(), intact)
	}
}

// handleAll handles packets that have the addresses of from. intact says that their ICRCs are good.
func (r *receiver) handleAll(from *link.Packet, run roce.Run, intact bool) {
	p := &r.dev.parsed
	for more := true; more; more = len(run.Data) > 0 {
		taken, reason := r.handle(from, p, run, intact)
		if reason != drop.None || len(r.observers) > 0 {
			r.report(from, p, run.First(), reason, taken)
		}
		_, run = run.Cut(taken)
	}
}

// report counts n packets like p if they were dropped, and shows them to the observers.
func (r *receiver) report(from *link.Packet, p *roce.Packet, data []byte, reason drop.Reason, n int) {
	fate := dropped{Refusal: diagnose.Refusal{Reason: reason, Packets: n, Header: from.Header, Transport: data}, qpn: p.DestQP, iface: from.Interface}
	if fate.byQP = r.qp != nil && r.qp.num == p.DestQP && (reason == drop.None || reason >= drop.WrongService); fate.byQP {
		fate.want = r.qp.proto.Expectation(p)
	}
	if reason != drop.None {
		r.dev.count(&fate, r.now)
	}
	if len(r.observers) > 0 {
		r.dev.observe(r.observers, &fate)
	}
}

// handle parses the first packet of run into p, and returns how many packets shared its fate.
func (r *receiver) handle(from *link.Packet, p *roce.Packet, run roce.Run, intact bool) (int, drop.Reason) {
	if reason := r.check(from, p, run.First(), intact); reason != drop.None {
		return 1, reason
	}
	if from.Header.Dst.IsMulticast() {
		return 1, r.multicast(from, p)
	}
	if r.qp == nil || r.qp.num != p.DestQP {
		r.switchTo(r.dev.findQP(p.DestQP))
	}
	if r.qp == nil && !diagnose.IsDefaultPKey(p.PKey) { // which no QP would take
		return 1, drop.BadPKey
	}
	if r.qp == nil {
		return 1, drop.UnknownQP
	}
	return r.qp.receiveLocked(r.now, from, p, run, r.gidIndex)
}

func (r *receiver) check(packet *link.Packet, p *roce.Packet, data []byte, intact bool) drop.Reason {
	switch malformed := diagnose.BTH(p, p.Parse(data)); {
	case !r.isOurs(packet):
		return drop.UnknownGID
	case malformed != drop.None:
		return malformed
	case !intact:
		return drop.BadICRC
	case packet.Verdict != link.VerdictAdmitted:
		return refusedByHost(packet.Verdict)
	}
	return drop.None
}

func (r *receiver) isOurs(packet *link.Packet) bool {
	dst := packet.Header.Dst
	if dst == r.dst && packet.Interface == r.iface && dst.IsValid() {
		return true
	}
	index, ok := r.dev.gids.Lookup(dst, packet.Interface)
	if !ok && !dst.IsMulticast() {
		return false
	}
	r.dst, r.iface, r.gidIndex = dst, packet.Interface, index
	return true
}

func refusedByHost(v link.Verdict) drop.Reason {
	switch v {
	case link.VerdictNoRouteBack:
		return drop.NoRouteBack
	case link.VerdictNeedsIPsec:
		return drop.IPsec
	case link.VerdictPortFull:
		return drop.PortQueueFull
	default:
		return drop.Firewall
	}
}

func verify(packet *link.Packet) bool {
	h, data := &packet.Header, packet.Data
	if roce.Verify(h, data) || roce.VerifyRxeFlush(h, data) {
		return true
	}
	if !packet.HasAltID {
		return false
	}
	h.ID = packet.AltID
	return roce.Verify(h, data) || roce.VerifyRxeFlush(h, data)
}

// multicast gives each attached QP a copy. It counts as dropped if none takes it.
func (r *receiver) multicast(packet *link.Packet, p *roce.Packet) drop.Reason {
	if p.DestQP != roce.MulticastQPN {
		return drop.UnknownQP
	}
	reason := drop.NoMembers
	for _, qp := range r.dev.members(packet.Header.Dst) {
		r.switchTo(qp)
		if _, got := qp.receiveLocked(r.now, packet, p, roce.Run{}, r.gidIndex); reason != drop.None {
			reason = got
		}
	}
	r.switchTo(nil)
	return reason
}

func (r *receiver) switchTo(qp *QP) {
	if r.qp != nil {
		r.qp.finishBurst(r.now)
	}
	if r.qp = qp; qp != nil {
		qp.mu.Lock()
		qp.beginBurstLocked()
	}
}
