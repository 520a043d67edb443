package link

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// monitor reads the kernel's notifications from a netlink socket.
type monitor struct {
	socket *nl.NetlinkSocket // nil unless open
	closed atomic.Bool
	reader sync.WaitGroup
}

// start takes the socket over. handle gets nil if notifications were lost.
func (m *monitor) start(socket *nl.NetlinkSocket, handle func([]syscall.NetlinkMessage)) {
	m.socket = socket
	m.reader.Go(func() {
		for !m.closed.Load() {
			switch messages, from, err := socket.Receive(); {
			case errors.Is(err, unix.ENOBUFS):
				handle(nil)
			case err == nil && from.Pid == nl.PidKernel:
				handle(messages)
			}
		}
	})
}

func (m *monitor) close() {
	if m.socket != nil {
		m.closed.Store(true)
		m.socket.Close()
		m.reader.Wait()
	}
}
