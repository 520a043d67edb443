package uverbs

// Capability is one of Linux's capabilities, by its number.
type Capability uint8

// The capabilities that some commands need.
const (
	CapNetBindService Capability = 10
	CapNetRaw         Capability = 13
)

// capable reports whether the thread that makes the request has a capability.
func (r *Request) capable(c Capability) bool {
	return r.Caller != nil && r.Caller.Capable(c)
}
