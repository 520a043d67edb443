// This example serves a directory by HTTP over RDMA, and fetches from such a server.
//
//	go build -o rhttp ./examples/http
//	gorxe exec -- sh -ec './rhttp serve docs & gorxe wait listening 8080
//		./rhttp get http://127.0.0.1:8080/concepts.md; kill $!'
//
// Outside gorxe exec, GORXE_INTERFACE names the interface to use.
package main

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rsocket"
	"github.com/gorxe/gorxe/rxe"
)

func serve(m *cm.Manager, dir string) error {
	l, err := rsocket.Listen(m, ":8080")
	if err != nil {
		return err
	}
	server := http.Server{Handler: http.FileServer(http.Dir(dir)), ReadHeaderTimeout: time.Minute}
	return server.Serve(l)
}

func get(m *cm.Manager, url string) error {
	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return rsocket.Dial(ctx, m, addr) },
	}}
	defer client.CloseIdleConnections()
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}

func run(args []string) error {
	commands := map[string]func(*cm.Manager, string) error{"serve": serve, "get": get}
	if len(args) != 2 || commands[args[0]] == nil {
		return errors.New("usage: rhttp serve DIRECTORY | rhttp get URL")
	}
	dev, err := rxe.Attach("", rxe.Config{})
	if err != nil {
		return err
	}
	defer dev.Close()
	m, err := cm.New(cm.Config{}, dev)
	if err != nil {
		return err
	}
	defer m.Close()
	return commands[args[0]](m, args[1])
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}
