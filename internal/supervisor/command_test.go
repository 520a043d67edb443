//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

const cqUser = 0xc0

// scripted is a back end with one device. Arming its CQ gives that an event of each
// kind, and Listen gives an event channel one. A registration is answered with
// the first byte of its memory.
type scripted struct {
	notify func(uverbs.Notice)

	mu             sync.Mutex
	opened, closed int
	channel        uverbs.File // of the CQ
	cmEvent        bool
}

func (s *scripted) connect(notify func(uverbs.Notice)) (uverbs.Backend, error) {
	gids := []uverbs.GID{{}, {Value: [16]byte{10: 0xff, 0xff, 192, 0, 2, 1}, Interface: "nowhere0"}}
	notify(uverbs.Notice{Kind: uverbs.DevicesChanged, Devices: []uverbs.Device{{Name: "rxe0", GUID: 1, GIDs: gids}}})
	s.notify = notify
	return s, nil
}

func (s *scripted) Do(r uverbs.Request) uverbs.Reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer r.Descriptor.Close()
	switch r.Action {
	case uverbs.OpenVerbs, uverbs.OpenCM:
		s.opened++
	case uverbs.CloseFile:
		s.closed++
	case uverbs.Write:
		if r.CM.Args == nil {
			return s.verb(r.Verbs, r)
		}
		return s.cmCommand(r)
	}
	return uverbs.Reply{}
}

func (s *scripted) verb(cmd abi.Command, r uverbs.Request) uverbs.Reply {
	reply := uverbs.Reply{}
	switch cmd.Op {
	case abi.GetContext:
		reply.Data = abi.Encode(abi.GetContextReply{CompVectors: 3})
	case abi.RegMR:
		region, _ := cmd.Args.(abi.RegMRRequest)
		reply.Data = make([]byte, 1)
		memory := r.Memory.Follow(region.Start)
		defer memory.Release()
		r.Memory.Read([]procmem.Piece{{Region: memory, Data: reply.Data}})
	case abi.CreateCQ:
		s.channel = r.Ref
	case abi.ReqNotifyCQ:
		s.notify(uverbs.Notice{Kind: uverbs.Completion, File: s.channel, User: cqUser})
		s.notify(uverbs.Notice{Kind: uverbs.Async, File: r.File, User: cqUser})
	case abi.DestroyCQ:
		reply.Gone = &uverbs.Object{IsCQ: true, User: cqUser, Channel: s.channel}
	}
	return reply
}

func (s *scripted) cmCommand(r uverbs.Request) uverbs.Reply {
	switch {
	case r.CM.Op == abi.Listen:
		s.cmEvent = true
		s.notify(uverbs.Notice{Kind: uverbs.EventQueued, File: r.File, Waiting: 1})
	case s.cmEvent:
		s.cmEvent = false
		s.notify(uverbs.Notice{Kind: uverbs.EventLeft, File: r.File})
	default:
		return uverbs.Reply{Errno: unix.EAGAIN}
	}
	return uverbs.Reply{}
}

func (*scripted) Close() {}

// The rest runs in the supervised program.

var (
	getEvent = []byte{byte(abi.GetEvent), 0, 0, 0, 8, 0, 0, 1, 15: 0}
	listen   = []byte{byte(abi.Listen), 0, 0, 0, 8, 0, 0, 0, 15: 0}
)

func openCM() (int, error) { return unix.Open(deviceDir+"/"+cmNode, deviceOpenFlags, 0) }

func verbsNode() string {
	nodes, _ := filepath.Glob(cmp.Or(os.Getenv(sysfsVariable), "/sys") + "/class/infiniband_verbs/uverbs*")
	return deviceDir + "/" + filepath.Base(nodes[0])
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&b[0]))) }

// These are not on a stack, which could move.
var (
	requestSpace [64]byte
	replySpace   [16]byte
	ioctlSpace   [72]byte
)

// verb sends a command that has a reply, and returns the first two words of that.
func verb(fd int, op abi.Op, body []byte) ([2]uint32, error) {
	clear(requestSpace[:])
	copy(requestSpace[8:], body)
	copy(ioctlSpace[:], abi.Append(abi.Encode(abi.IoctlHeader{Length: uint16(len(ioctlSpace)), Attrs: 3}), []abi.Attr{
		{ID: 0, Length: uint16(len(requestSpace)), Data: addressOf(requestSpace[:])},
		{ID: 1, Length: uint16(len(replySpace)), Data: addressOf(replySpace[:])},
		{ID: 2, Length: 8, Data: uint64(op)},
	}))
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), abi.Ioctl, uintptr(addressOf(ioctlSpace[:]))); errno != 0 {
		return [2]uint32{}, errno
	}
	return abi.Decode[[2]uint32](replySpace[:])
}

