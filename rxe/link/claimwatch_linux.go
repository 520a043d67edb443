package link

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
)

// The packaged service overrides the claim of a UDP link, which any user can open, and both
// would answer the same packets. The service connects to a claim before it overrides it,
// so that is when such a link looks whether it must give its interface up.

// claimWatch waits for connections to a link's claim. The zero value does not.
type claimWatch struct {
	file    *os.File
	waiting sync.WaitGroup
}

// yieldToService has the link lose its interface when the packaged service takes that.
func (s *Socket) yieldToService(claim descriptor, index int) error {
	fd, err := unix.FcntlInt(uintptr(claim), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	w := &s.sys.claimWatch
	w.file = os.NewFile(uintptr(fd), "claim")
	raw, err := w.file.SyscallConn()
	if err != nil {
		return err
	}
	w.waiting.Go(func() {
		var who string
		closed := raw.Read(func(fd uintptr) (taken bool) {
			dropConnections(int(fd))
			_ = s.sys.ns.do(func() error { who, taken = serviceOwner(index); return nil }) // if it fails, the link stays
			return taken
		})
		if closed == nil {
			s.sys.log.Error("the packaged service has taken the interface; work through its control socket", "service", who)
			s.report([]gidtable.Event{{Kind: gidtable.LinkRemoved, Interface: s.view.Load().base().Interface}})
			s.Wake()
		}
	})
	return nil
}

// dropConnections empties a listener's backlog, as a full one would wake nobody.
func dropConnections(listener int) {
	for range unix.SOMAXCONN {
		fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if err != nil {
			return
		}
		_ = unix.Close(fd) // it is released either way
	}
}

func (w *claimWatch) close() {
	if w.file != nil {
		_ = w.file.Close() // it is released either way
		w.waiting.Wait()
	}
}
