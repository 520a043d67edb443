package procmem

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const (
	childVariable = "GORXE_TEST_CHILD"
	// childAddr is where each child has a page, before and after an execve.
	childAddr = 0x20_0000_0000
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_ANON | unix.MAP_PRIVATE
)

var page = int(pageSize)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

var _ = func() bool { runtime.LockOSThread(); return true }() // TestMain runs on the main thread

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) == "" {
		os.Exit(m.Run())
	}
	copy(unsafe.Slice((*byte)(must(unix.MmapPtr(-1, 0, unsafe.Add(nil, childAddr), uintptr(page), readWrite, anonymous|unix.MAP_FIXED))), page), "child")
	fmt.Println("ready")
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); fmt.Println("ready") {
		switch orders.Text() {
		case "exec":
			syscall.Exec("/proc/self/exe", os.Args, os.Environ())
		case "hide":
			unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
		case "leave":
			go func() { fmt.Println("ready"); io.Copy(io.Discard, os.Stdin) }()
			unix.Syscall(unix.SYS_EXIT, 0, 0, 0)
		}
	}
}

type child struct {
	*exec.Cmd
	orders  io.Writer
	answers *bufio.Reader
}

func startChild(t testing.TB) *child {
	c := &child{Cmd: exec.Command("/proc/self/exe")}
	c.Env = append(os.Environ(), childVariable+"=1")
	c.orders, c.answers = must(c.StdinPipe()), bufio.NewReader(must(c.StdoutPipe()))
	if err := c.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.kill)
	must(c.answers.ReadString('\n'))
	return c
}

func (c *child) kill() { c.Process.Kill(); c.Wait() }

func (c *child) order(what string) {
	fmt.Fprintln(c.orders, what)
	must(c.answers.ReadString('\n'))
}

func open(t testing.TB, pid int) *Space {
	s := must(new(Spaces).Open(pid, pid))
	t.Cleanup(s.Release)
	return s
}

// bothKernels runs a test with the look-up of Linux 6.11, where there is one, and with the text of earlier ones.
func bothKernels(t *testing.T, pid func(*testing.T) int, test func(*testing.T, *Space)) {
	for name, asText := range map[string]bool{"query": false, "text": true} {
		t.Run(name, func(t *testing.T) {
			s := open(t, pid(t))
			s.maps.asText = asText
			test(t, s)
		})
	}
}

func self(*testing.T) int { return os.Getpid() }

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&b[0]))) }

func newPages(t testing.TB, n int) []byte {
	b := must(unix.Mmap(-1, 0, n*page, readWrite, anonymous))
	t.Cleanup(func() { unix.Munmap(b) })
	return b
}

// replace maps a file, or with -1 anonymous memory, over b.
func replace(b []byte, fd int, offset int64) {
	flags := unix.MAP_SHARED
	if fd < 0 {
		flags = anonymous
	}
	must(unix.MmapPtr(fd, offset, unsafe.Pointer(&b[0]), uintptr(len(b)), readWrite, flags|unix.MAP_FIXED))
}

func newFile(t testing.TB, size int) int {
	fd := must(unix.MemfdCreate("test", unix.MFD_CLOEXEC))
	t.Cleanup(func() { unix.Close(fd) })
	unix.Ftruncate(fd, int64(size))
	return fd
}

func pin(t testing.TB, s *Space, addr uint64, n int) *Region {
	r := must(s.Pin(addr, uint64(n), true))
	t.Cleanup(r.Release)
	return r
}

func write(r *Region, offset int, text string) error {
	_, err := r.space.Write([]Piece{{r, uint64(offset), []byte(text)}})
	return err
}

func read(r *Region, offset, n int) (string, error) {
	b := make([]byte, n)
	_, err := r.space.Read([]Piece{{r, uint64(offset), b}})
	return string(b), err
}

