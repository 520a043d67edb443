package uverbs

import (
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// verbsContext is an open uverbs node.
type verbsContext struct {
	fileOwner
	s      *session
	port   *port
	dev    *rxe.Device
	file   File
	strict bool // as the device is

	mu      sync.Mutex // held through a command, except while it waits for a neighbour
	state   contextState
	creator uint32 // the thread that made the context
	caller  uint32 // and that of the last command
	objects table[*object]
	owners  map[io.Closer]*object // by the engine's object, for events
	keys    map[uint32]*object    // regions and windows, by the fixed part of their key
	fatal   bool                  // DEVICE_FATAL has been raised

	rings *shm.File
	watch int32 // by which doorbells knows the file
	batch sendBatch
}

type contextState uint8

const (
	contextOpened contextState = iota
	contextReady
	contextClosed
)

func newContext(s *session, r *Request) (*verbsContext, error) {
	if uint64(r.Device) >= uint64(len(s.ports)) || r.Descriptor == nil {
		return nil, failf(syscall.ENODEV, "there is no device %d, or no file for its rings", r.Device)
	}
	p := s.ports[r.Device]
	c := &verbsContext{
		s: s, port: p, dev: p.dev.Load(), file: r.File, rings: shm.NewFile(r.Descriptor, &s.server.mappings),
		owners: map[io.Closer]*object{}, keys: map[uint32]*object{},
	}
	c.strict = private.Of(c.dev).Strict()
	if err := s.doorbells.watch(c); err != nil {
		return nil, err
	}
	r.Descriptor = nil
	return c, nil
}

// command is a uverbs command with the request that brought it.
type command struct {
	abi.Command
	request *Request
}

// verb is the handling of a command.
type verb func(*verbsContext, command) (Reply, error)

// typed gives run the body of its command, which is a T.
func typed[T abi.Args](run func(*verbsContext, command, T) (Reply, error)) verb {
	return func(c *verbsContext, cmd command) (Reply, error) {
		r, ok := cmd.Args.(T)
		if !ok {
			return Reply{}, abi.ErrMalformed
		}
		return run(c, cmd, r)
	}
}

var verbs = map[abi.Op]verb{
	abi.GetContext:    (*verbsContext).getContext,
	abi.QueryDevice:   (*verbsContext).queryDevice,
	abi.QueryPort:     typed((*verbsContext).queryPort),
	abi.QueryGID:      typed((*verbsContext).queryGID),
	abi.QueryGIDTable: typed((*verbsContext).queryGIDTable),
	abi.AllocPD:       (*verbsContext).allocPD,
	abi.DeallocPD:     typed(destroy[*rxe.PD]),
	abi.CreateAH:      typed((*verbsContext).createAH),
	abi.DestroyAH:     typed(destroy[*rxe.AH]),
	abi.RegMR:         typed((*verbsContext).regMR),
	abi.ReregMR:       typed((*verbsContext).reregMR),
	abi.DeregMR:       typed(destroy[*rxe.MR]),
	abi.AdviseMR:      typed((*verbsContext).adviseMR),
	abi.AllocMW:       typed((*verbsContext).allocMW),
	abi.DeallocMW:     typed(destroy[*rxe.MW]),
	abi.CreateCQ:      typed((*verbsContext).createCQ),
	abi.ResizeCQ:      typed((*verbsContext).resizeCQ),
	abi.DestroyCQ:     typed(destroy[*rxe.CQ]),
	abi.ReqNotifyCQ:   typed((*verbsContext).armCQ),
	abi.CreateQP:      typed((*verbsContext).createQP),
	abi.QueryQP:       typed((*verbsContext).queryQP),
	abi.ModifyQP:      typed((*verbsContext).modifyQP),
	abi.DestroyQP:     typed(destroy[*rxe.QP]),
	abi.AttachMcast:   typed((*verbsContext).multicast),
	abi.DetachMcast:   typed((*verbsContext).multicast),
	abi.CreateSRQ:     typed((*verbsContext).createSRQ),
	abi.CreateXSRQ:    typed((*verbsContext).createXSRQ),
	abi.ModifySRQ:     typed((*verbsContext).modifySRQ),
	abi.QuerySRQ:      typed((*verbsContext).querySRQ),
	abi.DestroySRQ:    typed(destroy[*rxe.SRQ]),
}

// creations are the commands that a removed device refuses at once.
var creations = []abi.Op{abi.AllocPD, abi.CreateAH, abi.RegMR, abi.AllocMW, abi.CreateCQ, abi.CreateQP, abi.CreateSRQ, abi.CreateXSRQ}

func (c *verbsContext) write(r *Request) (Reply, error) {
	cmd := r.Verbs
	c.mu.Lock()
	defer c.mu.Unlock()
	c.takeDoorbells()
	run, known := verbs[cmd.Op]
	switch {
	case !known:
		return Reply{}, failf(syscall.EOPNOTSUPP, "%v", abi.ErrNoCommand)
	case c.state == contextClosed || (c.state == contextOpened) != (cmd.Op == abi.GetContext):
		return Reply{}, failf(syscall.EINVAL, "a device file takes one context, before any other command")
	case c.fatal && slices.Contains(creations, cmd.Op):
		return Reply{}, failf(syscall.EIO, "the device was removed; open it again once it is back")
	}
	c.caller = r.callerID()
	return run(c, command{cmd, r})
}

// withProviderPart joins the two parts of a reply, with the core cut or padded to its
// room. In an extended command the core ends with a mask and its own length.
func (cmd command) withProviderPart(core, provider []byte) Reply {
	room := cmd.Out[0].Size
	if cmd.Extended {
		core = abi.Append(core, []uint32{0, uint32(min(len(core)+8, room))})
	}
	data := make([]byte, room, room+len(provider))
	copy(data, core)
	return Reply{Data: append(data, provider...)}
}

// close frees what the program left, as the kernel does at the last close.
func (c *verbsContext) close() {
	c.s.doorbells.forget(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.takeDoorbells()
	c.state = contextClosed
	var left []io.Closer
	for _, o := range c.objects.all() {
		left = append(left, o.engine)
	}
	private.Of(c.dev).Abandon(left...)
	for _, engine := range left { // in the order of closing, as a QP's data refers to its CQs'
		c.forget(c.owners[engine], false)
	}
	c.rings.Close()
}

// raise passes on an async event, if it concerns the context.
func (c *verbsContext) raise(e rxe.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := Notice{Kind: Async, File: c.file, Type: uint32(e.Type), User: portNumber}
	var subject io.Closer
	switch {
	case e.QP != nil:
		subject = e.QP
	case e.CQ != nil:
		subject = e.CQ
	case e.SRQ != nil:
		subject = e.SRQ
	case e.Type == rxe.EventDeviceFatal:
		c.suspectAll()
		if c.fatal {
			return
		}
		c.fatal, n.User = true, 0
	case e.Type == rxe.EventPortError:
		c.suspectAll()
	}
	if subject != nil {
		o := c.owners[subject]
		if o == nil {
			return
		}
		if q, ok := o.own.(*queuePair); ok && e.Err != nil {
			q.flushLate() // unless the program has reset it since
			c.s.failed.suspect(q)
		}
		n.User = o.user
	}
	if e.Err != nil {
		c.s.explain("async event %v: %v", e.Type, e.Err)
	}
	c.s.notify(n)
}

func (c *verbsContext) suspectAll() {
	for _, o := range c.objects.all() {
		if q, ok := o.own.(*queuePair); ok {
			c.s.failed.suspect(q)
		}
	}
}
