package rxe

import (
	"net/netip"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/drop"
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
		if d.applyChanges(); d.spinner != nil && d.handoff.pause(d.ctx) {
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
	packets := d.link.Receive()
	now := d.now()
	if len(packets) > 0 {
		d.receive(packets, now)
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
	if busy = busy || len(packets) > 0; busy {
		end = d.now()
	}
	d.handoff.note(now, end)
	return len(packets), busy
}

// receiver hands the packets of a batch to their QPs. It keeps a QP locked for
// as long as the packets are for it, so that it answers them all at once.
type receiver struct {
	dev *Device
	now transport.Time
	qp  *QP

	// The last destination that was found in the GID table.
	dst      netip.Addr
	iface    int
	gidIndex int
}

func (d *Device) receive(packets []link.Packet, now transport.Time) {
	r := receiver{dev: d, now: now}
	var p roce.Packet
	bytes := 0
	for i := range packets {
		packet := &packets[i]
		bytes += len(packet.Data)
		if reason := r.handle(packet, &p); reason != drop.None {
			d.drop(reason, 1, &packet.Header, p.DestQP, now)
		}
	}
	r.switchTo(nil)
	d.counters.packetsReceived.Add(uint64(len(packets)))
	d.counters.bytesReceived.Add(uint64(bytes))
}

func (r *receiver) handle(packet *link.Packet, p *roce.Packet) drop.Reason {
	switch err := p.Parse(packet.Data); {
	case !r.isOurs(packet):
		return drop.UnknownGID
	case err == roce.ErrOpcode: //nolint:errorlint // never wrapped
		return drop.BadOpcode
	case err != nil:
		return drop.Truncated
	case p.Version != 0:
		return drop.BadVersion
	case !verify(packet):
		return drop.BadICRC
	case packet.Verdict != link.Admitted:
		return refusedByHost(packet.Verdict)
	case packet.Header.Dst.IsMulticast():
		return r.multicast(packet, p)
	}
	if r.qp == nil || r.qp.num != p.DestQP {
		r.switchTo(r.dev.findQP(p.DestQP))
	}
	if r.qp == nil {
		return drop.UnknownQP
	}
	return r.qp.receiveLocked(r.now, packet, p, r.gidIndex)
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
	case link.NoRouteBack:
		return drop.NoRouteBack
	case link.NeedsIPsec:
		return drop.IPsec
	case link.PortFull:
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
	h.ID = packet.AltID
	return packet.HasAltID && (roce.Verify(h, data) || roce.VerifyRxeFlush(h, data))
}

// multicast gives each attached QP a copy. It counts as dropped if none takes it.
func (r *receiver) multicast(packet *link.Packet, p *roce.Packet) drop.Reason {
	if p.DestQP != roce.MulticastQPN {
		return drop.UnknownQP
	}
	reason := drop.NoMembers
	for _, qp := range r.dev.members(packet.Header.Dst) {
		r.switchTo(qp)
		if got := qp.receiveLocked(r.now, packet, p, r.gidIndex); reason != drop.None {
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
