package daemon

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"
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
	*rate.Limiter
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
		limit = &logLimit{Limiter: rate.NewLimiter(rate.Every(logInterval), logBurst)}
		l.byMessage[message] = limit
	}
	if !limit.AllowN(now, 1) {
		limit.suppressed++
		return 0, false
	}
	suppressed, limit.suppressed = limit.suppressed, 0
	return suppressed, true
}

func (h limitedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return limitedHandler{h.Handler.WithAttrs(attrs), h.logLimits}
}

func (h limitedHandler) WithGroup(name string) slog.Handler {
	return limitedHandler{h.Handler.WithGroup(name), h.logLimits}
}
