package rds

import (
	"net/netip"
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
)

func TestCapturedMessages(t *testing.T) {
	v, _ := parseHello(pt.Captured(t, "rds", 2), false)
	pt.Equal(t, v, oldVersion)
	hello := encodeHello(netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), v)
	pt.Equal(t, string(hello), string(pt.Captured(t, "rds", 1)[:32]))

	echo := pt.Captured(t, "rds", 32)
	h, _ := parseHeader(echo)
	pt.Equal(t, h, header{sequence: 1, ack: 1, length: 5, srcPort: 4000, dstPort: 4001, flags: flagAckRequired})
	pt.Equal(t, string(h.encode()), string(echo[:headerSize]))
	echo[0]++
	_, err := parseHeader(echo)
	pt.Fails(t, err, "bad checksum")
}

func FuzzReplies(f *testing.F) {
	for _, frame := range []int{2, 4, 32} {
		f.Add(pt.Captured(f, "rds", frame))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		parseHello(b, false)
		parseHello(b, true)
		if h, err := parseHeader(b); err == nil {
			again, _ := parseHeader(h.encode())
			pt.Equal(t, again, h)
		}
	})
}
