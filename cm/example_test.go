package cm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// twoHosts returns the managers of 192.0.2.1 and 192.0.2.2 on a network in
// memory. On a real interface, a device comes from rxe.Open.
func twoHosts() (client, server *cm.Manager, stop func()) {
	network := link.NewNetwork()
	a := must(rxe.New(network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24")), rxe.Config{}))
	b := must(rxe.New(network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24")), rxe.Config{}))
	client, server = must(cm.New(cm.Config{}, a)), must(cm.New(cm.Config{}, b))
	return client, server, func() { check(errors.Join(client.Close(), server.Close(), a.Close(), b.Close())) }
}

func Example() {
	ctx := context.Background()
	client, server, stop := twoHosts()
	defer stop()

	// The server posts a receive on each connection before the client can send.
	listener := must(server.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{
		Setup: func(c *cm.Conn) error {
			mr, err := c.RegisterMR(make([]byte, 64), rxe.AccessLocalWrite)
			if err != nil {
				return err
			}
			return c.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, mr.Len())}})
		},
	}}))
	defer listener.Close()

	go func() {
		conn := must(client.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{}))
		defer conn.Close()
		check(conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")}))
		must(conn.CQ().Wait(ctx, make([]rxe.WC, 1)))
	}()

	conn := must(listener.Accept(ctx))
	defer conn.Close()
	wc := make([]rxe.WC, 1)
	must(conn.CQ().Wait(ctx, wc))
	message := make([]byte, wc[0].ByteLen)
	must(conn.MRs()[0].ReadAt(message, 0))
	fmt.Printf("%s from %v\n", message, conn.RemoteAddr().Addr())

	<-conn.Done()
	fmt.Println(errors.Is(conn.Err(), cm.ErrDisconnected))
	// Output:
	// hello from 192.0.2.1
	// true
}

// Next lets a server look at a request before it answers.
func ExampleListener_Next() {
	ctx := context.Background()
	client, server, stop := twoHosts()
	defer stop()

	listener := must(server.Listen(":7174", cm.ListenConfig{}))
	defer listener.Close()
	go func() {
		request := must(listener.Next(ctx))
		check(request.Reject(fmt.Appendf(nil, "%s is too old", request.PrivateData()[:2])))
	}()

	_, err := client.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{PrivateData: []byte("v1")})
	fmt.Println(err)
	if reject, ok := errors.AsType[*cm.RejectError](err); ok {
		fmt.Println(strings.TrimRight(string(reject.PrivateData), "\x00"))
	}
	// Output:
	// rejected by 192.0.2.2:7174: refused by the program (reason 28)
	// v1 is too old
}

// An ID has the calls and events of librdmacm. This one finds the QP of a datagram service.
func ExampleID() {
	ctx := context.Background()
	client, server, stop := twoHosts()
	defer stop()

	requests := server.NewQueue()
	listener := must(server.NewIDIn(requests, mad.PortSpaceUDP, rxe.UD))
	defer listener.Close()
	check(listener.Bind(netip.MustParseAddrPort("0.0.0.0:7174")))
	check(listener.Listen(0))
	go func() {
		request := must(requests.Get(ctx)).ID
		check(request.Accept(&cm.ConnParam{QPN: 42}))
		check(request.Close())
	}()

	events := client.NewQueue()
	id := must(client.NewIDIn(events, mad.PortSpaceUDP, rxe.UD))
	defer id.Close()
	check(id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort("192.0.2.2:7174"), 0))
	for {
		e := must(events.Get(ctx))
		fmt.Println(e)
		switch e.Type {
		case cm.EventAddrResolved:
			check(id.ResolveRoute())
		case cm.EventRouteResolved:
			check(id.Connect(nil))
		default:
			fmt.Printf("QP %d at %v\n", e.UD.QPN, e.UD.AH.Dest)
			return
		}
	}
	// Output:
	// ADDR_RESOLVED
	// ROUTE_RESOLVED
	// ESTABLISHED
	// QP 42 at 192.0.2.2
}

