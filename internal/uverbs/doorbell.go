package uverbs

import (
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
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
		c.s.work.Go(func() { w.Run(d.take) })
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
	w := d.watcher
	d.closed = true
	d.mu.Unlock()
	if w != nil {
		w.Close()
	}
}

// take hands the engine what has been posted, and reports whether there was anything.
func (d *doorbells) take() bool {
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
			c.mu.Lock()
			c.takeDoorbells()
			c.mu.Unlock()
			c.progress()
		}
	}
	return len(d.written) > 0
}

// progress does the device's work on this thread. Programs spin on their CQs, so
// another may wait long for a processor. For a peer on this device, one round
// delivers and the next completes.
func (c *verbsContext) progress() {
	for range 2 {
		if !c.dev.Progress() {
			return
		}
	}
}

// takeDoorbells hands the engine the sends of each QP whose doorbell has rung.
func (c *verbsContext) takeDoorbells() {
	for more := c.state != contextClosed; more; {
		log := c.rings.Appended(c.batch.doorbells[:])
		more = len(log) == len(c.batch.doorbells)
		c.rings.Consume(c.ringAll(log))
	}
}

// ringAll acts on the doorbells in log, and returns the number of bytes that it has used.
func (c *verbsContext) ringAll(log []byte) (used int) {
	previous, stray := abi.NoHandle, false
	for len(log)-used >= abi.DoorbellSize {
		handle, ok := abi.ReadDoorbell(log[used:])
		if !ok {
			used, stray = used+1, true
			continue
		}
		used += abi.DoorbellSize
		if handle == previous { // its ring was read after both were written
			continue
		}
		previous = handle
		if q, err := c.findQP(handle); err != nil {
			c.s.explain("ibv_post_send has no effect: %v", err)
		} else {
			q.takeSends()
		}
	}
	if stray {
		c.s.explain("a write to the verbs descriptor has no effect: commands go through its ioctl")
	}
	return used
}
