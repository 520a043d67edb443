package callstack

import (
	"cmp"
	"debug/dwarf"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/go-delve/delve/pkg/dwarf/frame"
	"github.com/ianlancetaylor/demangle"

	"github.com/gorxe/gorxe/internal/recent"
)

// maxSections bounds the bytes of tables that are read from one file. Of a larger
// one the debug information is left out.
const maxSections = 256 << 20

// object is what an ELF file says about its code. Whatever is missing or malformed is left out.
type object struct {
	name string

	mu       sync.Mutex
	loaded   bool
	segments []elf.ProgHeader
	unwind   frame.FrameDescriptionEntries
	symbols  []elf.Symbol // functions, by address
	debug    *dwarf.Data
	places   recent.Map[uint64, *place]
}

// place is an instruction: its frames, innermost first, and how to find its caller.
type place struct {
	frames []Frame
	rules  *frame.FrameContext // nil if there are none
	// outside says that it is not part of the file's segments, as a stub in their padding.
	outside bool
}

// tolerate runs parse, whose libraries may panic on a malformed file.
func tolerate(parse func()) {
	defer func() { _ = recover() }()
	parse()
}

// at describes the instruction at an offset in the file, which is root+path.
func (o *object) at(root, path string, offset uint64) *place {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.loaded {
		o.loaded = true
		tolerate(func() { o.load(root, path) })
	}
	if p, ok := o.places.Get(offset); ok {
		return p
	}
	p := &place{frames: []Frame{{Object: o.name, Offset: offset}}}
	i := slices.IndexFunc(o.segments, func(s elf.ProgHeader) bool { return offset-s.Off < s.Filesz })
	if p.outside = i < 0 && len(o.segments) > 0; i >= 0 {
		o.describe(p, offset-o.segments[i].Off+o.segments[i].Vaddr)
	}
	o.places.Put(offset, p)
	return p
}

func (o *object) describe(p *place, addr uint64) {
	base := Frame{Object: o.name, Offset: addr, Function: o.symbolAt(addr)}
	p.frames = []Frame{base}
	tolerate(func() {
		if entry, err := o.unwind.FDEForPC(addr); err == nil {
			if rules, err := entry.EstablishFrame(addr); err == nil {
				p.rules = rules
			}
		}
	})
	if o.debug != nil {
		tolerate(func() { p.frames = sourceFrames(o.debug, base) })
	}
}

// withELF calls use if path is an ELF file.
func withELF(path string, use func(*elf.File)) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	defer file.Close()
	if f, err := elf.NewFile(file); err == nil && f.Class == elf.ELFCLASS64 && size(f, ".eh_frame", ".symtab", ".strtab", ".dyn", ".note") <= maxSections {
		use(f)
	}
}

// size adds up the sections whose names start with one of prefixes.
func size(f *elf.File, prefixes ...string) (total uint64) {
	for _, s := range f.Sections {
		if hasPrefix(s.Name, prefixes...) {
			total += min(s.Size, maxSections+1)
		}
	}
	return total
}

func contents(f *elf.File, section string) []byte {
	if s := f.Section(section); s != nil {
		data, _ := s.Data()
		return data
	}
	return nil
}

func (o *object) load(root, path string) {
	withELF(root+path, func(f *elf.File) {
		for _, p := range f.Progs {
			if p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 {
				o.segments = append(o.segments, p.ProgHeader)
			}
		}
		if data := contents(f, ".eh_frame"); len(data) > 0 {
			tolerate(func() {
				entries, _ := frame.Parse(data, binary.LittleEndian, 0, 8, f.Section(".eh_frame").Addr)
				o.unwind = entries.Append(nil) // which sorts them
			})
		}
		o.addSymbols(f.DynamicSymbols())
		o.loadDebug(f)
		const noteHeader = 16
		if id := contents(f, ".note.gnu.build-id"); o.debug == nil && !isSystem(o.name) && len(id) > noteHeader+1 {
			withELF(fmt.Sprintf("%s/usr/lib/debug/.build-id/%x/%x.debug", root, id[noteHeader:noteHeader+1], id[noteHeader+1:]), o.loadDebug)
		}
	})
}

func (o *object) loadDebug(f *elf.File) {
	o.addSymbols(f.Symbols())
	if !isSystem(o.name) && f.Section(".debug_info") != nil && size(f, ".debug_") <= maxSections {
		o.debug, _ = f.DWARF()
	}
}

func (o *object) addSymbols(symbols []elf.Symbol, _ error) {
	o.symbols = append(o.symbols, slices.DeleteFunc(symbols, func(s elf.Symbol) bool {
		return elf.ST_TYPE(s.Info) != elf.STT_FUNC || s.Section == elf.SHN_UNDEF || s.Size == 0
	})...)
	// Of several names for one function, the shortest is the one that programs use.
	slices.SortFunc(o.symbols, func(a, b elf.Symbol) int {
		return cmp.Or(cmp.Compare(a.Value, b.Value), cmp.Compare(len(a.Name), len(b.Name)), cmp.Compare(a.Name, b.Name))
	})
	o.symbols = slices.CompactFunc(o.symbols, func(a, b elf.Symbol) bool { return a.Value == b.Value })
}

func (o *object) symbolAt(addr uint64) string {
	after, _ := slices.BinarySearchFunc(o.symbols, addr+1, func(s elf.Symbol, addr uint64) int { return cmp.Compare(s.Value, addr) })
	if after == 0 || addr-o.symbols[after-1].Value >= o.symbols[after-1].Size {
		return ""
	}
	name, _, _ := strings.Cut(o.symbols[after-1].Name, "@")
	return readable(name)
}

// readable turns the symbol of a C++ or Rust function into its name, and cuts a long one short.
func readable(symbol string) string {
	const longest, longestSymbol = 200, 4096
	if len(symbol) <= longestSymbol {
		symbol = demangle.Filter(symbol, demangle.NoParams, demangle.NoTemplateParams, demangle.MaxLength(8))
	}
	return symbol[:min(len(symbol), longest)]
}
