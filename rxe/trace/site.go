package trace

import (
	"fmt"
	"path"
	"runtime"
	"strings"
)

const module = "github.com/gorxe/gorxe/"

// Site returns the file and line of the innermost call on the stack from outside
// the packages rxe, cm and rxetest, or "" if there is none.
func Site() string {
	var pcs [24]uintptr
	frames := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs[:])])
	for {
		f, more := frames.Next()
		if f.File != "" && (!isLibrary(f.Function) || strings.HasSuffix(f.File, "_test.go")) {
			dir, file := path.Split(f.File)
			return fmt.Sprintf("%s/%s:%d", path.Base(dir), file, f.Line)
		}
		if !more {
			return ""
		}
	}
}

func isLibrary(function string) bool {
	for _, prefix := range []string{
		module + "rxe.", module + "rxe/", module + "cm.", module + "cm/", module + "rxetest.",
		"runtime.", "sync.", "time.",
	} {
		if strings.HasPrefix(function, prefix) {
			return true
		}
	}
	return false
}
