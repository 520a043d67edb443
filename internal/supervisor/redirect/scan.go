//go:build linux && (amd64 || arm64)

package redirect

import (
	"bytes"
	"debug/elf"
	"io"
	"iter"
	"os"
	"path/filepath"
	"strings"
)

// findings are what a file needs.
type findings struct {
	paths []edit
	// hooks are for the loader, and loads says that the file may call it.
	hooks []edit
	loads bool
}

// context is how far to look around the first piece of a path for its second.
const context = 96

// scan returns nil if it cannot read the file.
func scan(path, dir string) *findings {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	found := new(findings)
	image, err := elf.NewFile(f)
	if err != nil || image.Class != elf.ELFCLASS64 {
		return found
	}
	name := filepath.Base(path)
	if strings.HasPrefix(name, "ld-") {
		found.hooks = hookLoader(image, f)
		return found
	}
	isLibc := strings.HasPrefix(name, "libc.so") || strings.HasPrefix(name, "libc-2.")
	const step = 256 << 10
	buffer := make([]byte, context+step+context)
	for _, segment := range image.Progs {
		for at := uint64(0); segment.Type == elf.PT_LOAD && at < segment.Filesz; at += step {
			before := min(at, context)
			n, err := segment.ReadAt(buffer, int64(at-before))
			if err != nil && err != io.EOF { //nolint:errorlint // ReadAt does not wrap it
				return nil
			}
			if uint64(n) <= before {
				break
			}
			part := buffer[:n]
			for i := range pathsIn(part, len(dir)) {
				if i := uint64(i); i >= before && i < before+step {
					found.paths = append(found.paths, edit{segment.Off + at - before + i, bytes.Clone(part[i:][:len(dir)]), []byte(dir)})
				}
			}
			found.loads = found.loads || !isLibc && (bytes.Contains(part, []byte("dlopen\x00")) || bytes.Contains(part, []byte("dlmopen\x00")))
		}
	}
	return found
}

// pathsIn yields where the paths start whose first n bytes can be replaced.
func pathsIn(b []byte, n int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, path := range []string{NodeDir, ClassDir[:2*ShortestDir]} {
			first, second := []byte(path[:ShortestDir]), []byte(path[ShortestDir:])
			for at := 0; ; at++ {
				i := bytes.Index(b[at:], first)
				if i < 0 {
					break
				}
				at += i
				whole := bytes.HasPrefix(b[at+len(first):], second) && startsPath(b[:at])
				inPieces := n == ShortestDir && endsInMovabs(b[:at]) && bytes.Contains(b[max(at-context, 0):min(at+context, len(b))], second)
				if (whole || inPieces) && !yield(at) {
					return
				}
			}
		}
	}
}

// startsPath reports whether what follows b is not the end of a format's longer path, as
// in "%s/dev/infiniband". Text before it proves nothing, as Go and Rust put no NUL between strings.
func startsPath(b []byte) bool { return !bytes.HasSuffix(b, []byte("%s")) }

// endsInMovabs reports whether the operand of amd64's instruction for 8-byte constants follows b.
func endsInMovabs(b []byte) bool {
	return len(b) >= 2 && b[len(b)-2]&^1 == 0x48 && b[len(b)-1]&^7 == 0xb8
}
