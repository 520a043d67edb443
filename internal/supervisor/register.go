//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// register checks a region against the program's mappings, and lends the back
// end the program's memory.
func (p *Process) register(c *call, f *file, cmd abi.Command, request uverbs.Request) uverbs.Reply {
	region, _ := cmd.Args.(abi.ReregMRRequest)
	if first, ok := cmd.Args.(abi.RegMRRequest); ok {
		region = abi.ReregMRRequest{Flags: abi.ReregRange, RegMRRequest: first}
	}
	if region.Flags&abi.ReregRange == 0 {
		return p.backend.Do(request)
	}
	if region.Start+region.Length < region.Start {
		return refusal(unix.EINVAL, fmt.Errorf("%d bytes at %#x wrap around the address space", region.Length, region.Start))
	}
	cannot := func(err error) uverbs.Reply {
		if errors.Is(err, os.ErrPermission) {
			err = explainAccess(err)
		}
		if c.waiting() {
			p.warn(thread(c.tid), "cannot register memory: %v", explainExhaustion(err))
		}
		return refusal(errnoOf(err), err)
	}
	maps, err := os.Open(thread(c.tid).file("maps"))
	if err != nil {
		return cannot(err)
	}
	defer maps.Close()
	if request.Writable, err = checkRange(mappings(maps), region.Start, region.Start+region.Length); err != nil {
		return refusal(unix.EFAULT, err)
	}
	f.memoryMu.Lock()
	defer f.memoryMu.Unlock()
	if request.Descriptor, err = f.lendMemory(c); err != nil {
		return cannot(err)
	}
	reply := p.backend.Do(request)
	if reply.Errno != 0 && request.Descriptor != nil {
		f.forgetMemory() // the back end may not have kept it
	}
	return reply
}

// lendMemory returns the caller's /proc/PID/mem, or nil if the back end has it.
// Such a file stays tied to one address space, through exec and the reuse of PIDs.
func (f *file) lendMemory(c *call) (*os.File, error) {
	t := thread(c.tid)
	process := t.process()
	if f.memory != nil && f.process == process {
		if _, err := f.memory.ReadAt(make([]byte, 1), int64(c.args[2])); err == nil {
			return nil, nil
		}
	}
	f.forgetMemory()
	memory, err := os.OpenFile(t.file("mem"), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	if !c.waiting() {
		return nil, errors.Join(unix.ESRCH, memory.Close())
	}
	lent, err := duplicate(int(memory.Fd()), memory.Name())
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	f.memory, f.process = memory, process
	return lent, nil
}

func (f *file) forgetMemory() {
	if f.memory != nil {
		_ = f.memory.Close()
		f.memory = nil
	}
}
