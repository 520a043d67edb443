package rxetest

import (
	"fmt"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

// maxStacks bounds the text of all goroutines' stacks.
const maxStacks = 64 << 20

var bubbleTag = regexp.MustCompile(`synctest bubble \d+`)

// ownBubble returns the words by which stack traces name the caller's synctest bubble.
func ownBubble() string {
	var header [96]byte
	return string(bubbleTag.Find(header[:runtime.Stack(header[:], false)]))
}

// isTheirs reports whether a function is of the test or the program under test.
func isTheirs(function, file string) bool {
	const module = "github.com/gorxe/gorxe/"
	ours := []string{
		module + "rxe.", module + "rxe/", module + "cm.", module + "cm/", module + "rsocket.", module + "rxetest.",
		module + "internal/chans.", module + "internal/explore.", module + "internal/fabric.", module + "internal/host.", module + "internal/timeline.",
		"runtime.", "sync.", "sync/", "time.", "context.", "testing.", "testing/", "internal/",
	}
	return strings.HasSuffix(file, "_test.go") ||
		!slices.ContainsFunc(ours, func(prefix string) bool { return strings.HasPrefix(function, prefix) })
}

// whereabouts has a line for each place in the program where goroutines of a bubble are.
func whereabouts(bubble string) string {
	var text []byte
	for size := 64 << 10; size <= maxStacks && len(text) == cap(text); size *= 4 {
		text = make([]byte, size)
		text = text[:runtime.Stack(text, true)]
	}
	var places []string
	for stack := range strings.SplitSeq(string(text), "\n\n") {
		if header, frames, _ := strings.Cut(stack, "\n"); bubbleTag.FindString(header) == bubble {
			places = append(places, place(strings.Split(frames, "\n")))
		}
	}
	slices.Sort(places)
	return strings.Join(slices.Compact(places), "")
}

// place describes a stack, whose lines are in turn a call and its file.
func place(lines []string) string {
	callee := ""
	for i := 0; i+1 < len(lines) && !strings.HasPrefix(lines[i], "created by "); i += 2 {
		function := lines[i][:max(strings.LastIndexByte(lines[i], '('), 0)]
		site, _, _ := strings.Cut(strings.TrimSpace(lines[i+1]), " +0x")
		if isTheirs(function, site[:max(strings.LastIndexByte(site, ':'), 0)]) {
			return fmt.Sprintf("\n    %s, in %s%s", path.Base(site), path.Base(function), callee)
		}
		callee = ", calling " + path.Base(function)
	}
	return ""
}
