package main

import (
	"strings"
	"testing"
	"time"
)

func TestTheCommandThatRepeatsACase(t *testing.T) {
	for _, flags := range []string{
		"explore --hosts a,b --strict --",
		"--json explore --report x.html --hosts a,b --jobs=3 --timeout 1s --strict --only no-faults",
	} {
		command := []string{"prog", "--report", "--"}
		got := repeatCommand(append(strings.Fields(flags), command...), command, "drop:a:req:1", time.Second)
		if want := "gorxe explore --hosts a,b --strict --timeout 1s --only drop:a:req:1 -- prog --report --"; got != want {
			t.Errorf("%s gives %s", flags, got)
		}
	}
}
