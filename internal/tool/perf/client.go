package perf

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

const (
	reportInterval = 250 * time.Millisecond
	// ackTimeout is 67 ms, as in perftest, so that a dead server is noticed in half a second.
	ackTimeout = 14
	// silence is how long a run waits for any completion, besides the time that its
	// messages take at slowestByte. The QPs' own retries cover a dead server, but not
	// one that acknowledges a SEND and never echoes it.
	silence = 10 * time.Second
	// slowestByte is a byte's way there and back at 8 Mbit/s.
	slowestByte = 2 * time.Microsecond
)

// lane is one connection of a run.
type lane struct {
	qp       *rxe.QP
	remote   rxe.Remote
	messages uint64
}

// workload keeps the lanes busy. Each request's ID is the index of its lane.
type workload interface {
	// depth returns how many rounds a lane has under way, and how many messages each has.
	depth() (rounds, messages int)
	start(i int, l *lane) error
	// finish follows the completion that ends a round.
	finish(i int, l *lane) error
}

type client struct {
	Options
	buffers
	lanes []lane
}

// Run measures one operation against a server, from one of mgr's devices.
// If ctx ends first it returns what it has measured so far. report may be nil.
func Run(ctx context.Context, mgr *cm.Manager, dev *rxe.Device, opts Options, report func(Progress)) (Result, error) {
	if err := opts.Complete(); err != nil {
		return Result{}, err
	}
	if dev == nil {
		return Result{}, errors.New("there is no device to send from: name an interface with -i")
	}
	if report == nil {
		report = func(Progress) {}
	}
	c := &client{Options: opts}
	defer c.close()
	req := opts.request(rand.Uint64())
	if err := c.connect(ctx, mgr, dev, req); err != nil {
		return Result{}, err
	}
	if !req.RoundTrips {
		return c.measure(ctx, newStream(c), report)
	}
	trips := newRoundTrips(c)
	result, err := c.measure(ctx, trips, report)
	if result.Verified = c.Verify && err == nil && result.Messages > 0; c.Latency {
		us := func(q float64) float64 { return float64(trips.times.quantile(q)) / float64(time.Microsecond) }
		result.RTTP50us, result.RTTP99us, result.RTTMaxus = us(0.5), us(0.99), us(1)
	}
	return result, err
}

func (c *client) connect(ctx context.Context, mgr *cm.Manager, dev *rxe.Device, req request) error {
	if err := c.open(dev, req.memory(), rxe.AccessLocalWrite); err != nil {
		return err
	}
	cfg := cm.ConnConfig{
		PrivateData: req.encode(), PD: c.pd, InitiatorDepth: rxe.MaxRdAtomic, ACKTimeout: cmp.Or(c.ACKTimeout, ackTimeout),
		QP: rxe.QPConfig{SendCQ: c.cq, RecvCQ: c.cq, SendDepth: maxQueued, LateAcks: true}, TOS: c.DSCP.TrafficClass(),
	}
	for range c.QPs {
		dialing, cancel := context.WithTimeout(ctx, c.Timeout)
		conn, err := mgr.Dial(dialing, c.Host.String(), cfg)
		cancel()
		if err != nil && ctx.Err() != nil {
			return fmt.Errorf("interrupted before %v answered", c.Host)
		}
		if err != nil {
			return explain(err)
		}
		c.closers = append(c.closers, conn)
		remote, ok := parseAcceptance(conn.PrivateData())
		if !ok {
			return fmt.Errorf("%v is not a gorxe perf server: check the port", c.Host)
		}
		c.lanes = append(c.lanes, lane{qp: conn.QP(), remote: remote})
	}
	return nil
}

// explain puts a rejection in the server's words.
func explain(err error) error {
	rejected, ok := errors.AsType[*cm.RejectError](err)
	if !ok {
		return err
	}
	if reason := bytes.TrimRight(rejected.PrivateData, "\x00"); len(reason) > 0 {
		return fmt.Errorf("%v refused: %q", rejected.Peer, reason)
	}
	if rejected.Reason == mad.RejectInvalidServiceID {
		return fmt.Errorf("%w: run 'gorxe daemon' or 'gorxe perf --listen' there", err)
	}
	return err
}

