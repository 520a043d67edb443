package rxe

import "github.com/gorxe/gorxe/internal/private"

// A poller is a goroutine that posts for others and then does the device's work itself, as
// one in CQ.Wait does, until none is left. What it causes meanwhile wakes no other thread,
// which would have to take a processor from programs that spin. A device has one at most.

// StartPolling makes the caller the poller.
func (d *privateDevice) StartPolling() {
	d.handoff.waiters.Add(1)
	d.setPolled(true)
}

// Poll does a round of the device's work, and reports whether there was any.
func (d *privateDevice) Poll() bool { return (*Device)(d).tryServe(d.handoff.takesOver()) }

// Spin reports whether a poller whose try has found no work should try again.
func (d *privateDevice) Spin(try int) bool {
	return d.spinner != nil && d.handoff.streaming.Load() && d.spinner.Spin(try)
}

// StopPolling leaves the work to the device's goroutine again.
func (d *privateDevice) StopPolling() {
	d.setPolled(false)
	d.handoff.leave()
	if d.schedule.due.Load() == 1 {
		d.link.Wake()
	}
}

func (d *privateDevice) setPolled(polled bool) {
	d.schedule.polled.Store(polled)
	if m := d.memoryLink; m != nil {
		private.Of(m).SetPolled(polled)
	}
}
