package cm_test

import (
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestAbandonTracesLeaksAndCloseDoesNot(t *testing.T) {
	dev := must(rxe.New(link.NewLoopback(gidtable.Interface{}), rxe.Config{}))
	defer dev.Close()
	m := must(cm.New(cm.Config{}, dev))
	defer m.Close()
	leaks := 0
	defer dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) {
		if e.Name == trace.ObjectLeak {
			leaks++
		}
	}))()
	closed, abandoned := m.NewQueue(), m.NewQueue()
	must(m.NewID(closed))
	must(m.NewID(abandoned))
	closed.Close()
	private.Of(abandoned).Abandon()
	if leaks != 1 || len(m.IDs()) != 0 {
		t.Errorf("%d leaks were traced, and %d IDs are open", leaks, len(m.IDs()))
	}
}
