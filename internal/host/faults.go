package host

import (
	"context"
	"slices"

	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
)

// engines is a device's own engine and those on its switch, for its fault rules.
type engines struct {
	host *Host
	dev  *Device
}

func (e engines) Conns(ctx context.Context) (all []inject.Conn) {
	if e.dev.Switch != nil {
		conns, _ := e.dev.Switch.Conns(ctx)
		for _, c := range conns {
			if c.QPN != 0 && c.Device == e.dev.Name() {
				all = append(all, inject.Conn{Local: c.Local, Remote: c.Remote, QPN: c.QPN, RemoteQPN: c.RemoteQPN})
			}
		}
		return all
	}
	for _, id := range e.host.CM.IDs() {
		if id.QPN != 0 && id.Device == e.dev.Name() {
			all = append(all, inject.Conn{Local: id.Local, Remote: id.Remote, QPN: id.QPN, RemoteQPN: id.RemoteQPN})
		}
	}
	return all
}

func (e engines) FailQPs(ctx context.Context, qps inject.QPs) int {
	if e.dev.Switch != nil {
		return e.dev.Switch.FailQPs(ctx, qps)
	}
	return private.Of(e.dev.Device).FailQPs(qps)
}

func (e engines) WatchCalls(ctx context.Context, names []string) {
	if e.dev.Switch != nil {
		e.dev.Switch.WatchCalls(ctx, slices.Concat(names, e.dev.intercepted))
	}
}

// callRules is a device's own rules for calls, and then those of the daemon that it is attached to
// and of what intercepts it, if any.
type callRules [3]inject.Calls

func (all callRules) Watches(name string) bool {
	for _, rules := range all {
		if rules != nil && rules.Watches(name) {
			return true
		}
	}
	return false
}

func (all callRules) Judge(c inject.Call) (first inject.Failure) {
	for _, rules := range all {
		if rules == nil || !rules.Watches(c.Name) {
			continue
		}
		if failure := rules.Judge(c); first.Errno == 0 {
			first = failure
		}
	}
	return first
}
