package vswitch

import (
	"context"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/rxe/link"
)

// WatchCalls has the clients ask before they carry out those calls.
func (s *Switch) WatchCalls(ctx context.Context, names []string) {
	s.mu.Lock()
	s.watchedCalls = names
	for m := range s.clients {
		m.tell(attach.Message{Op: attach.OpWatch, Calls: names})
	}
	s.mu.Unlock()
	s.Programs(ctx) // a client that has answered this knows them
}

// judge shows a client's call to the rules under the switch.
func (s *Switch) judge(c *inject.Call) (failure inject.Failure) {
	if rules, ok := link.Find[attach.CallRules](s.Link); ok && c != nil {
		failure = rules.Judge(*c)
	}
	return failure
}

// FailQPs fails QPs of every engine, and returns how many. It asks one after the other,
// so that their number can be limited.
func (s *Switch) FailQPs(ctx context.Context, qps inject.QPs) int {
	most, failed := qps.Most, s.device.Load().FailQPs(qps)
	for _, m := range s.members() {
		if most != 0 {
			if qps.Most = most - failed; qps.Most == 0 {
				break
			}
		}
		if reply, err := m.channel.Call(ctx, listTimeout, attach.Message{Op: attach.OpFailQPs, QPs: &qps}, nil); err == nil {
			const mostQPs = 1 << 16 // bounds what a client's word costs
			if failed += min(int(reply.Number), mostQPs); most != 0 {
				failed = min(failed, most)
			}
		}
	}
	return failed
}
