package daemon

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe/link"
)

const strangerUID = 70001

// asStranger calls f in the namespace, on a thread that acts as another user.
func asStranger(t *testing.T, ns *netns.Namespace, f func()) {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setEUID := func(uid int) unix.Errno {
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, ^uintptr(0), uintptr(uid), ^uintptr(0))
		return errno
	}
	must(t, ns.Do(func() error {
		own := os.Geteuid()
		if errno := setEUID(strangerUID); errno != 0 {
			netnstest.Skip(t, "cannot act as another user: "+errno.Error())
		}
		defer setEUID(own)
		f()
		return nil
	}))
}

// poseAsDaemon has another user agree to every call on the socket. It returns what that user is sent.
func poseAsDaemon(t *testing.T, ns *netns.Namespace, socket string) <-chan string {
	var l net.Listener
	asStranger(t, ns, func() {
		var err error
		if !strings.HasPrefix(socket, "@") {
			must(t, os.MkdirAll(filepath.Dir(socket), 0o755))
		}
		l, err = net.Listen("unix", socket)
		must(t, err)
	})
	t.Cleanup(func() { l.Close() })
	requests := make(chan string, 8)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			line, _ := ctlsock.ReadLine(conn, time.Minute)
			io.WriteString(conn, "{}\n"+`{"end":true}`+"\n")
			conn.Close()
			requests <- string(line)
		}
	}()
	return requests
}

func newNamespace(t *testing.T) *netns.Namespace {
	ns, err := netns.NewNamespace("test")
	netnstest.Must(t, err)
	t.Cleanup(func() { ns.Close() })
	return ns
}

func TestEveryClientChecksWhoAnswers(t *testing.T) {
	ns := newNamespace(t)
	base, err := os.MkdirTemp("/tmp", "trust")
	must(t, err)
	defer os.RemoveAll(base)
	must(t, os.Chmod(base, 0o755))
	for name, mode := range map[string]os.FileMode{"sticky": 0o777 | os.ModeSticky, "open": 0o777, "open/home": 0o755, "home": 0o755} {
		must(t, os.MkdirAll(filepath.Join(base, name), 0o755))
		must(t, os.Chmod(filepath.Join(base, name), mode))
	}
	for _, name := range []string{"home", "open/home"} {
		if err := os.Chown(filepath.Join(base, name), strangerUID, -1); err != nil {
			netnstest.Skip(t, "cannot give a file to another user: "+err.Error())
		}
	}
	must(t, os.Symlink("sticky", base+"/link"))

	for _, c := range []struct{ bound, asked, refusal string }{
		{ctlsock.Default, "", "--socket @gorxe/control"},
		{ctlsock.Default, ctlsock.Default, ""},
		{"@other", "@other", "anyone could"},
		{base + "/sticky/s", base + "/sticky/s", "anyone could"},
		{base + "/sticky/s", base + "/link/s", "anyone could"},
		{base + "/sticky/own/s", base + "/sticky/own/s", "anyone could"},
		{base + "/open/home/s", base + "/open/home/s", "anyone could"},
		{base + "/home/s", base + "/home/s", ""},
	} {
		t.Run("", func(t *testing.T) {
			requests, target := poseAsDaemon(t, ns, c.bound), Target{Socket: c.asked}
			for name, call := range map[string]func() error{
				"Ask": func() error {
					_, err := StatusCall().Ask(t.Context(), target, None{}, nil)
					return err
				},
				"Run": func() error {
					_, err := StatusCall().Run(t.Context(), Target{Socket: c.asked, Interface: "rxe0"}, None{}, nil)
					return err
				},
				"Dial": func() error {
					conn, err := target.Dial(t.Context(), "exec", nil)
					if err == nil {
						conn.Close()
					}
					return err
				},
			} {
				err := ns.Do(call)
				if sent := <-requests; (sent == "") != (c.refusal != "") || (err == nil) != (c.refusal == "") {
					t.Fatalf("%s on %q sent %q, and returned %v", name, c.asked, sent, err)
				}
				if c.refusal != "" {
					wantError(t, err, "uid 70001")
					wantError(t, err, c.refusal)
				}
			}
		})
	}
}

func TestAnotherUserDoesNotPassForAJob(t *testing.T) {
	ns := newNamespace(t)
	poseAsDaemon(t, ns, jobMarker("eth0").Name)
	wantError(t, ns.Do(func() error { return explainInUse("eth0", link.ErrInUse) }), "another control socket")
}

func TestTakenAbstractNameIsExplained(t *testing.T) {
	ns := newNamespace(t)
	start := func() error {
		_, err := listen(ctlsock.Default, noGroup)
		return err
	}
	t.Run("listening", func(t *testing.T) {
		poseAsDaemon(t, ns, ctlsock.Default)
		wantError(t, ns.Do(start), "uid 70001")
	})
	must(t, ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		defer unix.Close(fd)
		must(t, unix.Bind(fd, &unix.SockaddrUnix{Name: ctlsock.Default}))
		wantError(t, start(), "does not answer")
		return nil
	}))
}
