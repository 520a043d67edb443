package rtrs

import (
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

func TestCapturedMessages(t *testing.T) {
	l, _ := parseAccept(pt.Captured(t, "rtrs", 2))
	pt.Equal(t, l, limits{512, 128<<10 - 4096})
	buffer, _ := parseInfo(pt.Captured(t, "rtrs", 9, 10, 11, 12, 13, 14, 15, 16, 17))
	pt.Equal(t, buffer, rxe.Remote{Addr: 0xffff8bd243400000, RKey: 0x3c7})
	key, _ := parseResponse(ulp.Message{Data: pt.Captured(t, "rtrs", 23), Imm: 0x20000000, HasImm: true}, 0)
	pt.Equal(t, key, 0x3c8)
	version, _ := parseSessionInfo(pt.Captured(t, "rtrs", 21))
	pt.Equal(t, version, "RNBD 2")
	d, _ := parseOpen(pt.Captured(t, "rtrs", 29), "ram0")
	pt.Equal(t, d.Disk, ulp.Disk{Name: "ram0", Blocks: 131072, BlockSize: 512})
	pt.Equal(t, string(encodeRequest(encodeClose(0), rxe.Remote{}, 0)), string(pt.Captured(t, "rtrs", 95)))
}

func FuzzReplies(f *testing.F) {
	for _, frame := range []int{2, 9, 21, 23, 29} {
		f.Add(pt.Captured(f, "rtrs", frame), uint32(0x20000000))
	}
	f.Fuzz(func(_ *testing.T, b []byte, imm uint32) {
		refusal(b)
		parseAccept(b)
		parseInfo(b)
		parseResponse(ulp.Message{Data: b, Imm: imm, HasImm: true}, 0)
		parseSessionInfo(b)
		parseOpen(b, "")
	})
}
