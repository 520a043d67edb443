// Package probetest gives tests what Linux's targets sent in the captures of
// roce/testdata.
package probetest

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/tool/decode"
	"github.com/gorxe/gorxe/roce/mad"
)

// Captured returns the payloads of some frames of ulp-NAME.pcap, joined. For a
// message of the connection manager, that is the protocol's private data.
func Captured(t testing.TB, name string, frames ...int) (data []byte) {
	t.Helper()
	file, err := os.ReadFile(filepath.Join(moduleRoot(t), "roce/testdata/ulp-"+name+".pcap"))
	if err != nil {
		t.Fatal(err)
	}
	r, err := decode.NewReader(bytes.NewReader(file))
	for err == nil && len(frames) > 0 {
		var f dissect.Frame
		if f, err = r.Next(); err == nil && f.Number == frames[0] {
			dissect.Dissect(f, func(p *dissect.Packet) { data = append(data, payload(p)...) })
			frames = frames[1:]
		}
	}
	if err != nil {
		t.Fatalf("frame %d of %s: %v", frames[0], name, err)
	}
	return data
}

// moduleRoot goes up from the test's directory. The paths that the compiler records
// will not do, since -trimpath removes them.
func moduleRoot(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	for ; err == nil && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	t.Fatal("the test must run inside the module, where its captures are")
	return ""
}

func payload(p *dissect.Packet) []byte {
	switch m := p.CM.(type) {
	case *mad.REQ:
		return m.PrivateData[36:]
	case *mad.REP:
		return m.PrivateData[:]
	case *mad.REJ:
		return m.PrivateData[:]
	}
	return p.Payload
}

// Equal fails the test unless got is want.
func Equal[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// Fails fails the test unless err has the words in it.
func Fails(t testing.TB, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want one with %q", err, words)
	}
}
