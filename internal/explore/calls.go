package explore

import (
	"slices"
	"strings"
	"syscall"

	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/roce"
)

// Fail makes a program's call return ENOMEM. Its steps have the call in place of a kind of packet.
const Fail Fault = "fail"

// failingCalls are those that need memory in the kernel. A program can do nothing about
// a failure of the others, such as ibv_destroy_qp.
var failingCalls = strings.Fields(`ibv_open_device ibv_alloc_pd ibv_reg_mr ibv_rereg_mr ibv_alloc_mw ibv_create_comp_channel
	ibv_create_cq ibv_resize_cq ibv_create_qp ibv_create_srq ibv_create_ah ibv_attach_mcast
	rdma_create_id rdma_bind_addr rdma_resolve_addr rdma_resolve_route rdma_listen rdma_connect rdma_accept rdma_join_multicast`)

func (s stream) isCall() bool { return slices.Contains(failingCalls, s.op) }

// FailsCalls reports whether one of the faults is Fail.
func (c Case) FailsCalls() bool {
	return slices.ContainsFunc(c, func(s Step) bool { return s.Fault == Fail })
}

// Calls implements [inject.Interceptor], as do Watches and Judge.
func (in *injector) Calls() []string {
	if !in.plan.Calls {
		return nil
	}
	return failingCalls
}

func (in *injector) Watches(name string) bool { return slices.Contains(in.Calls(), name) }

func (in *injector) Judge(c inject.Call) inject.Failure {
	step, ok := in.plan.call(stream{in.Name, c.Name})
	if !ok {
		return inject.Failure{}
	}
	in.Before(step, roce.MAC{})
	return inject.Failure{Errno: syscall.ENOMEM, Rule: step.String()}
}

// call counts a call, and returns the fault for it if there is one.
func (p *Plan) call(s stream) (Step, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if due, ok := p.takeLocked(s); ok {
		return due, true
	}
	if p.counts[s]++; !p.over && len(p.pending) == 0 && len(p.calls) < maxPoints {
		p.calls = append(p.calls, point{s, p.counts[s]})
	}
	return Step{}, false
}
