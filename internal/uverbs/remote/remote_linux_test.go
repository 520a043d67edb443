package remote

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func socketPair(t *testing.T) (daemon, supervisor *net.UnixConn) {
	var conns [2]*net.UnixConn
	for i, fd := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		f := os.NewFile(uintptr(fd), "socket")
		conns[i] = must(net.FileConn(f)).(*net.UnixConn)
		f.Close()
		t.Cleanup(func() { conns[i].Close() })
	}
	conns[0].SetWriteBuffer(1 << 16)
	return conns[0], conns[1]
}

// scripted is a daemon whose back end is the function do.
type scripted struct {
	do     func(uverbs.Request) uverbs.Reply
	notify func(uverbs.Notice) // set once started is closed
	conn   *net.UnixConn       // the supervisor's end

	started, closed chan struct{}
	stop            context.CancelFunc
	result          func() error // waits for Serve
}

func (s *scripted) Do(r uverbs.Request) uverbs.Reply { return s.do(r) }
func (s *scripted) Close()                           { close(s.closed) }

func serve(t *testing.T, do func(uverbs.Request) uverbs.Reply) *scripted {
	ours, theirs := socketPair(t)
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error, 1)
	s := &scripted{
		do: do, conn: theirs, started: make(chan struct{}), closed: make(chan struct{}),
		stop: stop, result: sync.OnceValue(func() error { return <-served }),
	}
	go func() {
		served <- Serve(ctx, ours, func(notify func(uverbs.Notice)) (uverbs.Backend, error) {
			s.notify = notify
			close(s.started)
			return s, nil
		})
	}()
	t.Cleanup(func() { stop(); s.result() })
	<-s.started
	return s
}

func (s *scripted) connect(t *testing.T) (uverbs.Backend, chan uverbs.Notice) {
	notices := make(chan uverbs.Notice, 64)
	backend := must(Connect(s.conn)(func(n uverbs.Notice) { notices <- n }))
	t.Cleanup(backend.Close)
	return backend, notices
}

// verb returns a command. Those with replies start with the two words of an address.
func verb(file uverbs.File, op abi.Op, words ...uint32) uverbs.Request {
	return uverbs.Request{Action: uverbs.Write, File: file, Command: abi.Append(abi.Encode([]uint32{uint32(op), uint32(2+len(words)) | 4<<16}), words)}
}

func TestDescriptorArrivesAndNoticePrecedesReply(t *testing.T) {
	daemon := make(chan *scripted, 1)
	s := serve(t, func(r uverbs.Request) uverbs.Reply {
		defer r.Descriptor.Close()
		r.Descriptor.Write(r.Value)
		(<-daemon).notify(uverbs.Notice{Kind: uverbs.Readable, File: r.Ref})
		return uverbs.Reply{Data: r.Command}
	})
	daemon <- s
	backend, notices := s.connect(t)
	from, to, _ := os.Pipe()
	defer from.Close()
	command := bytes.Repeat([]byte{7}, abi.MaxCommand)
	reply := backend.Do(uverbs.Request{Action: uverbs.Write, Ref: 5, Command: command, Value: []byte("value"), Descriptor: to})
	if !bytes.Equal(reply.Data, command) || len(notices) != 1 || (<-notices).File != 5 {
		t.Errorf("the reply has %d bytes, or its notice is missing", len(reply.Data))
	}
	if got := must(io.ReadAll(from)); string(got) != "value" { // it ends once every copy is closed
		t.Errorf("the descriptor got %q", got)
	}
}

func TestSlowRequestHoldsUpNoOther(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	backend, _ := serve(t, func(r uverbs.Request) uverbs.Reply {
		if r.File == 1 {
			close(entered)
			<-release
		}
		return uverbs.Reply{Addr: uint64(r.File)}
	}).connect(t)
	slow := make(chan uverbs.Reply)
	go func() { slow <- backend.Do(verb(1, abi.ModifyQP)) }()
	<-entered
	doorbell, other := backend.Do(verb(2, abi.PostSend, 0, 0)), backend.Do(verb(3, abi.ModifyQP))
	close(release)
	if got := [3]uint64{(<-slow).Addr, doorbell.Addr, other.Addr}; got != [3]uint64{1, 2, 3} {
		t.Errorf("the replies are those of requests %v", got)
	}
}

func TestCloseWaitsForTheDaemonAndMayBeRepeated(t *testing.T) {
	s := serve(t, nil)
	backend, notices := s.connect(t)
	backend.Close()
	select {
	case <-s.closed:
	default:
		t.Error("the daemon has not freed the programs' objects")
	}
	backend.Close()
	if err := s.result(); err != nil || len(notices) != 0 {
		t.Errorf("an orderly end gave %v and %d notices", err, len(notices))
	}
}

