package rxe

import "github.com/gorxe/gorxe/rxe/trace"

// PD is a protection domain. A QP reaches only the memory of its own.
// [Device.AllocPD] makes one. It is safe for concurrent use.
type PD struct {
	obj object
}

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	pd := new(PD)
	if err := d.adopt(&pd.obj, trace.KindPD, pd); err != nil {
		return nil, err
	}
	return pd, nil
}

// Device returns the device that the protection domain belongs to.
func (pd *PD) Device() *Device { return pd.obj.dev }

// Close frees the protection domain. It fails with [ErrBusy] while that has objects.
func (pd *PD) Close() error {
	first, err := pd.obj.release()
	if first {
		pd.obj.traceCall(trace.Event{Name: trace.ObjectDestroy})
	}
	return err
}
