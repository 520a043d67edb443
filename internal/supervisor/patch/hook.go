//go:build linux && (amd64 || arm64)

package patch

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"syscall"
)

// Mark is the upper half of the first argument of a marked call. That argument is
// an int, of which the kernel ignores this half. An unused argument could not carry
// the mark, since a signal handler's calls would inherit it.
const Mark = 0x67727865

// Answers to a marked call that the stub acts on. The program never sees them.
const (
	// Decline has the stub call the function that it stands for.
	Decline = syscall.Errno(4001)
	// Wait has the stub read a byte from the descriptor, with the C library's read,
	// and then repeat the call. If read fails, so does the call.
	Wait = syscall.Errno(4002)
)

// Call describes a marked system call that stands for a function of the C library.
// It suits calls that do not block and whose first argument is an int.
type Call struct {
	Number uint32
	// Args are those of the system call. Nil means the function's own.
	Args []Arg
	// If selects the calls to mark. The others go to the function.
	If Condition
	// Waits says that the answer may be [Wait].
	Waits bool
}

// Arg is an argument of a system call.
type Arg struct {
	constant bool
	value    int16
}

// Param is the function's parameter with an index from 0 to 5.
func Param(index int16) Arg { return Arg{value: index} }

// Const is a fixed value.
func Const(value int16) Arg { return Arg{constant: true, value: value} }

// Condition is a test of a function's parameters. The zero value always holds.
type Condition struct {
	kind  conditionKind
	param int16
	value uint32
}

type conditionKind uint8

const (
	always conditionKind = iota
	equals
	readOnly
	socketProtocol
)

// Equals holds if the lower half of a parameter has a value.
func Equals(param int16, value uint32) Condition { return Condition{equals, param, value} }

// ReadOnly holds if the first parameter is a descriptor that is open only for reading.
func ReadOnly() Condition { return Condition{kind: readOnly} }

// SocketProtocol holds if the first parameter is a socket with a protocol number.
func SocketProtocol(protocol uint32) Condition {
	return Condition{kind: socketProtocol, value: protocol}
}

// stub is a Call with the addresses of the functions that its code calls.
type stub struct {
	Call
	original, errnoLocation, read uint64
	// cleanup is nil where cancellation does not unwind the stack, as with musl.
	cleanup *cleanup
}

// cleanup has the functions behind glibc's pthread_cleanup_push. The unwinding of a
// cancelled thread stops at a stub, which has no unwind table, and would skip the
// destructors of its callers. So the stub catches it, and starts it anew from its caller.
type cleanup struct{ setjmp, register, unregister, exit uint64 }

// findCleanup also looks in libpthread, which was a library of its own before glibc 2.34.
func (p *Process) findCleanup() *cleanup {
	libc, complete := p.Libc(), true
	find := func(name string) uint64 {
		for _, o := range p.Objects {
			if o == libc || strings.HasPrefix(o.soname, "libpthread.") {
				if r, ok := o.Symbol(name); ok {
					return r.Start
				}
			}
		}
		complete = false
		return 0
	}
	c := &cleanup{find("__sigsetjmp"), find("__pthread_register_cancel"), find("__pthread_unregister_cancel"), find("pthread_exit")}
	if !complete {
		return nil
	}
	return c
}

// Hook points the object's import of a function, if it has that, at a stub that
// makes the marked call and repeats it after EINTR. An import is hooked only once.
func (o *Object) Hook(name string, call Call) error {
	p := o.process
	paddings := append(o.paddings(), p.lastingPaddings()...)
	for _, slot := range o.slots(name) {
		target, _ := readValue[uint64](p, slot)
		inside := func(r Range) bool { return r.contains(target) }
		// Another thread's dlopen has yet to relocate a slot that points at no code.
		if !p.isExecutable(target) || slices.ContainsFunc(paddings, inside) {
			continue
		}
		s, err := p.newStub(name, call)
		if err != nil {
			return err
		}
		// A lazy slot points at the object's own call of the loader, which would undo the hook.
		if !slices.ContainsFunc(o.Text, inside) {
			s.original = target
		}
		code := native.assemble(s)
		at, err := p.placeIn(paddings, func(uint64) []byte { return code })
		if err == nil {
			err = p.Write(slot, binary.LittleEndian.AppendUint64(nil, at))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *Process) newStub(name string, call Call) (stub, error) {
	s := stub{Call: call}
	if s.Args == nil {
		s.Args = []Arg{Param(0), Param(1), Param(2), Param(3), Param(4), Param(5)}
	}
	libc := p.Libc()
	if libc == nil {
		return s, fmt.Errorf("no C library is loaded that could have %s", name)
	}
	for _, f := range []struct {
		name string
		addr *uint64
	}{{name, &s.original}, {"__errno_location", &s.errnoLocation}, {"read", &s.read}} {
		r, ok := libc.Symbol(f.name)
		if !ok {
			return s, fmt.Errorf("%s does not have %s", libc.Path, f.name)
		}
		*f.addr = r.Start
	}
	if call.Waits {
		s.cleanup = p.findCleanup()
	}
	return s, nil
}
