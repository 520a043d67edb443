package uverbs

import (
	"net/netip"
	"strings"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// injectFault returns the error that a fault rule gives a command, which must then have no effect.
func injectFault(f deviceFile, r *Request) error {
	switch f := f.(type) {
	case *verbsContext:
		name := ruleName(r, false)
		return judge(rulesFor(f.dev, name), inject.Call{Name: name})
	case *channel:
		return f.injectFault(r)
	}
	return nil
}

// rulesFor returns a device's fault rules if any of them names the call.
func rulesFor(dev *rxe.Device, call string) inject.Calls {
	if rules, ok := link.Find[attach.CallRules](private.Of(dev).Link()); ok && rules.Watches(call) {
		return rules
	}
	return nil
}

// anyRulesFor is rulesFor the first device that has some, for a call that belongs to none.
func (s *session) anyRulesFor(call string) inject.Calls {
	for _, p := range s.ports {
		if rules := rulesFor(p.dev.Load(), call); rules != nil {
			return rules
		}
	}
	return nil
}

func judge(rules inject.Calls, c inject.Call) error {
	if rules != nil {
		if failure := rules.Judge(c); failure.Errno != 0 {
			return failf(failure.Errno, "it was hit by the fault rule %q", failure.Rule)
		}
	}
	return nil
}

// ruleName returns the name by which rules know a command.
func ruleName(r *Request, cm bool) string {
	if accept, ok := r.CM.Args.(abi.AcceptRequest); ok && accept.Param.Valid == 0 {
		return "rdma_establish"
	}
	return strings.TrimSuffix(r.callName(cm), "_ex")
}

func (c *channel) injectFault(r *Request) error {
	// librdmacm first tries AF_IB, on a channel of its own, and would swallow an error of that.
	if create, ok := r.CM.Args.(abi.CreateIDRequest); ok && !c.used.Swap(true) && mad.PortSpace(create.PortSpace) == mad.PortSpaceIB {
		c.probing.Store(true)
		return nil
	}
	if r.CM.Op == abi.DestroyID && c.probing.Swap(false) {
		return nil
	}
	call := inject.Call{Name: ruleName(r, true)}
	rules := c.s.anyRulesFor(call.Name)
	// A wait for an event is repeated until there is one, and counts only then.
	if rules == nil || r.CM.Op == abi.GetEvent && c.queue.Len() == 0 {
		return nil
	}
	handle, local, remote := subjectOf(r.CM)
	c.s.cm.mu.Lock()
	e, ok := c.s.cm.ids.get(handle)
	c.s.cm.mu.Unlock()
	if ok {
		info := e.id.Info()
		if local.Port() == 0 {
			local = info.Local
		}
		if !remote.IsValid() {
			remote = info.Remote
		}
		if dev := e.id.Device(); dev != nil {
			rules = rulesFor(dev, call.Name)
		}
	}
	call.Peer, call.Ports = remote.Addr(), [2]uint16{local.Port(), remote.Port()}
	return judge(rules, call)
}

// subjectOf returns the ID that a command is about, and the addresses that it would give it.
func subjectOf(cmd abi.CMCommand) (handle uint32, local, remote netip.AddrPort) {
	handle = abi.NoHandle
	switch r := cmd.Args.(type) {
	case abi.BindIPRequest:
		handle = r.ID
		local, _ = r.Addr.AddrPort()
	case abi.ResolveIPRequest:
		handle = r.ID
		local, _ = r.Src.AddrPort()
		remote, _ = r.Dst.AddrPort()
	case abi.IDQuery:
		if cmd.Op != abi.LeaveMcast {
			handle = r.ID
		}
	case abi.Handle:
		handle = uint32(r)
	case abi.IDRequest:
		handle = r.ID
	case abi.ConnectRequest:
		handle = r.ID
	case abi.AcceptRequest:
		handle = r.ID
	case abi.RejectRequest:
		handle = r.ID
	case abi.SetOptionRequest:
		handle = r.ID
	case abi.JoinIPRequest:
		handle = r.ID
	case abi.JoinRequest:
		handle = r.ID
	case abi.WriteEventRequest:
		handle = r.ID
	}
	return handle, local, remote
}
