package daemon

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

// Target says where a call runs.
type Target = ctlsock.Target

// Ask runs c in a daemon. It calls report, unless that is nil, for one event at
// a time. When ctx ends, the call is told to stop and Ask still returns its result,
// unless the daemon has yet to accept the call.
func (c Call[Args, Event, Result]) Ask(ctx context.Context, t Target, args Args, report func(Event)) (result Result, err error) {
	text, err := json.Marshal(args)
	if err != nil {
		return result, err
	}
	conn, err := t.Dial(ctx, c.Name, text)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	if c.Input != nil {
		if err := writeInput(conn, *c.Input(&args)); err != nil {
			return result, ctlsock.Lost(err)
		}
	}
	defer context.AfterFunc(ctx, func() {
		_ = conn.CloseWrite() // If it fails, so does the read.
		_ = conn.SetReadDeadline(time.Now().Add(ctlsock.AnswerTimeout))
	})()

	in := bufio.NewReader(conn)
	for r := (reply{}); ; {
		if r, err = readReply(in, maxReply, r.bulk); err != nil {
			return result, ctlsock.Lost(err)
		}
		if r.End {
			return result, cmp.Or(decode(r.Result, &result), r.Err())
		}
		var e Event
		if err := decode(r.Event, &e); err != nil {
			return result, ctlsock.Lost(err)
		}
		if *bulkOf(&e) = r.bulk; report != nil {
			report(e)
		}
	}
}

// readReply reads a reply whose line has at most limit bytes. Its bulk goes in
// spare if that has room.
func readReply(in *bufio.Reader, limit int, spare []byte) (r reply, err error) {
	var line []byte
	for more := true; more; {
		part, err := in.ReadSlice('\n')
		if more = errors.Is(err, bufio.ErrBufferFull); err != nil && !more {
			return r, err
		}
		if len(line)+len(part) > limit {
			return r, fmt.Errorf("a line is longer than %d bytes", limit)
		}
		line = append(line, part...)
	}
	if err := json.Unmarshal(line, &r); err != nil {
		return r, err
	}
	if r.BulkLen < 0 || r.BulkLen > maxBulk {
		return r, fmt.Errorf("it announces %d bytes", r.BulkLen)
	}
	r.bulk = slices.Grow(spare[:0], r.BulkLen)[:r.BulkLen]
	_, err = io.ReadFull(in, r.bulk)
	return r, err
}
