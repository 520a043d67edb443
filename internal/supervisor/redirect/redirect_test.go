//go:build linux && (amd64 || arm64)

package redirect

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

func TestPathsAreRecognised(t *testing.T) {
	const movabs = "\x48\xb8"
	for _, c := range []struct {
		text string
		n    int
		want []int
	}{
		{"/dev/infiniband/%s\x00cat /sys/class/infiniband_verbs", LongestDir, []int{0, 23}},
		{"/sys/class/infin/sys/class/net/e", ShortestDir, []int{0}},
		{"/dev/info\x00/sys/class\x00ss/infin\x00%s/dev/infiniband\x00/dev/infiniban", ShortestDir, nil},
		{movabs + "/sys/cla" + movabs + "ss/infin", ShortestDir, []int{2}},
		{movabs + "iniband\x00" + movabs + "/dev/inf", ShortestDir, []int{12}},
		{movabs + "/sys/cla" + movabs + "ss/infin", LongestDir, nil},
		{movabs + "/sys/cla" + movabs + "ss/net/\x00", ShortestDir, nil},
	} {
		if got := slices.Collect(pathsIn([]byte(c.text), c.n)); !slices.Equal(got, c.want) {
			t.Errorf("%q, for %d bytes: %v, want %v", c.text, c.n, got, c.want)
		}
	}
}

func TestOnlyAnEmptyFunctionIsOverwritten(t *testing.T) {
	padded := func(code string) []byte { return []byte((code + strings.Repeat("\x00", 16))[:functionAlignment]) }
	empty := native.empty[0]
	if !isEmptyFunction(padded(empty)) || isEmptyFunction(padded(empty+empty)) || isEmptyFunction(padded("\x55"+empty)) {
		t.Error("an empty function, one without padding or one with code is mistaken")
	}
}

// The second build has the path elsewhere, across two of the parts in which a file is read.
func TestRebuiltProgramIsReadAgain(t *testing.T) {
	cc, binary, r := netnstest.Tool(t, "cc"), filepath.Join(t.TempDir(), "program"), New("/tmp/.A")
	for _, offset := range []int{1, 256<<10 - 4} {
		build := exec.Command(cc, "-xc", "-o", binary+".new", "-")
		build.Stdin = strings.NewReader(fmt.Sprintf(`#include <stdio.h>
			const struct { char before[%d], path[32]; } __attribute__((aligned(4096))) all = {"", "/dev/infiniband/x"};
			int main(void) { puts(""); fflush(stdout); getchar(); return puts(all.path) < 0; }`, offset))
		if output, err := build.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		built, _ := os.ReadFile(binary + ".new")
		netnstest.Must(t, os.WriteFile(binary, built, 0o755)) // which keeps the inode

		cmd := exec.CommandContext(t.Context(), binary)
		in, _ := cmd.StdinPipe()
		pipe, _ := cmd.StdoutPipe()
		netnstest.Must(t, cmd.Start())
		out := bufio.NewReader(pipe)
		out.ReadString('\n')
		netnstest.Must(t, r.Apply(cmd.Process.Pid))
		in.Close()
		if got, _ := out.ReadString('\n'); got != "/tmp/.A/iniband/x\n" || cmd.Wait() != nil {
			t.Errorf("at offset %d the path is %q", offset, got)
		}
	}
}
