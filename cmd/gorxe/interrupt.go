package main

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/fabric"
)

// interrupts has this process's SIGINT and SIGTERM.
var interrupts interrupter

// interrupter ends a context at the first signal, so that a command can end with a summary.
type interrupter struct {
	mu sync.Mutex
	// lent says that Ctrl-C is meant for a lab's command, and last is when that got one.
	lent bool
	last time.Time
	end  func(os.Signal)
}

// signalError is the cause of a context that a signal has ended.
type signalError struct{ os.Signal }

func (e signalError) Error() string { return e.String() + " signal received" }
func (signalError) Unwrap() error   { return context.Canceled }

// watch returns that context. A later signal has its default effect, but not one that follows
// at once: timeout(1) and parents that pass signals on deliver each twice.
func (in *interrupter) watch() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	in.end = func(s os.Signal) {
		cancel(signalError{s})
		time.AfterFunc(realTime.signalEcho, func() { signal.Stop(signals) })
	}
	go func() {
		for s := range signals {
			in.mu.Lock()
			if in.lent && s == os.Interrupt {
				in.last = time.Now()
			} else {
				in.end(s)
			}
			in.mu.Unlock()
		}
	}()
	return ctx
}

// lend leaves Ctrl-C to a lab's command, such as a debugger, until that calls ended. Only a
// Ctrl-C that ends the command then counts here. It does so where this is a terminal's
// job: elsewhere a SIGINT may be for this process alone.
func (in *interrupter) lend(kind fabric.Kind) (ended func()) {
	const dyingTime = time.Second
	leader := os.Getpid()
	if kind == fabric.Veth { // this is the sandbox's process
		leader = os.Getppid()
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.lent = foregroundGroup() == leader
	return func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		if in.lent = false; time.Since(in.last) < dyingTime {
			in.end(os.Interrupt)
		}
	}
}
