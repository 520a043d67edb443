package daemon

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// Each message may be logged logBurst times at once, and once per logInterval from then on.
const (
	logBurst    = 20
	logInterval = time.Second
)

// limitedHandler keeps peers and clients from flooding the log. A record that
// follows dropped ones says how many, as "suppressed". Debug records all pass.
type limitedHandler struct {
	slog.Handler
	*logLimits
}

type logLimits struct {
	mu sync.Mutex
	// Messages are constants, so there are few.
	byMessage map[string]*logLimit
}

type logLimit struct {
	due        time.Time // when the allowance is whole again
	suppressed int
}

func limitRate(h slog.Handler) slog.Handler {
	return limitedHandler{h, &logLimits{byMessage: map[string]*logLimit{}}}
}

func (h limitedHandler) Handle(ctx context.Context, r slog.Record) error {
	if r.Level > slog.LevelDebug {
		suppressed, ok := h.allow(r.Message, r.Time)
		if !ok {
			return nil
		}
		if suppressed > 0 {
			r = r.Clone()
			r.AddAttrs(slog.Int("suppressed", suppressed))
		}
	}
	return h.Handler.Handle(ctx, r)
}

func (l *logLimits) allow(message string, now time.Time) (suppressed int, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	limit := l.byMessage[message]
	if limit == nil {
		limit = new(logLimit)
		l.byMessage[message] = limit
	}
	if limit.due.Before(now) {
		limit.due = now
	}
	if limit.due.Sub(now) > (logBurst-1)*logInterval {
		limit.suppressed++
		return 0, false
	}
	limit.due = limit.due.Add(logInterval)
	suppressed, limit.suppressed = limit.suppressed, 0
	return suppressed, true
}

func (h limitedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return limitedHandler{h.Handler.WithAttrs(attrs), h.logLimits}
}

func (h limitedHandler) WithGroup(name string) slog.Handler {
	return limitedHandler{h.Handler.WithGroup(name), h.logLimits}
}

// heldHandler keeps records back until release, so that a daemon that cannot
// start says only why. Debug records pass at once.
type heldHandler struct {
	slog.Handler
	*heldRecords
}

type heldRecords struct {
	mu       sync.Mutex
	released bool
	writes   []func()
}

func (h heldHandler) Handle(ctx context.Context, r slog.Record) error {
	h.mu.Lock()
	hold := !h.released && r.Level > slog.LevelDebug
	if hold {
		r := r.Clone()
		h.writes = append(h.writes, func() { _ = h.Handler.Handle(ctx, r) }) // slog ignores the error too.
	}
	h.mu.Unlock()
	if hold {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

func (h *heldRecords) release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, write := range h.writes {
		write()
	}
	h.released, h.writes = true, nil
}

func (h heldHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return heldHandler{h.Handler.WithAttrs(attrs), h.heldRecords}
}

func (h heldHandler) WithGroup(name string) slog.Handler {
	return heldHandler{h.Handler.WithGroup(name), h.heldRecords}
}
