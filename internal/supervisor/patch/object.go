//go:build linux && (amd64 || arm64)

package patch

import (
	"bytes"
	"debug/elf"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// FileID tells files apart, as /proc/PID/maps shows them.
type FileID struct{ Device, Inode uint64 }

// Object is a loaded ELF file. All that is known of it comes from the process's
// memory, since the file may be gone or in another mount namespace.
type Object struct {
	Path string
	File FileID
	// Bias is what the loader has added to the addresses in the file.
	Bias uint64
	// Text are the executable segments.
	Text []Range

	process   *Process
	header    uint64  // the address of the ELF header
	readOnly  []Range // the segments that may hold constants
	tags      map[elf.DynTag]uint64
	soname    string
	needed    []string
	isProgram bool
	imports   map[string][]uint64 // the slots of each, once read
}

// load reads the headers, and reports whether this is an object that can run.
func (o *Object) load() bool {
	h, ok := readValue[elf.Header64](o.process, o.header)
	if !ok || string(h.Ident[:len(elf.ELFMAG)]) != elf.ELFMAG || elf.Class(h.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 {
		return false
	}
	segments := readArray[elf.Prog64](o.process, o.header+h.Phoff, uint64(h.Phnum))
	first := slices.IndexFunc(segments, func(s elf.Prog64) bool { return elf.ProgType(s.Type) == elf.PT_LOAD })
	if first < 0 {
		return false
	}
	o.Bias = o.header - (segments[first].Vaddr - segments[first].Off)
	o.isProgram = elf.Type(h.Type) == elf.ET_EXEC
	for _, s := range segments {
		r, flags := Range{o.Bias + s.Vaddr, o.Bias + s.Vaddr + s.Memsz}, elf.ProgFlag(s.Flags)
		switch kind := elf.ProgType(s.Type); {
		case kind == elf.PT_DYNAMIC:
			o.loadDynamic(r)
		case kind == elf.PT_LOAD && flags&elf.PF_W == 0:
			o.readOnly = append(o.readOnly, r)
			if flags&elf.PF_X != 0 {
				o.Text = append(o.Text, r)
			}
		}
	}
	// A file that is mapped as data has no executable mapping of its own.
	return len(o.Text) > 0 && !slices.ContainsFunc(o.Text, func(r Range) bool {
		return !o.process.isExecutable(r.Start) || !o.process.isExecutable(r.End-1)
	})
}

// TextAt returns the executable segment that holds addr.
func (o *Object) TextAt(addr uint64) (Range, bool) {
	for _, r := range o.Text {
		if r.contains(addr) {
			return r, true
		}
	}
	return Range{}, false
}

func (o *Object) loadDynamic(r Range) {
	const entrySize = 16
	o.tags = map[elf.DynTag]uint64{}
	var needed []uint64
	for _, d := range readArray[elf.Dyn64](o.process, r.Start, (r.End-r.Start)/entrySize) {
		tag := elf.DynTag(d.Tag)
		if tag == elf.DT_NULL {
			break
		}
		if o.tags[tag] = d.Val; tag == elf.DT_NEEDED {
			needed = append(needed, d.Val)
		}
	}
	if at, ok := o.tags[elf.DT_SONAME]; ok {
		o.soname = o.name(at)
	}
	if _, ok := o.tags[elf.DT_DEBUG]; ok { // which linkers give to programs alone
		o.isProgram = true
		for _, at := range needed {
			o.needed = append(o.needed, o.name(at))
		}
	}
}

// table returns the address in a dynamic entry. glibc has added the bias, and musl has not.
func (o *Object) table(tag elf.DynTag) uint64 {
	addr := o.tags[tag]
	if addr != 0 && addr < o.Bias {
		addr += o.Bias
	}
	return addr
}

// name returns an entry of the string table, or its start if it is long.
func (o *Object) name(offset uint64) string {
	var text [128]byte
	n, _ := o.process.mem.ReadAt(text[:], int64(o.table(elf.DT_STRTAB)+offset))
	return unix.ByteSliceToString(text[:n])
}

func (o *Object) symbol(index uint32) (elf.Sym64, bool) {
	return readValue[elf.Sym64](o.process, o.table(elf.DT_SYMTAB)+uint64(index)*elf.Sym64Size)
}

// Symbol returns where a function or variable lies that the object exports.
func (o *Object) Symbol(name string) (Range, bool) {
	for _, index := range o.candidates(name) {
		s, ok := o.symbol(index)
		kind := elf.ST_TYPE(s.Info)
		if ok && s.Shndx != uint16(elf.SHN_UNDEF) && (kind == elf.STT_FUNC || kind == elf.STT_OBJECT) && o.name(uint64(s.Name)) == name {
			return Range{o.Bias + s.Value, o.Bias + s.Value + s.Size}, true
		}
	}
	return Range{}, false
}

// candidates returns the indexes of the symbols that may have a name.
func (o *Object) candidates(name string) (indexes []uint32) {
	const most = 1 << 16
	table := o.table(elf.DT_GNU_HASH)
	if table == 0 { // the older table gives the number of symbols
		count, _ := readValue[uint32](o.process, o.table(elf.DT_HASH)+4)
		for i := range min(count, most) {
			indexes = append(indexes, i)
		}
		return indexes
	}
	h, _ := readValue[struct{ Buckets, FirstSymbol, BloomWords, BloomShift uint32 }](o.process, table)
	if h.Buckets == 0 {
		return nil
	}
	hash := uint32(5381)
	for _, c := range []byte(name) {
		hash = hash*33 + uint32(c)
	}
	buckets := table + 16 + 8*uint64(h.BloomWords)
	chains := buckets + 4*uint64(h.Buckets)
	first, _ := readValue[uint32](o.process, buckets+4*uint64(hash%h.Buckets))
	for i := first; first != 0 && i-first < most; i++ {
		entry, ok := readValue[uint32](o.process, chains+4*uint64(i-h.FirstSymbol))
		if entry|1 == hash|1 {
			indexes = append(indexes, i)
		}
		if !ok || entry&1 != 0 {
			break
		}
	}
	return indexes
}

// Imports reports whether the object calls a function through its global offset table.
func (o *Object) Imports(name string) bool { return len(o.slots(name)) > 0 }

// slots returns the entries of the global offset table that hold an import.
func (o *Object) slots(name string) []uint64 {
	if o.imports != nil {
		return o.imports[name]
	}
	const size = 24
	// Relocations without a symbol come first, and are most of them.
	skip := min(o.tags[elf.DT_RELACOUNT], o.tags[elf.DT_RELASZ]/size)
	relocations := slices.Concat(
		readArray[elf.Rela64](o.process, o.table(elf.DT_JMPREL), o.tags[elf.DT_PLTRELSZ]/size),
		readArray[elf.Rela64](o.process, o.table(elf.DT_RELA)+skip*size, o.tags[elf.DT_RELASZ]/size-skip)) //nolint:misspell // ELF's name
	relocations = slices.DeleteFunc(relocations, func(r elf.Rela64) bool { return !slices.Contains(native.slotTypes, elf.R_TYPE64(r.Info)) })
	var count uint64
	for _, r := range relocations {
		count = max(count, uint64(elf.R_SYM64(r.Info))+1)
	}
	symbols := readArray[elf.Sym64](o.process, o.table(elf.DT_SYMTAB), count)
	names := string(readArray[byte](o.process, o.table(elf.DT_STRTAB), o.tags[elf.DT_STRSZ]))
	o.imports = map[string][]uint64{}
	for _, r := range relocations {
		if i := elf.R_SYM64(r.Info); symbols != nil && int(symbols[i].Name) < len(names) {
			symbol, _, _ := strings.Cut(names[symbols[i].Name:], "\x00")
			o.imports[symbol] = append(o.imports[symbol], o.Bias+r.Off)
		}
	}
	return o.imports[name]
}

// Find returns the addresses at which text is among the object's constants and code.
func (o *Object) Find(text string) (found []uint64) {
	const step = 256 << 10
	buffer := make([]byte, step+len(text)-1)
	for _, r := range o.readOnly {
		for at := r.Start; at < r.End; at += step {
			part := buffer[:min(uint64(len(buffer)), r.End-at)]
			if o.process.Read(at, part) != nil {
				break
			}
			for next := 0; ; next++ {
				i := bytes.Index(part[next:], []byte(text))
				if i < 0 {
					break
				}
				next += i
				found = append(found, at+uint64(next))
			}
		}
	}
	return found
}
