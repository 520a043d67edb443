package perf

import (
	"fmt"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
)

func residentBytes(t *testing.T) int {
	statm, err := os.ReadFile("/proc/self/statm")
	check(t, err)
	var size, resident int
	_, err = fmt.Sscan(string(statm), &size, &resident)
	check(t, err)
	return resident * os.Getpagesize()
}

func TestBuffersGoWithTheirClients(t *testing.T) {
	debug.FreeOSMemory()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	withServer(t, func(t *testing.T, r *rig) {
		const size = 64 << 20
		conn, err := r.client.Dial(t.Context(), serverAddr.String(), cm.ConnConfig{PrivateData: request{Op: Write, Size: size, QPs: 1}.encode()})
		check(t, err)
		during := residentBytes(t)
		check(t, conn.Close())
		time.Sleep(time.Second)
		if freed := during - residentBytes(t); freed < size*3/4 {
			t.Errorf("%d of the client's %d bytes were given back", freed, size)
		}
	})
}

func TestServerRefusesWhatItsHeapCannotHold(t *testing.T) {
	withServer(t, func(t *testing.T, r *rig) {
		const each = 2*maxQPs*receiveMemory + serverQPMemory
		dial := func(session int) (*cm.Conn, error) {
			req := request{Session: uint64(session), Op: Send, Size: 1, QPs: maxQPs, RoundTrips: true}
			return r.client.Dial(t.Context(), serverAddr.String(), cm.ConnConfig{PrivateData: req.encode()})
		}
		var conn *cm.Conn
		var err error
		for session := range maxServerHeap / each {
			conn, err = dial(session)
			check(t, err)
		}
		_, err = dial(-1)
		wantError(t, explain(err), "too many clients")
		check(t, conn.Close())
		time.Sleep(time.Second)
		_, err = dial(-1)
		check(t, err)
	})
}
