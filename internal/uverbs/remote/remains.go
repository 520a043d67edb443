package remote

import (
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// flushInterval is how often rings are searched for requests once the daemon is
// gone. Posting a receive makes no system call.
const flushInterval = 10 * time.Millisecond

const daemonGone = "the daemon has gone away"

// remains is what is left of the devices without the daemon. It raises
// DEVICE_FATAL and DEVICE_REMOVAL, flushes every request, lets objects be
// destroyed, and fails all else with EIO, so that no program waits for ever.
type remains struct {
	notify func(uverbs.Notice)
	stop   chan struct{}
	work   sync.WaitGroup

	mu    sync.Mutex
	files map[uverbs.File]*openFile
	dead  bool
}

type openFile struct {
	rings   *os.File // nil for an event channel
	objects map[uint32]*object
	mapped  map[uint64]*shm.Ring
}

type object struct {
	uverbs.Object
	// told says that an ID has had its removal, or a CQ its event since it was last armed.
	told bool
}

func newRemains(notify func(uverbs.Notice)) *remains {
	return &remains{notify: notify, stop: make(chan struct{}), files: map[uverbs.File]*openFile{}}
}

func (r *remains) open(id uverbs.File, rings *os.File) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.files[id] = &openFile{rings: rings, objects: map[uint32]*object{}, mapped: map[uint64]*shm.Ring{}}
	if r.dead {
		r.announceLocked(id)
	}
}

func (r *remains) record(id uverbs.File, reply *uverbs.Reply) {
	if reply.Made == nil && reply.Gone == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	f := r.files[id]
	switch {
	case f == nil:
	case reply.Gone != nil:
		// The answer to a later command may have brought a new owner of the handle.
		if o := f.objects[reply.Gone.Handle]; o != nil && o.User == reply.Gone.User {
			delete(f.objects, o.Handle)
		}
	default:
		if reply.Made.Kind == uverbs.KindID { // it may have come from another channel
			for _, other := range r.files {
				if other.rings == nil {
					delete(other.objects, reply.Made.Handle)
				}
			}
		}
		f.objects[reply.Made.Handle] = &object{Object: *reply.Made}
	}
}

func (r *remains) closeFile(id uverbs.File) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closeFileLocked(id)
}

func (r *remains) closeFileLocked(id uverbs.File) {
	if f := r.files[id]; f != nil && f.rings != nil {
		for _, ring := range f.mapped {
			ring.Unmap()
		}
		_ = f.rings.Close()
	}
	delete(r.files, id)
}

func (r *remains) close() {
	close(r.stop)
	r.work.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	for id := range r.files {
		r.closeFileLocked(id)
	}
}

func (r *remains) takeOver() {
	r.notify(uverbs.Notice{Kind: uverbs.Fatal, Text: daemonGone + ": the device has failed, and its queues are flushed"})
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dead = true
	for id, f := range r.files {
		r.flushLocked(f)
		r.announceLocked(id)
	}
	r.work.Go(func() {
		tick := time.NewTicker(flushInterval)
		defer tick.Stop()
		for {
			select {
			case <-r.stop:
				return
			case <-tick.C:
			}
			r.mu.Lock()
			for _, f := range r.files {
				r.flushLocked(f)
			}
			r.mu.Unlock()
		}
	})
}

func (r *remains) announceLocked(id uverbs.File) {
	if r.files[id].rings == nil {
		r.notify(uverbs.Notice{Kind: uverbs.Readable, File: id})
	} else {
		r.notify(uverbs.Notice{Kind: uverbs.Async, File: id, Type: abi.EventDeviceFatal})
	}
}

func (f *openFile) ring(p uverbs.Placement) *shm.Ring {
	if p.Mask == 0 {
		return nil
	}
	if f.mapped[p.Offset] == nil {
		if ring, err := shm.Map(f.rings, p.Offset, p.Geometry); err == nil {
			f.mapped[p.Offset] = ring
		}
	}
	return f.mapped[p.Offset]
}

