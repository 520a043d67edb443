//go:build linux

package tools

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestAPICheckWantsEachBreakInTheChangelog(t *testing.T) {
	dir := t.TempDir()
	run := func(args ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	write := func(name, text string) {
		path := filepath.Join(dir, name)
		os.MkdirAll(filepath.Dir(path), 0o755)
		if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"apicheck", "tools.mod", "tools.sum"} {
		text, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		write("tools/"+name, string(text))
	}
	const heading, released = "## Incompatible changes to the Go API\n", "- `b.F` changed in an earlier release.\n"
	write("go.mod", "module example.com/m\n\ngo 1.26.0\n")
	write("a/b/b.go", "package b\ntype T struct{}\nfunc (*T) M() {}\nfunc F() {}\n")
	write("test/rig/rig.go", "package rig\nfunc F() {}\n")
	write("CHANGELOG.md", heading+released)
	for _, tool := range []string{"git --version", "go tool -modfile=tools/tools.mod -n apidiff"} {
		if out, err := run(strings.Fields(tool)...); err != nil {
			t.Skipf("a tool is missing: %s: %v\n%s", tool, err, out)
		}
	}
	if out, err := run("sh", "-c", "git init -q && git add . && git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm base"); err != nil {
		t.Fatal(err, out)
	}
	if out, err := run("bash", "tools/apicheck", "HEAD"); err != nil {
		t.Errorf("an unchanged API: %v\n%s", err, out)
	}

	write("a/b/b.go", "package b\ntype T struct{}\nfunc F(int) {}\n")
	write("test/rig/rig.go", "package rig\n") // which is no part of the API
	for changelog, missing := range map[string]string{
		heading + "- `b.T.M` and `b.F`\n":                       "",
		heading + "- `b.T.M`\n" + released:                      "name `b.F`",
		heading + "- `b.F` and `b.T.More`\n## Other\n`b.T.M`\n": "name `b.T.M`",
	} {
		write("CHANGELOG.md", changelog)
		if out, err := run("bash", "tools/apicheck", "HEAD"); (err == nil) != (missing == "") || !strings.Contains(out, missing) {
			t.Errorf("with the changelog\n%sthe check ended with %v, and should ask for %q:\n%s", changelog, err, missing, out)
		}
	}
}
