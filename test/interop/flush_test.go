//go:build interop && linux

package interop

import (
	"bytes"
	"os"
	"path/filepath"

	"github.com/gorxe/gorxe/rxe"
)

func (x *exchange) flushes() {
	x.resp.allowFlush()
	x.connect(rxe.RC, false)
	x.transfer(rxe.OpWrite, 3000)
	key := x.target(0).RKey
	for _, r := range []workRequest{
		{length: 3000, remote: x.target(guard)},
		{length: 0, remote: x.target(0)},
		{length: 8, remote: rxe.Remote{RKey: key}, wholeRegion: true},
	} {
		r.op, r.placement = rxe.OpFlush, rxe.FlushGlobal
		if c := x.expect(x.req, x.post(x.req, r), rxe.StatusSuccess); c.op != rxe.WCFlush {
			x.Errorf("%+v completed as %v", r, c.op)
		}
	}
	x.transfer(rxe.OpSend, 8) // the sequence numbers are still in step

	for _, r := range []workRequest{
		{placement: rxe.FlushGlobal, length: 9, remote: x.target(bufferSize - 8)},
		{placement: rxe.FlushGlobal, remote: rxe.Remote{RKey: key}},
		{placement: rxe.FlushGlobal, remote: rxe.Remote{RKey: key ^ 1}, wholeRegion: true},
		{placement: rxe.FlushPersistent, length: 8, remote: x.target(0)},
		{placement: rxe.FlushGlobal | rxe.FlushPersistent, length: 8, remote: x.target(0)},
	} {
		x.connect(rxe.RC, false)
		r.op = rxe.OpFlush
		x.refused(r, rxe.StatusRemoteAccess)
	}
}

// flushesWithLoss loses only packets to the kernel: gorxe's requests, or its answers.
// Kernel rxe does not answer a FLUSH again.
func (x *exchange) flushesWithLoss() {
	x.timeout = 16
	x.resp.allowFlush()
	rule := x.rig.Drop(x, "oifname tap0 numgen random mod 10 == 0")
	for rule.Dropped(x) < 3 {
		x.flushPipeline()
	}
}

// flushPipeline has FLUSHes in flight among WRITEs.
func (x *exchange) flushPipeline() {
	const rounds, size = 12, 1500
	x.connect(rxe.RC, false)
	data, first, remote := x.fill(x.req, rounds*size), x.lastID+1, x.target(0)
	whole := x.req.verbsEnd == x.kernel // which repeats a FLUSH with the address 0
	for i := range rounds {
		x.post(x.req, workRequest{op: rxe.OpWrite, offset: i * size, length: size, remote: remote})
		x.post(x.req, workRequest{op: rxe.OpFlush, placement: rxe.FlushGlobal, length: size, remote: remote, wholeRegion: whole})
		remote.Addr += size
	}
	for id := first; id <= x.lastID; id++ {
		x.expect(x.req, id, rxe.StatusSuccess)
	}
	x.compare("WRITEs among FLUSHes", x.resp, data)
}

// syncedFile sends what the file holds at each Sync.
type syncedFile struct {
	*os.File
	synced chan []byte
}

func (f syncedFile) Sync() error {
	content, err := os.ReadFile(f.Name())
	if err != nil {
		return err
	}
	f.synced <- content
	return f.File.Sync()
}

// flushToAFile has the kernel ask for persistence. The guest has no persistent
// memory, and so cannot take the other part.
func (x *exchange) flushToAFile() {
	const size = 5000
	x.req, x.resp = x.resp, x.req
	file, err := os.Create(filepath.Join(x.TempDir(), "log"))
	orFatal(x, err)
	defer file.Close()
	f := syncedFile{file, make(chan []byte, 8)}
	mr, err := x.gorxe.pd.RegisterMemory(f, 0, size, rxe.AccessLocalWrite|rxe.AccessRemoteWrite|rxe.AccessFlushPersistent)
	orFatal(x, err)

	x.connect(rxe.RC, false)
	data := x.fill(x.req, size)
	x.do(workRequest{op: rxe.OpWrite, length: size, remote: mr.Remote(0)}, rxe.StatusSuccess)
	x.do(workRequest{op: rxe.OpFlush, placement: rxe.FlushPersistent, length: size, remote: mr.Remote(0)}, rxe.StatusSuccess)
	if n := len(f.synced); n != 1 || !bytes.Equal(<-f.synced, data) {
		x.Errorf("the FLUSH completed after %d calls of Sync, or one without the data", n)
	}
}
