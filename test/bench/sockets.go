//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/gorxe/gorxe/cm"
)

const connectPort = ":7001"

// printMedian repeats step for the length of a run, and prints its median time in microseconds.
func (h *helper) printMedian(step func() error) error {
	var times []float64
	for end := time.Now().Add(h.time); time.Now().Before(end); {
		begun := time.Now()
		if err := step(); err != nil {
			return err
		}
		times = append(times, time.Since(begun).Seconds()*1e6)
	}
	fmt.Println(median(times))
	return nil
}

// udpClient makes one Write for each datagram, of the size in the argument.
func (h *helper) udpClient() error {
	size, err := strconv.Atoi(h.args[0])
	if err = cmp.Or(err, h.dial()); err != nil {
		return err
	}
	conn, err := net.Dial("udp", h.server+connectPort)
	for end, message := time.Now().Add(h.time), make([]byte, size); err == nil && time.Now().Before(end); {
		_, err = conn.Write(message)
	}
	return err
}

// udpServer prints the rate at which they arrive.
func (h *helper) udpServer() error {
	conn, err := net.ListenPacket("udp", h.server+connectPort)
	if err != nil {
		return err
	}
	udp, _ := conn.(*net.UDPConn)
	if err := errors.Join(udp.SetReadBuffer(8<<20), h.accept()); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, h)
		_ = conn.SetReadDeadline(time.Now()) // it is open
	}()
	total, message := 0, make([]byte, 64<<10)
	for err == nil {
		var n int
		n, err = udp.Read(message)
		total += n
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	fmt.Println(gbitPerS(total, h.time))
	return nil
}

// connectClient prints the time to connect and close.
func (h *helper) connectClient() error {
	if err := h.dial(); err != nil {
		return err
	}
	m, err := openManager()
	if err != nil {
		return err
	}
	return h.printMedian(func() error {
		c, err := m.Dial(context.Background(), h.server+connectPort, cm.ConnConfig{})
		if err != nil {
			return err
		}
		return c.Close()
	})
}

func (h *helper) connectServer() error {
	m, err := openManager()
	if err != nil {
		return err
	}
	l, err := m.Listen(connectPort, cm.ListenConfig{})
	if err != nil {
		return err
	}
	return h.serveUntilDone(func() {
		if c, err := l.Accept(context.Background()); err == nil {
			<-c.Done()
			_ = c.Close() // the client reports a failure
		}
	})
}

// tcpConnectClient prints the time to connect, hear that the server has accepted, and close both ways.
func (h *helper) tcpConnectClient() error {
	if err := h.dial(); err != nil {
		return err
	}
	return h.printMedian(func() error {
		c, err := net.Dial("tcp", h.server+connectPort)
		if err != nil {
			return err
		}
		tcp, _ := c.(*net.TCPConn)
		_, err = c.Read(make([]byte, 1))
		err = cmp.Or(err, tcp.CloseWrite())
		_, closed := io.Copy(io.Discard, c)
		return errors.Join(err, closed, c.Close())
	})
}

func (h *helper) tcpConnectServer() error {
	l, err := net.Listen("tcp", h.server+connectPort)
	if err != nil {
		return err
	}
	return h.serveUntilDone(func() {
		if c, err := l.Accept(); err == nil { // the client reports a failure
			_, _ = c.Write([]byte{0})
			_, _ = io.Copy(io.Discard, c)
			_ = c.Close()
		}
	})
}

// serveUntilDone repeats serve until the client has ended.
func (h *helper) serveUntilDone(serve func()) error {
	if err := h.accept(); err != nil {
		return err
	}
	go func() {
		for {
			serve()
		}
	}()
	_, err := io.Copy(io.Discard, h)
	return err
}
