package rxe

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// A fixed QP is what gorxe peer runs: its number and its key are the caller's choice, and an
// observer sees every frame with its fate. For a peer that is being brought up, it sends each packet
// in a frame of its own, keeps no packet that follows a gap, and goes on after a request that it refuses.

type fixedQP struct {
	observe func(*diagnose.Sighting)
	release func() // of its number
	// reply has packets go to replyTo, the source MAC of the peer's last. QP.mu guards that.
	reply   bool
	replyTo roce.MAC
}

// qpnReserver is the link of a daemon's own device, which keeps a number from the daemon's programs.
type qpnReserver interface {
	ReserveQPN(qpn uint32) (release func(), err error)
}

// CreateFixedQP makes a QP with a number from 2 on. Until it is closed, observe is called for every
// frame that the device receives and every packet that the QP sends. That happens in the
// order of the wire and under the device's locks, so observe must not block or call the device.
// With reply, the QP sends to the MAC that its peer's packets come from.
func (d *privateDevice) CreateFixedQP(pd *PD, cfg QPConfig, qpn uint32, reply bool, observe func(*diagnose.Sighting)) (*QP, error) {
	fixed := &fixedQP{observe: observe, reply: reply, release: func() {}}
	if r, ok := d.member.(qpnReserver); ok {
		var err error
		if fixed.release, err = r.ReserveQPN(qpn); err != nil {
			return nil, errorOf(ErrBusy, err)
		}
	}
	qp, err := pd.createQP(cfg, qpn, fixed)
	if err != nil {
		fixed.release()
		return nil, err
	}
	return qp, nil
}

// addFixedQP is addQP for a fixed QP, whose observer it starts showing frames to.
func (d *Device) addFixedQP(qp *QP, uses []*object) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.qps[qp.num] != nil {
		return errorOf(ErrBusy, fmt.Errorf("%s already has a QP %#x; choose another number", d.cfg.Name, qp.num))
	}
	if err := d.adoptLocked(&qp.obj, trace.KindQP, qp, uses...); err != nil {
		return err
	}
	d.qps[qp.num] = qp
	fixed := qp.fixed
	list := append(slices.Clone(d.observers()), fixed)
	d.fixed.Store(&list)
	if release := fixed.release; d.refusals != nil {
		stop := d.refusals.KeepOrder()
		fixed.release = func() {
			stop()
			release()
		}
	}
	return nil
}

// removeFixed ends the showing of frames, and frees the QP's number.
func (d *Device) removeFixed(fixed *fixedQP) {
	d.mu.Lock()
	list := slices.DeleteFunc(slices.Clone(d.observers()), func(f *fixedQP) bool { return f == fixed })
	d.fixed.Store(&list)
	d.mu.Unlock()
	fixed.release()
}

func (d *Device) observers() []*fixedQP {
	if list := d.fixed.Load(); list != nil {
		return *list
	}
	return nil
}

// RegisterFixedMR registers buf at addr and with key.
func (d *privateDevice) RegisterFixedMR(pd *PD, buf []byte, addr uint64, key uint32, access Access) (*MR, error) {
	mr := &MR{region{pd: pd, key: key, extent: extent{valid: true, addr: addr, length: uint64(len(buf)), access: access, bytes: buf}}}
	if err := mr.region.prepare(); err != nil {
		return nil, err
	}
	d.mu.Lock()
	var err error
	if d.regions[key>>8] != nil {
		err = errorOf(ErrBusy, fmt.Errorf("%s has a key that differs from %#x in its low byte at most; choose another", d.cfg.Name, key))
	} else if err = (*Device)(d).adoptLocked(&mr.region.obj, trace.KindMR, mr, &pd.obj); err == nil {
		d.regions[key>>8] = &mr.region
	}
	d.mu.Unlock()
	if err != nil {
		return nil, err
	}
	mr.region.obj.traceCall(trace.Event{Name: trace.ObjectCreate, Key: key})
	return mr, nil
}

// handleObserved handles the packets of a run one by one, and answers each before the next.
func (r *receiver) handleObserved(run *link.Packet) {
	for more := true; more; more = len(run.Data) > 0 {
		single := run.Take(1)
		single.Seal()
		r.handleRun(&single)
		r.switchTo(nil)
	}
}

// observe shows a received packet, whose Reason is [drop.None] if it was taken.
func (d *Device) observe(observers []*fixedQP, p *dropped) {
	s := diagnose.Sighting{Refusal: p.Refusal, ByLink: p.byLink, ByQP: p.byQP, NextPSN: p.want.Next}
	if p.Reason != drop.None {
		copied := *p // so that p stays off the heap
		s.Detail = func() string { return d.explain(&copied) }
	}
	for _, o := range observers {
		o.observe(&s)
	}
}

// hear notes a packet for the QP, whose peer is at the address.
func (f *fixedQP) hear(h *roce.Header, peer netip.Addr) {
	if f.reply && h.Src == peer {
		f.replyTo = h.SrcMAC
	}
}

// prepare changes what is about to be sent.
func (f *fixedQP) prepare(runs []link.Packet) {
	for i := range runs {
		if runs[i].Alone = true; f.reply {
			runs[i].Header.DstMAC = f.replyTo
		}
	}
}

// observeSent shows the first n packets of the runs, which have left.
func (f *fixedQP) observeSent(runs []link.Packet, n int) {
	for _, p := range link.Split(nil, runs)[:n] {
		f.observe(&diagnose.Sighting{Refusal: diagnose.Refusal{Packets: 1, Header: p.Header, Transport: p.Data}, Sent: true})
	}
}
