//go:build linux

package main

import (
	"bytes"
	"io"
	"slices"
	"testing"
)

func TestCompareTakesOnlyThePattern(t *testing.T) {
	const seed, size = 7, 100_000
	right, _ := io.ReadAll(pattern(seed, size))
	damaged := slices.Clone(right)
	damaged[size-1] ^= 1
	for what, data := range map[string][]byte{"right": right, "damaged": damaged, "short": right[:size-1], "long": slices.Concat(right, []byte{0})} {
		if err := compare(bytes.NewReader(data), pattern(seed, size)); (err == nil) != (what == "right") {
			t.Errorf("a stream that is %s: %v", what, err)
		}
	}
}
