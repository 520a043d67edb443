//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// withExamples returns a host whose directory has the examples, as a clone does.
func withExamples(t *testing.T, tools ...string) *execHost {
	h := newExecHost(t, append(tools, "cc")...)
	examples, err := filepath.Abs("../../examples")
	netnstest.Must(t, err)
	netnstest.Must(t, os.Symlink(examples, filepath.Join(h.dir, "examples")))
	return h
}

// TestTutorial runs each sh block of the page, and looks for the lines of the text block after it.
// In those, "..." stands for anything, and a number of four digits or more for any number.
func TestTutorial(t *testing.T) {
	t.Parallel()
	h := withExamples(t, "patch", "ibv_devices")
	page, err := os.ReadFile("../../docs/tutorial.md")
	netnstest.Must(t, err)
	steps := regexp.MustCompile("(?s)```sh\n(.*?)```.*?```text\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	if want := strings.Count(string(page), "```sh\n"); want == 0 || len(steps) != want {
		t.Fatalf("%d of %d commands have an output", len(steps), want)
	}
	varying := regexp.MustCompile(`\d{4,}|\\\.\\\.\\\.`)
	for _, step := range steps {
		_, output := h.try(t, step[1])
		for line := range strings.Lines(step[2]) {
			pattern := varying.ReplaceAllString(regexp.QuoteMeta(strings.TrimSpace(line)), ".*")
			if !regexp.MustCompile(pattern).MatchString(output) {
				t.Fatalf("%s\ndid not print %q:\n%s", step[1], line, output)
			}
		}
	}
}

func TestHelloLeavesNothingOpen(t *testing.T) {
	t.Parallel()
	output := withExamples(t).run(t, "cc -o hello examples/hello/hello.c -lrdmacm -libverbs && "+
		`gorxe lab --hosts server,client --check -- sh -ec 'gorxe exec --host server -- ./hello &
		gorxe wait --host server listening 7471
		gorxe exec --host client -- ./hello "$GORXE_ADDR_SERVER"'`, "hello, world")
	if strings.Contains(output, "left-open") {
		t.Error(output)
	}
}

// TestREADMEGo runs the README's Go code as the body of a test.
func TestREADMEGo(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../README.md")
	netnstest.Must(t, err)
	_, code, _ := strings.Cut(string(page), "```go\n")
	code, _, _ = strings.Cut(code, "```")
	file := filepath.Join(t.TempDir(), "readme_test.go")
	netnstest.Must(t, os.WriteFile(file, []byte(`package readme
		import ("testing"; "testing/synctest"; "github.com/gorxe/gorxe/rsocket"; "github.com/gorxe/gorxe/rxetest")
		func Test(t *testing.T) { synctest.Test(t, func(t *testing.T) {`+code+"}) }"), 0o644))
	if output := shellIn(t, "../..", `go test -v "$file"`, "file="+file); !strings.Contains(output, "retry count exceeded: 8 tries") {
		t.Error(output)
	}
}

func TestFailoverExample(t *testing.T) {
	t.Parallel()
	withExamples(t).run(t, "examples/failover/test.sh", "10.0.16.1: 50 of 50 done", "on server: 1 hit", ": 0 errors")
}

func TestHTTPExample(t *testing.T) {
	t.Parallel()
	script := fmt.Sprintf(`%[1]s serve examples & gorxe wait listening 8080
		%[1]s get http://127.0.0.1:8080/http/main.go | cmp - examples/http/main.go
		! %[1]s get http://127.0.0.1:8080/nothing; kill $!`, rig.CompileGo(t, "github.com/gorxe/gorxe/examples/http"))
	withExamples(t).run(t, underExec("--check", script), "404 Not Found", "2 connections")
}
