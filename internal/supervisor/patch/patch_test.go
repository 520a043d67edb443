//go:build linux && (amd64 || arm64)

package patch

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// program is testdata/program.c, running.
type program struct {
	*Process
	library   *Object
	callWrite uint64
	in        io.Writer
	out       *bufio.Reader
}

func start(t *testing.T, libraryFlags string) *program {
	t.Helper()
	cc, dir := netnstest.Tool(t, "cc"), t.TempDir()
	library, binary := filepath.Join(dir, "library.so"), filepath.Join(dir, "program")
	for _, args := range [][]string{
		append(strings.Fields(libraryFlags), "-shared", "-fPIC", "-o", library, "testdata/library.c"),
		{"-o", binary, "testdata/program.c", "-ldl"},
	} {
		if output, err := exec.Command(cc, args...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	}
	cmd := exec.CommandContext(t.Context(), binary, library)
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	netnstest.Must(t, cmd.Start())
	t.Cleanup(func() { cmd.Wait() })
	p := &program{in: in, out: bufio.NewReader(out)}
	_, err := fmt.Fscanln(p.out, &p.callWrite)
	netnstest.Must(t, err)
	p.Process, err = Open(cmd.Process.Pid)
	netnstest.Must(t, err)
	t.Cleanup(p.Close)
	i := slices.IndexFunc(p.Objects, func(o *Object) bool { return filepath.Base(o.Path) == "library.so" })
	if i < 0 {
		t.Fatal("the library is not among the objects")
	}
	p.library = p.Objects[i]
	return p
}

func (p *program) expect(t *testing.T, call string, want int) {
	t.Helper()
	var got int
	fmt.Fprintln(p.in, call)
	if _, err := fmt.Fscanln(p.out, &got); err != nil || got != want {
		t.Errorf("%s gives %d (%v), want %d", call, got, err, want)
	}
}

// Without a supervisor a marked call just runs, so each hook here makes another
// call than its function would.
func TestHooks(t *testing.T) {
	for _, flags := range []string{"-Wl,-z,lazy", "-Wl,-z,relro,-z,now", "-fno-plt -Wl,--hash-style=sysv,-z,noseparate-code"} {
		t.Run(flags, func(t *testing.T) {
			p := start(t, flags)
			o := p.library
			if r, _ := o.Symbol("call_write"); r.Start != p.callWrite || r.End <= r.Start {
				t.Errorf("call_write is at %#x, not at %#x", p.callWrite, r)
			}
			if _, defined := o.Symbol("write"); defined || !o.Imports("write") || o.Imports("read") {
				t.Error("definitions and imports are mistaken")
			}
			dupFrom := func(fd Arg, from int16) []Arg { return []Arg{fd, Const(unix.F_DUPFD), Const(from)} }
			for range 2 {
				netnstest.Must(t, errors.Join(
					o.Hook("dup", Call{Number: unix.SYS_FCNTL, Args: dupFrom(Const(-1), 0), If: Equals(0, 100)}),
					o.Hook("write", Call{Number: unix.SYS_FCNTL, Args: dupFrom(Param(0), 200), If: ReadOnly(), Waits: true}),
					o.Hook("listen", Call{Number: unix.SYS_FCNTL, Args: dupFrom(Param(0), 300), If: SocketProtocol(unix.IPPROTO_UDP)}),
					o.Hook("read", Call{})))
			}
			for i := range 2 { // the second round shows that the loader has not undone a hook
				p.expect(t, "call_write 101", 5)
				p.expect(t, "call_write 99", -int(unix.EBADF))
				p.expect(t, "call_write 100", 200+i)
				p.expect(t, "call_listen 101", -int(unix.ENOTSOCK))
				p.expect(t, "call_listen 103", 300+i)
				p.expect(t, "call_dup 100", -int(unix.EBADF))
			}
		})
	}
}

func TestConstantsAreFound(t *testing.T) {
	p := start(t, "")
	const text = "a constant to find"
	found, got := p.library.Find(text), make([]byte, len(text))
	if len(found) != 1 || p.Read(found[0], got) != nil || string(got) != text {
		t.Errorf("found %q at %#x", got, found)
	}
}

func TestCodeIsPlacedOnceAndUntilThereIsNoRoom(t *testing.T) {
	p := start(t, "")
	near := p.Libc().Text[0].Start
	piece := func(i int) func(uint64) []byte {
		return func(at uint64) []byte { return fmt.Appendf(nil, "piece %5d at %#x", i, at) }
	}
	var places []uint64
	for {
		at, err := p.Place(near, piece(len(places)))
		if errors.Is(err, errNoRoom) {
			break
		}
		netnstest.Must(t, err)
		places = append(places, at)
	}
	if len(places) == 0 {
		t.Fatal("nothing fits")
	}
	for i, at := range places {
		want := piece(i)(at)
		got := readArray[byte](p.Process, at, uint64(len(want)))
		if again, _ := p.Place(near, piece(i)); again != at || !bytes.Equal(got, want) || !p.isExecutable(at) || p.library.paddings()[0].contains(at) {
			t.Fatalf("%q was placed at %#x and then at %#x, and reads %q", want, at, again, got)
		}
	}
	p.expect(t, "call_write 101", 5)
}
