// Package callstack finds where in its code a thread of another process is, while it is in a
// system call. It reads /proc and the process's files, and neither stops nor changes it.
//
// A stack ends at a signal handler, or at code without an unwind table. A function that ends
// by jumping to the library has no frame, so its caller is named. Debug information is read
// from the file itself, or by its build ID from /usr/lib/debug.
package callstack

import (
	"fmt"
	"path"
	"slices"

	"github.com/gorxe/gorxe/internal/escape"
)

// Frame is a call on a stack. Its text comes from the program's files.
type Frame struct {
	// Object is the name of the program's or the library's file, and Offset the call's address in that.
	Object string `json:"object"`
	Offset uint64 `json:"offset"`
	// Function needs a symbol, and File and Line need debug information.
	Function string `json:"function,omitzero"`
	File     string `json:"file,omitzero"`
	Line     int    `json:"line,omitzero"`
}

// String returns the best that is known: "setup at server.c:42", "setup of libx.so.1" or "libx.so.1+0x4f2a".
func (f Frame) String() string {
	text := fmt.Sprintf("%s+%#x", f.Object, f.Offset)
	switch {
	case f.Line > 0 && f.Function != "":
		text = fmt.Sprintf("%s at %s:%d", f.Function, path.Base(f.File), f.Line)
	case f.Function != "":
		text = f.Function + " of " + f.Object
	}
	return escape.Line(text)
}

// Call is a program's call of a library function. It does not change once it is made.
type Call struct {
	Program string `json:"program"`
	PID     int    `json:"pid,omitzero"`
	// Name is the function, such as "ibv_create_qp".
	Name string `json:"name"`
	// Stack goes outwards from the code that called rdma-core or the C library.
	Stack []Frame `json:"stack,omitzero"`
}

// String returns the process and the [Call.Place].
func (c *Call) String() string {
	if c.PID == 0 {
		return escape.Line(c.Program) + " " + c.Place()
	}
	return fmt.Sprintf("%s[%d] %s", escape.Line(c.Program), c.PID, c.Place())
}

// Place returns the function and its caller. If that has no source line, the nearest
// frame that has one follows.
func (c *Call) Place() string {
	text := escape.Line(c.Name)
	if len(c.Stack) > 0 {
		text += " in " + c.Stack[0].String()
	}
	if i := slices.IndexFunc(c.Stack, func(f Frame) bool { return f.Line > 0 }); i > 0 {
		text += ", from " + c.Stack[i].String()
	}
	return text
}
