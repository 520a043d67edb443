package remote

import (
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/uverbs"
)

const (
	maxConcurrent = 64      // slow requests of one supervisor that run at once
	maxQueued     = 1 << 16 // messages kept for a supervisor that does not read
)

var errNotReading = errors.New("the supervisor does not read its events")

// Serve is the daemon's end: it gives the supervisor at conn a back end of its
// own until either side ends, frees what its programs held, and closes conn.
// It returns nil if the supervisor hung up or parent ended.
func Serve(parent context.Context, conn *net.UnixConn, connect uverbs.Connector) error {
	// Closing comes last, as it tells the supervisor that the rings are now its own.
	defer conn.Close()
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()

	buffer := bufio.NewWriter(conn)
	out := &outbox{buffer: buffer, encoder: gob.NewEncoder(buffer), kick: make(chan struct{}, 1), fail: cancel}
	backend, err := connect(out.notify)
	if err != nil {
		out.reply(message{Version: version, Refusal: err.Error()})
		return err
	}
	out.reply(message{Version: version})

	var work sync.WaitGroup
	work.Go(func() { out.run(ctx) })
	cancel(serveRequests(conn, backend, out, &work))
	work.Wait()
	backend.Close()
	if err := context.Cause(ctx); parent.Err() == nil && !errors.Is(err, io.EOF) && !errors.Is(err, syscall.ECONNRESET) {
		return err
	}
	return nil
}

func serveRequests(conn *net.UnixConn, backend uverbs.Backend, out *outbox, work *sync.WaitGroup) error {
	slots := make(chan struct{}, maxConcurrent)
	for {
		serial, request, err := readRequest(conn)
		if err != nil {
			return err
		}
		answer := func() {
			reply := backend.Do(request)
			out.reply(message{Reply: &reply, Serial: serial})
		}
		if request.Quick() {
			answer()
			continue
		}
		slots <- struct{}{}
		work.Go(func() {
			answer()
			<-slots
		})
	}
}

// outbox sends messages in order. Notices come from under the engine's locks,
// so they only queue.
type outbox struct {
	kick chan struct{}
	fail context.CancelCauseFunc

	mu    sync.Mutex
	queue []message

	writing sync.Mutex
	buffer  *bufio.Writer
	encoder *gob.Encoder
}

func (o *outbox) add(m message) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case m.Notice != nil && m.Notice.Kind == uverbs.Failure && len(o.queue) >= maxQueued/64:
	case len(o.queue) >= maxQueued:
		o.fail(errNotReading)
	default:
		o.queue = append(o.queue, m)
	}
}

func (o *outbox) notify(n uverbs.Notice) {
	o.add(message{Notice: &n})
	select {
	case o.kick <- struct{}{}:
	default:
	}
}

func (o *outbox) reply(m message) {
	o.add(m)
	o.flush()
}

func (o *outbox) run(ctx context.Context) {
	for {
		select {
		case <-o.kick:
			o.flush()
		case <-ctx.Done():
			return
		}
	}
}

func (o *outbox) flush() {
	o.writing.Lock()
	defer o.writing.Unlock()
	o.mu.Lock()
	batch := o.queue
	o.queue = nil
	o.mu.Unlock()
	for i := range batch {
		if err := o.encoder.Encode(&batch[i]); err != nil {
			o.fail(err)
			return
		}
	}
	if err := o.buffer.Flush(); err != nil {
		o.fail(io.EOF)
	}
}