// noRound is the ID of a request whose completion ends no round.
const noRound = math.MaxUint64

// measure runs the workload for the duration, and then until its rounds are over.
func (c *client) measure(ctx context.Context, w workload, report func(Progress)) (Result, error) {
	rounds, perRound := w.depth()
	m := meter{size: c.Size, begun: time.Now()}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	// The lanes share the link, so none may finish a round until nearly all have.
	patience := silence + (time.Duration(len(c.lanes)*perRound) * time.Duration(c.Size) * slowestByte).Round(time.Second)
	watchdog := time.AfterFunc(patience, func() { stop(fmt.Errorf("%v has not answered for %v", c.Host, patience)) })
	defer watchdog.Stop()

	open := rounds * len(c.lanes)
	for n := range open {
		if err := w.start(n%len(c.lanes), &c.lanes[n%len(c.lanes)]); err != nil {
			return Result{}, err
		}
	}
	for wcs := make([]rxe.WC, 64); open > 0 && ctx.Err() == nil; {
		n, err := c.cq.Wait(waiting, wcs)
		if err != nil && ctx.Err() == nil {
			return c.result(&m), errors.Join(context.Cause(waiting), ignore(err, context.Canceled))
		}
		n = len(slices.DeleteFunc(wcs[:n], func(wc rxe.WC) bool { return wc.ID == noRound && wc.Err == nil }))
		if p, due := m.add(n * perRound); due {
			watchdog.Stop() // A reader that is slow is not the server's fault.
			report(p)
			watchdog.Reset(patience)
		}
		for i := range wcs[:n] {
			if err := c.endRound(w, &wcs[i], perRound, m.elapsed < c.Duration); err != nil {
				return c.result(&m), err
			}
		}
		if m.elapsed >= c.Duration {
			open -= n
		}
	}
	return c.result(&m), nil
}

func ignore(err, kind error) error {
	if errors.Is(err, kind) {
		return nil
	}
	return err
}

// endRound ends the round that wc completes, and starts another if there is time.
func (c *client) endRound(w workload, wc *rxe.WC, messages int, again bool) error {
	if wc.Err != nil {
		return fmt.Errorf("%s to %v failed: %w", c.Op, c.Host.Addr(), wc.Err)
	}
	i := int(wc.ID)
	l := &c.lanes[i]
	if err := w.finish(i, l); err != nil {
		return err
	}
	if l.messages += uint64(messages); !again {
		return nil
	}
	return w.start(i, l)
}

func (c *client) result(m *meter) Result {
	r := Result{Op: c.Op, Size: c.Size, QPs: c.QPs, Seconds: m.elapsed.Seconds(), QPMinMessages: c.lanes[0].messages}
	for _, l := range c.lanes {
		info, _ := l.qp.Query() // a QP that went with its device adds nothing
		r.Messages, r.Retransmits, r.PathMTU = r.Messages+l.messages, r.Retransmits+info.Retransmits, int(info.PathMTU)
		r.QPMinMessages, r.QPMaxMessages = min(r.QPMinMessages, l.messages), max(r.QPMaxMessages, l.messages)
	}
	r.GbitPerS, r.MsgsPerS = rates(r.Messages, c.Size, m.elapsed)
	return r
}

// meter keeps the time and the progress of a run.
type meter struct {
	size  int
	begun time.Time

	elapsed  time.Duration
	reported time.Duration
	messages uint64 // since the last report
}

// add counts messages that have just completed, and returns the progress if an interval is over.
func (m *meter) add(messages int) (p Progress, due bool) {
	m.elapsed, m.messages = time.Since(m.begun), m.messages+uint64(messages)
	if m.elapsed-m.reported < reportInterval {
		return p, false
	}
	p.Elapsed = m.elapsed
	p.GbitPerS, p.MsgsPerS = rates(m.messages, m.size, m.elapsed-m.reported)
	m.reported, m.messages = m.elapsed, 0
	return p, true
}
