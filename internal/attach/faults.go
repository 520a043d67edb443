package attach

import (
	"context"
	"slices"

	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/rxe/link"
)

// CallRules is a link with fault rules for calls.
type CallRules interface {
	link.Link
	inject.Calls
}

// Watches implements [inject.Calls] for the daemon's rules.
func (p *Port) Watches(name string) bool {
	names := p.watchedCalls.Load()
	return names != nil && slices.Contains(*names, name)
}

// Judge implements [inject.Calls]. A daemon that does not answer fails no call.
func (p *Port) Judge(c inject.Call) inject.Failure {
	reply, err := p.call(context.Background(), callTimeout, Message{Op: OpJudge, Call: &c})
	if err != nil {
		return inject.Failure{}
	}
	return reply.Failure
}
