package link

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/gorxe/gorxe/roce"
)

const (
	pcapMagicNanos = 0xa1b23c4d
	pcapVersion    = 2 | 4<<16 // 2.4, as two little-endian 16-bit numbers
	pcapEthernet   = 1
	pcapSnapLen    = 262144
	pcapBuffer     = 64 << 10
)

// PcapWriter writes packets as a pcap file of Ethernet frames with nanosecond times.
// It comes from [NewPcapWriter], copies what it records, and is safe for concurrent
// use, so several links may share one.
type PcapWriter struct {
	mu     sync.Mutex
	buffer *bufio.Writer // keeps its first error
	frame  []byte
}

// NewPcapWriter returns a writer to w. It buffers, the file's header included, until
// Flush, and never closes w.
func NewPcapWriter(w io.Writer) *PcapWriter {
	p := &PcapWriter{buffer: bufio.NewWriterSize(w, pcapBuffer)}
	p.writeWords(pcapMagicNanos, pcapVersion, 0, 0, pcapSnapLen, pcapEthernet)
	return p
}

func (p *PcapWriter) writeWords(words ...uint32) {
	for _, w := range words {
		_, _ = p.buffer.Write(binary.LittleEndian.AppendUint32(p.buffer.AvailableBuffer(), w))
	}
}

// Record writes one packet or frame; it is a [Tap]. After a failure it writes no more,
// and Flush returns the error.
func (p *PcapWriter) Record(r Record) {
	h, data := &r.Packet.Header, r.Packet.Data
	if r.Packet.HasAltID && len(data) >= minSegment && !roce.Verify(h, data) {
		other := *h
		if other.ID = r.Packet.AltID; roce.Verify(&other, data) {
			h.ID = other.ID
		}
	}
	if r.Time.IsZero() {
		r.Time = time.Now()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.Frame == nil {
		p.frame = append(h.AppendFrame(p.frame[:0], len(data)), data...)
		p.frame = append(p.frame, make([]byte, h.Surplus)...)
		r.Frame = p.frame
	}
	p.writeWords(uint32(r.Time.Unix()), uint32(r.Time.Nanosecond()), uint32(len(r.Frame)), uint32(len(r.Frame)))
	_, _ = p.buffer.Write(r.Frame)
}

// Flush writes what is buffered, and returns the first error that the writer has had.
func (p *PcapWriter) Flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.buffer.Flush(); err != nil {
		return fmt.Errorf("write capture: %w", err)
	}
	return nil
}
