package iser

import (
	"fmt"
	"slices"
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
)

func TestCapturedMessages(t *testing.T) {
	p, err := parsePDU(pt.Captured(t, "iser", 6))
	pt.Equal(t, err, nil)
	pairs, done, _ := parseLogin(p, "", "")
	pt.Equal(t, done && slices.Contains(pairs, "RDMAExtensions=Yes"), true)
	for _, pair := range []string{"TargetPortalGroupTag", "RDMAExtensions"} {
		pt.Equal(t, needsAnswer(pair, loginKeys("", "")), false)
	}
	pt.Equal(t, needsAnswer("X-key", loginKeys("", "")), true)

	p, _ = parsePDU(pt.Captured(t, "iser", 65))
	reply, err := parseResponse(p)
	pt.Equal(t, fmt.Sprint(p.op() == opResponse, reply.Status, len(reply.Sense), err), "true 2 96 <nil>")
}

func FuzzReplies(f *testing.F) {
	for _, frame := range []int{6, 12, 65} {
		f.Add(pt.Captured(f, "iser", frame))
	}
	f.Fuzz(func(_ *testing.T, b []byte) {
		if p, err := parsePDU(b); err == nil {
			parseLogin(p, "", "")
			parseResponse(p)
			parseAsync(p)
		}
	})
}
