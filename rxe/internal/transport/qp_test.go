package transport_test

import (
	"errors"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// A deadline that outlived the flush would fail a request that the queue no longer has.
func TestFlushLeavesNoDeadline(t *testing.T) {
	for timer, start := range map[string]func(*script){
		"ACK timeout": func(*script) {},
		"probe":       func(s *script) { s.qp.Probes = true },
		"RNR wait":    func(s *script) { s.send(nak(roce.RNRNak(1), 0)) },
	} {
		for way, fail := range map[string]func(*script){
			"a modify":      func(s *script) { s.qp.SetState(transport.Error) },
			"a failure":     func(s *script) { s.qp.Fail() },
			"a fatal NAK":   func(s *script) { s.send(nak(roce.NakRemoteAccess, 0)) },
			"a failed send": func(s *script) { s.linkErr = errors.New("down"); s.sleep(ackTimeout) },
		} {
			s := newScript(t)
			s.post(request(1, transport.OpSend, 8))
			if start(s); s.qp.Deadline() == 0 {
				t.Fatalf("the %s did not start", timer)
			}
			if fail(s); s.qp.State() != transport.Error || s.qp.Sends() != 0 || s.qp.Deadline() != 0 {
				t.Errorf("%s, then %s: state %d, %d requests and a deadline of %v", timer, way, s.qp.State(), s.qp.Sends(), s.qp.Deadline())
			}
		}
	}
}