// A manager serves the devices of one host, and may get more at any time.
func ExampleManager() {
	dev := must(rxe.New(link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24")), rxe.Config{}))
	defer dev.Close()

	m, err := cm.New(cm.Config{}, dev)
	if err != nil {
		log.Panic(err)
	}
	defer m.Close()

	defer must(m.Listen("192.0.2.1:7174", cm.ListenConfig{})).Close()
	for _, id := range m.IDs() {
		fmt.Println(id.State, id.Local)
	}
	// Output: LISTEN 192.0.2.1:7174
}

// Dial fails with the errors of package net.
func ExampleManager_Dial() {
	m, _, stop := twoHosts()
	defer stop()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err := m.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{})
	fmt.Println("refused:", errors.Is(err, syscall.ECONNREFUSED))
	if e, ok := errors.AsType[net.Error](err); ok {
		fmt.Println("timed out:", e.Timeout())
	}
	// Output:
	// refused: true
	// timed out: false
}

// A server has the loop of one for TCP.
func ExampleListener() {
	ctx := context.Background()
	client, m, stop := twoHosts()
	defer stop()

	listener := must(m.Listen(":7174", cm.ListenConfig{}))
	handle := func(conn *cm.Conn) {
		fmt.Println("a connection from", conn.RemoteAddr().Addr())
		conn.Close()
	}
	go func() {
		conn := must(client.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{}))
		<-conn.Done()
		check(errors.Join(conn.Close(), listener.Close()))
	}()

	for {
		conn, err := listener.Accept(ctx)
		if err != nil {
			fmt.Println(errors.Is(err, net.ErrClosed))
			return
		}
		go handle(conn)
	}
	// Output:
	// a connection from 192.0.2.1
	// true
}

// A connection has a QP that is ready, and a CQ for it.
func ExampleConn() {
	ctx := context.Background()
	m, server, stop := twoHosts()
	defer stop()
	listener := must(server.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(c *cm.Conn) error {
		mr := must(c.RegisterMR(make([]byte, 64), rxe.AccessLocalWrite))
		return c.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, mr.Len())}})
	}}}))
	go listener.Accept(ctx) // the manager closes what is left

	conn, err := m.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{})
	check(err)
	defer conn.Close()
	err = conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")})
	check(err)
	wcs := make([]rxe.WC, 1)
	must(conn.CQ().Wait(ctx, wcs))
	fmt.Println(wcs[0].Status, conn.Disconnect(ctx))
	// Output: SUCCESS <nil>
}

// An idle connection notices that its peer is gone.
func ExampleConn_keepAlive() {
	ctx := context.Background()
	m, server, stop := twoHosts()
	defer stop()
	listener := must(server.Listen(":7174", cm.ListenConfig{}))
	go func() {
		must(listener.Accept(ctx))
		server.Devices()[0].Close() // as in a crash, the peer is not told
	}()

	conn, err := m.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{KeepAlive: 100 * time.Millisecond})
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	<-conn.Done()
	fmt.Println(errors.Is(conn.Err(), syscall.ETIMEDOUT))
	// Output: true
}

// A server can answer each request on terms of its own.
func ExampleRequest() {
	ctx := context.Background()
	client, server, stop := twoHosts()
	defer stop()

	listener := must(server.Listen(":7174", cm.ListenConfig{}))
	defer listener.Close()
	accepted := make(chan *cm.Conn)
	go func() {
		request := must(listener.Next(ctx))
		greeting := fmt.Appendf(nil, "hello, %v", request.RemoteAddr().Addr())
		accepted <- must(request.Accept(ctx, cm.ConnConfig{PrivateData: greeting}))
	}()

	conn := must(client.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{}))
	fmt.Println(strings.TrimRight(string(conn.PrivateData()), "\x00"))
	check(errors.Join((<-accepted).Close(), conn.Close()))
	// Output: hello, 192.0.2.1
}

// Ready lets a program wait for events among other things.
func ExampleQueue() {
	m, _, stop := twoHosts()
	defer stop()

	events := m.NewQueue()
	defer events.Close()
	id := must(m.NewID(events))
	defer id.Close()
	check(id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort("192.0.2.2:7174"), 0))

	for {
		select {
		case <-events.Ready():
			if e, ok, _ := events.Poll(); ok {
				fmt.Println(e.Type, e.ID.LocalAddr().Addr())
				return
			}
		case <-time.After(time.Minute):
			return
		}
	}
	// Output: ADDR_RESOLVED 192.0.2.1
}
