package daemon

import (
	"bufio"
	"encoding/json"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

// replier writes replies. A client that does not read holds up only its own call.
type replier struct {
	conn *net.UnixConn

	grace atomic.Int64 // a time.Duration, or 0 for no limit

	mu  sync.Mutex
	out *bufio.Writer // refuses to go on after an error
}

func newReplier(conn *net.UnixConn) *replier {
	return &replier{conn: conn, out: bufio.NewWriter(conn)}
}

// hurry gives each reply from now on, and the one under way, only so long.
func (r *replier) hurry(grace time.Duration) {
	r.grace.Store(int64(grace))
	_ = r.conn.SetWriteDeadline(time.Now().Add(grace))
}

func (r *replier) send(message reply) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if grace := r.grace.Load(); grace != 0 {
		_ = r.conn.SetWriteDeadline(time.Now().Add(time.Duration(grace)))
	}
	// A client that is gone is noticed by reading.
	_ = json.NewEncoder(r.out).Encode(message)
	_, _ = r.out.Write(message.bulk)
	_ = r.out.Flush()
}

func (r *replier) end(result json.RawMessage, err error) {
	r.send(reply{End: true, Result: result, Outcome: ctlsock.OutcomeOf(err)})
}
