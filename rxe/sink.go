package rxe

import "github.com/gorxe/gorxe/internal/chans"

// SetSink gives a sink to a CQ that another package has made, before it has had a completion.
func (*privateDevice) SetSink(cq *CQ, sink CompletionSink) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.cfg.Sink = sink
}

// InMemory reports whether all the device's peers are in this process.
func (d *privateDevice) InMemory() bool { return d.memoryLink != nil }

// Await is [CQ.Wait] for the owner of a sink. It returns once it has taken a token from
// ready, or stop is closed.
func (d *privateDevice) Await(ready, stop <-chan struct{}) {
	d.handoff.waiters.Add(1)
	for try := 0; !chans.Poll(ready) && !chans.Poll(stop); try++ {
		if (*Device)(d).help(true) {
			try = -1
		} else if d.spinner == nil || !d.spinner.Spin(try) {
			d.handoff.sleep()
			select {
			case <-ready:
			case <-stop:
			}
			return
		}
	}
	d.handoff.waiters.Add(-1)
}
