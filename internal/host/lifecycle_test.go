package host_test

import (
	"fmt"
	"testing"

	"github.com/gorxe/gorxe/internal/host"
)

type incarnation struct {
	cutOff bool
	ends   string
}

func (in *incarnation) Crash() { in.cutOff = true }

func (in *incarnation) End(crashed bool) error {
	in.ends += fmt.Sprintf("[crashed=%v cutOff=%v]", crashed, in.cutOff)
	return nil
}

func TestALateCrashSparesTheNextIncarnation(t *testing.T) {
	var l host.Lifecycle[*incarnation]
	if l.Latest() != nil || l.CutOff() != nil || l.Crash() != nil {
		t.Fatal("a machine that never started has something to crash")
	}
	first, second := new(incarnation), new(incarnation)
	l.Begin(first)
	end := l.CutOff()
	if !first.cutOff || first.ends != "" || l.Running() != first || l.CutOff() != nil {
		t.Fatalf("after CutOff: %+v", first)
	}
	l.Restart(func() error { l.Begin(second); return nil })
	if end(); first.ends != "[crashed=true cutOff=true]" || *second != (incarnation{}) || l.Running() != second {
		t.Fatalf("after the restart: %+v and %+v", first, second)
	}
	l.Stop()
	if l.Crash(); second.cutOff || second.ends != "[crashed=false cutOff=false]" || l.Running() != nil || l.Latest() != second {
		t.Fatalf("after Stop: %+v", second)
	}
}