func wantError(t testing.TB, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func TestPiecesOfManyRegions(t *testing.T) {
	s, memory := open(t, os.Getpid()), newPages(t, 4)
	s.watched.Store(true)
	regions := []*Region{pin(t, s, addressOf(memory)+1, len(memory)-1), s.Follow(addressOf(memory))}
	defer regions[1].Release()
	rapid.Check(t, func(t *rapid.T) {
		want := bytes.Clone(memory)
		pieces, seed := make([]Piece, rapid.SampledFrom([]int{1, 3, maxPieces, 2*maxPieces + 1}).Draw(t, "pieces")), rapid.IntRange(0, 1<<20).Draw(t, "seed")
		for i := range pieces {
			pieces[i] = Piece{regions[(seed+i/3)%2], uint64((seed + 20*i) % (3 * page)), bytes.Repeat([]byte{byte(seed + i)}, (seed+i)%23)}
			copy(want[pieces[i].span().start-addressOf(memory):], pieces[i].Data)
		}
		if n, err := s.Write(pieces); n != len(pieces) || err != nil || !bytes.Equal(memory, want) {
			t.Fatalf("wrote %d pieces (%v), or the wrong bytes", n, err)
		}
		for _, p := range pieces {
			clear(p.Data)
		}
		if n, err := s.Read(pieces); n != len(pieces) || err != nil {
			t.Fatalf("read %d pieces: %v", n, err)
		}
		for i, p := range pieces {
			if !bytes.HasPrefix(want[p.span().start-addressOf(memory):], p.Data) {
				t.Fatalf("piece %d was read as % x", i, p.Data)
			}
		}
	})
}

func TestProtectionsBindOnlyPagesThatAreNotPinned(t *testing.T) {
	bothKernels(t, self, func(t *testing.T, s *Space) {
		s.watched.Store(true)
		memory := newPages(t, 2)
		pinned, following := pin(t, s, addressOf(memory), 2*page), s.Follow(addressOf(memory))
		defer following.Release()
		unix.Mprotect(memory[page:], unix.PROT_NONE)
		n, err := s.Write([]Piece{
			{following, 0, []byte("first")}, {pinned, uint64(page - 2), []byte("across the border")},
			{following, uint64(page), []byte("refused")}, {following, 0, []byte("never")},
		})
		wantError(t, err, syscall.EFAULT, "is not writable")
		got, err := read(pinned, page-2, 17)
		if n != 2 || got != "across the border" || string(memory[:5]) != "first" {
			t.Errorf("%d pieces were written, leaving %q and %q (%v)", n, memory[:5], got, err)
		}
		_, err = read(following, page, 1)
		wantError(t, err, syscall.EFAULT, "is not readable")
	})
}

func TestPinRefusesWhatTheKernelCannotPin(t *testing.T) {
	bothKernels(t, self, func(t *testing.T, s *Space) {
		memory := newPages(t, 5)
		unix.Mprotect(memory[page:2*page], unix.PROT_READ)
		unix.Mprotect(memory[2*page:3*page], unix.PROT_NONE)
		replace(memory[3*page:], newFile(t, 1), 0)
		base := addressOf(memory)
		for _, c := range []struct {
			addr   uint64
			length int
			write  bool
			want   string
		}{
			{base, page, true, ""},
			{base + 16, 0, true, ""},
			{base, 2 * page, false, ""},
			{base, page + 1, true, "is not writable"},
			{base, 2*page + 1, false, "is not readable"},
			{base + 2*pageSize + 16, 0, false, "is not readable"},
			{base + 3*pageSize, page, true, ""},
			{base + 3*pageSize, page + 1, true, "past the end of the file"},
			{16, 1, false, "0x10 is not mapped"},
			{1 << 60, 1, false, "is not mapped"},
		} {
			r, err := s.Pin(c.addr, uint64(c.length), c.write)
			if c.want != "" {
				wantError(t, err, syscall.EFAULT, c.want)
			} else if err != nil || r.Writable() != c.write {
				t.Errorf("%+v: %v", c, err)
			} else {
				r.Release()
			}
		}
	})
}

func TestUnwatchedProcessIsCheckedBeforeEachCopy(t *testing.T) {
	bothKernels(t, self, func(t *testing.T, s *Space) {
		memory, file := newPages(t, 3), newFile(t, 2*page)
		replace(memory[2*page:], file, 0)
		r := pin(t, s, addressOf(memory), len(memory))
		wantError(t, write(r, 2*page, "old"), nil, "")
		replace(memory[page:], file, 0)
		adjacent := []Piece{{r, pageSize - 8, []byte("kept")}, {r, pageSize - 4, []byte("kept")}, {r, pageSize, []byte("new")}}
		if n, err := s.Write(adjacent); n != 2 || string(memory[page-8:page]) != "keptkept" {
			t.Errorf("%d pieces were written: %v", n, err)
		}
		wantError(t, write(r, page, "new"), ErrLost, "replaced by another mapping")
		wantError(t, write(r, 2*page, "new"), ErrLost, "replaced by another mapping")
		if string(memory[page:][:3]) != "old" || memory[2*page] != 0 {
			t.Error("the file was overwritten")
		}
	})
}

// lostPages returns a character for each page of a region: x if it is lost.
func lostPages(r *Region, n int) (state string) {
	for i := range n {
		switch _, err := read(r, i*page, 1); {
		case errors.Is(err, ErrLost):
			state += "x"
		case err != nil:
			return err.Error()
		default:
			state += "."
		}
	}
	return state
}

func TestCallsTakeTheirPages(t *testing.T) {
	const mayMove, dontNeed, elsewhere = 1, 4, 1 << 20
	bothKernels(t, self, func(t *testing.T, s *Space) {
		s.watched.Store(true)
		// Three private pages, and three of a file.
		memory, file := newPages(t, 6), newFile(t, 3*page)
		at, p := func(n uint64) uint64 { return addressOf(memory) + n*pageSize }, pageSize
		for _, c := range []struct {
			Call
			effect func()
			result int64
			want   string
		}{
			{Call{Munmap, [5]uint64{at(1), 1}}, nil, 0, ".x...."},
			{Call{Munmap, [5]uint64{at(1) + 1, p}}, nil, -int64(unix.EINVAL), "......"},
			{Call{Mremap, [5]uint64{at(0), 3 * p, p - 1}}, nil, int64(at(0)), ".xx..."},
			{Call{Mremap, [5]uint64{at(0), p, 2 * p, mayMove}}, nil, int64(at(0)), "......"},
			{Call{Mremap, [5]uint64{at(0), p, 2 * p, mayMove, at(2)}}, nil, elsewhere, "x....."},
			{Call{Mremap, [5]uint64{at(0), p, 2 * p, mayMove | mremapFixed, at(2)}}, nil, int64(at(2)), "x.xx.."},
			{Call{Madvise, [5]uint64{at(1), 5 * p, dontNeed}}, nil, 0, ".xx..."},
			{Call{Madvise, [5]uint64{at(2), 1 << 30, dontNeed}}, nil, resultNoMem, "..x..."},
			{Call{Madvise, [5]uint64{at(4), p, madvRemove}}, nil, 0, "....x."},
			{Call{Mmap, [5]uint64{at(2), 2 * p}}, func() { replace(memory[2*page:4*page], -1, 0) }, int64(at(2)), "..xx.."},
			{Call{Mmap, [5]uint64{at(4), p}}, func() { replace(memory[4*page:5*page], file, int64(p)) }, int64(at(4)), "......"},
			{Call{Mmap, [5]uint64{at(4), p}}, func() { replace(memory[4*page:5*page], file, 0) }, int64(at(4)), "....x."},
			{Call{Shmdt, [5]uint64{at(3)}}, nil, 0, "...xxx"},
			{Call{Shmat, [5]uint64{0, at(1)}}, func() { replace(memory[page:3*page], file, 0) }, int64(at(1)), ".xx..."},
			{Call{Brk, [5]uint64{at(1)}}, nil, int64(at(3)), "......"},
			{Call{Brk, [5]uint64{at(1)}}, nil, int64(at(1)), "......"}, // the next mapping is not the heap's
			{Call{Kind: Execve}, nil, -int64(unix.ENOENT), "......"},
		} {
			replace(memory[:3*page], -1, 0)
			replace(memory[3*page:], file, 0)
			r := must(s.Pin(at(0), 6*p, true))
			if s.all.Affected(unix.Gettid(), c.Call) != s || s.all.Affected(os.Getppid(), c.Call) != nil {
				t.Errorf("%x is not put down to its process", c.Call)
			}
			token := s.Begin(1, c.Call)
			if c.effect != nil {
				c.effect()
			}
			later := must(s.Pin(at(0), 6*p, true)) // by another thread, which has been given the addresses
			s.all.End(token, c.result)
			if got := lostPages(r, 6) + " " + lostPages(later, 6); got != c.want+" ......" {
				t.Errorf("%s%x leaves %s, want %s", c.Kind, c.Args, got, c.want)
			}
			r.Release()
			later.Release()
		}
		if s.all.Affected(unix.Gettid(), Call{Munmap, [5]uint64{at(0), p}}) != nil {
			t.Error("a released region is still affected")
		}
	})
}

func TestAccessWaitsForAChangeButNotForEver(t *testing.T) {
	s, memory := open(t, os.Getpid()), newPages(t, 2)
	s.watched.Store(true)
	r := pin(t, s, addressOf(memory), 2*page)
	synctest.Test(t, func(t *testing.T) {
		grow := Call{Mremap, [5]uint64{addressOf(memory), pageSize, 2 * pageSize}}
		start, token := time.Now(), s.Begin(1, grow)
		time.AfterFunc(patience/2, func() { s.all.End(token, int64(addressOf(memory))) })
		if err := write(r, page, "beside"); err != nil || time.Since(start) != 0 {
			t.Errorf("an access beside the change took %v: %v", time.Since(start), err)
		}
		if err := write(r, 0, "inside"); err != nil || time.Since(start) != patience/2 {
			t.Errorf("an access inside the change took %v: %v", time.Since(start), err)
		}
		start, token = time.Now(), s.Begin(1, grow)
		for range 2 {
			if err := write(r, 0, "stuck"); err == nil || !strings.Contains(err.Error(), "mremap") || time.Since(start) != patience {
				t.Errorf("after %v: %v", time.Since(start), err)
			}
		}
		s.all.End(token, int64(addressOf(memory)))
		wantError(t, write(r, 0, "again"), nil, "")
		s.Begin(1, grow)
		s.all.End(s.Begin(1, grow), int64(addressOf(memory)))
		wantError(t, write(r, 0, "announced twice"), nil, "")
		for tid := range maxChanges + 1 {
			token = s.Begin(tid, grow)
		}
		if wantError(t, write(r, 0, "flood"), ErrLost, "mremap"); token != 0 || len(s.changes) > maxChanges {
			t.Errorf("%d changes are under way", len(s.changes))
		}
	})
}

func TestAnotherAddressSpaceIsNeverTouched(t *testing.T) {
	for name, end := range map[string]func(*child, *Space){
		"killed":           func(c *child, _ *Space) { c.kill() },
		"raw execve":       func(c *child, _ *Space) { c.order("exec"); time.Sleep(lease) },
		"announced execve": func(c *child, s *Space) { s.Begin(1, Call{Kind: Execve}); s.trusted.Store(1 << 62); c.order("exec") },
		"reused PID": func(c *child, s *Space) {
			c.kill()
			s.pid = startChild(t).Process.Pid
			s.via.Store(int64(s.pid))
			time.Sleep(lease)
		},
	} {
		c := startChild(t)
		s := open(t, c.Process.Pid)
		s.watched.Store(true)
		r := pin(t, s, childAddr, page)
		wantError(t, write(r, 0, "mine"), nil, "")
		end(c, s)
		if err := write(r, 0, "theirs"); !errors.Is(err, ErrGone) || s.Has(s.pid) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestMemoryStaysInReach(t *testing.T) {
	for _, order := range []string{"leave", "hide"} {
		var c *child
		bothKernels(t, func(t *testing.T) int { c = startChild(t); return c.Process.Pid }, func(t *testing.T, s *Space) {
			s.watched.Store(true)
			r := pin(t, s, childAddr, page)
			for c.order(order); order == "leave" && hasMemory(s.pid); {
				time.Sleep(time.Millisecond)
			}
			if got, err := read(r, 0, 5); got != "child" {
				t.Errorf("after %s: %q, %v", order, got, err)
			}
			pin(t, s, childAddr, 1)
		})
	}
}

func TestLossesAreTheUnionOfWhatWasLost(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, causes := &Region{node: &node{span: span{0, 40}}}, make([]string, 40)
		for range 12 {
			start, call := rapid.Uint64Range(0, 45).Draw(t, "start"), rapid.SampledFrom([]string{"a", "b"}).Draw(t, "call")
			where := span{start, start + rapid.Uint64Range(0, 12).Draw(t, "length")}
			r.lose(where, call)
			for i, cause := range causes {
				byteAt := span{uint64(i), uint64(i + 1)}
				if cause == "" && where.overlaps(byteAt) {
					causes[i] = call
				}
				if err := r.checkLosses(byteAt); (err == nil) != (causes[i] == "") || err != nil && !strings.Contains(err.Error(), "by "+causes[i]) {
					t.Fatalf("address %d: %v, want %q", i, err, causes[i])
				}
			}
		}
	})
}

func TestIndexFindsWhatOverlaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var x index
		var all []*Region
		draw := func() span {
			start := rapid.Uint64Range(0, 30).Draw(t, "start")
			return span{start, start + rapid.Uint64Range(1, 10).Draw(t, "length")}
		}
		for range 40 {
			if i := rapid.IntRange(0, 60).Draw(t, "remove"); i < len(all) {
				x.remove(all[i].node)
				all = slices.Delete(all, i, i+1)
			} else {
				r := new(Region)
				r.node, all = x.add(draw(), r), append(all, r)
			}
			where, found := draw(), map[*Region]bool{}
			x.root.each(where, func(r *Region) bool { found[r] = true; return true })
			for _, r := range all {
				if found[r] != r.node.overlaps(where) {
					t.Fatalf("%v is found for %v: %v", r.node.span, where, found[r])
				}
				delete(found, r)
			}
			if len(found) > 0 {
				t.Fatal("a removed region was found")
			}
		}
	})
}

