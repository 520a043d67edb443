// Package uverbs plays the kernel's side of uverbs and ucma, as an ordinary
// client of packages rxe and cm.
//
// It is the back end of package supervisor, and never sees a program: it gets
// copies of the program's commands, the memory file that holds a context's rings and
// doorbells, and the address space in which the program registers memory. All that
// passes between the two is a [Request], its [Reply], or a [Notice].
package uverbs

import (
	"fmt"
	"os"
	"syscall"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Backend serves the programs of one supervisor.
type Backend interface {
	// Do carries out a request. It may be called concurrently. Notices that the
	// request causes are delivered before it returns. A request that is not
	// [Request.Quick] may wait for the network.
	Do(Request) Reply
	// Close frees whatever the programs still hold. It may be called twice.
	Close()
}

// Connector makes a [Backend] that reports to notify, which must not block. It
// delivers a [DevicesChanged] notice before it returns.
type Connector func(notify func(Notice)) (Backend, error)

// File names an open device file or a completion channel. The supervisor
// chooses the numbers; 0 is none.
type File uint32

// Action is the kind of a [Request].
type Action uint8

// The actions.
const (
	OpenVerbs Action = iota + 1 // open a device's uverbs node
	OpenCM                      // open rdma_cm
	Write                       // a command was sent to the file
	CloseFile                   // the last copy of the file was closed
	Doorbell                    // the doorbell in Value was intercepted on its way to the file
	Admit                       // the supervisor carries out a command itself, unless a fault rule fails it
)

// Request is something that a program did with a device file.
type Request struct {
	Action Action
	File   File
	// Device is the position of the device to open in the last [DevicesChanged].
	Device uint32
	// Verbs is the command for a uverbs node, and CM that for an event channel. Value
	// is the option that a SetOption command points to. The back end keeps none of them.
	Verbs abi.Command
	CM    abi.CMCommand
	Value []byte
	// Ref is the file whose descriptor the command names: a CQ's completion
	// channel, or the event channel that an ID migrates from.
	Ref File
	// Caller is the thread, if that is known.
	Caller Caller
	// Memory is the address space of the process that makes a registration.
	Memory *procmem.Space
	// Descriptor is the memory file of OpenVerbs, of [shm.RingSpace] bytes. It becomes the back end's to close.
	Descriptor *os.File
}

// Caller is a program's thread.
type Caller interface {
	fmt.Stringer
	ID() uint32
	// Capable reports whether it has a capability.
	Capable(c Capability) bool
}

func (r *Request) callerID() uint32 {
	if r.Caller == nil {
		return 0
	}
	return r.Caller.ID()
}

// Quick reports whether r is the arming of a CQ, which is frequent and never waits for the network.
func (r *Request) Quick() bool { return r.Verbs.Op == abi.ReqNotifyCQ }

// callName returns the name of the library call that sent a command to a uverbs node
// or, with cm, to an event channel.
func (r *Request) callName(cm bool) string {
	if cm {
		return r.CM.Op.String()
	}
	return r.Verbs.Op.String()
}

// Reply is the outcome of a [Request].
type Reply struct {
	// Errno is the error for the program, and Why its cause in words.
	Errno syscall.Errno
	Why   string
	// Data goes to the room that a uverbs command names, and for a ucma command to Addr.
	Addr uint64
	Data []byte
	// Gone is a CQ, QP or SRQ that the command destroyed. The supervisor
	// fills Data with the numbers of events that the program has read.
	Gone *Object
	// TrapDoorbells asks for the doorbells of the process as [Doorbell] requests.
	TrapDoorbells bool
}

// Object is a CQ, QP or SRQ, as its events name it.
type Object struct {
	// User is the program's name for the object.
	User uint64
	IsCQ bool
	// Channel is that of a CQ.
	Channel File
}

// NoticeKind is the kind of a [Notice].
type NoticeKind uint8

// The kinds of notice.
const (
	// DevicesChanged has Devices. It precedes the async events for the change.
	DevicesChanged NoticeKind = iota + 1
	// Completion says that an armed CQ, User, got a completion. File is its channel.
	Completion
	// Async is the event Type of the object or port User. File is the context.
	Async
	// EventQueued and EventLeft say that the event channel File has gained or lost
	// an event, and now has Waiting.
	EventQueued
	EventLeft
	// Failure has in Text why a work request or a connection failed.
	Failure
	// Counted has the Counters of the device that Text names.
	Counted
)

// Notice is something that the back end reports unasked.
type Notice struct {
	Kind     NoticeKind
	File     File
	User     uint64
	Type     uint32
	Waiting  int
	Text     string
	Devices  []Device
	Counters []Counter
}
