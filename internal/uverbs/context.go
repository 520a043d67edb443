package uverbs

import (
	"cmp"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// verbsContext is an open uverbs node.
//
// Its lock comes before the engine's, and the engine's before those of
// completionQueue, sharedQueue and failedQPs, which the engine calls into.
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

// object is an entry of a context's table.
type object struct {
	handle uint32
	user   uint64
	// engine is the object of package rxe, and own whatever this package adds to it.
	engine io.Closer
	own    companion
}

// companion is this package's part of an object.
type companion interface {
	// free follows the closing of the engine's object. With erase it gives back the
	// memory of rings, which otherwise keep their contents for the supervisor.
	free(erase bool)
}

func newContext(s *session, r *Request) (*verbsContext, error) {
	if uint64(r.Device) >= uint64(len(s.ports)) || r.Descriptor == nil {
		return nil, failf(syscall.ENODEV, "there is no device %d, or no file for its rings", r.Device)
	}
	size, err := shm.CheckRingFile(r.Descriptor)
	if err != nil {
		return nil, failf(syscall.EINVAL, "%v", err)
	}
	p := s.ports[r.Device]
	c := &verbsContext{
		s: s, port: p, dev: p.dev.Load(), file: r.File, rings: r.Descriptor, ringsEnd: size,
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

var verbs = map[abi.Op]verb{
	abi.GetContext:  {(*verbsContext).getContext, 8, false},
	abi.QueryDevice: {(*verbsContext).queryDevice, 176, true},
	abi.QueryPort:   {(*verbsContext).queryPort, 40, false},
	abi.AllocPD:     {(*verbsContext).allocPD, 4, false},
	abi.DeallocPD:   {destroy[*rxe.PD], 0, false},
	abi.CreateAH:    {(*verbsContext).createAH, 12, false},
	abi.DestroyAH:   {destroy[*rxe.AH], 0, false},
	abi.RegMR:       {(*verbsContext).regMR, 12, false},
	abi.ReregMR:     {(*verbsContext).reregMR, 8, false},
	abi.DeregMR:     {destroy[*rxe.MR], 0, false},
	abi.AllocMW:     {(*verbsContext).allocMW, 8, false},
	abi.DeallocMW:   {destroy[*rxe.MW], 0, false},
	abi.CreateCQ:    {(*verbsContext).createCQ, 24, true},
	abi.ResizeCQ:    {(*verbsContext).resizeCQ, 24, false},
	abi.DestroyCQ:   {destroy[*rxe.CQ], 8, false},
	abi.ReqNotifyCQ: {(*verbsContext).armCQ, 0, false},
	abi.CreateQP:    {(*verbsContext).createQP, 64, true},
	abi.QueryQP:     {(*verbsContext).queryQP, 128, false},
	abi.ModifyQP:    {(*verbsContext).modifyQP, 0, true},
	abi.DestroyQP:   {destroy[*rxe.QP], 4, false},
	abi.PostSend:    {(*verbsContext).doorbell, 0, false},
	abi.AttachMcast: {(*verbsContext).multicast, 0, false},
	abi.DetachMcast: {(*verbsContext).multicast, 0, false},
	abi.CreateSRQ:   {(*verbsContext).createSRQ, 40, false},
	abi.CreateXSRQ:  {(*verbsContext).createSRQ, 40, false},
	abi.ModifySRQ:   {(*verbsContext).modifySRQ, 0, false},
	abi.QuerySRQ:    {(*verbsContext).querySRQ, 16, false},
	abi.DestroySRQ:  {destroy[*rxe.SRQ], 4, false},
}

func (c *verbsContext) write(r *Request) (Reply, error) {
	cmd, err := abi.ParseCommand(r.Command)
	if err != nil {
		return Reply{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	v, known := verbs[cmd.Op]
	switch {
	case !known || cmd.Extended && !v.extended:
		return Reply{}, failf(syscall.EOPNOTSUPP, "the device does not have this command")
	case c.state == contextClosed || (c.state == contextOpened) != (cmd.Op == abi.GetContext):
		return Reply{}, failf(syscall.EINVAL, "a device file takes one context, before any other command")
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

// add enters a new object of the engine, or closes it if that is not allowed.
func (c *verbsContext) add(engine io.Closer, own companion, user uint64) (*object, error) {
	o := &object{user: user, engine: engine, own: own}
	err := failf(syscall.EBADF, "the device file was closed")
	if c.state != contextClosed {
		err = c.s.account.take(objectCost)
	}
	if err != nil {
		_ = engine.Close()
		if own != nil {
			own.free(true)
		}
		return nil, err
	}
	o.handle, c.owners[engine] = c.objects.add(o), o
	return o, nil
}

// find returns the object that handle names, if the engine's is a T.
func find[T io.Closer](c *verbsContext, handle uint32) (engine T, o *object, err error) {
	o, ok := c.objects.get(handle)
	if ok {
		engine, ok = o.engine.(T)
	}
	if !ok {
		return engine, nil, failf(syscall.EINVAL, "handle %d names no %s of this context", handle, kindOf(engine))
	}
	return engine, o, nil
}

// closingOrder has every kind of object before those that it uses.
var closingOrder = []string{"QP", "AH", "MW", "MR", "SRQ", "CQ", "PD"}

func kindOf(engine io.Closer) string {
	switch engine.(type) {
	case *rxe.QP:
		return "QP"
	case *rxe.AH:
		return "AH"
	case *rxe.MW:
		return "MW"
	case *rxe.MR:
		return "MR"
	case *rxe.SRQ:
		return "SRQ"
	case *rxe.CQ:
		return "CQ"
	}
	return "PD"
}

// described is a companion that the supervisor must know about.
type described interface{ describe() Object }

func (o *object) describe() *Object {
	d, ok := o.own.(described)
	if !ok {
		return nil
	}
	info := d.describe()
	info.Handle, info.User = o.handle, o.user
	return &info
}

func destroy[T io.Closer](c *verbsContext, cmd command) (Reply, error) {
	_, o, err := find[T](c, cmd.Handle())
	if err != nil {
		return Reply{}, err
	}
	// Only a busy object survives its Close.
	if err := o.engine.Close(); err != nil && refusal(err).Errno == syscall.EBUSY {
		return Reply{}, err
	}
	// A lost device has forgotten which QPs use a CQ, and they are still flushed to its ring.
	if q, ok := o.own.(*completionQueue); ok && q.inUse() {
		return Reply{}, failf(syscall.EBUSY, "a QP still uses the CQ: destroy the QP first")
	}
	gone := o.describe()
	c.forget(o, true)
	return Reply{Gone: gone}, nil
}

func (c *verbsContext) forget(o *object, erase bool) {
	if o.own != nil {
		o.own.free(erase)
	}
	c.objects.remove(o.handle)
	delete(c.owners, o.engine)
	c.s.account.give(objectCost)
}

// close frees what the program left, as the kernel does at the last close.
func (c *verbsContext) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state = contextClosed
	var left []*object
	for _, o := range c.objects.all() {
		left = append(left, o)
	}
	slices.SortStableFunc(left, func(a, b *object) int {
		return cmp.Compare(slices.Index(closingOrder, kindOf(a.engine)), slices.Index(closingOrder, kindOf(b.engine)))
	})
	for _, o := range left {
		_ = c.dev.Abandon(o.engine)
		c.forget(o, false)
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
		if n.User = 0; c.fatal {
			return
		}
		c.fatal = true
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

// newRing makes a ring in a part of the memory file that was never used.
func (c *verbsContext) newRing(entries, slotSize uint32) (*shm.Ring, error) {
	g := abi.NewGeometry(entries, slotSize)
	span := uint64(shm.Span(g))
	if span > c.ringsEnd-c.nextRing {
		return nil, failf(syscall.ENOMEM, "the context has used up its %d bytes for queues: open the device again", c.ringsEnd)
	}
	if err := c.s.account.take(ringCost(g)); err != nil {
		return nil, err
	}
	ring, err := shm.Map(c.rings, c.nextRing, g)
	if err != nil {
		c.s.account.give(ringCost(g))
		return nil, err
	}
	c.nextRing += span
	ring.Announce()
	return ring, nil
}

func ringCost(g abi.Geometry) Limits { return Limits{Rings: 1, RingBytes: int64(shm.Span(g))} }

func (c *verbsContext) freeRing(ring *shm.Ring, erase bool) {
	if ring == nil {
		return
	}
	if erase {
		ring.Erase()
	}
	ring.Unmap()
	c.s.account.give(ringCost(ring.Geometry))
}

// moveRing copies n entries, from index first on, to the start of another ring.
func moveRing(to, from *shm.Ring, first, n uint32) {
	for i := range n {
		copy(to.Slot(i), from.Slot(first+i))
	}
	to.SetProducer(n)
}

func placement(ring *shm.Ring) Placement {
	if ring == nil {
		return Placement{}
	}
	return Placement{ring.Offset, ring.Geometry}
}
