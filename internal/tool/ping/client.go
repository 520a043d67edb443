package ping

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// Options says whom to ping and how.
type Options struct {
	Host netip.AddrPort `json:"host"`
	// Count is the number of pings, or 0 to go on until the context ends.
	Count int `json:"count"`
	// Size is the bytes of data in each.
	Size int `json:"size"`
	// Interval is the pause between one's end and the next one's start.
	Interval time.Duration `json:"interval"`
	// Timeout limits the wait for the connection, and for each ping.
	Timeout time.Duration `json:"timeout"`
	// DSCP marks the packets of both directions.
	DSCP dscp.Value `json:"dscp,omitzero"`
}

// Memory returns about the most bytes that [Run] takes, which is none for options that it refuses.
func (o Options) Memory() int {
	if o.Validate() != nil {
		return 0
	}
	const copies, connection = 4, 64 << 10
	return 2 * (copies*o.Size + connection) // The heap grows to twice what is in use.
}

// Validate returns what is wrong with o, or nil.
func (o Options) Validate() error {
	switch {
	case !o.Host.IsValid() || o.Host.Port() == 0:
		return errors.New("a ping needs a host and a port from 1 to 65535")
	case o.Size < 1 || o.Size > maxSize:
		return fmt.Errorf("the size must be from 1 to %d bytes; `gorxe perf` sends larger messages", maxSize)
	case o.Count < 0:
		return errors.New("the count must not be negative")
	case o.Interval < 0:
		return errors.New("the interval must not be negative")
	case o.Timeout <= 0:
		return errors.New("the timeout must be positive")
	}
	return nil
}

// Event is a step of [Run]: first the connection, and then each reply.
type Event struct {
	// Type is "connected" or "reply".
	Type string         `json:"type"`
	Host netip.AddrPort `json:"host"`
	// Micros is how long the step took. A ping is three round trips.
	Micros float64 `json:"time_us"`

	Local   netip.AddrPort `json:"local,omitzero"`
	Device  string         `json:"device,omitzero"`
	PathMTU int            `json:"path_mtu,omitzero"`

	// Seq counts replies from 1.
	Seq   int `json:"seq,omitzero"`
	Bytes int `json:"bytes,omitzero"`
}

// Summary is the outcome of [Run].
type Summary struct {
	Host netip.AddrPort `json:"host"`
	// Sent leaves out a ping that was interrupted. Verified counts those whose
	// data came back unchanged.
	Sent     int `json:"sent"`
	Verified int `json:"verified"`

	MinMicros   float64 `json:"min_us"`
	AvgMicros   float64 `json:"avg_us"`
	MaxMicros   float64 `json:"max_us"`
	Retransmits uint64  `json:"retransmits"`
}

func (s *Summary) add(micros float64) {
	if s.Verified++; s.Verified == 1 {
		s.MinMicros = micros
	}
	s.MinMicros, s.MaxMicros = min(s.MinMicros, micros), max(s.MaxMicros, micros)
	s.AvgMicros += (micros - s.AvgMicros) / float64(s.Verified)
}

func microsSince(t time.Time) float64 { return float64(time.Since(t)) / float64(time.Microsecond) }

// Run connects through dev, or through any of m's devices if that is nil, and
// pings until the count is reached, one fails or ctx ends. The last is no error
// once a reply has come.
func Run(ctx context.Context, m *cm.Manager, dev *rxe.Device, o Options, report func(Event)) (Summary, error) {
	summary := Summary{Host: o.Host}
	if err := o.Validate(); err != nil {
		return summary, err
	}
	cfg := connConfig()
	cfg.ResponderResources, cfg.InitiatorDepth, cfg.TOS = 1, 1, o.DSCP.TrafficClass()
	if dev != nil {
		pd, err := dev.AllocPD()
		if err != nil {
			return summary, fmt.Errorf("%s: %w; see `gorxe status`", dev.Name(), err)
		}
		defer pd.Close()
		cfg.PD = pd
	}
	start := time.Now()
	conn, err := dial(ctx, m, o, cfg)
	if err != nil {
		return summary, err
	}
	defer conn.Close()
	c, err := newClient(conn, o)
	if err != nil {
		return summary, err
	}
	report(Event{
		Type: "connected", Host: o.Host, Micros: microsSince(start),
		Local: conn.LocalAddr(), Device: conn.Device().Name(), PathMTU: int(c.mtu),
	})

	err = c.run(ctx, &summary, report)
	if info, err := conn.QP().Query(); err == nil {
		summary.Retransmits = info.Retransmits
	}
	if err == nil {
		// A server waits until it hears this, so it is worth repeating. The pings
		// have succeeded either way.
		ctx, cancel := context.WithTimeout(ctx, o.Timeout)
		defer cancel()
		_ = conn.Disconnect(ctx)
	}
	return summary, err
}

