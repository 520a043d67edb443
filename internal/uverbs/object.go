package uverbs

import (
	"io"
	"reflect"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// object is an entry of a context's table.
type object struct {
	handle  uint32
	user    uint64
	creator uint32 // the thread
	// engine is the object of package rxe, and own whatever this package adds to it.
	engine io.Closer
	own    driverData
}

// driverData is this package's part of an object.
type driverData interface {
	// free follows the closing of the engine's object. With erase it gives back the
	// memory of rings at once, and otherwise that goes with the context's file.
	free(erase bool)
}

// add enters a new object of the engine.
func (c *verbsContext) add(engine io.Closer, own driverData, user uint64) *object {
	o := &object{user: user, creator: c.caller, engine: engine, own: own}
	o.handle, c.owners[engine] = c.objects.add(o), o
	return o
}

// find returns the object that handle names, if the engine's is a T.
func find[T io.Closer](c *verbsContext, handle uint32) (engine T, o *object, err error) {
	o, ok := c.objects.get(handle)
	errno := syscall.ENOENT
	if ok {
		engine, ok = o.engine.(T)
		errno = syscall.EINVAL
	}
	if !ok {
		return engine, nil, failf(errno, "handle %d names no %s of this context", handle, reflect.TypeFor[T]().Elem().Name())
	}
	return engine, o, nil
}

func destroy[T io.Closer](c *verbsContext, _ command, handle abi.Handle) (Reply, error) {
	_, o, err := find[T](c, uint32(handle))
	if err != nil {
		return Reply{}, err
	}
	if q, ok := o.own.(*queuePair); ok && len(q.groups) > 0 {
		return Reply{}, failf(syscall.EBUSY, "QP %d is attached to a multicast group: detach it first", q.engine.Num())
	}
	// Only a busy object survives its Close.
	if err := o.engine.Close(); err != nil && refusal(err).Errno == syscall.EBUSY {
		return Reply{}, err
	}
	var gone *Object
	switch q := o.own.(type) {
	case *completionQueue:
		// A lost device has forgotten which QPs use a CQ, and they are still flushed to its ring.
		if q.inUse() {
			return Reply{}, failf(syscall.EBUSY, "a QP still uses the CQ: destroy the QP first")
		}
		gone = &Object{User: o.user, IsCQ: true, Channel: q.channel}
	case *queuePair, *receiveQueue:
		gone = &Object{User: o.user}
	}
	c.forget(o, true)
	return Reply{Gone: gone}, nil
}

func (c *verbsContext) forget(o *object, erase bool) {
	if o.own != nil {
		o.own.free(erase)
	}
	c.objects.remove(o.handle)
	delete(c.owners, o.engine)
}
