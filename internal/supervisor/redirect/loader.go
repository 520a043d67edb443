//go:build linux && (amd64 || arm64)

package redirect

import (
	"bytes"
	"debug/elf"
	"io"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// LoadedCall is the system call by which the loader reports that it has mapped or removed
// objects, before their constructors run. Its argument is LoadedMark, and it must not be
// carried out. Every program makes this call as it starts, so a sandbox that starts programs allows it.
const (
	LoadedCall = unix.SYS_SET_TID_ADDRESS
	LoadedMark = 0xffffffff
)

// breakpoint is the empty function that the loader calls for the sake of debuggers.
const breakpoint = "_dl_debug_state"

// functionAlignment is the room that an empty function takes.
const functionAlignment = 16

// native has the code for that room, how an empty function may start, and the bytes of padding.
var native = map[string]struct {
	code    string
	empty   []string
	padding string
}{
	"amd64": {
		code: "\x83\xcf\xff" + // again: or edi, -1
			"\xb8\xda\x00\x00\x00" + // mov eax, 218
			"\x0f\x05" + // syscall
			"\x3c\xfc" + // cmp al, -EINTR
			"\x74\xf2" + // je again
			"\xc3", // ret
		empty:   []string{"\xc3", "\xf3\xc3", "\xf3\x0f\x1e\xfa\xc3"},
		padding: "\x00\x0f\x1f\x2e\x40\x44\x66\x80\x84\x90\xcc",
	},
	"arm64": { // there is no room to repeat the call, and the next one makes up for it
		code: "\x00\x00\x80\x12" + // mov w0, -1
			"\x08\x0c\x80\xd2" + // mov x8, 96
			"\x01\x00\x00\xd4" + // svc 0
			"\xc0\x03\x5f\xd6", // ret
		empty:   []string{"\xc0\x03\x5f\xd6", "\x5f\x24\x03\xd5\xc0\x03\x5f\xd6"},
		padding: "\x00\x1f\x20\x03\xd5",
	},
}[runtime.GOARCH]

// hookLoader returns the edit that has the loader make [LoadedCall], if there is room for it.
func hookLoader(image *elf.File, file io.ReaderAt) []edit {
	symbols, _ := image.DynamicSymbols()
	i := slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == breakpoint })
	if i < 0 || symbols[i].Value%functionAlignment != 0 {
		return nil
	}
	for _, segment := range image.Progs {
		if within := symbols[i].Value - segment.Vaddr; segment.Type == elf.PT_LOAD && within < segment.Filesz {
			room := make([]byte, functionAlignment)
			if _, err := file.ReadAt(room, int64(segment.Off+within)); err == nil && isEmptyFunction(room) {
				return []edit{{segment.Off + within, room, []byte(native.code)}}
			}
		}
	}
	return nil
}

func isEmptyFunction(room []byte) bool {
	return slices.ContainsFunc(native.empty, func(start string) bool {
		rest, ok := bytes.CutPrefix(room, []byte(start))
		return ok && !slices.ContainsFunc(rest, func(b byte) bool { return !slices.Contains([]byte(native.padding), b) })
	})
}
