package uverbs

import (
	"strings"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Locator is a [Caller] that can say where it is.
type Locator interface {
	// Process returns the name and the ID of the thread's process, or 0 if it has ended.
	Process() (name string, pid int)
	// Call returns the library call that the thread waits in.
	Call(name string) *callstack.Call
	// Leader returns the first thread of the process.
	Leader() Locator
	// Blocked returns the calls in which the threads of the process sleep.
	Blocked() []callstack.Call
}

// NameCalls returns a recorder that passes on each event with the program's call that caused
// it, or nil. That call is also the event's Site, in place of a line of this package.
func (s *Server) NameCalls(next func(trace.Event, *callstack.Call)) trace.Recorder {
	s.naming.Store(true)
	return trace.RecorderFunc(func(e trace.Event) {
		var call *callstack.Call
		if strings.HasPrefix(e.Site, "uverbs/") {
			if e.Site, call = "", s.site.Load(); call != nil {
				e.Site = call.String()
			}
		}
		next(e, call)
	})
}

// NameCallers is NameCalls for a recorder that needs only the Site.
func (s *Server) NameCallers(next trace.Recorder) trace.Recorder {
	return s.NameCalls(func(e trace.Event, _ *callstack.Call) { next.Record(e) })
}

// NameProcesses is NameCallers that also gives those events the caller's PID and Process.
func (s *Server) NameProcesses(next trace.Recorder) trace.Recorder {
	return s.NameCalls(func(e trace.Event, call *callstack.Call) {
		if call != nil && call.PID != 0 {
			e.Process, e.PID = call.Program, call.PID
		}
		next.Record(e)
	})
}

// hasSite reports whether a command can make or destroy an object.
func (r *Request) hasSite(cm bool) bool {
	if cm {
		return r.CM.Op == abi.CreateID || r.CM.Op == abi.DestroyID
	}
	switch r.Verbs.Op {
	case abi.GetContext, abi.QueryDevice, abi.QueryPort, abi.QueryGID, abi.QueryGIDTable, abi.QueryQP, abi.QuerySRQ,
		abi.ModifyQP, abi.ModifySRQ, abi.AdviseMR, abi.ReqNotifyCQ:
		return false
	}
	return true
}

// setSite makes r the one command that runs, until done.
func (s *Server) setSite(r *Request, cm bool) (done func()) {
	var call *callstack.Call
	switch caller, ok := r.Caller.(Locator); {
	case !ok:
		call = &callstack.Call{Program: r.Caller.String(), Name: r.callName(cm)}
	case r.hasSite(cm):
		call = caller.Call(r.callName(cm))
	default:
		call = &callstack.Call{Name: r.callName(cm)}
		call.Program, call.PID = caller.Process()
	}
	s.siteMu.Lock()
	s.site.Store(call)
	return func() {
		s.site.Store(nil)
		s.siteMu.Unlock()
	}
}
