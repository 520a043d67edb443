package rxe

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func loopbackDevice(t *testing.T) *Device {
	t.Helper()
	d, err := New(link.NewLoopback(gidtable.Interface{}), Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { d.Close() })
	return d
}

// A million real objects of each kind would take gigabytes, so placeholders fill the table.
func TestObjectLimit(t *testing.T) {
	placeholders := make([]object, 1048576-1)
	crowd := make(map[*object]struct{}, len(placeholders)+1)
	for i := range placeholders {
		crowd[&placeholders[i]] = struct{}{}
	}
	d := loopbackDevice(t)
	pd, _ := d.AllocPD()
	cq, _ := d.CreateCQ(1)
	for kind, create := range map[trace.Kind]func() (io.Closer, error){
		trace.KindPD:  func() (io.Closer, error) { return d.AllocPD() },
		trace.KindCQ:  func() (io.Closer, error) { return d.CreateCQ(1) },
		trace.KindSRQ: func() (io.Closer, error) { return pd.CreateSRQ(SRQConfig{}) },
		trace.KindQP:  func() (io.Closer, error) { return pd.CreateQP(QPConfig{SendCQ: cq, RecvCQ: cq}) },
		trace.KindMR:  func() (io.Closer, error) { return pd.RegisterMR(nil, 0) },
		trace.KindMW:  func() (io.Closer, error) { return pd.AllocMW(MWType1) },
		trace.KindAH: func() (io.Closer, error) {
			return pd.CreateAH(t.Context(), AHAttr{Dest: d.GIDs()[0].GID, DestMAC: roce.MAC{2}})
		},
	} {
		own := d.objects[kind]
		d.objects[kind] = crowd
		for range 2 { // closing one makes room for one
			last, err := create()
			if err != nil {
				t.Fatalf("the last %s that fits: %v", kind, err)
			}
			if _, err := create(); !errors.Is(err, ErrLimit) || !strings.Contains(err.Error(), "1048576 "+string(kind)) {
				t.Fatalf("one %s too many: %v", kind, err)
			}
			last.Close()
		}
		d.objects[kind] = own
	}
	if err := errors.Join(cq.Close(), pd.Close()); err != nil || d.GIDs()[0].Refs != 0 {
		t.Errorf("refused objects still hold others: %v, and the GID is %+v", err, d.GIDs()[0])
	}
}

func TestEventLimit(t *testing.T) {
	d := loopbackDevice(t)
	q := d.NewEventQueue()
	for range 65536 {
		d.raise(Event{Type: EventGIDChange})
	}
	d.raise(Event{Type: EventPortError})
	d.raise(Event{Type: EventDeviceFatal})
	got := map[EventType]int{}
	for e, ok, _ := q.Poll(); ok; e, ok, _ = q.Poll() {
		got[e.Type]++
	}
	if lost := q.Lost(); lost != 1 {
		t.Errorf("%d events count as lost, want 1", lost)
	}
	if len(got) != 2 || got[EventGIDChange] != 65536 || got[EventDeviceFatal] != 1 {
		t.Errorf("the queue held %v", got)
	}
}
