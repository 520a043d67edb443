package uverbs

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/internal/memlock"
	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
)

// maxMappings keeps the process below Linux's default of 65,530.
const maxMappings = 60000

// Server offers a manager, and the devices that it has, to programs.
type Server struct {
	manager  *cm.Manager
	mappings atomic.Int64                   // how many more the rings may have
	pinned   memlock.Ledger[*procmem.Space] // on strict devices

	// While naming is set commands run one at a time, and site names the one that runs.
	naming atomic.Bool
	siteMu sync.Mutex
	site   atomic.Pointer[callstack.Call]

	ledger ledger
}

// NewServer returns a server, which needs no closing. The manager and its
// devices stay the caller's.
func NewServer(m *cm.Manager) *Server {
	s := &Server{manager: m}
	s.mappings.Store(maxMappings)
	return s
}

// session is the back end of one supervisor. Handles mean nothing outside it,
// so its programs reach no other's objects.
type session struct {
	server *Server
	notify func(Notice)
	ctx    context.Context // ends with the session
	cancel context.CancelFunc
	work   sync.WaitGroup
	ports  []*port
	cm     cmTables
	failed *failedQPs

	doorbells doorbells

	publishing sync.Mutex // keeps DevicesChanged notices in order

	mu    sync.Mutex
	files map[File]deviceFile // nil once closed
}

// deviceFile is an open uverbs node or event channel.
type deviceFile interface {
	write(*Request) (Reply, error)
	close()
	owner() *fileOwner
	// describe adds what the file waits for and holds.
	describe(*verdict.Process)
}

var _ Backend = (*session)(nil)

// Connect is a [Connector].
func (s *Server) Connect(notify func(Notice)) (Backend, error) {
	n := &session{server: s, notify: notify, failed: newFailedQPs(), files: map[File]deviceFile{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.cm.byID = map[*cm.ID]*endpoint{}
	for _, dev := range s.manager.Devices() {
		n.ports = append(n.ports, newPort(n, dev))
	}
	n.publish()
	for _, p := range n.ports {
		n.work.Go(p.watch)
	}
	n.work.Go(func() { n.failed.run(n.ctx) })
	return n, nil
}

func (s *session) Do(r Request) Reply {
	reply, err := s.do(&r)
	if r.Descriptor != nil { // whoever keeps it takes it out of the request
		_ = r.Descriptor.Close()
	}
	if err != nil {
		return refusal(err)
	}
	return reply
}

func (s *session) do(r *Request) (Reply, error) {
	if r.Action == OpenVerbs || r.Action == OpenCM {
		return Reply{}, s.open(r)
	}
	s.mu.Lock()
	f := s.files[r.File]
	if r.Action == CloseFile {
		delete(s.files, r.File)
	}
	s.mu.Unlock()
	switch {
	case f != nil && r.Action == Write:
		s.server.ledger.used(f, r.Caller)
		if err := injectFault(f, r); err != nil {
			return Reply{}, err
		}
		_, isCM := f.(*channel)
		if isCM { // what was posted goes before a message such as a DREQ
			s.doorbells.take(func(*rxe.Device) {})
		}
		if r.Caller != nil && s.server.naming.Load() && !r.Quick() {
			defer s.server.setSite(r, isCM)()
		}
		return f.write(r)
	case f != nil && r.Action == Admit:
		return Reply{}, injectFault(f, r)
	case f != nil && r.Action == Doorbell:
		if c, ok := f.(*verbsContext); ok {
			c.ringTrapped(r.Value)
			return Reply{}, nil
		}
	case f != nil && r.Action == CloseFile:
		s.server.ledger.closing(f)
		f.close()
		for _, p := range s.ports { // for a script that reads them after the program
			p.publishCounters()
		}
		return Reply{}, nil
	}
	return Reply{}, failf(syscall.EBADF, "the device file is not open")
}

func (s *session) open(r *Request) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.files == nil || s.files[r.File] != nil {
		return failf(syscall.EBADF, "file %d cannot be opened again", r.File)
	}
	if r.Action == OpenCM {
		s.files[r.File] = newChannel(s, r.File)
		return nil
	}
	c, err := newContext(s, r)
	if err != nil {
		return err
	}
	s.files[r.File] = c
	return nil
}

func (s *session) contexts() (all []*verbsContext) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.files {
		if c, ok := f.(*verbsContext); ok {
			all = append(all, c)
		}
	}
	return all
}

func (s *session) Close() {
	s.mu.Lock()
	files := s.files
	s.files = nil
	s.mu.Unlock()
	if files == nil {
		return
	}
	s.cancel()
	s.doorbells.close()
	s.work.Wait()
	for _, id := range slices.Sorted(maps.Keys(files)) {
		s.server.ledger.closing(files[id])
		files[id].close()
	}
}

// explain reports a failure that no reply carries.
func (s *session) explain(format string, args ...any) {
	s.notify(Notice{Kind: Failure, Text: fmt.Sprintf(format, args...)})
}
