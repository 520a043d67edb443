package fault

import (
	"context"

	"github.com/gorxe/gorxe/internal/inject"
)

// engines are those that run on the link. A rule may be hit under their locks, so
// what it wants of them waits in tasks for a goroutine of its own.
type engines struct {
	inject.Engines
	ctx    context.Context // ends with the link
	cancel context.CancelFunc
	tasks  []func(engines)
	idle   chan struct{} // closed when the goroutine ends; nil if there is none
}

// serve lets the link take [Fail] and [QPError] rules, and returns those of the first kind.
func (l *Link) serve(e inject.Engines) inject.Calls {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.engines.Engines = e
	l.engines.ctx, l.engines.cancel = context.WithCancel(context.Background())
	return (*callJudge)(l)
}

func (l *Link) askEnginesLocked(task func(engines)) {
	e := &l.engines
	if e.Engines == nil || l.closed {
		return
	}
	if e.tasks = append(e.tasks, task); e.idle == nil {
		e.idle = make(chan struct{})
		go l.runTasks()
	}
}

func (l *Link) runTasks() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.engines.tasks) > 0 && !l.closed {
		e := l.engines
		l.engines.tasks = e.tasks[1:]
		l.mu.Unlock()
		e.tasks[0](e)
		l.mu.Lock()
	}
	close(l.engines.idle)
	l.engines.tasks, l.engines.idle = nil, nil
}

// awaitTasks returns once the engines have done what the rules have asked so far.
func (l *Link) awaitTasks(ctx context.Context) error {
	l.mu.Lock()
	idle, done := l.engines.idle, make(chan struct{})
	if idle != nil {
		l.askEnginesLocked(func(engines) { close(done) })
	}
	l.mu.Unlock()
	if idle == nil {
		return nil
	}
	select {
	case <-idle:
	case <-done:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// Sync implements [link.Link]. It also waits until the rules that have been added are
// in effect for every program.
func (l *Link) Sync(ctx context.Context) error {
	if err := l.awaitTasks(ctx); err != nil {
		return err
	}
	return l.inner.Sync(ctx)
}
