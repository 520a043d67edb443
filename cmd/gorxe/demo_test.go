package main

import (
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
)

func TestDemo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stdout, stderr strings.Builder
		status := run(t.Context(), []string{"demo", "--lab", "memory"}, nil, &stdout, &stderr)
		want := regexp.MustCompile(`(?s)in this process.s memory.*retry count exceeded[^\n]*no carrier.*Everything worked`)
		if status != 0 || !want.MatchString(stdout.String()) || stderr.Len() > 0 {
			t.Errorf("status %d\nstdout: %s\nstderr: %s", status, &stdout, &stderr)
		}
	})
}