func dial(ctx context.Context, m *cm.Manager, o Options, cfg cm.ConnConfig) (*cm.Conn, error) {
	limited, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	conn, err := m.Dial(limited, o.Host.String(), cfg)
	var rejected *cm.RejectError
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("interrupted before %v answered", o.Host)
	case errors.As(err, &rejected) && rejected.Reason == mad.RejectInvalidServiceID:
		return nil, fmt.Errorf("%w; start `gorxe ping --listen` or `rping -s` there, or choose the port with -p", err)
	}
	return nil, err
}

type client struct {
	channel
	Options
	mtu roce.MTU
	// The server reads source and writes sink.
	source, sink *rxe.MR
	sent, echo   []byte
}

func newClient(conn *cm.Conn, o Options) (*client, error) {
	c := &client{channel: newChannel(conn), Options: o, sent: make([]byte, o.Size), echo: make([]byte, o.Size)}
	info, err := conn.QP().Query()
	if err != nil {
		return nil, err
	}
	c.mtu = info.PathMTU
	if c.source, err = conn.RegisterMR(make([]byte, o.Size), rxe.AccessRemoteRead); err != nil {
		return nil, err
	}
	c.sink, err = conn.RegisterMR(make([]byte, o.Size), rxe.AccessLocalWrite|rxe.AccessRemoteWrite)
	return c, err
}

func (c *client) run(ctx context.Context, summary *Summary, report func(Event)) error {
	for seq := 1; ctx.Err() == nil; seq++ {
		micros, err := c.ping(ctx, seq)
		if errors.Is(err, context.Canceled) {
			break
		}
		summary.Sent++
		if err != nil {
			return c.explain(seq, err)
		}
		summary.add(micros)
		report(Event{Type: "reply", Host: c.Host, Micros: micros, Seq: seq, Bytes: c.Size})
		if seq == c.Count {
			break
		}
		select {
		case <-time.After(c.Interval):
		case <-c.conn.Done():
		case <-ctx.Done():
		}
	}
	if summary.Verified == 0 {
		return fmt.Errorf("interrupted before %v replied", c.Host)
	}
	return nil
}

func (c *client) ping(ctx context.Context, seq int) (micros float64, err error) {
	fill(c.sent, seq)
	for i, b := range c.sent {
		c.echo[i] = ^b // so that a byte that the server leaves out is wrong
	}
	_, err1 := c.source.WriteAt(c.sent, 0)
	_, err2 := c.sink.WriteAt(c.echo, 0)
	if err := errors.Join(err1, err2); err != nil {
		return 0, err
	}

	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	start := time.Now()
	for _, mr := range []*rxe.MR{c.source, c.sink} {
		if err := c.send(advert{mr.Remote(0), uint32(c.Size)}); err != nil {
			return 0, err
		}
		if _, err := c.receive(ctx); err != nil {
			return 0, err
		}
	}
	micros = microsSince(start)

	if _, err := c.sink.ReadAt(c.echo, 0); err != nil {
		return 0, err
	}
	return micros, compare(c.sent, c.echo)
}

// errCorrupt means that the server returned other data than it was given.
var errCorrupt = errors.New("the data came back changed")

func compare(sent, echo []byte) error {
	if bytes.Equal(sent, echo) {
		return nil
	}
	i := 0
	for sent[i] == echo[i] {
		i++
	}
	return fmt.Errorf("%w: byte %d of %d is %#02x, not %#02x", errCorrupt, i, len(sent), echo[i], sent[i])
}

// fill makes the data of one ping. It is text with one NUL at the end, because
// rping returns a string. Its period is prime, so packets that change places show.
func fill(b []byte, seq int) {
	const period = 89
	for i := range b {
		b[i] = '!' + byte((seq+i)%period)
	}
	copy(b, fmt.Sprintf("gorxe-ping-%d: ", seq))
	b[len(b)-1] = 0
}

// explain adds what may be behind the failure of a ping.
func (c *client) explain(seq int, err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no reply from %v in %v", c.Host, c.Timeout)
		for _, d := range c.conn.Device().Counters().Drops {
			if peer := c.Host.Addr().WithZone(""); d.Reason == "ipsec" && (d.LastSrc == peer || d.LastDst == peer) {
				err = fmt.Errorf("%w; a packet was dropped here because %s", err, d.Meaning)
			}
		}
	}
	const rpingSize = 64
	var hint string
	if seq == 1 && c.Size > rpingSize && !errors.Is(err, errCorrupt) {
		hint = fmt.Sprintf("; `rping -s` needs -S %d for this size, and the path must carry packets of %d bytes and their headers",
			c.Size, min(c.Size, int(c.mtu)))
	}
	return fmt.Errorf("ping %d: %w%s", seq, err, hint)
}
