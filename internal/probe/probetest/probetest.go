// Package probetest gives tests what Linux's targets sent in the captures of
// roce/testdata.
package probetest

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/gorxe/gorxe/internal/decode"
	"github.com/gorxe/gorxe/roce/mad"
)

// Captured returns the payloads of some frames of ulp-NAME.pcap, joined. For a
// message of the connection manager, that is the protocol's private data.
func Captured(t testing.TB, name string, frames ...int) (data []byte) {
	t.Helper()
	_, source, _, _ := runtime.Caller(0)
	file, err := os.ReadFile(filepath.Join(filepath.Dir(source), "../../../roce/testdata/ulp-"+name+".pcap"))
	if err != nil {
		t.Fatal(err)
	}
	r, err := decode.NewReader(bytes.NewReader(file))
	for err == nil && len(frames) > 0 {
		var f decode.Frame
		if f, err = r.Next(); err == nil && f.Number == frames[0] {
			decode.Dissect(f, func(p *decode.Packet) { data = append(data, payload(p)...) })
			frames = frames[1:]
		}
	}
	if err != nil {
		t.Fatalf("frame %d of %s: %v", frames[0], name, err)
	}
	return data
}

func payload(p *decode.Packet) []byte {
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
	if err == nil || !bytes.Contains([]byte(err.Error()), []byte(words)) {
		t.Errorf("got the error %v, want one with %q", err, words)
	}
}
