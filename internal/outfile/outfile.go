// Package outfile opens the files that a command writes. A wrong name is found before the
// run, and a run that does not start leaves the file as it was, or absent.
package outfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

// File is a file that its first Write creates or empties.
type File struct {
	path string
	perm fs.FileMode
	file *os.File // nil until then, except for a pipe or a device
}

// Prepare checks that path can be written. A new file will have the mode perm.
// For a named pipe it waits until there is a reader or ctx ends.
func Prepare(ctx context.Context, path string, perm fs.FileMode) (*File, error) {
	f := &File{path: path, perm: perm}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		err = tryCreating(path)
	case info.Mode().IsRegular():
		err = tryOpening(path, os.O_WRONLY)
	case info.Mode().Type() == fs.ModeNamedPipe:
		f.file, err = openPipe(ctx, path)
	default:
		f.file, err = os.OpenFile(path, os.O_WRONLY, 0)
	}
	if err != nil {
		return nil, err
	}
	return f, nil
}

// PrepareCapture is [Prepare] for packets. A new file is closed to other users, since
// packets carry memory and the keys to it.
func PrepareCapture(ctx context.Context, path string) (*File, error) {
	f, err := Prepare(ctx, path, 0o600)
	if _, ok := errors.AsType[*fs.PathError](err); ok {
		err = fmt.Errorf("cannot write the capture: %w; name a file in a directory that you may write to", err)
	}
	return f, err
}

func tryOpening(path string, flags int) error {
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return err
	}
	return file.Close()
}

func tryCreating(path string) error {
	switch err := tryOpening(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL); {
	case errors.Is(err, fs.ErrExist): // a link to a file that is yet to be made
		return nil
	case err != nil:
		return err
	}
	return os.Remove(path)
}

func openPipe(ctx context.Context, path string) (*os.File, error) {
	for {
		file, err := os.OpenFile(path, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if !errors.Is(err, syscall.ENXIO) {
			return file, err
		}
		if chans.Sleep(ctx, 20*time.Millisecond) != nil {
			return nil, fmt.Errorf("nothing reads the pipe %s; start its reader first", path)
		}
	}
}

// Open does what the first Write does, and returns the file.
func (f *File) Open() (_ *os.File, err error) {
	if f.file == nil {
		f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, f.perm)
	}
	return f.file, err
}

func (f *File) Write(b []byte) (int, error) {
	file, err := f.Open()
	if err != nil {
		return 0, err
	}
	return file.Write(b)
}

// Close closes the file, if it was opened. f may be nil.
func (f *File) Close() error {
	if f == nil || f.file == nil {
		return nil
	}
	return f.file.Close()
}
