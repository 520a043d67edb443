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
	"github.com/gorxe/gorxe/internal/rundir"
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

// listenAll binds the control socket, and for the packaged service the file that stands
// for the default one. The service does without the abstract name if another user has it.
func (c *control) listenAll() error {
	if c.cfg.Socket == ctlsock.Default {
		if conn, err := ctlsock.DialService(); err == nil {
			return inUse(c.cfg.Socket, conn)
		}
		if rundir.IsService() {
			l, err := rundir.Listen(c.cfg.Socket)
			if err != nil {
				return fmt.Errorf("cannot make the control socket: %w", err)
			}
			c.addListener(l)
		}
	}
	l, err := listen(c.cfg.Socket, c.gid)
	taken, _ := errors.AsType[*takenError](err)
	switch {
	case err == nil:
		c.addListener(l)
	case len(c.listeners) > 0 && taken != nil && !taken.byOwner:
		c.log.Warn("another user has taken the control socket's abstract name, so clients must see "+rundir.Dir, "error", err)
	default:
		return err
	}
	return nil
}

func (c *control) addListener(l *net.UnixListener) {
	c.listeners = append(c.listeners, l)
	c.workers.Go(func() {
		<-c.ctx.Done()
		l.Close()
	})
}

// takenError says who has a control socket's name.
type takenError struct {
	text string
	// byOwner says that the holder is known to be root or this user.
	byOwner bool
}

func (e *takenError) Error() string { return e.text }

// inUse describes who has answered on a socket, and closes conn.
func inUse(socket string, conn *net.UnixConn) error {
	defer conn.Close()
	peer, err := ctlsock.PeerOf(conn)
	return &takenError{
		fmt.Sprintf("the control socket %s is in use by pid %d (uid %d); give one daemon every -i, or this one another --socket", socket, peer.PID, peer.UID),
		err == nil && peer.IsOwner(),
	}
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
		return inUse(addr.Name, conn)
	}
	if strings.HasPrefix(addr.Name, "@") {
		return &takenError{text: fmt.Sprintf("the control socket %s is held by a process that does not answer; find it with `ss -xap`, or name another with --socket", addr.Name)}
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