func (r *remains) flushLocked(f *openFile) {
	for _, o := range f.objects {
		if o.Kind == uverbs.KindQP {
			r.flushQueue(f, o.Send, abi.CQE{Status: abi.StatusFlushed, QPN: o.QPN})
			r.flushQueue(f, o.Recv, abi.CQE{Status: abi.StatusFlushed, QPN: o.QPN, Opcode: abi.OpcodeRecv})
		}
	}
}

// flushQueue completes a queue's requests while its CQ has room. The back end
// frees a slot only on completion, so the ring holds all that is outstanding.
func (r *remains) flushQueue(f *openFile, q uverbs.WorkQueue, e abi.CQE) {
	cq := f.objects[q.CQ]
	if cq == nil {
		return
	}
	requests, completions := f.ring(q.Ring), f.ring(cq.Ring)
	if requests == nil || completions == nil {
		return
	}
	next, slot := requests.Consumer(), completions.Producer()
	n := min(requests.Between(next, requests.Producer()), completions.Mask-completions.Between(completions.Consumer(), slot))
	if n == 0 {
		return
	}
	for i := range n {
		e.WRID = abi.WRID(requests.Slot(next + i))
		e.Put(completions.Slot(slot + i))
	}
	requests.SetConsumer(next + n)
	completions.SetProducer(slot + n)
	if cq.Channel != 0 && !cq.told {
		cq.told = true
		r.notify(uverbs.Notice{Kind: uverbs.Completion, File: cq.Channel, User: cq.User})
	}
}

func (r *remains) do(request *uverbs.Request) uverbs.Reply {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch f := r.files[request.File]; {
	case request.Action == uverbs.CloseFile:
		return uverbs.Reply{}
	case f == nil || request.Action != uverbs.Write:
		return uverbs.Reply{Errno: syscall.EIO, Why: daemonGone}
	case f.rings == nil:
		return f.cmCommand(request.Command)
	default:
		return r.verbsCommand(f, request.Command)
	}
}

func (r *remains) verbsCommand(f *openFile, command []byte) uverbs.Reply {
	cmd, _ := abi.ParseCommand(command)
	o := f.objects[cmd.Handle()]
	switch cmd.Op {
	case abi.DeallocPD, abi.DestroyAH, abi.DeregMR, abi.DeallocMW, abi.DetachMcast:
		return uverbs.Reply{}
	case abi.PostSend:
		r.flushLocked(f)
		return uverbs.Reply{}
	case abi.ReqNotifyCQ:
		if o != nil {
			o.told = false
			return uverbs.Reply{}
		}
	case abi.DestroyCQ, abi.DestroyQP, abi.DestroySRQ:
		if o != nil {
			delete(f.objects, o.Handle)
			return uverbs.Reply{Addr: cmd.Response, Gone: &o.Object}
		}
	}
	return uverbs.Reply{Errno: syscall.EIO, Why: daemonGone}
}

func (f *openFile) cmCommand(command []byte) uverbs.Reply {
	cmd, _ := abi.ParseCMCommand(command)
	switch cmd.Op {
	case abi.DestroyID:
		if q, err := abi.Decode[abi.IDQuery](cmd.Body); err == nil {
			delete(f.objects, q.ID)
			return uverbs.Reply{Addr: q.Response, Data: abi.Encode(uint32(0))}
		}
	case abi.GetEvent:
		addr, err := abi.Decode[uint64](cmd.Body)
		for _, o := range f.objects {
			if err == nil && !o.told {
				o.told = true
				event := abi.Encode(abi.CMEvent{User: o.User, ID: o.Handle, Type: abi.EventDeviceRemoval})
				return uverbs.Reply{Addr: addr, Data: event[:min(len(event), cmd.Room)]}
			}
		}
	}
	return uverbs.Reply{Errno: syscall.ENODEV, Why: daemonGone}
}
