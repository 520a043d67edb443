package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// None of these gets as far as the network.
func TestProbeChecksItsArgumentsFirst(t *testing.T) {
	dir := t.TempDir()
	old, fresh := filepath.Join(dir, "old"), filepath.Join(dir, "fresh")
	if err := os.WriteFile(old, []byte("kept"), 0o600); err != nil {
		t.Fatal(err)
	}
	fails := func(want int, words string, args ...string) {
		t.Helper()
		var out strings.Builder
		args = append([]string{"probe", "-i", "absent0", "--socket", filepath.Join(dir, "socket")}, args...)
		if status := run(t.Context(), args, nil, &out, &out); status != want || !strings.Contains(out.String(), words) {
			t.Errorf("%q: status %d, %q; want %d, %q", args, status, out.String(), want, words)
		}
	}
	fails(2, `unknown protocol "192.0.2.2"`, "192.0.2.2", "nvmeof:x")
	for _, path := range []string{dir, filepath.Join(old, "x"), filepath.Join(fresh, "x")} {
		fails(1, "cannot write "+path, "iser", "--target", "a", "-o", path, "192.0.2.2")
	}
	for _, path := range []string{old, fresh} {
		fails(1, "", "iser", "--target", "a", "-o", path, "192.0.2.2")
	}
	if data, err := os.ReadFile(old); string(data) != "kept" {
		t.Errorf("a probe that read nothing left %q in its file: %v", data, err)
	}
	if _, err := os.Stat(fresh); err == nil {
		t.Error("a probe that read nothing made a file")
	}
}
