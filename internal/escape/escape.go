// Package escape makes text from the wire or from another process safe to show.
package escape

import (
	"strconv"
	"strings"
)

// Line returns s as one line, with Go's escapes for whatever a terminal would act on
// or hide. Bytes that are not UTF-8 become U+FFFD.
func Line(s string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Lines is Line for text that keeps its newlines and tabs.
func Lines(s string) string {
	var b strings.Builder
	for s != "" {
		end := strings.IndexAny(s, "\n\t")
		if end < 0 {
			return b.String() + Line(s)
		}
		b.WriteString(Line(s[:end]) + s[end:end+1])
		s = s[end+1:]
	}
	return b.String()
}
