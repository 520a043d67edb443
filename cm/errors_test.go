package cm_test

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

func TestDialFailsAsPackageNetDoes(t *testing.T) {
	deadline := []error{context.DeadlineExceeded, os.ErrDeadlineExceeded}
	standard := append([]error{
		syscall.ECONNREFUSED, syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENETDOWN,
		syscall.EADDRNOTAVAIL, syscall.EINVAL, syscall.ENODEV, net.ErrClosed, context.Canceled,
	}, deadline...)
	silent := func(_, b *host) { b.fault("drop") }
	for name, c := range map[string]struct {
		address   string
		prepare   func(a, b *host)
		cfg       cm.ConnConfig
		patience  time.Duration
		cancelled bool
		is        []error
		timeout   bool
	}{
		"refused":                  {is: []error{syscall.ECONNREFUSED}},
		"silence":                  {prepare: silent, is: []error{syscall.ETIMEDOUT}, timeout: true},
		"silence until a deadline": {prepare: silent, patience: time.Second, is: append(deadline, syscall.ETIMEDOUT), timeout: true},
		"no neighbour":             {address: "192.0.2.9:7", is: []error{syscall.EHOSTUNREACH}},
		"none until a deadline":    {address: "192.0.2.9:7", patience: time.Second, is: append(deadline, syscall.EHOSTUNREACH), timeout: true},
		"no route":                 {address: "198.51.100.1:7", is: []error{syscall.ENETUNREACH}},
		"link down":                {prepare: func(a, _ *host) { a.fault("link-down") }, is: []error{syscall.ENETDOWN}},
		"a foreign source":         {cfg: cm.ConnConfig{LocalAddr: netip.MustParseAddrPort("192.0.2.9:0")}, is: []error{syscall.EADDRNOTAVAIL}},
		"no port":                  {address: "192.0.2.2", is: []error{syscall.EINVAL}},
		"no such name":             {address: "nowhere:7"},
		"cancelled":                {cancelled: true, is: []error{context.Canceled}},
		"no device":                {prepare: func(a, _ *host) { check(a.RemoveDevice(a.dev)) }, is: []error{syscall.ENODEV}},
		"closed":                   {prepare: func(a, _ *host) { a.Close() }, is: []error{net.ErrClosed}},
		"closed, with a name":      {address: "nowhere:7", prepare: func(a, _ *host) { a.Close() }, is: []error{net.ErrClosed}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				if c.prepare != nil {
					c.prepare(a, b)
				}
				ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(c.patience, time.Hour))
				defer cancel()
				if c.cancelled {
					cancel()
				}
				_, err := a.Dial(ctx, cmp.Or(c.address, serverAddress), c.cfg)
				if e, ok := err.(net.Error); !ok || e.Timeout() != c.timeout || os.IsTimeout(err) != c.timeout { //nolint:errorlint // as net/http does
					w.t.Errorf("%T %v: want a net.Error whose Timeout is %v", err, err, c.timeout)
				}
				for _, kind := range standard {
					equal(w.t, "whether it is "+kind.Error(), errors.Is(err, kind), slices.Contains(c.is, kind))
				}
			})
		})
	}
}

func TestListenFailsAsPackageNetDoes(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		l := must(a.Listen(":7", cm.ListenConfig{}))
		_, err := a.Listen(":7", cm.ListenConfig{})
		fails(w.t, err, syscall.EADDRINUSE, "in use")
		_, err = a.Listen("192.0.2.9:8", cm.ListenConfig{})
		fails(w.t, err, syscall.EADDRNOTAVAIL, "192.0.2.9")

		time.AfterFunc(time.Second, func() { l.Close() })
		for range 2 { // while it waits, and afterwards
			_, err = l.Accept(w.t.Context())
			fails(w.t, err, net.ErrClosed, "is closed")
		}
		_, err = l.Next(w.t.Context())
		fails(w.t, err, net.ErrClosed, "is closed")
	})
}

func TestConnFailsAsPackageNetDoes(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		client, _ := pair(a, b, serverAddress, cm.ConnConfig{}, cm.ConnConfig{})
		b.fault("drop")
		check(client.QP().PostSend(rxe.SendWR{}))
		fails(w.t, completion(w.t, client.CQ()).Err, syscall.ETIMEDOUT, "no reply")
		fails(w.t, client.Err(), syscall.ETIMEDOUT, "no reply")
		fails(w.t, client.Disconnect(w.t.Context()), syscall.ETIMEDOUT, "disconnection request")

		check(client.Close())
		a.untidy = true // it uses what it has closed
		fails(w.t, client.QP().PostSend(rxe.SendWR{}), net.ErrClosed, "closed")
		_, err := client.CQ().Wait(w.t.Context(), make([]rxe.WC, 1))
		fails(w.t, err, net.ErrClosed, "closed")
	})
}
