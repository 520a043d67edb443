package scsi

import (
	"fmt"
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

func TestCapturedReplies(t *testing.T) {
	id, isDisk, err := parseInquiry(pt.Captured(t, "srp", 8))
	pt.Equal(t, fmt.Sprintln(id.Vendor, id.Model, id.Revision, isDisk, err), "LIO-ORG FILEIO 4.0 true <nil>\n")
	luns, err := parseLUNs(pt.Captured(t, "srp", 29))
	pt.Equal(t, fmt.Sprint(luns, err), "[LUN 0] <nil>")
	disk, _ := parseCapacity(pt.Captured(t, "srp", 39), 8)
	pt.Equal(t, disk, ulp.Disk{Blocks: 131072, BlockSize: 512})
	pt.Fails(t, parseStatus(Reply{Status: 2, Sense: pt.Captured(t, "srp", 63)[36:]}), "illegal request: invalid field in the command")
	pt.Fails(t, parseStatus(Reply{Status: 2, Sense: []byte{0x72, 3, 0x11, 0}}), "medium error: unrecovered read error")
	pt.Equal(t, lunOf(300), LUN{0x41, 0x2c})
}

func FuzzReplies(f *testing.F) {
	for _, frame := range []int{8, 29, 39} {
		f.Add(pt.Captured(f, "srp", frame))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		parseInquiry(b)
		parseSerial(b)
		parseLUNs(b)
		_ = parseStatus(Reply{Status: 2, Sense: b}).Error()
		for _, width := range []int{4, 8} {
			if d, err := parseCapacity(b, width); err == nil && d.Check() == nil && d.FirstBlocks()*int(d.BlockSize) > ulp.MaxBlockSize {
				t.Errorf("the start of %+v does not fit the window", d)
			}
		}
	})
}