func FuzzParseMapping(f *testing.F) {
	f.Add("7f10c000-7f10e000 r--p 00002000 fe:00 1234      /usr/lib/lib ibverbs.so.1")
	f.Add("7f10c000-7f10e000 rw-p 00000000 00:00 0 ")
	f.Fuzz(func(t *testing.T, line string) {
		if m, ok := parseMapping(line); ok && m.Start >= m.End {
			t.Errorf("accepted %+v", m)
		}
	})
}

// BenchmarkWrite compares /proc/PID/mem, one call for each piece, and one call for 64 pieces.
func BenchmarkWrite(b *testing.B) {
	s := open(b, os.Getpid())
	s.watched.Store(true)
	for _, size := range []int{64, 4 << 10, 64 << 10} {
		memory, pieces := newPages(b, 128*size/page+1), make([]Piece, 64)
		r := pin(b, s, addressOf(memory), len(memory))
		for i := range pieces {
			pieces[i] = Piece{r, uint64(2 * i * size), make([]byte, size)}
		}
		each := func(f func(i int)) func(*testing.B) {
			return func(b *testing.B) {
				b.SetBytes(int64(len(pieces) * size))
				b.ReportAllocs()
				for b.Loop() {
					for i := range pieces {
						f(i)
					}
				}
			}
		}
		b.Run(fmt.Sprint(size, "/mem"), each(func(i int) { s.mem.WriteAt(pieces[i].Data, int64(pieces[i].span().start)) }))
		b.Run(fmt.Sprint(size, "/single"), each(func(i int) { s.Write(pieces[i : i+1]) }))
		b.Run(fmt.Sprint(size, "/batch"), each(func(i int) {
			if i == 0 {
				s.Write(pieces)
			}
		}))
	}
}
