//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/uverbs"
)

type fileKind uint8

const (
	verbsFile      fileKind = iota // a memory file, which the provider can map unaided
	cmFile                         // a pipe that holds a byte while events are queued
	completionFile                 // a pipe of completion events
	asyncFile                      // a pipe of async events
)

// file is a descriptor that the supervisor has given to the program.
type file struct {
	id    uverbs.File
	kind  fileKind
	inode inode
	rdev  uint64
	pipe  *pipe // nil for a verbsFile
	// number is the descriptor at which the program got a verbsFile or a cmFile.
	number atomic.Uint32
	// writable says that a verbsFile has had its first ioctl.
	writable atomic.Bool
	// async is the async descriptor of a verbsFile, once it has a context.
	async atomic.Pointer[pipe]
	// opener is who may use a cmFile.
	opener credentials
	// readable wakes a thread that waits for an event of a cmFile.
	readable chan struct{}

	memoryMu sync.Mutex
	memory   *procmem.Space // of the process that made the last registration
	// memoryLine is that process's too, as it may have inherited the file from the one that opened it.
	memoryLine lifeline
}

func (p *Process) newFile(kind fileKind) *file {
	return &file{id: uverbs.File(p.lastFile.Add(1)), kind: kind, readable: make(chan struct{}, 1)}
}

func (p *Process) add(f *file) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.files[f.id], p.inodes[f.inode] = f, f
}

func (p *Process) file(id uverbs.File) *file {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.files[id]
}

// fileAt returns the file that a thread has open as fd, or nil if it is not ours.
func (p *Process) fileAt(t thread, fd uint32) *file {
	inode, err := t.descriptor(fd)
	if err != nil {
		p.explainUnseenFile(t, fd, err)
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inodes[inode]
}

// release forgets a file that the program has closed, and frees what it held.
func (p *Process) release(f *file) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.files[f.id] == nil {
		return
	}
	delete(p.files, f.id)
	if p.inodes[f.inode] == f {
		delete(p.inodes, f.inode)
	}
	if f.pipe != nil {
		f.pipe.close()
	}
	if f.kind != verbsFile && f.kind != cmFile {
		return
	}
	p.work.Go(func() {
		p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: f.id})
		f.memoryMu.Lock()
		defer f.memoryMu.Unlock()
		f.forgetMemory()
	})
}

// addPipeFile gives a new file its pipe, and returns the end that is the program's. Other
// goroutines can then find the file, so its other fields must be set.
func (p *Process) addPipeFile(f *file, recordSize int) (_ *file, fd int, err error) {
	if f.pipe, fd, err = newPipe(p.epoll, int32(f.id), recordSize); err != nil {
		return nil, -1, err
	}
	if f.inode, err = inodeOf(fd); err != nil {
		f.pipe.close()
		closeFD(fd)
		return nil, -1, err
	}
	p.add(f)
	return f, fd, nil
}

// open answers the opening of a device node.
func (p *Process) open(c *call, device int) {
	var f *file
	var fd int
	var err error
	if device == cmDevice {
		f, fd, err = p.openCM(thread(c.tid))
	} else {
		f, fd, err = p.openVerbs(thread(c.tid), device)
	}
	if err == nil {
		var number int
		number, err = p.giveDevice(c, f, fd)
		closeFD(fd)
		if err == nil {
			f.number.Store(uint32(number))
			c.succeed(number)
			return
		}
	}
	if c.waiting() { // the library would report only that there is no device
		p.warn(thread(c.tid), "cannot open the device: %v", explainExhaustion(err))
		c.fail(errnoOf(err))
	}
}

func replyError(r uverbs.Reply) error {
	if r.Errno == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", r.Why, r.Errno)
}

func (p *Process) openCM(t thread) (*file, int, error) {
	f := p.newFile(cmFile)
	f.rdev, f.opener = cmRdev, t.credentials()
	f, fd, err := p.addPipeFile(f, 1)
	if err != nil {
		return nil, -1, err
	}
	if err := replyError(p.backend.Do(uverbs.Request{Action: uverbs.OpenCM, File: f.id})); err != nil {
		closeFD(fd)
		return nil, -1, err
	}
	return f, fd, nil
}
