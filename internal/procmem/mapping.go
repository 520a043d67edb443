package procmem

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// span is the addresses from start up to but not including end.
type span struct{ start, end uint64 }

var pageSize = uint64(os.Getpagesize())

// pages returns the whole pages that n bytes at addr lie in.
func pages(addr, n uint64) span {
	end := addr + n
	if end < addr || end > math.MaxUint64-pageSize {
		end = math.MaxUint64 - pageSize
	}
	return span{addr &^ (pageSize - 1), (end + pageSize - 1) &^ (pageSize - 1)}
}

func (a span) empty() bool          { return a.start >= a.end }
func (a span) within(b span) span   { return span{max(a.start, b.start), min(a.end, b.end)} }
func (a span) overlaps(b span) bool { return !a.within(b).empty() }

// Mapping is a line of /proc/PID/maps.
type Mapping struct {
	Start, End                uint64
	Read, Write, Exec, Shared bool
	// Offset is that of Start in the file. Anonymous memory that is private has no device or inode.
	Offset, Device, Inode uint64
	Path                  string
}

func (m Mapping) span() span      { return span{m.Start, m.End} }
func (m Mapping) anonymous() bool { return m.Device == 0 && m.Inode == 0 }

// sameSource reports whether two mappings are of one kind, and put the same part of one file at each address.
func (m Mapping) sameSource(o Mapping) bool {
	return m.Shared == o.Shared && m.Device == o.Device && m.Inode == o.Inode &&
		(m.anonymous() || m.Start-m.Offset == o.Start-o.Offset)
}

func parseMapping(line string) (m Mapping, ok bool) {
	fields := strings.SplitN(line, " ", 6)
	if len(fields) < 5 || len(fields[1]) != 4 {
		return m, false
	}
	ok = true
	number := func(text string, base int) uint64 {
		n, err := strconv.ParseUint(text, base, 64)
		ok = ok && err == nil
		return n
	}
	from, to, _ := strings.Cut(fields[0], "-")
	major, minor, _ := strings.Cut(fields[3], ":")
	perms := fields[1]
	m = Mapping{
		Start: number(from, 16), End: number(to, 16),
		Read: perms[0] == 'r', Write: perms[1] == 'w', Exec: perms[2] == 'x', Shared: perms[3] == 's',
		Offset: number(fields[2], 16), Device: number(major, 16)<<32 | number(minor, 16), Inode: number(fields[4], 10),
	}
	if len(fields) == 6 {
		m.Path = strings.TrimSpace(fields[5])
	}
	return m, ok && m.Start < m.End
}

// Mappings returns those of a thread's process, in order of address.
func Mappings(tid int) (all []Mapping, err error) {
	// Without O_NONBLOCK, package os would set and clear that flag, in four more system calls.
	maps, err := os.OpenFile(procFile(tid, "maps"), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer maps.Close()
	for m, err := range readMappings(maps) {
		if err != nil {
			return nil, err
		}
		all = append(all, m)
	}
	return all, nil
}

// readMappings yields the lines of a /proc/PID/maps, and then the error that ended them.
func readMappings(maps io.Reader) iter.Seq2[Mapping, error] {
	return func(yield func(Mapping, error) bool) {
		lines := bufio.NewScanner(maps)
		for lines.Scan() {
			if m, ok := parseMapping(lines.Text()); ok && !yield(m, nil) {
				return
			}
		}
		if err := lines.Err(); err != nil {
			yield(Mapping{}, err)
		}
	}
}

// mapsFile is an open /proc/PID/maps.
type mapsFile struct {
	mu   sync.Mutex
	file *os.File
	// asText is set where a mapping cannot be looked up by its address, as before Linux 6.11.
	asText bool
}

func (f *mapsFile) open(tid int) error {
	file, err := os.Open(procFile(tid, "maps"))
	if err != nil {
		return err
	}
	if f.file != nil {
		_ = f.file.Close()
	}
	f.file = file
	return nil
}

func (f *mapsFile) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	_ = f.file.Close()
}

// walk calls visit with each mapping that overlaps where, until it returns false.
func (f *mapsFile) walk(where span, visit func(Mapping) bool) error {
	for !f.asText && !where.empty() {
		m, err := mappingFrom(f.file, where.start)
		switch {
		case errors.Is(err, syscall.ENOTTY) || errors.Is(err, os.ErrPermission):
			f.asText = true
		case errors.Is(err, syscall.ENOENT):
			return nil
		case err != nil || m.Start >= where.end || !visit(m):
			return err
		default:
			where.start = m.End
		}
	}
	if where.empty() {
		return nil
	}
	for m, err := range readMappings(io.NewSectionReader(f.file, 0, math.MaxInt64)) {
		if err != nil || m.Start >= where.end || m.End > where.start && (!visit(m) || m.End >= where.end) {
			return err
		}
	}
	return nil
}

// mappings returns the mappings that overlap where, up to the first that keep refuses.
func (s *Space) mappings(where span, keep func(Mapping) bool) (found []Mapping, err error) {
	s.maps.mu.Lock()
	defer s.maps.mu.Unlock()
	visit := func(m Mapping) bool {
		if keep != nil && !keep(m) {
			return false
		}
		found = append(found, m)
		return true
	}
	for {
		if err = s.maps.walk(where, visit); !errors.Is(err, syscall.ESRCH) {
			break
		}
		// The text can be read only while the thread by which it was opened lives.
		tid, err := s.findThread()
		if err == nil {
			err = s.maps.open(tid)
		}
		if err != nil {
			return nil, err
		}
		found = nil
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the program's mappings: %w", err)
	}
	return found, nil
}

// firstHole returns the first address of where that none of the mappings, which are in order, covers.
func firstHole(mappings []Mapping, where span) (addr uint64, found bool) {
	for _, m := range mappings {
		if m.Start > where.start {
			break
		}
		where.start = m.End
	}
	return where.start, !where.empty()
}
