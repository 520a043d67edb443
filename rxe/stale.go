package rxe

import "github.com/gorxe/gorxe/rxe/trace"

// TraceStale records an access to pages of an MR that its program has given up. The
// MR's [Memory] may call it.
func (d *privateDevice) TraceStale(mr *MR, cause error) {
	(*Device)(d).trace(trace.Event{Name: trace.StaleMemory, Object: mr.region.obj.id, Detail: cause.Error()})
}
