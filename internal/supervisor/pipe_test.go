//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

func testPipe(t *testing.T) (p *pipe, read func(records int) []byte) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	p, fd, err := newPipe(epoll, 1, abi.CompletionEventSize)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.close(); closeFD(fd, epoll) })
	unix.SetNonblock(fd, true)
	return p, func(records int) []byte {
		b := make([]byte, records*abi.CompletionEventSize)
		n, _ := unix.Read(fd, b)
		return b[:max(n, 0)]
	}
}

func TestRetireCountsOnlyWhatWasRead(t *testing.T) {
	p, read := testPipe(t)
	for _, user := range []uint64{7, 7, 9, 7, 9} {
		p.send(abi.Encode(user))
	}
	read(1)
	if n := p.retire(7); n != 1 {
		t.Errorf("%d events count as read, want 1", n)
	}
	if rest := read(8); !bytes.Equal(rest, abi.Encode([]uint64{9, 9})) {
		t.Errorf("the pipe still holds % x", rest)
	}
	if n := p.retire(9); n != 2 {
		t.Errorf("%d events count as read, want 2", n)
	}
}

func TestFullPipeLosesNoEvent(t *testing.T) {
	p, read := testPipe(t)
	const n = 20000 // more than a pipe holds
	var want, got []byte
	for user := range uint64(n) {
		p.send(abi.Encode(user))
		if user != 5 && user != n-5 {
			want = abi.Append(want, user)
		}
	}
	if p.retire(5)+p.retire(n-5) != 0 {
		t.Error("unread events count as read")
	}
	for b := read(1000); len(b) > 0; b = read(1000) {
		got = append(got, b...)
		p.flush()
	}
	if !bytes.Equal(got, want) {
		t.Errorf("read %d bytes of events, want %d in order", len(got), len(want))
	}
}

// Events that are taken without a wait leave their bytes behind, until the pipe is full.
func TestBusyChannelKeepsGivingEdges(t *testing.T) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	netnstest.Must(t, err)
	p, fd, err := newPipe(epoll, 1, 1)
	netnstest.Must(t, err)
	defer closeFD(fd, epoll)
	defer p.close()
	netnstest.Must(t, unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}))
	p.show(1, true)
	for i := range 3 * pipeAtomic {
		p.show(2, true)
		if n, _ := unix.EpollWait(epoll, make([]unix.EpollEvent, 1), 0); n != 1 {
			t.Fatalf("event %d gives no edge", i)
		}
		if p.show(1, false); !readable(fd) {
			t.Fatalf("after event %d the channel is not readable", i)
		}
	}
	if p.show(0, false); readable(fd) {
		t.Error("the empty channel is readable")
	}
}
