// Package probe checks a storage or messaging target as its clients would: it
// connects, logs in, finds out what the target is, reads the start of its disk, and
// leaves in order. It never writes to the disk.
//
// Each protocol is a package below this one, and a [ulp.Session].
package probe

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// interval is the pause between the reads, and between the logins, of a hold.
	interval = time.Second
	// grace is how long a target has to confirm the end of a session that failed.
	grace = time.Second
	// interruptedGrace is how long it has, once ctx has ended, for a read that is under
	// way and the logout.
	interruptedGrace = 3 * time.Second
)

// Event is a step that has succeeded or, during a hold, a failure that the probe
// goes on from.
type Event struct {
	// Step is a name such as "connect", "login" or "read". The failures are "lost",
	// for the session, and "retry", for an attempt to get it back.
	Step string `json:"step"`
	// Seconds is when it ended, from the start of the probe, and Micros how long it took.
	Seconds float64 `json:"at_s"`
	Micros  float64 `json:"time_us"`
	Detail  string  `json:"detail,omitzero"`
	Error   string  `json:"error,omitzero"`
}

// Result is the outcome of a probe, as far as it got.
type Result struct {
	Protocol  Protocol       `json:"protocol"`
	Host      netip.AddrPort `json:"host"`
	Target    string         `json:"target,omitzero"`
	Initiator string         `json:"initiator,omitzero"`
	ulp.Identity

	// Data is the start of the disk, as last read.
	Data   []byte `json:"data,omitzero"`
	SHA256 string `json:"sha256,omitzero"`
	// Logins counts the sessions, Reads their reads or pings, and Outages those lost.
	Logins  int `json:"logins"`
	Reads   int `json:"reads"`
	Outages int `json:"outages"`
}

type run struct {
	Options
	protocol
	config ulp.Config
	report func(Event)
	start  time.Time
	result Result

	attempts int
	orphaned bool
	// attempt and current are nil while there is no session.
	attempt *ulp.Attempt
	current ulp.Session
}

// Run probes a target through dev or, if that is nil, through the first of m's
// devices that reaches it. When ctx ends during a hold, Run logs out as usual.
func Run(ctx context.Context, m *cm.Manager, dev *rxe.Device, o Options, report func(Event)) (Result, error) {
	if err := o.Complete(); err != nil {
		return Result{}, err
	}
	r := &run{Options: o, report: report, start: time.Now()}
	r.protocol, _ = o.Protocol.lookup(o.Host.Addr())
	pd, err := r.allocPD(ctx, m, dev)
	if err != nil {
		return Result{}, err
	}
	if r.Initiator == "" && r.initiator != nil {
		r.Initiator = r.initiator(pd.Device().GUID())
	}
	r.result = Result{Protocol: o.Protocol, Host: o.Host, Target: o.Target, Initiator: r.Initiator}
	r.config = ulp.Config{
		Manager: m, PD: pd, Host: o.Host, Target: o.Target, Initiator: r.Initiator, Unit: o.Unit,
		Timeout: o.Timeout, TOS: o.DSCP.TrafficClass(), Hold: o.Hold > 0, ID: [4]byte(ulp.Random(4)),
		Report: func(step, detail string, took time.Duration) { r.emit(Event{Step: step, Detail: detail}, took) },
	}

	patient, cancel := outlast(ctx, interruptedGrace)
	defer cancel()
	if err = r.login(ctx); err == nil {
		err = r.hold(ctx, patient)
	}
	if err == nil {
		err = errors.Join(r.logout(patient), r.close())
	} else {
		err = errors.Join(err, r.abandon(patient))
	}
	err = errors.Join(err, pd.Close())
	return r.result, err
}

// outlast returns a context that ends d after ctx does.
func outlast(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		_ = chans.Sleep(later, d) // cut short if later is no longer needed
		cancel()
	})
	return later, func() { stop(); cancel() }
}

func (r *run) allocPD(ctx context.Context, m *cm.Manager, dev *rxe.Device) (*rxe.PD, error) {
	if dev != nil {
		return dev.AllocPD()
	}
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	err := cm.ErrNoDevice
	for _, dev := range m.Devices() {
		if _, err = dev.Resolve(ctx, netip.Addr{}, r.Host.Addr()); err == nil {
			return dev.AllocPD()
		}
	}
	return nil, err
}

func (r *run) emit(e Event, took time.Duration) {
	e.Seconds, e.Micros = time.Since(r.start).Seconds(), float64(took)/float64(time.Microsecond)
	r.report(e)
}

// login starts a session and reads once.
func (r *run) login(ctx context.Context) error {
	r.attempt = &ulp.Attempt{Config: r.config, Number: r.attempts, Orphaned: r.orphaned}
	r.attempts++
	r.current = r.session(r.attempt)
	id, err := r.current.Login(ctx)
	if r.attempt.LoggedIn { // even if a later step has failed
		r.orphaned = false
	}
	if err != nil {
		return err
	}
	r.result.Identity = id
	r.result.Logins++
	if id.Subsystems != nil {
		return nil
	}
	return r.read(ctx)
}

func (r *run) read(ctx context.Context) error {
	step := "read"
	if r.result.Disk == nil {
		step = "ping"
	}
	return r.attempt.Step(ctx, step, func(ctx context.Context) (string, error) {
		data, err := r.current.Read(ctx)
		if err != nil {
			return "", err
		}
		if r.result.Reads++; data == nil {
			return "", nil
		}
		r.result.Data, r.result.SHA256 = data, fmt.Sprintf("%x", sha256.Sum256(data))
		return fmt.Sprintf("%d bytes, SHA-256 %.16s", len(data), r.result.SHA256), nil
	})
}

// hold reads, or tries to log in again, until the time is up or ctx ends. It fails
// if the target is out of reach then. Reads run within patient, since one that is
// cut short leaves a session that cannot log out.
func (r *run) hold(ctx, patient context.Context) error {
	var outage error
	for end := time.Now().Add(r.Hold); time.Now().Before(end); {
		if chans.Sleep(ctx, min(interval, time.Until(end))) != nil {
			break
		}
		start := time.Now()
		if outage == nil {
			if outage = r.read(patient); outage == nil {
				continue
			}
			r.result.Outages++
			r.emit(Event{Step: "lost", Error: outage.Error()}, time.Since(start))
		} else if err := r.login(ctx); err == nil {
			outage = nil
			continue
		} else if ctx.Err() == nil {
			outage = err
			r.emit(Event{Step: "retry", Error: err.Error()}, time.Since(start))
		}
		if err := r.abandon(patient); err != nil {
			return err
		}
	}
	if outage != nil {
		return fmt.Errorf("the session was lost and has not come back: %w", outage)
	}
	return nil
}

// logout leaves in order.
func (r *run) logout(ctx context.Context) error {
	if err := r.current.Logout(ctx); err != nil {
		return err
	}
	return r.attempt.Step(ctx, "disconnect", func(ctx context.Context) (string, error) { return "", r.attempt.Disconnect(ctx) })
}

// abandon ends the session after a failure, if there is one, and logs out where
// that is still possible.
func (r *run) abandon(ctx context.Context) error {
	if r.attempt == nil {
		return nil
	}
	if r.attempt.CanLogOut() {
		_ = r.logout(ctx) // the failure that led here is the one to report
	}
	return r.close()
}

// close disconnects whatever is still connected, and frees the session.
func (r *run) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	if r.attempt.Disconnect(ctx) != nil {
		r.orphaned = true
	}
	err := r.attempt.Close()
	r.attempt, r.current = nil, nil
	return err
}
