package decode

import (
	"bufio"
	"context"
	"io"
	"time"
)

const chunkSize, chunksAhead = 256 << 10, 4

// idleAfter is how long a live capture must pause before the packets that are held back are shown.
const idleAfter = 200 * time.Millisecond

// input is a capture that another goroutine reads ahead, so that a context can end the
// wait for it. Pending output is written before each chunk, and a failure of that ends the input.
type input struct {
	ctx    context.Context
	out    *bufio.Writer
	chunks chan chunk
	// idle, if set, is called in a Read that has waited for idleAfter.
	idle func()
	chunk
}

type chunk struct {
	data []byte
	err  error // follows data
}

func readAhead(ctx context.Context, from io.Reader, out *bufio.Writer) *input {
	in := &input{ctx: ctx, out: out, chunks: make(chan chunk, chunksAhead)}
	go func() {
		var buffers [chunksAhead + 2][]byte // one more is being filled, and one read
		for i := 0; ; i = (i + 1) % len(buffers) {
			if buffers[i] == nil {
				buffers[i] = make([]byte, chunkSize)
			}
			n, err := from.Read(buffers[i])
			select {
			case in.chunks <- chunk{buffers[i][:n], err}:
			case <-ctx.Done():
				return
			}
			if err != nil {
				return
			}
		}
	}()
	return in
}

func (in *input) Read(b []byte) (int, error) {
	for waited := false; len(in.data) == 0 && in.err == nil; {
		if in.err = in.out.Flush(); in.err != nil {
			break
		}
		var quiet <-chan time.Time
		if !waited && in.idle != nil {
			quiet = time.After(idleAfter)
		}
		select {
		case in.chunk = <-in.chunks:
		case <-quiet:
			in.idle()
			waited = true
		case <-in.ctx.Done():
			in.err = in.ctx.Err()
		}
	}
	if len(in.data) == 0 {
		return 0, in.err
	}
	n := copy(b, in.data)
	in.data = in.data[n:]
	return n, nil
}
