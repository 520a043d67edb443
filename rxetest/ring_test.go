package rxetest_test

import (
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

// ring connects each host to the next twice, through the connection manager and by
// Connect, and writes over both connections.
func ring(t rxetest.T, size int) {
	net := rxetest.NewNetwork(t)
	hosts := make([]*rxetest.Host, size)
	for i := range hosts {
		hosts[i] = net.AddHost(fmt.Sprint("h", i))
		serve(t, hosts[i])
	}
	for i, h := range hosts {
		next := hosts[(i+1)%size]
		conn := must(h.CM().Dial(t.Context(), next.HostPort(port), cm.ConnConfig{}))
		t.Cleanup(func() { conn.Close() })
		ok(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		var wc [1]rxe.WC
		must(conn.CQ().Wait(t.Context(), wc[:]))
		ok(t, wc[0].Err)
		here, there := net.Connect(h, next)
		ok(t, write(t, here, there, 4096))
	}
}

// More than 255 hosts need two bytes of an address.
func TestRing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { ring(t, 300) })
}

// scope is a T that ends before its test does.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *scope) end() {
	for i := range s.cleanups {
		s.cleanups[len(s.cleanups)-1-i]()
	}
}

func liveMemory() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}

// BenchmarkRing builds, uses and closes a ring. MB is the live heap and stacks of a
// connected ring, and os-MB all that the process has ever taken from the system.
func BenchmarkRing(b *testing.B) {
	for _, size := range []int{100, 300, 1000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			before, live := liveMemory(), 0.0
			for b.Loop() {
				s := &scope{TB: b}
				ring(s, size)
				if live == 0 {
					b.StopTimer()
					live = liveMemory() - before
					b.StartTimer()
				}
				s.end()
			}
			var m runtime.MemStats
			runtime.ReadMemStats(&m)
			b.ReportMetric(live/1e6, "MB")
			b.ReportMetric(float64(m.Sys)/1e6, "os-MB")
			b.ReportMetric(live/1e3/float64(size), "kB/host")
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*size), "µs/host")
		})
	}
}
