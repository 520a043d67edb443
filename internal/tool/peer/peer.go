// Package peer runs a QP with fixed numbers and no connection manager on a device's
// engine, and explains every frame. It is for bringing up a new RoCE core.
//
//	options.go  what the user asks for
//	peer.go     sets the QP up, and makes its requests
//	log.go      counts what the engine shows, and queues the lines
//	words.go    what a line says of a frame
//	pattern.go  data to send and to expect
package peer

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// arpPatience is how long a responder waits for its host to answer ARP, before it
	// does without.
	arpPatience = time.Second
	// linger is the silence after the last request that ends a responder's run. Until
	// then it answers a request that is sent again.
	linger = 300 * time.Millisecond
)

// peer is one run.
type peer struct {
	Options
	dev     *rxe.Device
	log     *log
	objects []io.Closer // in the order of their making

	qp     *rxe.QP
	ah     *rxe.AH // of a UD requester
	sendCQ *rxe.CQ
	memory []byte
	mr     *rxe.MR
	// spare has room for a GRH or an atomic's result, and then for the SENDs that are kept out of the memory.
	spare *rxe.MR
}

// Run runs the QP until it has made or served the requests, or ctx ends. It calls
// report from one goroutine at a time. The summary is good even with an error.
func Run(ctx context.Context, dev *rxe.Device, o Options, report func(Batch)) (Summary, error) {
	if err := o.Validate(); err != nil {
		return Summary{}, err
	}
	if o.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, o.Timeout, fmt.Errorf("--timeout %v is over", o.Timeout))
		defer cancel()
	}
	p := &peer{Options: o, dev: dev, log: newLog(o)}
	reporting, stopReporting := context.WithCancel(context.Background())
	var reporter sync.WaitGroup
	reporter.Go(func() { p.log.report(reporting, report) })

	err := p.setUp(ctx)
	started := err == nil
	if started && len(o.Ops) > 0 {
		err = p.request(ctx)
	} else if started {
		err = p.respond(ctx)
	}
	for _, object := range slices.Backward(p.objects) {
		_ = object.Close() // nothing else uses them
	}
	s := p.log.end()
	stopReporting()
	reporter.Wait()

	if s.Started = started; started && o.KeepMemory {
		s.Memory = p.memory
	}
	switch {
	case err != nil:
	case s.WrongData > 0:
		err = fmt.Errorf("%s had other data than --expect %s", plural.Count(s.WrongData, "message"), o.Expect)
	case o.Expect != "" && s.CheckedBytes == 0:
		err = errors.New("no data came, so --expect has checked nothing")
	}
	return s, err
}

// keep notes an object to close at the end.
func keep[T io.Closer](p *peer) func(T, error) (T, error) {
	return func(object T, err error) (T, error) {
		if err == nil {
			p.objects = append(p.objects, object)
		}
		return object, err
	}
}

func (p *peer) setUp(ctx context.Context) error {
	path, reply, err := p.findPath(ctx)
	if err != nil {
		return err
	}
	pd, err := keep[*rxe.PD](p)(p.dev.AllocPD())
	if err != nil {
		return err
	}
	if err := p.register(pd); err != nil {
		return err
	}
	if err := p.createQP(pd, reply); err != nil {
		return err
	}
	local, err := p.qp.Endpoint(path.GIDIndex)
	switch {
	case err != nil:
		return err
	case p.MTU > local.MTU:
		return fmt.Errorf("--mtu is %d, and the interface's MTU allows %d at most; raise that with `ip link set IFACE mtu 9000`", int(p.MTU), int(local.MTU))
	}
	local.PSN, p.MTU = roce.PSN(p.PSN), cmp.Or(p.MTU, local.MTU)
	if p.Type != "ud" {
		err = p.qp.Connect(ctx, local, rxe.Endpoint{GID: p.Host, QPN: p.RemoteQPN, PSN: roce.PSN(p.RemotePSN), MTU: p.MTU}, func(a *rxe.QPAttr) {
			a.AH, a.Timeout, a.RNRRetry, a.MaxDestRdAtomic = path, p.ackTimeout(), 6, rxe.MaxRdAtomic
		})
	} else {
		err = p.activate(ctx, pd, path)
	}
	if err == nil {
		p.log.add(p.ready(local.GID, path, reply))
	}
	return err
}

