package link

import (
	"bufio"
	"fmt"
	"io"
	"sync"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
)

const (
	pcapSnapLen = 262144
	pcapBuffer  = 64 << 10
)

// PcapWriter writes packets as a pcap file of Ethernet frames with nanosecond times.
// It comes from [NewPcapWriter], copies what it records, and is safe for concurrent
// use, so several links may share one.
type PcapWriter struct {
	mu     sync.Mutex
	buffer *bufio.Writer
	pcap   *pcapgo.Writer
	frame  []byte
	err    error
}

// NewPcapWriter returns a writer to w. It buffers, the file's header included, until
// Flush, and never closes w.
func NewPcapWriter(w io.Writer) *PcapWriter {
	p := &PcapWriter{buffer: bufio.NewWriterSize(w, pcapBuffer)}
	p.pcap = pcapgo.NewWriterNanos(p.buffer)
	p.err = p.pcap.WriteFileHeader(pcapSnapLen, layers.LinkTypeEthernet)
	return p
}

// Record writes one packet; it is a [Tap]. After a failure it writes no more,
// and Flush returns the error.
func (p *PcapWriter) Record(r Record) {
	h, data := &r.Packet.Header, r.Packet.Data
	if r.Packet.HasAltID && len(data) >= minSegment && !roce.Verify(h, data) {
		other := *h
		if other.ID = r.Packet.AltID; roce.Verify(&other, data) {
			h.ID = other.ID
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return
	}
	p.frame = append(h.AppendFrame(p.frame[:0], len(data)), data...)
	p.frame = append(p.frame, make([]byte, h.Surplus)...)
	p.err = p.pcap.WritePacket(gopacket.CaptureInfo{Timestamp: r.Time, CaptureLength: len(p.frame), Length: len(p.frame)}, p.frame)
}

// Flush writes what is buffered, and returns the first error that the writer has had.
func (p *PcapWriter) Flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The buffer keeps a write error too, and unlike pcapgo does not flatten it to text.
	if err := p.buffer.Flush(); err != nil {
		p.err = err
	}
	if p.err != nil {
		return fmt.Errorf("write capture: %w", p.err)
	}
	return nil
}
