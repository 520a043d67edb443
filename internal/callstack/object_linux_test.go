package callstack

import (
	"bytes"
	"debug/elf"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

const source = `namespace net {
void library();
static inline __attribute__((always_inline)) void inner() {
	library(); library();
}
void outer(int) {
	inner();
	library();
}
}`

// compile returns a library, and the range of net::outer in it.
func compile(t *testing.T) (file string, start, end uint64) {
	file = filepath.Join(t.TempDir(), "libx.so")
	cmd := exec.Command(netnstest.Tool(t, "g++"), "-O1", "-g", "-shared", "-fPIC", "-o", file, "-xc++", "-")
	cmd.Stdin = strings.NewReader(source)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	withELF(file, func(f *elf.File) {
		symbols, _ := f.Symbols()
		s := symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "_ZN3net5outerEi" })]
		start, end = s.Value, s.Value+s.Size
	})
	return file, start, end
}

// sameLine compares a frame with a line of addr2line, which may end in "(discriminator 1)".
func sameLine(f Frame, line string) bool {
	return strings.HasSuffix(strings.Fields(line)[0], fmt.Sprint(":", f.Line))
}

func TestInlinedFramesAreThoseOfAddr2line(t *testing.T) {
	file, start, end := compile(t)
	o, inlined := &object{name: "libx.so"}, 0
	for addr := start; addr < end; addr += 4 {
		output, err := exec.Command(netnstest.Tool(t, "addr2line"), "-is", "-e", file, fmt.Sprintf("%x", addr)).Output()
		netnstest.Must(t, err)
		want, frames := strings.Split(strings.TrimSpace(string(output)), "\n"), o.at("", file, addr).frames
		if !slices.EqualFunc(frames, want, sameLine) ||
			frames[len(frames)-1].Function != "net::outer" || len(frames) > 1 && !strings.HasSuffix(frames[0].Function, "inner") {
			t.Errorf("at %#x: %v, want %q", addr, frames, want)
		}
		inlined += len(frames) - 1
	}
	if inlined == 0 {
		t.Error("nothing was inlined")
	}
}

func TestDamagedFilesStillGiveAPlace(t *testing.T) {
	file, start, _ := compile(t)
	whole, err := os.ReadFile(file)
	netnstest.Must(t, err)
	f, err := elf.NewFile(bytes.NewReader(whole))
	netnstest.Must(t, err)
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		for _, name := range []string{".eh_frame", ".debug_info", ".debug_line", ".debug_abbrev", ".symtab"} {
			damaged, s := slices.Clone(whole), f.Section(name)
			for range 4 {
				damaged[s.Offset+random.Uint64N(s.Size)] = byte(random.Uint32())
			}
			netnstest.Must(t, os.WriteFile(file, damaged, 0o600))
			if frames := (&object{name: "libx.so"}).at("", file, start+8).frames; len(frames) == 0 || frames[0].Offset != start+8 {
				t.Fatalf("with %s damaged: %+v", name, frames)
			}
		}
	}
}
