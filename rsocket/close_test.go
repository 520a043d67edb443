package rsocket

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// takes checks that f succeeds, and how long that takes.
func (w *world) takes(want time.Duration, f func() error) {
	w.t.Helper()
	start := time.Now()
	if w.must(f()); time.Since(start) != want {
		w.t.Errorf("that took %v, not %v", time.Since(start), want)
	}
}

func TestExitRightAfterClose(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		client, server := w.pair(Config{})
		w.client.AddFault("drop for=1s")
		data := noise(50_000)
		w.must(errors.Join(second(client.Write(data)), client.Close()))
		w.client.Crash()
		time.Sleep(time.Hour)
		w.fails(second(server.Write(data)), "write", syscall.EPIPE)
		w.reads(server, data)
		w.must(server.Close())
	})
}

func TestExitWaitsForClosedStreams(t *testing.T) {
	for name, exit := range map[string]func(*cm.Manager, *rxe.Device) error{
		"the manager closes":    func(m *cm.Manager, _ *rxe.Device) error { return m.Close() },
		"the device closes":     func(_ *cm.Manager, dev *rxe.Device) error { return dev.Close() },
		"the device is removed": (*cm.Manager).RemoveDevice,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				// rxetest would report a device that closes before its manager.
				w, network := &world{t: t}, link.NewNetwork()
				open := func(name, addr string) (*cm.Manager, *rxe.Device, *fault.Link) {
					faults := fault.Wrap(network.AddHost(name, netip.MustParsePrefix(addr)))
					dev, err := rxe.New(faults, rxe.Config{NoProbes: true})
					w.must(err)
					m, err := cm.New(cm.Config{}, dev)
					w.must(err)
					t.Cleanup(func() { w.must(errors.Join(m.Close(), dev.Close())) })
					return m, dev, faults
				}
				m, dev, faults := open("client", "192.0.2.1/24")
				peer, _, _ := open("server", "192.0.2.2/24")
				l, err := Listen(peer, port)
				w.must(err)
				defer l.Close()
				client, server := w.keep(Dial(t.Context(), m, "192.0.2.2"+port)), w.keep(l.Accept())

				data := noise(50_000)
				w.must(second(client.Write(data)))
				time.Sleep(closeWait / 2)
				w.must(second(faults.Add(fault.Rule{Action: fault.Drop, For: time.Second})))
				w.takes(closeWait/2, client.Close)
				w.must(exit(m, dev))
				w.reads(server, data)
			})
		})
	}
}

func TestCloseDoesNotWaitForADeadPeerThatHasTheData(t *testing.T) {
	for name, c := range map[string]struct {
		inBubble    bool
		pause, want time.Duration
	}{
		"right after a Write": {pause: closeWait / 2, want: closeWait / 2},
		"after a timeout":     {pause: time.Second},
		"in a bubble":         {inBubble: true},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, w *world) {
				client, _ := w.pair(Config{})
				client.inBubble = c.inBubble
				w.must(second(client.Write([]byte("x"))))
				time.Sleep(c.pause)
				w.server.Crash()
				w.takes(c.want, client.Close)
				if time.Sleep(5 * time.Second); len(w.client.CM().IDs()) != 0 {
					t.Errorf("%+v is still open", w.client.CM().IDs())
				}
			})
		})
	}
}

func TestCloseReportsLostData(t *testing.T) {
	for _, pause := range []time.Duration{0, time.Second, 5 * time.Second} {
		inBubble(t, func(t *testing.T, w *world) {
			client, _ := w.pair(Config{})
			w.server.Crash()
			start := time.Now()
			w.must(second(client.Write([]byte("x"))))
			time.Sleep(pause)
			err := client.Close()
			if w.fails(err, "close", syscall.ETIMEDOUT); time.Since(start) > 5*time.Second || !strings.Contains(err.Error(), "may not have arrived") {
				t.Errorf("after %v: %v", time.Since(start), err)
			}
		})
	}
}

func TestCrashDoesNotWaitForAClose(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		client, _ := w.pair(Config{})
		w.takes(0, client.Close)
		w.takes(0, func() error { w.client.Crash(); return nil })
	})
}

func TestCloseEndsEveryCallAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		client, _ := w.pair(Config{})
		w.server.Crash()
		read := func() error { return second(client.Read(make([]byte, 1))) }
		write := func() error { return second(client.Write(make([]byte, 1<<20))) }
		reading, writing, start := later(read), later(write), time.Now()
		closing := later(client.Close)
		w.fails(<-reading, "read", net.ErrClosed)
		w.fails(<-writing, "write", net.ErrClosed)
		w.fails(read(), "read", net.ErrClosed)
		w.fails(write(), "write", net.ErrClosed)
		w.fails(client.Close(), "close", net.ErrClosed)
		w.fails(client.CloseWrite(), "close", net.ErrClosed)
		if w.fails(client.SetDeadline(start), "set", net.ErrClosed); time.Since(start) != 0 {
			t.Errorf("that took %v", time.Since(start))
		}
		w.fails(<-closing, "close", syscall.ETIMEDOUT)
	})
}
