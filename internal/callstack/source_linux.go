package callstack

import (
	"cmp"
	"debug/dwarf"
	"slices"
)

// sourceFrames returns base with its source line, and after it a frame for each
// function into which that line was inlined.
func sourceFrames(d *dwarf.Data, base Frame) []Frame {
	entries := d.Reader()
	unit, err := entries.SeekPC(base.Offset)
	if err != nil {
		return []Frame{base}
	}
	lines, err := d.LineReader(unit)
	if err != nil || lines == nil {
		return []Frame{base}
	}
	base.File, base.Line = lineAt(lines, base.Offset)
	var frames []Frame
	for _, function := range slices.Backward(functionsAt(d, entries, base.Offset)) {
		f := base
		f.Function = cmp.Or(nameOf(d, function), base.Function)
		frames = append(frames, f)
		file, _ := function.Val(dwarf.AttrCallFile).(int64)
		line, _ := function.Val(dwarf.AttrCallLine).(int64)
		if base.File, base.Line = "", 0; uint64(file) < uint64(len(lines.Files())) && lines.Files()[file] != nil {
			base.File, base.Line = lines.Files()[file].Name, int(line)
		}
	}
	if frames == nil {
		return []Frame{base}
	}
	return frames
}

// lineAt reads the whole table, since the sequences of a unit need not be in order.
func lineAt(lines *dwarf.LineReader, addr uint64) (file string, line int) {
	var row, next dwarf.LineEntry
	for ; lines.Next(&next) == nil; row = next {
		if row.File != nil && !row.EndSequence && row.Address <= addr && addr < next.Address {
			return row.File.Name, row.Line
		}
	}
	return "", 0
}

// functionsAt returns the function of a unit that holds addr, and those inlined there, outermost first.
func functionsAt(d *dwarf.Data, entries *dwarf.Reader, addr uint64) (found []*dwarf.Entry) {
	for {
		e, err := entries.Next()
		if e == nil || err != nil || e.Tag == dwarf.TagCompileUnit {
			return found
		}
		if e.Tag != dwarf.TagSubprogram && e.Tag != dwarf.TagInlinedSubroutine {
			continue
		}
		ranges, _ := d.Ranges(e)
		if slices.ContainsFunc(ranges, func(r [2]uint64) bool { return r[0] <= addr && addr < r[1] }) {
			found = append(found, e)
		}
	}
}

// nameOf follows a function's references to its declaration.
func nameOf(d *dwarf.Data, e *dwarf.Entry) (name string) {
	const mostReferences = 4
	for i := 0; e != nil && i <= mostReferences; i++ {
		if symbol, ok := e.Val(dwarf.AttrLinkageName).(string); ok {
			return readable(symbol)
		}
		plain, _ := e.Val(dwarf.AttrName).(string)
		name = cmp.Or(name, plain)
		origin, _ := e.Val(dwarf.AttrAbstractOrigin).(dwarf.Offset)
		declaration, _ := e.Val(dwarf.AttrSpecification).(dwarf.Offset)
		if origin == 0 && declaration == 0 {
			break
		}
		entries := d.Reader()
		entries.Seek(cmp.Or(origin, declaration))
		e, _ = entries.Next()
	}
	return readable(name)
}
