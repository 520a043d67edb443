//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// notice acts on what the back end reports.
func (p *Process) notice(n uverbs.Notice) {
	switch n.Kind {
	case uverbs.DevicesChanged:
		if err := p.tree.update(n.Devices); err != nil {
			p.log.Warn(fmt.Sprintf("cannot describe the device in %s: %v", p.tree.dir, err))
		}
	case uverbs.Counted:
		if err := p.tree.count(n.Text, n.Counters); err != nil {
			p.warnOnce("", fmt.Sprintf("cannot update the counters in %s: %v", p.tree.dir, errnoOf(err)))
		}
	case uverbs.Failure:
		p.log.Debug(n.Text)
	default:
		if f := p.file(n.File); f != nil {
			f.deliver(n)
		}
	}
}

func (f *file) deliver(n uverbs.Notice) {
	switch {
	case n.Kind == uverbs.Completion && f.kind == completionFile:
		f.pipe.send(abi.Encode(n.User))
	case n.Kind == uverbs.Async && f.async.Load() != nil:
		f.async.Load().send(abi.Encode(abi.AsyncEvent{Element: n.User, Type: n.Type}))
	case n.Kind == uverbs.EventLeft && f.kind == cmFile:
		f.pipe.show(n.Waiting, false)
	case n.Kind == uverbs.EventQueued && f.kind == cmFile:
		f.pipe.show(n.Waiting, true)
		f.wake()
	}
}

func (f *file) wake() { chans.Signal(f.readable) }