// findPath returns the way to the host. reply says that its MAC is not known, so
// that answers must go to where the requests come from.
func (p *peer) findPath(ctx context.Context) (path rxe.AHAttr, reply bool, err error) {
	if p.MAC == (roce.MAC{}) {
		if len(p.Ops) == 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, arpPatience)
			defer cancel()
		}
		path, err = p.dev.Resolve(ctx, netip.Addr{}, p.Host)
		if reply = errors.Is(err, link.ErrNoNeighbor); reply && len(p.Ops) > 0 {
			return path, false, fmt.Errorf("%w; for a core that does not answer that, give its address with --mac", err)
		}
	}
	if reply || p.MAC != (roce.MAC{}) {
		path = rxe.AHAttr{Dest: p.Host.WithZone(""), DestMAC: cmp.Or(p.MAC, roce.MAC{2})}
		path.GIDIndex, err = nearestGID(p.dev.GIDs(), path.Dest)
	}
	path.TrafficClass = p.DSCP.TrafficClass()
	return path, reply, err
}

// nearestGID returns the index of the address that has the longest prefix in common with host.
func nearestGID(gids []gidtable.Entry, host netip.Addr) (index int, err error) {
	longest, to := -1, host.As16()
	for _, e := range gids {
		own, common := e.GID.As16(), 0
		for i := 0; i < len(own) && common == 8*i; i++ {
			common += bits.LeadingZeros8(own[i] ^ to[i])
		}
		if e.State == gidtable.StateValid && e.GID.Is4() == host.Is4() && common > longest {
			index, longest = e.Index, common
		}
	}
	if longest < 0 {
		return 0, fmt.Errorf("%w for %v; give the interface one with `ip address add`", link.ErrNoAddress, host)
	}
	return index, nil
}

func (p *peer) register(pd *rxe.PD) (err error) {
	p.memory = make([]byte, p.Size)
	p.Pattern.fill(p.memory)
	copy(p.memory, p.Fill)
	p.mr, err = keep[*rxe.MR](p)(private.Of(p.dev).RegisterFixedMR(pd, p.memory, p.VA, p.RKey, rxe.AccessLocalWrite|rxe.AccessRemote))
	if err == nil {
		p.spare, err = keep[*rxe.MR](p)(pd.RegisterMR(make([]byte, roce.GRHLen+max(p.Size, roce.MaxPayload)), rxe.AccessLocalWrite))
	}
	return err
}

// receives is an endless supply of one receive, and takes its completions. The lines say more than those.
type receives []rxe.SGE

func (r receives) Take(wr *rxe.RecvWR) bool {
	wr.SGL = append(wr.SGL, r...)
	return true
}

func (receives) Len() int             { return 1 }
func (receives) Complete(rxe.WC) bool { return true }

func (p *peer) createQP(pd *rxe.PD, reply bool) error {
	source := receives{p.spare.SGE(roce.GRHLen, p.spare.Len()-roce.GRHLen)}
	if p.ReceiveAt != nil {
		offset := int(*p.ReceiveAt - p.VA)
		source[0] = p.mr.SGE(offset, p.Size-offset)
	}
	if p.Type == "ud" {
		source = append(receives{p.spare.SGE(0, roce.GRHLen)}, source...)
	}
	recvCQ, err := keep[*rxe.CQ](p)(p.dev.CreateCQEx(rxe.CQConfig{Sink: source}))
	if err != nil {
		return err
	}
	if p.sendCQ, err = keep[*rxe.CQ](p)(p.dev.CreateCQ(1)); err != nil {
		return err
	}
	cfg := rxe.QPConfig{Type: qpTypes[p.Type], SendCQ: p.sendCQ, RecvCQ: recvCQ, RecvSource: source}
	p.qp, err = keep[*rxe.QP](p)(private.Of(p.dev).CreateFixedQP(pd, cfg, p.QPN, reply, p.log.observe))
	return err
}

