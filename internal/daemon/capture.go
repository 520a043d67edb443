package daemon

import (
	"bytes"
	"context"
	"sync"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// The bytes of packets that wait for a slow client, and for a slow file.
	clientBacklog = 8 << 20
	fileBacklog   = 32 << 20
)

// CaptureChunk is the next piece of a pcap file, which ends with a whole packet.
// The first has the file's header, and says that the capture has begun.
type CaptureChunk struct {
	// Data is valid only until the function that it is reported to returns.
	Data    []byte `json:"-"`
	Packets uint64 `json:"packets"`
	// Lost counts the packets after these that the client was too slow for.
	Lost uint64 `json:"lost,omitzero"`
}

func (c *CaptureChunk) bulk() *[]byte { return &c.Data }

// CaptureCall returns the call that reports packets until it is stopped.
func CaptureCall() Call[None, CaptureChunk, None] {
	serve := func(ctx context.Context, env Env, _ None, report func(CaptureChunk)) (None, error) {
		env.daemon.log.Info("capture started", "uid", env.Client.UID, "pid", env.Client.PID)
		newRecorder(env.slots, clientBacklog).run(ctx, report)
		return None{}, nil
	}
	memory := func(None) int { return 2 * maxBulk } // one buffer fills while the other is sent
	return Call[None, CaptureChunk, None]{Name: "capture", OwnerOnly: true, Memory: memory, Serve: serve}
}

// recorder stands between the data path, which must never wait, and a reader
// that may be slow.
type recorder struct {
	limit  int
	detach []func()
	wake   chan struct{}

	mu            sync.Mutex
	pcap          *link.PcapWriter // writes to pending
	pending       bytes.Buffer
	packets, lost uint64
}

func newRecorder(slots []*slot, limit int) *recorder {
	r := &recorder{limit: limit, wake: make(chan struct{}, 1)}
	r.pcap = link.NewPcapWriter(&r.pending)
	for _, s := range slots {
		r.detach = append(r.detach, s.attach(r.record))
	}
	return r
}

func (r *recorder) record(packet link.Record) {
	limit := r.limit
	if packet.Frame != nil { // A flood of refused frames must leave room for the packets.
		limit /= 2
	}
	r.mu.Lock()
	if r.pending.Len() < limit {
		r.pcap.Record(packet)
		r.packets++
	} else {
		r.lost++
	}
	r.mu.Unlock()
	chans.Signal(r.wake)
}

// run reports what is recorded until ctx ends. report must not keep the data.
func (r *recorder) run(ctx context.Context, report func(CaptureChunk)) {
	var spare []byte
	flush := func() {
		r.mu.Lock()
		_ = r.pcap.Flush() // A bytes.Buffer does not fail.
		chunk := CaptureChunk{r.pending.Bytes(), r.packets, r.lost}
		r.pending, r.packets, r.lost = *bytes.NewBuffer(spare[:0]), 0, 0
		r.mu.Unlock()
		if spare = chunk.Data; len(chunk.Data) > 0 {
			report(chunk)
		}
	}
	for ctx.Err() == nil {
		flush()
		chans.Wait(ctx, r.wake)
	}
	for _, detach := range r.detach {
		detach()
	}
	flush()
}
