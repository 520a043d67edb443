package decode

import (
	"bytes"
	"compress/gzip"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func gzipped(b []byte) []byte {
	var out bytes.Buffer
	z := gzip.NewWriter(&out)
	z.Write(b)
	z.Close()
	return out.Bytes()
}

func TestFileFormats(t *testing.T) {
	want, err := readAll(capture(t, "rc-send"))
	if err != nil || len(want) != 27 {
		t.Fatalf("%d frames, %v", len(want), err)
	}
	for name, file := range map[string][]byte{
		"big-endian":       pcap(be, false, dissect.LinkEthernet, want...),
		"nanoseconds":      pcap(le, true, dissect.LinkEthernet, want...),
		"gzip":             gzipped(pcap(be, true, dissect.LinkEthernet, want...)),
		"pcapng":           pcapng(le, 9, dissect.LinkEthernet, want...),
		"pcapng in gzip":   gzipped(pcapng(be, 9, dissect.LinkEthernet, want...)),
		"sections of both": slices.Concat(pcapng(be, 9, dissect.LinkEthernet, want[:5]...), pcapng(le, 9, dissect.LinkEthernet, want[5:]...)),
	} {
		got, err := readAll(file)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestPcapngInterfacesAndOldBlocks(t *testing.T) {
	offset := slices.Concat(words(le, optionOffset|8<<16, 100, 0), words(le, optionResolution|1<<16, 0x81))
	got, err := readAll(slices.Concat(
		pcapng(le, 9, dissect.LinkEthernet),
		block(le, blockInterface, words(le, uint32(dissect.LinkCooked2), 0), offset),
		block(le, blockObsoletePacket, words(le, 1|7<<16, 0, 3, 2, 9), []byte("ab")),
		block(le, blockSimplePacket, words(le, 3), []byte("abc"))))
	if err != nil || len(got) != 2 {
		t.Fatal(got, err)
	}
	if f := got[0]; f.Link != dissect.LinkCooked2 || f.Time.UnixMilli() != 101500 || string(f.Data) != "ab" || f.Length != 9 {
		t.Errorf("got %+v", f)
	}
	if f := got[1]; f.Link != dissect.LinkEthernet || string(f.Data) != "abc" {
		t.Errorf("got %+v", f)
	}
}

func TestEveryTruncation(t *testing.T) {
	f := sealed(v4, packet(roce.SendOnly, 1, 5))
	for name, write := range map[string]func(...dissect.Frame) []byte{
		"pcap":   func(fs ...dissect.Frame) []byte { return pcap(le, false, dissect.LinkEthernet, fs...) },
		"pcapng": func(fs ...dissect.Frame) []byte { return pcapng(le, 9, dissect.LinkEthernet, fs...) },
	} {
		file := write(f, f)
		for n := len(write(f)) + 1; n < len(file); n++ {
			out, err := explain(t, file[:n], Options{})
			if !errors.Is(err, errTruncated) || !strings.Contains(err.Error(), "after frame 1") ||
				!strings.Contains(out, "RC_SEND_ONLY") || !strings.Contains(out, "frames 1-1") {
				t.Fatalf("%s cut to %d: %v\n%s", name, n, err, out)
			}
		}
	}
	z := gzipped(capture(t, "ulp-iser"))
	if got, err := readAll(z[:len(z)/2]); !errors.Is(err, errTruncated) || len(got) == 0 {
		t.Errorf("gzip: %d frames, %v", len(got), err)
	}
}

func TestBadFiles(t *testing.T) {
	start := pcapng(le, 9, dissect.LinkEthernet)
	tests := []struct {
		file []byte
		want error
		text string
	}{
		{nil, errNotCapture, "only 0 bytes"},
		{[]byte("\x1b[2Jhello"), errNotCapture, `"\x1b[2J"`},
		{gzipped([]byte("hello")), errNotCapture, "tcpdump -w"},
		{[]byte("\x28\xb5\x2f\xfd...."), errNotCapture, "zstd -dc"},
		{pcap(le, false, dissect.LinkEthernet)[:10], errTruncated, ""},
		{append(pcap(le, false, dissect.LinkEthernet), words(le, 0, 0, 256<<20, 256<<20)...), errCorrupt, "268435456 bytes"},
		{slices.Concat(start, words(le, blockPacket, 256<<20)), errCorrupt, "claims"},
		{slices.Concat(start, words(le, blockPacket, 0)), errCorrupt, "claims 0 bytes"},
		{slices.Concat(start, words(le, blockPacket, 12, 16)), errCorrupt, "lengths differ"},
		{slices.Concat(start, block(le, blockPacket, words(le, 0, 0, 0, 99, 99))), errCorrupt, "longer than its block"},
		{slices.Concat(start, block(le, blockPacket, words(le, 1, 0, 0, 0, 0))), errCorrupt, "unknown interface 1"},
		{pcapng(le, 0x80|64, dissect.LinkEthernet), errCorrupt, "resolution"},
		{[]byte("\n\r\r\nsome text"), errCorrupt, "byte order"},
	}
	for _, tt := range tests {
		if _, err := readAll(tt.file); !errors.Is(err, tt.want) || !strings.Contains(err.Error(), tt.text) {
			t.Errorf("%q: got %v, want %v and %s", tt.file, err, tt.want, tt.text)
		}
	}
}

func TestOtherCaptureFormatsNameTheirConverter(t *testing.T) {
	for _, start := range []string{"snoop\x00\x00\x00", "GMBU\x00\x02", "\x34\xcd\xb2\xa1", "\xa1\xb2\xcd\x34"} {
		if _, err := readAll([]byte(start)); !errors.Is(err, errNotCapture) || !strings.Contains(err.Error(), "editcap") {
			t.Errorf("%q: got %v", start, err)
		}
	}
}
