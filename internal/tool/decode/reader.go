package decode

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
)

// maxRecord bounds what a file can make the reader allocate. The largest frame
// that Linux captures is half of it.
const maxRecord = 1 << 20

var (
	// errNotCapture means that the input is neither pcap nor pcapng.
	errNotCapture = errors.New("not a pcap or pcapng capture")
	// errTruncated means that the input ends in the middle of a record.
	errTruncated = errors.New("the capture is cut short")
	// errCorrupt means that a record contradicts itself or the format.
	errCorrupt = errors.New("the capture is corrupt")
)

var be, le = binary.BigEndian, binary.LittleEndian

// Reader reads pcap and pcapng, plain or compressed with gzip. It stands in for
// gopacket's readers, which cut link types to a byte, allocate whatever a record
// claims and take a truncated file for a whole one.
type Reader struct {
	in     *bufio.Reader
	order  binary.ByteOrder
	next   func() (dissect.Frame, error)
	buf    []byte
	frames int
	// stopped is the time of the latest statistics in a pcapng file, which are written when a capture ends.
	stopped time.Time

	interfaces []pcapInterface
}

type pcapInterface struct {
	link       dissect.LinkType
	snapLength uint32
	perSecond  uint64 // timestamp units
	offset     int64  // seconds to add
}

// NewReader reads the start of a capture.
func NewReader(in io.Reader) (*Reader, error) {
	r := &Reader{in: bufio.NewReaderSize(in, 64<<10)}
	magic, err := r.in.Peek(4)
	if bytes.HasPrefix(magic, []byte{0x1f, 0x8b}) {
		z, zerr := gzip.NewReader(r.in)
		if zerr != nil {
			return nil, r.explain(zerr)
		}
		r.in = bufio.NewReaderSize(z, 64<<10)
		magic, err = r.in.Peek(4)
	}
	switch {
	case errors.Is(err, io.EOF):
		return nil, fmt.Errorf("%w: it has only %d bytes", errNotCapture, len(magic))
	case err != nil:
		return nil, r.explain(err)
	case be.Uint32(magic) == blockSection:
		r.next, r.order = r.nextBlock, le
		return r, nil
	}
	for _, r.order = range []binary.ByteOrder{le, be} {
		switch r.order.Uint32(magic) {
		case 0xa1b2c3d4:
			return r, r.startPcap(1e6)
		case 0xa1b23c4d:
			return r, r.startPcap(1e9)
		}
	}
	return nil, fmt.Errorf("%w: %s", errNotCapture, identify(magic))
}

func identify(magic []byte) string {
	for prefix, tool := range map[string]string{"\x28\xb5\x2f\xfd": "zstd", "\xfd7zX": "xz", "BZh": "bzip2", "\x04\x22\x4d\x18": "lz4"} {
		if bytes.HasPrefix(magic, []byte(prefix)) {
			return fmt.Sprintf("it is compressed with %s; pipe it through \"%[1]s -dc\"", tool)
		}
	}
	// Sun's snoop, Network Monitor, and the pcap of patched tcpdumps in both byte orders.
	if slices.Contains([]string{"snoo", "GMBU", "\x34\xcd\xb2\xa1", "\xa1\xb2\xcd\x34"}, string(magic)) {
		return "it is in another capture format; convert it with \"editcap -F pcapng FILE NEW\""
	}
	return fmt.Sprintf("it starts with %+q; record one with \"tcpdump -w FILE udp port 4791\"", magic)
}

// Next returns the next frame, whose Data is valid until the next call, or
// io.EOF after the last.
func (r *Reader) Next() (dissect.Frame, error) {
	f, err := r.next()
	if err != nil {
		return dissect.Frame{}, r.explain(err)
	}
	r.frames++
	f.Number = r.frames
	return f, nil
}

func (r *Reader) explain(err error) error {
	switch {
	case err == nil || errors.Is(err, io.EOF):
		return err
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = errTruncated
	}
	if r.frames == 0 {
		return err
	}
	return fmt.Errorf("after frame %d: %w", r.frames, err)
}

// read returns the next n bytes, inside a record. They are valid until r.in is used again.
func (r *Reader) read(n uint32) ([]byte, error) {
	if n > maxRecord {
		return nil, fmt.Errorf("%w: a record claims %d bytes", errCorrupt, n)
	}
	if b, err := r.in.Peek(int(n)); err == nil { // which saves a copy
		_, err = r.in.Discard(len(b))
		return b[:n:n], err
	} else if !errors.Is(err, bufio.ErrBufferFull) {
		return nil, midRecord(err)
	}
	r.buf = slices.Grow(r.buf[:0], int(n))[:n]
	_, err := io.ReadFull(r.in, r.buf)
	return r.buf, midRecord(err)
}

func midRecord(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// begin is read for the start of a record, before which the file may end.
func (r *Reader) begin(n uint32) ([]byte, error) {
	if _, err := r.in.Peek(1); err != nil {
		return nil, err
	}
	return r.read(n)
}

func (r *Reader) startPcap(perSecond uint64) error {
	b, err := r.read(24)
	if err != nil {
		return r.explain(err)
	}
	// The upper half of the link type describes the FCS, which needs no help.
	r.interfaces = []pcapInterface{{link: dissect.LinkType(r.order.Uint32(b[20:])), perSecond: perSecond}}
	r.next = r.nextRecord
	return nil
}

func (r *Reader) nextRecord() (dissect.Frame, error) {
	b, err := r.begin(16)
	if err != nil {
		return dissect.Frame{}, err
	}
	i := r.interfaces[0]
	f := dissect.Frame{
		Link:   i.link,
		Time:   i.time(uint64(r.order.Uint32(b))*i.perSecond + uint64(r.order.Uint32(b[4:]))),
		Length: int(r.order.Uint32(b[12:])),
	}
	f.Data, err = r.read(r.order.Uint32(b[8:]))
	return f, err
}
