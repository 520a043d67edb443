package daemon

import (
	"context"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/rundir"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// serviceHost is a namespace with the interface eth0, and a runtime directory.
type serviceHost struct {
	*netns.Namespace
	t     *testing.T
	claim string
}

func newServiceHost(t *testing.T) *serviceHost {
	h := &serviceHost{Namespace: newNamespace(t), t: t}
	netnstest.Must(t, h.AddVeth("eth0", newNamespace(t), "eth0"))
	must(t, h.Do(func() error {
		iface, err := net.InterfaceByName("eth0")
		if err == nil {
			h.claim = fmt.Sprint("@gorxe/interface/", iface.Index)
		}
		return err
	}))
	dir, err := os.MkdirTemp("", "run")
	must(t, err)
	usual := rundir.Dir
	rundir.Dir = dir
	t.Cleanup(func() {
		rundir.Dir = usual
		os.RemoveAll(dir)
	})
	return h
}

// start starts a daemon on the default socket, as the packaged service or by hand.
func (h *serviceHost) start(service bool, cfg Config) (d *Daemon, err error) {
	h.t.Setenv("RUNTIME_DIRECTORY", map[bool]string{true: rundir.Dir}[service])
	defer os.Unsetenv("RUNTIME_DIRECTORY")
	cfg.Socket, cfg.Device.Link.Namespace = ctlsock.Default, h.Path()
	if err = h.Do(func() error { d, err = Start(cfg); return err }); err == nil {
		h.t.Cleanup(func() { d.Close() })
	}
	return d, err
}

// take has another user bind a name, and listen unless backlog is negative.
func (h *serviceHost) take(name string, backlog int) (release func()) {
	var socket *os.File
	asStranger(h.t, h.Namespace, func() {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(h.t, err)
		socket = os.NewFile(uintptr(fd), name)
		must(h.t, unix.Bind(fd, &unix.SockaddrUnix{Name: name}))
		if backlog >= 0 {
			must(h.t, unix.Listen(fd, backlog))
		}
	})
	h.t.Cleanup(func() { socket.Close() })
	return func() { socket.Close() }
}

func TestServiceStartsThoughItsNamesAreTaken(t *testing.T) {
	for name, backlog := range map[string]int{"listening": 100, "backlog full": 0, "only bound": -1} {
		t.Run(name, func(t *testing.T) {
			h, onEth0 := newServiceHost(t), Config{Interfaces: []string{"eth0"}, Version: "service"}
			releases := []func(){h.take(ctlsock.Default, backlog), h.take(h.claim, backlog)}
			if backlog >= 0 {
				_, err := h.start(false, onEth0)
				wantError(t, err, "in use")
			}
			d, err := h.start(true, onEth0)
			must(t, err)
			for _, socket := range []string{"", ctlsock.Default} {
				must(t, h.Do(func() error {
					status, err := StatusCall().Ask(t.Context(), Target{Socket: socket}, None{}, nil)
					if err == nil && status.Version != "service" {
						t.Errorf("%q leads to %+v", socket, status)
					}
					return err
				}))
			}

			// The names are the service's even when they fall free.
			for _, release := range releases {
				release()
			}
			_, err = h.start(false, onEth0)
			wantError(t, err, "interface is in use")
			_, err = h.start(false, Config{Links: []link.Link{link.NewNetwork().AddHost("eth1")}})
			wantError(t, err, "control socket @gorxe/control is in use")

			// They are not in another network namespace.
			wantError(t, newNamespace(t).Do(func() error {
				_, err := StatusCall().Ask(t.Context(), Target{}, None{}, nil)
				return err
			}), "no daemon")

			must(t, d.Close())
			_, err = h.start(false, onEth0)
			must(t, err)
		})
	}
}

// Otherwise two devices would answer each packet.
func TestAStrangersUDPLinkYieldsToTheService(t *testing.T) {
	h := newServiceHost(t)
	var l *link.Socket
	var err error
	asStranger(t, h.Namespace, func() { l, err = link.Open("eth0", link.Config{Kind: link.KindUDP}) })
	must(t, err)
	dev, err := rxe.New(l, rxe.Config{})
	must(t, err)
	defer dev.Close()
	events := dev.NewEventQueue()
	defer events.Close()

	_, err = h.start(false, Config{Interfaces: []string{"eth0"}})
	wantError(t, err, "in use")
	_, err = h.start(true, Config{Interfaces: []string{"eth0"}})
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	for e := (rxe.Event{}); e.Type != rxe.EventDeviceFatal; {
		e, err = events.Get(ctx)
		must(t, err)
	}
}

func TestServiceYieldsToADaemon(t *testing.T) {
	h := newServiceHost(t)
	_, err := h.start(false, Config{Interfaces: []string{"eth0"}})
	must(t, err)
	_, err = h.start(true, Config{Interfaces: []string{"eth0"}})
	wantError(t, err, "interface is in use")
	_, err = h.start(true, Config{Links: []link.Link{link.NewNetwork().AddHost("eth1")}})
	wantError(t, err, "control socket @gorxe/control is in use")
}

func TestServiceReplacesStaleSockets(t *testing.T) {
	h := newServiceHost(t)
	for _, name := range []string{ctlsock.Default, h.claim} {
		must(t, h.Do(func() error {
			l, err := rundir.Listen(name)
			if err != nil {
				return err
			}
			l.SetUnlinkOnClose(false)
			return l.Close()
		}))
	}
	_, err := h.start(true, Config{Interfaces: []string{"eth0"}})
	must(t, err)
}
