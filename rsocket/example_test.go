package rsocket_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rsocket"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}

// open returns the manager of a device at 192.0.2.1, on a network in memory. On a real
// interface the device comes from rxe.Attach("eth0", rxe.Config{}).
func open() (m *cm.Manager, stop func()) {
	dev := must(rxe.New(link.NewNetwork().AddHost("a", netip.MustParsePrefix("192.0.2.1/24")), rxe.Config{}))
	m = must(cm.New(cm.Config{}, dev))
	return m, func() { must(0, errors.Join(m.Close(), dev.Close())) }
}

// An echo server and its client.
func Example() {
	m, stop := open()
	defer stop()

	l := must(rsocket.Listen(m, ":7471"))
	defer l.Close()
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				io.Copy(c, c)
			}()
		}
	}()

	c := must(rsocket.Dial(context.Background(), m, "192.0.2.1:7471"))
	defer c.Close()
	fmt.Fprint(c, "hello")
	io.CopyN(os.Stdout, c, 5)
	// Output: hello
}

func Example_http() {
	m, stop := open()
	defer stop()

	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "you asked for", r.URL.Path)
	})}
	go server.Serve(must(rsocket.Listen(m, ":80")))
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return rsocket.Dial(ctx, m, addr) },
	}}
	defer client.CloseIdleConnections()
	response := must(client.Get("http://192.0.2.1/hello"))
	defer response.Body.Close()
	io.Copy(os.Stdout, response.Body)
	// Output: you asked for /hello
}

// A Read that meets its deadline leaves the connection usable.
func ExampleConn() {
	m, stop := open()
	defer stop()

	l := must(rsocket.Listen(m, ":7471"))
	defer l.Close()
	client := must(rsocket.Dial(context.Background(), m, "192.0.2.1:7471"))
	server := must(l.Accept())
	defer server.Close()

	server.SetReadDeadline(time.Now().Add(time.Millisecond))
	_, err := server.Read(make([]byte, 1))
	fmt.Println(errors.Is(err, os.ErrDeadlineExceeded))

	server.SetReadDeadline(time.Time{})
	fmt.Fprintln(client, "late")
	client.Close()
	io.Copy(os.Stdout, server)
	// Output:
	// true
	// late
}

// A server with many clients can limit its memory, and notice sooner that one is gone.
func ExampleConfig() {
	m, stop := open()
	defer stop()

	l := must(rsocket.Config{Buffer: 64 << 10, KeepAlive: 2 * time.Second}.Listen(m, "192.0.2.1:7471"))
	defer l.Close()
	fmt.Println(l.Addr())
	// Output: 192.0.2.1:7471
}

func ExampleConn_CloseWrite() {
	m, stop := open()
	defer stop()

	l := must(rsocket.Listen(m, ":7471"))
	defer l.Close()
	go func() {
		c := must(l.Accept())
		defer c.Close()
		fmt.Fprintln(c, must(io.Copy(io.Discard, c)), "bytes")
	}()

	c := must(rsocket.Dial(context.Background(), m, "192.0.2.1:7471"))
	defer c.Close()
	c.Write(make([]byte, 1_000_000))
	c.(*rsocket.Conn).CloseWrite()
	io.Copy(os.Stdout, c)
	// Output: 1000000 bytes
}
