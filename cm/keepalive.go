package cm

import (
	"cmp"
	"time"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// SetKeepAlive changes [ConnConfig.KeepAlive]. The peer's silence counts from now.
func (c *Conn) SetKeepAlive(d time.Duration) error {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	if c.closing {
		return closedError("the connection")
	}
	if err := checkKeepAlive(c.id.qpType, d); err != nil {
		return err
	}
	c.keepAlive = d
	c.applyKeepAlive()
	return nil
}

// applyKeepAlive waits for the end of the handshake, which has timers of its own.
func (c *Conn) applyKeepAlive() {
	if c.established && c.qp != nil && c.id.qpType == rxe.RC {
		private.Of(c.qp).SetKeepAlive(max(cmp.Or(c.keepAlive, c.defaultKeepAlive), 0))
	}
}

// defaultKeepAlive does not cut short the retries that a long ACKTimeout asks for.
func (cfg *ConnConfig) defaultKeepAlive() time.Duration {
	return max(defaultKeepAlive, (maxRetryCount+1)*cfg.ACKTimeout.Duration())
}

func checkKeepAlive(t rxe.QPType, d time.Duration) error {
	if d > 0 && t != rxe.RC {
		return invalid("a keep-alive needs RC, since a %v peer acknowledges nothing", t)
	}
	return nil
}
