package explore

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
)

func FuzzCaseName(f *testing.F) {
	for _, name := range []string{baseline, "drop:a:req:1", "delay:a:ack:2,crash:b-1:rc_send_only:30", "drop:a:req", ":::,"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if steps, err := ParseCase(name); err == nil && steps.String() != name {
			t.Errorf("%q is read as %q", name, steps.String())
		}
	})
}

func TestEveryKindOfPacketCanBeNamed(t *testing.T) {
	kinds := map[string]bool{}
	for op := range 256 {
		for _, syndrome := range []byte{0, 0x20, 0x60} {
			packet := make([]byte, 64)
			packet[0], packet[12] = byte(op), syndrome
			for size := 16; size <= 64; size += 4 {
				kinds[fault.OpOf(packet[:size])] = true
			}
		}
	}
	for kind := range kinds {
		if _, err := ParseCase("drop:a:" + kind + ":1"); err != nil {
			t.Error(err)
		}
	}
}

// Under the race detector, a storm takes longer than the patience.
func TestACaseThatSendsHasNotStalled(t *testing.T) {
	for stormSize, want := range map[int]bool{100: false, 3: true} {
		synctest.Test(t, func(t *testing.T) {
			p, done := NewPlan(nil), make(chan struct{})
			p.Storm, p.StormSize = func() {}, stormSize
			go func() {
				defer close(done)
				for range 10 {
					p.sent(stream{"a", "ack"})
					time.Sleep(50 * time.Second)
				}
			}()
			if got := p.Stalls(done, time.Minute); got != want {
				t.Errorf("with a storm at %d packets, stalled is %v", stormSize, got)
			}
			<-done
		})
	}
}
