package ctlsock

import (
	"cmp"
	"errors"
	"io/fs"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// PeerOf asks the kernel who is at the other end of conn.
func PeerOf(conn *net.UnixConn) (Peer, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return Peer{}, err
	}
	var peer Peer
	controlErr := raw.Control(func(fd uintptr) {
		var cred *unix.Ucred
		if cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			peer = Peer{PID: int(cred.Pid), UID: int(cred.Uid), Groups: append(peerGroups(fd), int(cred.Gid))}
		}
	})
	return peer, cmp.Or(controlErr, os.NewSyscallError("getsockopt SO_PEERCRED", err))
}

// peerGroups returns the peer's supplementary groups, or none if the kernel does not tell.
func peerGroups(fd uintptr) []int {
	for gids := make([]uint32, 32); ; {
		size := uint32(4 * len(gids))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&gids[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errors.Is(errno, unix.ERANGE) {
			gids = make([]uint32, size/4)
			continue
		}
		var groups []int
		if errno == 0 {
			for _, gid := range gids[:size/4] {
				groups = append(groups, int(gid))
			}
		}
		return groups
	}
}

func ownerOf(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }
