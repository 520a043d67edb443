package uverbs

import (
	"context"
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// doorbells watches the memory files of a session's contexts. After a post, the
// provider writes a doorbell to the verbs descriptor. That write is not intercepted,
// since a signal could then fail it although the request is in its ring. It lands at
// the end of the memory file, and inotify tells of it.
type doorbells struct {
	mu       sync.Mutex
	watcher  *shm.Watcher // from the first context on
	contexts map[int32]*verbsContext
	written  []int32
	closed   bool
}

// watch starts to take a context's doorbells.
func (d *doorbells) watch(c *verbsContext) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return failf(syscall.ENODEV, "the program has ended")
	}
	if d.watcher == nil {
		w, err := shm.NewWatcher()
		if err != nil {
			return err
		}
		d.watcher, d.contexts = w, map[int32]*verbsContext{}
		c.s.work.Go(func() { d.run(c.s.ctx) })
	}
	if c.watch, err = d.watcher.Add(c.rings); err == nil {
		d.contexts[c.watch] = c
	}
	return err
}

func (d *doorbells) forget(c *verbsContext) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.closed {
		d.watcher.Remove(c.watch)
		delete(d.contexts, c.watch)
	}
}

func (d *doorbells) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed = true; d.watcher != nil {
		d.watcher.Interrupt()
	}
}

// run takes doorbells and does the work that follows from them on one thread, since
// programs spin on their CQs and a second one may wait long for a processor.
func (d *doorbells) run(ctx context.Context) {
	defer d.watcher.Close()
	shm.RunPromptly()
	var polled []*rxe.Device
	poll := func(dev *rxe.Device) {
		if !slices.Contains(polled, dev) {
			polled = append(polled, dev)
			private.Of(dev).StartPolling()
		}
	}
	for d.watcher.Wait() {
		for try := 0; ctx.Err() == nil; try++ {
			busy := d.take(poll)
			for _, dev := range polled {
				busy = private.Of(dev).Poll() || busy
			}
			if busy {
				try = -1
			} else if !slices.ContainsFunc(polled, func(dev *rxe.Device) bool { return private.Of(dev).Spin(try) }) {
				break
			}
		}
		for _, dev := range polled {
			private.Of(dev).StopPolling()
		}
		polled = slices.Delete(polled, 0, len(polled))
	}
}

// take hands the engine what has been posted, and reports whether there was anything.
// It calls before with each device that is about to get requests.
func (d *doorbells) take(before func(*rxe.Device)) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.watcher == nil || d.closed {
		return false
	}
	d.written = d.watcher.Written(d.written[:0])
	if slices.Contains(d.written, shm.AnyFile) {
		d.written = slices.AppendSeq(d.written[:0], maps.Keys(d.contexts))
	}
	slices.Sort(d.written)
	for _, watch := range slices.Compact(d.written) {
		if c := d.contexts[watch]; c != nil {
			before(c.dev)
			c.mu.Lock()
			c.takeDoorbells()
			c.mu.Unlock()
		}
	}
	return len(d.written) > 0
}

// takeDoorbells hands the engine the sends of each QP whose doorbell has rung. It reads
// all doorbells first, since a program can ring faster than its requests are carried out.
func (c *verbsContext) takeDoorbells() {
	for more := c.state != contextClosed; more; {
		log := c.rings.Appended(c.batch.doorbells[:])
		more = len(log) == len(c.batch.doorbells)
		c.rings.Consume(c.listRung(log))
	}
	c.takeRung()
}

func (c *verbsContext) takeRung() {
	for _, q := range c.batch.rung {
		q.rung = false
		q.takeSends()
	}
	c.batch.rung = slices.Delete(c.batch.rung, 0, len(c.batch.rung))
}

// listRung lists the QPs of the doorbells in log, and returns the number of bytes that it has used.
func (c *verbsContext) listRung(log []byte) (used int) {
	previous, stray := abi.NoHandle, false
	for len(log)-used >= abi.DoorbellSize {
		handle, ok := abi.ReadDoorbell(log[used:])
		if !ok {
			used, stray = used+1, true
			continue
		}
		used += abi.DoorbellSize
		if handle == previous {
			continue
		}
		previous = handle
		if q, err := c.findQP(handle); err != nil {
			c.s.explain("ibv_post_send has no effect: %v", err)
		} else if !q.rung {
			q.rung, c.batch.rung = true, append(c.batch.rung, q)
		}
	}
	if stray {
		c.s.explain("a write to the verbs descriptor has no effect: commands go through its ioctl")
	}
	return used
}
