package rxe_test

import (
	"os/exec"
	"strings"
	"testing"
)

// depguard sees only direct imports.
func TestImportersDoNotLinkGopacket(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("the go command is missing")
	}
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{.ImportPath}} imports {{.Imports}}", "./...", "../cm").CombinedOutput()
	if err != nil {
		t.Fatalf("go list: %v\n%s", err, out)
	}
	for line := range strings.Lines(string(out)) {
		if strings.Contains(line, "gopacket") {
			t.Error(line)
		}
	}
}