func TestLibraryWithoutTheIoctlIsToldSo(t *testing.T) {
	if warnings := runScenario(t, "write-only", Auto); !strings.Contains(warnings, "IOCTL_MODE=write") {
		t.Errorf("warnings: %q", warnings)
	}
}

func writeCommands() error {
	old, err := unix.Open(verbsNode(), deviceOpenFlags, 0)
	if _, refusal := unix.Write(old, abi.Doorbell(1)); err != nil || refusal == nil {
		return fmt.Errorf("a write before any ioctl succeeds (%w)", err)
	}
	unix.Close(old)
	fd, err := unix.Open(verbsNode(), deviceOpenFlags, 0)
	_, contextErr := verb(fd, abi.GetContext, nil)
	_, writeErr := unix.Write(fd, abi.Doorbell(1))
	return errors.Join(err, contextErr, writeErr)
}

func TestProcessThatCannotBeHookedIsServedWithAWarning(t *testing.T) {
	if warnings := runScenario(t, "register", Auto); strings.Count(warnings, "can unmap memory unseen, because the Go runtime") != 1 {
		t.Errorf("the warnings are %q", warnings)
	}
}

func TestUnreachableMemoryIsNotBlamedOnTheRegion(t *testing.T) {
	reply := new(Process).register(&call{listener: -1}, new(file), uverbs.Request{}) // there is no thread 0
	if reply.Errno != unix.ENOENT || !strings.Contains(reply.Why, "/proc/0/mem") {
		t.Errorf("got %+v", reply)
	}
}

var registered = []byte{0x42, 0x43}

func registerMemory() error {
	fd, err := unix.Open(verbsNode(), deviceOpenFlags, 0)
	if err != nil {
		return err
	}
	for i, want := range registered {
		reply, err := verb(fd, abi.RegMR, abi.Encode(abi.RegMRRequest{Range: abi.Range{Start: addressOf(registered[i:]), Length: 1}}))
		if reply[0] != uint32(want) {
			return fmt.Errorf("registering byte %d gave %#x (%w)", i, reply[0], err)
		}
	}
	return nil
}

func TestEventsReachTheirDescriptors(t *testing.T) { runScenario(t, "events", Auto) }

func readEvents() error { return errors.Join(readCQEvents(), readCMEvents()) }

func readable(fd int) bool {
	n, _ := ignoringEINTR(func() (int, error) { return unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0) })
	return n == 1
}

func readCQEvents() error {
	fd, err := unix.Open(verbsNode(), deviceOpenFlags, 0)
	context, contextErr := verb(fd, abi.GetContext, nil)
	made, channelErr := verb(fd, abi.CreateCompChannel, nil)
	if err := cmp.Or(err, contextErr, channelErr); err != nil {
		return err
	}
	async, channel := int(context[0]), int(made[0])
	if _, err := verb(fd, abi.CreateCQ, abi.Encode(abi.CreateCQRequest{Channel: int32(async)})); !errors.Is(err, unix.EBADF) {
		return fmt.Errorf("a CQ on the async descriptor: %w", err)
	}
	verb(fd, abi.CreateCQ, abi.Encode(abi.CreateCQRequest{Channel: int32(channel)}))
	for range 3 {
		verb(fd, abi.ReqNotifyCQ, nil)
	}
	completions, event := make([]byte, 2*abi.CompletionEventSize), make([]byte, abi.AsyncEventSize)
	unix.Read(channel, completions)
	unix.Read(async, event)
	if !bytes.Equal(completions, abi.Encode([]uint64{cqUser, cqUser})) || !bytes.Equal(event, abi.Encode(abi.AsyncEvent{Element: cqUser})) {
		return fmt.Errorf("the events are % x and % x", completions, event)
	}
	if read, _ := verb(fd, abi.DestroyCQ, nil); read != [2]uint32{2, 1} || readable(channel) || readable(async) {
		return fmt.Errorf("%v events of the destroyed CQ count as read, or the others remain", read)
	}
	return nil
}

func readCMEvents() error {
	fd, err := openCM()
	if err != nil {
		return err
	}
	unix.Write(fd, listen)
	if !readable(fd) {
		return errors.New("a channel with an event is not readable")
	}
	if _, err := unix.Write(fd, getEvent); err != nil || readable(fd) {
		return fmt.Errorf("a channel stays readable after its last event (%w)", err)
	}
	go unix.Write(fd, listen)
	_, err = unix.Write(fd, getEvent)
	return err
}