// activate is [rxe.QP.Activate] with a first PSN, and makes a requester's address handle.
func (p *peer) activate(ctx context.Context, pd *rxe.PD, path rxe.AHAttr) (err error) {
	if len(p.Ops) > 0 && p.Length > int(p.MTU) {
		return fmt.Errorf("--length is %d, and a datagram holds %d bytes at most on this path", p.Length, int(p.MTU))
	}
	attr := rxe.QPAttr{State: rxe.StateInit, QKey: p.QKey, SQPSN: roce.PSN(p.PSN)}
	for _, mask := range []rxe.QPAttrMask{rxe.AttrPKeyIndex | rxe.AttrPort | rxe.AttrQKey, 0, rxe.AttrSQPSN} {
		if err := p.qp.Modify(ctx, attr, mask|rxe.AttrState); err != nil {
			return err
		}
		attr.State++
	}
	if len(p.Ops) > 0 {
		p.ah, err = keep[*rxe.AH](p)(pd.CreateAH(ctx, path))
	}
	return err
}

// respond waits for the host's requests, which the engine serves.
func (p *peer) respond(ctx context.Context) error {
	private.Of(p.qp).NotifyStop(func() { chans.Signal(p.log.served) })
	for {
		served, sent, changed := p.log.progress()
		if info, err := p.qp.Query(); err != nil || info.State != rxe.StateRTS {
			return fmt.Errorf("the QP has stopped, as when its interface is removed: %w", cmp.Or(info.Err, err, rxe.ErrClosed))
		}
		switch done := p.Count > 0 && served >= p.Count; {
		case done:
			if chans.Sleep(ctx, linger) != nil {
				return nil
			}
			if servedNow, sentNow, _ := p.log.progress(); sentNow == sent || servedNow > served {
				return nil
			}
		case ctx.Err() != nil && p.Count > 0:
			return fmt.Errorf("%s, and %d of %s have been served", whyEnded(ctx), served, plural.Count(p.Count, "request"))
		case ctx.Err() != nil:
			return nil
		default:
			chans.Wait(ctx, changed)
		}
	}
}

func whyEnded(ctx context.Context) string {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return context.Cause(ctx).Error()
	}
	return "it was stopped"
}

// request makes the requests one at a time, up to the first that fails.
func (p *peer) request(ctx context.Context) error {
	for range max(p.Count, 1) {
		for _, name := range p.Ops {
			wr := rxe.SendWR{
				Op: ops[name].op, SGL: []rxe.SGE{p.mr.SGE(0, p.Length)}, Remote: rxe.Remote{Addr: p.RemoteVA, RKey: p.RemoteRKey},
				Imm: p.Imm, Add: p.Add, Compare: p.Compare, Swap: p.Swap, AH: p.ah, DestQP: p.RemoteQPN, QKey: p.QKey,
			}
			if isAtomic(wr.Op) {
				wr.SGL[0] = p.spare.SGE(0, atomicLen)
			}
			if err := p.perform(ctx, name, wr); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	return nil
}

func isAtomic(op rxe.Op) bool { return op == rxe.OpFetchAdd || op == rxe.OpCompareSwap }

func (p *peer) perform(ctx context.Context, name string, wr rxe.SendWR) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s before the request was made", whyEnded(ctx))
	}
	if err := p.qp.PostSend(wr); err != nil {
		return err
	}
	var wcs [1]rxe.WC
	_, err := p.sendCQ.Wait(ctx, wcs[:])
	wc := &wcs[0]
	_, _ = p.qp.Query() // which waits until the frame that has completed the request has its line
	switch {
	case wc.Err != nil:
		p.log.add(Line{Type: Completed, Op: name, Status: wc.Status.String(), Detail: wc.Err.Error()})
		return wc.Err
	case err != nil && ctx.Err() != nil:
		return fmt.Errorf("%s before the answer came", whyEnded(ctx))
	case err != nil:
		return err
	}
	line, read := Line{Type: Completed, Op: name, Status: wc.Status.String(), Detail: plural.Count(p.Length, "byte")}, []byte(nil)
	switch {
	case isAtomic(wr.Op):
		var word [atomicLen]byte
		_, err = p.spare.ReadAt(word[:], 0)
		line.Detail = fmt.Sprintf("the word was %#x", binary.NativeEndian.Uint64(word[:]))
	case wr.Op == rxe.OpRead:
		read = make([]byte, p.Length)
		_, err = p.mr.ReadAt(read, 0)
	case p.Type != "rc":
		line.Detail += ", sent with no acknowledgement to wait for"
	}
	p.log.complete(line, read)
	return err
}
