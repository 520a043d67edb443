package uverbs

import (
	"io"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// verbsContext is an open uverbs node.
type verbsContext struct {
	s    *session
	port *port
	dev  *rxe.Device
	file File

	mu      sync.Mutex // held through a command, except while it waits for a neighbour
	state   contextState
	objects table[*object]
	owners  map[io.Closer]*object // by the engine's object, for events
	keys    map[uint32]*object    // regions and windows, by the fixed part of their key
	space   *addressSpace         // of the last registration
	fatal   bool                  // DEVICE_FATAL has been raised

	rings              *os.File
	nextRing, ringsEnd uint64
	batch              sendBatch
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
	info, err := r.Descriptor.Stat()
	if err != nil {
		return nil, err
	}
	p := s.ports[r.Device]
	c := &verbsContext{
		s: s, port: p, dev: p.dev.Load(), file: r.File, rings: r.Descriptor, ringsEnd: uint64(info.Size()),
		owners: map[io.Closer]*object{}, keys: map[uint32]*object{},
	}
	r.Descriptor = nil
	return c, nil
}

// command is a uverbs command with the request that brought it.
type command struct {
	abi.Command
	request *Request
}

// verb is the handling of a command. least is the size of its plain reply.
type verb struct {
	run      func(*verbsContext, command) (Reply, error)
	least    int
	extended bool // the extended form exists too
}

// decoded gives run the body of its command as a T.
func decoded[T any](run func(*verbsContext, command, T) (Reply, error)) func(*verbsContext, command) (Reply, error) {
	return func(c *verbsContext, cmd command) (Reply, error) {
		r, err := abi.Decode[T](cmd.Body)
		if err != nil {
			return Reply{}, err
		}
		return run(c, cmd, r)
	}
}

var verbs = map[abi.Op]verb{
	abi.GetContext:  {(*verbsContext).getContext, 8, false},
	abi.QueryDevice: {(*verbsContext).queryDevice, 176, true},
	abi.QueryPort:   {(*verbsContext).queryPort, 40, false},
	abi.AllocPD:     {(*verbsContext).allocPD, 4, false},
	abi.DeallocPD:   {destroy[*rxe.PD], 0, false},
	abi.CreateAH:    {decoded((*verbsContext).createAH), 12, false},
	abi.DestroyAH:   {destroy[*rxe.AH], 0, false},
	abi.RegMR:       {decoded((*verbsContext).regMR), 12, false},
	abi.ReregMR:     {decoded((*verbsContext).reregMR), 8, false},
	abi.DeregMR:     {destroy[*rxe.MR], 0, false},
	abi.AllocMW:     {decoded((*verbsContext).allocMW), 8, false},
	abi.DeallocMW:   {destroy[*rxe.MW], 0, false},
	abi.CreateCQ:    {decoded((*verbsContext).createCQ), 24, true},
	abi.ResizeCQ:    {decoded((*verbsContext).resizeCQ), 24, false},
	abi.DestroyCQ:   {destroy[*rxe.CQ], 8, false},
	abi.ReqNotifyCQ: {decoded((*verbsContext).armCQ), 0, false},
	abi.CreateQP:    {(*verbsContext).createQP, 64, true},
	abi.QueryQP:     {(*verbsContext).queryQP, 128, false},
	abi.ModifyQP:    {decoded((*verbsContext).modifyQP), 0, true},
	abi.DestroyQP:   {destroy[*rxe.QP], 4, false},
	abi.PostSend:    {(*verbsContext).doorbell, 0, false},
	abi.AttachMcast: {decoded((*verbsContext).multicast), 0, false},
	abi.DetachMcast: {decoded((*verbsContext).multicast), 0, false},
	abi.CreateSRQ:   {(*verbsContext).createSRQ, 40, false},
	abi.CreateXSRQ:  {(*verbsContext).createSRQ, 40, false},
	abi.ModifySRQ:   {decoded((*verbsContext).modifySRQ), 0, false},
	abi.QuerySRQ:    {(*verbsContext).querySRQ, 16, false},
	abi.DestroySRQ:  {destroy[*rxe.SRQ], 4, false},
}

// creations are the commands that a removed device refuses at once.
var creations = []abi.Op{abi.AllocPD, abi.CreateAH, abi.RegMR, abi.AllocMW, abi.CreateCQ, abi.CreateQP, abi.CreateSRQ, abi.CreateXSRQ}

func (c *verbsContext) write(r *Request) (Reply, error) {
	cmd := r.Verbs
	c.mu.Lock()
	defer c.mu.Unlock()
	v, known := verbs[cmd.Op]
	switch {
	case !known || cmd.Extended && !v.extended:
		return Reply{}, failf(syscall.EOPNOTSUPP, "the device does not have this command")
	case c.state == contextClosed || (c.state == contextOpened) != (cmd.Op == abi.GetContext):
		return Reply{}, failf(syscall.EINVAL, "a device file takes one context, before any other command")
	case c.fatal && slices.Contains(creations, cmd.Op):
		return Reply{}, failf(syscall.EIO, "the device was removed; open it again once it is back")
	case cmd.Room < v.least:
		return Reply{}, failf(syscall.ENOSPC, "the reply needs %d bytes and has room for %d", v.least, cmd.Room)
	case cmd.CoreRoom > abi.MaxCommand: // the reply would be padded to it
		return Reply{}, failf(syscall.EINVAL, "no reply is %d bytes long", cmd.CoreRoom)
	}
	reply, err := v.run(c, command{cmd, r})
	if cmd.Op != abi.ModifySRQ { // its reply has an address of its own
		reply.Addr, reply.Data = cmd.Response, reply.Data[:min(len(reply.Data), cmd.Room)]
	}
	return reply, err
}

// withProviderPart joins the two parts of a reply. In an extended command the
// core part ends with a mask and its own length, and is padded to the room given.
func (cmd command) withProviderPart(core, provider []byte) Reply {
	if cmd.Extended {
		core = abi.Append(core, []uint32{0, uint32(min(len(core)+8, cmd.CoreRoom))})
		core = append(core, make([]byte, max(cmd.CoreRoom-len(core), 0))...)[:cmd.CoreRoom]
	}
	return Reply{Data: append(core, provider...)}
}

// close frees what the program left, as the kernel does at the last close.
func (c *verbsContext) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state = contextClosed
	var left []io.Closer
	for _, o := range c.objects.all() {
		left = append(left, o.engine)
	}
	private.Of(c.dev).Abandon(left...)
	for _, engine := range left { // in the order of closing, as a QP's data refers to its CQs'
		c.forget(c.owners[engine], false)
	}
	c.space.release()
	_ = c.rings.Close()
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