func TestBadGreetingIsExplained(t *testing.T) {
	for want, greet := range map[string]func(*net.UnixConn){
		"use the daemon's own binary": func(c *net.UnixConn) { gob.NewEncoder(c).Encode(message{Version: version + 1}) },
		"does not answer":             func(c *net.UnixConn) { c.Close() },
		"refuses the program: too many": func(c *net.UnixConn) {
			Serve(t.Context(), c, func(func(uverbs.Notice)) (uverbs.Backend, error) { return nil, errors.New("too many") })
		},
	} {
		daemon, supervisor := socketPair(t)
		greet(daemon)
		if _, err := Connect(supervisor)(nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestDaemonDropsABadSupervisor(t *testing.T) {
	for want, misbehave := range map[string]func(*scripted){
		"too long": func(s *scripted) { s.conn.Write(bytes.Repeat([]byte{0xff}, headerSize)) },
		"does not read": func(s *scripted) {
			// This overfills the socket, so once it starts to arrive nothing else leaves.
			s.notify(uverbs.Notice{Kind: uverbs.Fatal, Text: strings.Repeat("x", 1<<20)})
			io.CopyN(io.Discard, s.conn, 1<<12)
			for range maxQueued + 1 {
				s.notify(uverbs.Notice{Kind: uverbs.Completion})
			}
		},
	} {
		s := serve(t, nil)
		misbehave(s)
		if err := s.result(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		<-s.closed
	}
}

// making returns a back end that answers each command with the next object.
func making(objects ...uverbs.Object) func(uverbs.Request) uverbs.Reply {
	next := make(chan uverbs.Object, len(objects))
	for _, o := range objects {
		next <- o
	}
	return func(r uverbs.Request) uverbs.Reply {
		r.Descriptor.Close()
		if r.Action != uverbs.Write {
			return uverbs.Reply{}
		}
		return uverbs.Reply{Made: new(<-next)}
	}
}

func TestRequestsAreFlushedAsTheCQHasRoom(t *testing.T) {
	const device, channel, cqHandle, cqUser, qpHandle = 1, 2, 3, 4, 5
	rings := os.NewFile(uintptr(must(unix.MemfdCreate("rings", unix.MFD_CLOEXEC))), "rings")
	rings.Truncate(1 << 20)
	cqAt, sendsAt := uverbs.Placement{Geometry: abi.NewGeometry(1, abi.CQESize)}, uverbs.Placement{Offset: 1 << 16, Geometry: abi.NewGeometry(3, abi.SendWQESize)}
	cq, sends := must(shm.Map(rings, cqAt.Offset, cqAt.Geometry)), must(shm.Map(rings, sendsAt.Offset, sendsAt.Geometry))
	defer cq.Unmap()
	defer sends.Unmap()
	s := serve(t, making(
		uverbs.Object{Kind: uverbs.KindCQ, Handle: cqHandle, User: cqUser, Channel: channel, Ring: cqAt},
		uverbs.Object{Kind: uverbs.KindQP, Handle: qpHandle, QPN: 17, Send: uverbs.WorkQueue{Ring: sendsAt, CQ: cqHandle}}))
	backend, notices := s.connect(t)
	backend.Do(uverbs.Request{Action: uverbs.OpenVerbs, File: device, Descriptor: rings})
	backend.Do(verb(device, abi.CreateCQ))
	backend.Do(verb(device, abi.CreateQP))
	for i := range uint32(3) {
		le.PutUint64(sends.Slot(i), uint64(i))
	}
	sends.SetProducer(3)
	s.stop()
	for _, want := range []uverbs.NoticeKind{uverbs.Fatal, uverbs.Completion, uverbs.Async} {
		if n := <-notices; n.Kind != want {
			t.Fatalf("got %+v, want a notice of kind %d", n, want)
		}
	}
	for i := range uint32(3) {
		backend.Do(verb(device, abi.PostSend, 0, 0, qpHandle))
		if e := abi.ReadCQE(cq.Slot(i)); e != (abi.CQE{WRID: uint64(i), Status: abi.StatusFlushed, QPN: 17}) || sends.Consumer() != i+1 {
			t.Fatalf("completion %d is %+v, with %d slots free", i, e, sends.Consumer())
		}
		if i == 1 {
			backend.Do(verb(device, abi.ReqNotifyCQ, cqHandle, 0))
		}
		cq.SetConsumer(i + 1)
	}
	if len(notices) != 1 || (<-notices).User != cqUser {
		t.Error("arming the CQ once did not give one event")
	}
	if r := backend.Do(verb(device, abi.DestroyCQ, 0x1000, 0, cqHandle)); r.Gone == nil || r.Gone.User != cqUser || r.Addr != 0x1000 {
		t.Errorf("destroying the CQ: %+v", r)
	}
	if r := backend.Do(verb(device, abi.AllocPD, 0, 0)); r.Errno != syscall.EIO || r.Why != daemonGone {
		t.Errorf("a new PD: %+v", r)
	}
}

func TestMigratedIDIsRemovedOnceOnItsChannel(t *testing.T) {
	const old, current = 1, 2
	id := uverbs.Object{Kind: uverbs.KindID, Handle: 7, User: 8}
	s := serve(t, making(id, id))
	backend, notices := s.connect(t)
	for _, file := range []uverbs.File{old, current} {
		backend.Do(uverbs.Request{Action: uverbs.OpenCM, File: file})
		backend.Do(uverbs.Request{Action: uverbs.Write, File: file})
	}
	s.stop()
	<-notices
	getEvent := func(file uverbs.File) uverbs.Reply {
		return backend.Do(uverbs.Request{Action: uverbs.Write, File: file, Command: []byte{byte(abi.GetEvent), 0, 0, 0, 8, 0, 0, 2, 15: 0}})
	}
	if e := must(abi.Decode[abi.CMEvent](getEvent(current).Data)); e != (abi.CMEvent{User: 8, ID: 7, Type: abi.EventDeviceRemoval}) {
		t.Errorf("got %+v", e)
	}
	for _, file := range []uverbs.File{old, current} {
		if r := getEvent(file); r.Errno != syscall.ENODEV {
			t.Errorf("channel %d still has %+v", file, r)
		}
	}
}
