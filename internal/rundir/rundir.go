// Package rundir is the runtime directory of the packaged service.
//
// Any user can take an abstract socket name first. So the service has each of its names
// as a socket file too, which no other user can make, and everyone looks there first.
package rundir

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
)

// Dir is made by the service manager for the user that the daemon runs as. Only tests change it.
var Dir = "/run/gorxe"

const prefix = "@gorxe/"

// IsService reports whether the service manager has given Dir to this process.
func IsService() bool { return os.Getenv("RUNTIME_DIRECTORY") == Dir }

// Socket returns the file that stands for an abstract name, such as @gorxe/control, in the
// current thread's network namespace. It is "" if that namespace cannot be told.
func Socket(abstract string) string {
	ns, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		return ""
	}
	return fmt.Sprintf("%s/%s-%s", Dir, strings.Trim(ns, "net:[]"), strings.ReplaceAll(strings.TrimPrefix(abstract, prefix), "/", "-"))
}

// Name returns the abstract name that a file from [Socket] stands for, or "".
func Name(socket string) string {
	rest, inDir := strings.CutPrefix(socket, Dir+"/")
	if _, name, ok := strings.Cut(rest, "-"); inDir && ok {
		return prefix + strings.ReplaceAll(name, "-", "/")
	}
	return ""
}

// listening keeps a socket that is bound and about to listen from passing for a stale one.
var listening sync.Mutex

// Listen listens on the file for an abstract name. As with that name, everyone may connect.
func Listen(abstract string) (*net.UnixListener, error) {
	addr := &net.UnixAddr{Net: "unix", Name: Socket(abstract)}
	if addr.Name == "" {
		return nil, errors.New("the service needs /proc in order to tell its network namespace")
	}
	listening.Lock()
	defer listening.Unlock()
	if conn, err := net.DialUnix("unix", nil, addr); err == nil {
		conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(addr.Name) // A killed daemon left it. Binding reports what is wrong.
	}
	l, err := net.ListenUnix("unix", addr)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(addr.Name, 0o666); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}
