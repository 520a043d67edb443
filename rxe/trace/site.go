package trace

import (
	"fmt"
	"path"
	"runtime"
	"strings"
	"sync"
)

const module = "github.com/gorxe/gorxe/"

// sites remembers the results of siteOf, which are as many as the program has calls.
var sites sync.Map

// Site returns the file and line of the innermost call on the stack from outside
// the packages rxe, cm, rsocket and rxetest, or "" if there is none.
func Site() string {
	var pcs [24]uintptr
	for _, pc := range pcs[:runtime.Callers(2, pcs[:])] {
		site, known := sites.Load(pc)
		if !known {
			site = siteOf(pc)
			sites.Store(pc, site)
		}
		if site != "" {
			return site.(string)
		}
	}
	return ""
}

// siteOf returns the directory, file and line of a call, or "" if the library made it.
func siteOf(pc uintptr) string {
	f, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	if f.File == "" || isLibrary(f.Function) && !strings.HasSuffix(f.File, "_test.go") {
		return ""
	}
	dir, file := path.Split(f.File)
	return fmt.Sprintf("%s/%s:%d", path.Base(dir), file, f.Line)
}

func isLibrary(function string) bool {
	for _, prefix := range []string{
		module + "rxe.", module + "rxe/", module + "cm.", module + "cm/", module + "rsocket.", module + "rxetest.",
		"runtime.", "sync.", "time.",
	} {
		if strings.HasPrefix(function, prefix) {
			return true
		}
	}
	return false
}
