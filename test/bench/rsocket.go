//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/gorxe/gorxe/rsocket"
)

func rsocketCases() []benchCase {
	bare := network{bare: true}
	return []benchCase{
		{
			name: "`rsocket` stream of 1 MiB writes", unit: gbit, network: bare,
			subject: helperPair("rsocket", "stream"), baseline: standalonePerf, against: "1 MiB WRITE", goal: 0.8,
		},
		{
			name: "`rsocket` round trip of 64 bytes", unit: "µs", network: bare,
			subject: helperPair("rsocket", "trips"), against: "SEND with LateAcks", goal: 1.3, atMost: true,
			baseline: func(t *bed) (sample, error) { return t.withPerfServer(gorxePerf("send", "--latency", "-s", "64")) },
		},
	}
}

// rsocketClient takes "stream" or "trips" as its argument, as rsocketServer does.
func (h *helper) rsocketClient() error {
	if err := h.dial(); err != nil {
		return err
	}
	m, err := openManager()
	if err != nil {
		return err
	}
	c, err := rsocket.Dial(context.Background(), m, h.server+connectPort)
	if err != nil {
		return err
	}
	if h.args[0] == "trips" {
		return errors.Join(h.ping(c), c.Close())
	}
	for end, data := time.Now().Add(h.time), touched(1<<20); err == nil && time.Now().Before(end); {
		_, err = c.Write(data)
	}
	return errors.Join(err, c.Close())
}

// touched returns memory that has pages of its own.
func touched(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i)
	}
	return b
}

func (h *helper) rsocketServer() error {
	m, err := openManager()
	if err != nil {
		return err
	}
	l, err := rsocket.Listen(m, connectPort)
	if err != nil {
		return err
	}
	if err := h.accept(); err != nil {
		return err
	}
	c, err := l.Accept()
	if err != nil {
		return err
	}
	if h.args[0] == "trips" {
		return errors.Join(pong(c), c.Close())
	}
	return errors.Join(printRate(c), c.Close())
}

// printRate reads to the end of the stream.
func printRate(c net.Conn) error {
	for begun, total, data := time.Now(), 0, make([]byte, 1<<20); ; {
		n, err := c.Read(data)
		if total += n; errors.Is(err, io.EOF) {
			fmt.Println(gbitPerS(total, time.Since(begun)))
			return nil
		} else if err != nil {
			return err
		}
	}
}
