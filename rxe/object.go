package rxe

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/gorxe/gorxe/rxe/trace"
)

// object is what the things of a device have in common: they are counted, they
// cannot be closed while others use them, and the device closes those left over.
type object struct {
	dev   *Device
	id    trace.Object
	owner io.Closer

	// Guarded by dev.mu.
	closed bool
	users  int
	uses   []*object
}

// closingOrder has each kind of object before those that it may use.
var closingOrder = []trace.Kind{
	trace.KindQP, trace.KindAH, trace.KindMW, trace.KindMR, trace.KindSRQ, trace.KindCQ, trace.KindPD,
}

// adoptLocked makes o an object of the device that uses the others.
func (d *Device) adoptLocked(o *object, kind trace.Kind, owner io.Closer, uses ...*object) error {
	if err := d.checkUsableLocked(uses...); err != nil {
		return err
	}
	if len(d.objects[kind]) >= MaxObjects {
		return errorOf(ErrLimit, fmt.Errorf("%s has %d %ss, the most it can: close some", d.Name(), MaxObjects, kind))
	}
	*o = object{dev: d, id: d.cfg.Tracer.NewObject(kind), owner: owner, uses: uses}
	for _, u := range uses {
		u.users++
	}
	if d.objects[kind] == nil {
		d.objects[kind] = map[*object]struct{}{}
	}
	d.objects[kind][o] = struct{}{}
	return nil
}

func (d *Device) checkUsableLocked(objects ...*object) error {
	if d.closed {
		return errDeviceClosed
	}
	for _, o := range objects {
		if err := d.checkOwn(o); err != nil {
			return invalid(err)
		}
		if o.closed {
			return closedError("the " + string(o.id.Kind))
		}
	}
	return nil
}

// checkOwn checks that the device made o.
func (d *Device) checkOwn(o *object) error {
	switch o.dev {
	case d:
		return nil
	case nil:
		return errors.New("an object is a zero value: make it with a method of the device or the PD")
	}
	return fmt.Errorf("the %s belongs to another device", o.id.Kind)
}

// adopt is adoptLocked and the trace event, for objects with nothing to add.
func (d *Device) adopt(o *object, kind trace.Kind, owner io.Closer, uses ...*object) error {
	d.mu.Lock()
	err := d.adoptLocked(o, kind, owner, uses...)
	d.mu.Unlock()
	if err == nil {
		o.traceCall(trace.Event{Name: trace.ObjectCreate})
	}
	return err
}

// release marks the object closed, and reports whether this call did.
func (o *object) release() (bool, error) {
	d := o.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	if o.closed {
		return false, nil
	}
	if o.users > 0 && !d.closed {
		return false, errorOf(ErrBusy, fmt.Errorf("the %s is still used by %s: close those first", o.id.Kind, o.usersLocked()))
	}
	o.closed = true
	for _, u := range o.uses {
		u.users--
	}
	delete(d.objects[o.id.Kind], o)
	return true, nil
}

// usersLocked describes the objects that use o.
func (o *object) usersLocked() string {
	text := ""
	for _, kind := range closingOrder {
		n := 0
		for other := range o.dev.objects[kind] {
			if slices.Contains(other.uses, o) {
				n++
			}
		}
		if n > 0 {
			text += fmt.Sprintf(", %d %s", n, kind)
		}
		if n > 1 {
			text += "s"
		}
	}
	return text[min(2, len(text)):]
}

// traceCall emits an event about o that the program's own call caused.
func (o *object) traceCall(e trace.Event) {
	if o.dev.tracing() {
		e.Object, e.Site = o.id, trace.Site()
		o.dev.trace(e)
	}
}

// closeObjects closes what the program left open.
func (d *Device) closeObjects() {
	for _, kind := range closingOrder {
		d.mu.RLock()
		left := slices.SortedFunc(maps.Keys(d.objects[kind]), func(a, b *object) int {
			return cmp.Compare(a.id.Serial, b.id.Serial)
		})
		d.mu.RUnlock()
		for _, o := range left {
			d.trace(trace.Event{Name: trace.ObjectLeak, Object: o.id})
			_ = o.owner.Close() // nothing counts as in use on a closed device
		}
	}
}
