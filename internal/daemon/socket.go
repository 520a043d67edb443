package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

const noGroup = -1

func lookupGroup(name string) (gid int, err error) {
	if name == "" {
		return noGroup, nil
	}
	if n, err := strconv.ParseUint(name, 10, 31); err == nil {
		return int(n), nil
	}
	group, err := user.LookupGroup(name)
	if err != nil {
		return 0, fmt.Errorf("%w; make it with groupadd, or give its number", err)
	}
	return strconv.Atoi(group.Gid)
}

// listen binds the control socket. A file's mode is only the first barrier:
// every client's credentials are checked too.
func listen(socket string, gid int) (*net.UnixListener, error) {
	if err := ctlsock.CheckName(socket); err != nil {
		return nil, err
	}
	abstract := strings.HasPrefix(socket, "@")
	if !abstract {
		_ = os.MkdirAll(filepath.Dir(socket), 0o755) // Binding reports what is wrong.
	}
	addr := &net.UnixAddr{Net: "unix", Name: socket}
	l, err := net.ListenUnix("unix", addr)
	if errors.Is(err, syscall.EADDRINUSE) {
		if err := removeStale(addr); err != nil {
			return nil, err
		}
		l, err = net.ListenUnix("unix", addr)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot make the control socket: %w; name another with --socket", err)
	}
	if !abstract {
		if err := restrict(socket, gid); err != nil {
			l.Close()
			return nil, err
		}
	}
	return l, nil
}

// removeStale removes a socket that a killed daemon left, and nothing else.
func removeStale(addr *net.UnixAddr) error {
	conn, err := net.DialUnix("unix", nil, addr)
	if err == nil {
		defer conn.Close()
		peer, _ := ctlsock.PeerOf(conn) // The message does without.
		return fmt.Errorf("the control socket %s is in use by pid %d (uid %d); give one daemon every -i, or this one another --socket",
			addr.Name, peer.PID, peer.UID)
	}
	if strings.HasPrefix(addr.Name, "@") {
		return fmt.Errorf("the control socket %s is held by a process that does not answer; find it with `ss -xap`, or name another with --socket", addr.Name)
	}
	if info, statErr := os.Lstat(addr.Name); statErr == nil && info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket; name another path with --socket", addr.Name)
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = os.Remove(addr.Name)
	}
	if err != nil {
		return fmt.Errorf("the control socket is taken: %w; name another with --socket", err)
	}
	return nil
}

func restrict(path string, gid int) error {
	if gid == noGroup {
		return os.Chmod(path, 0o600)
	}
	if err := os.Lchown(path, -1, gid); err != nil {
		return fmt.Errorf("%w; the daemon's user must be in the group too", err)
	}
	return os.Chmod(path, 0o660)
}
