//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/mdlayher/packet"
)

const (
	helperArg = "helper"
	iface     = "eth0"
	tcpPort   = "5202"

	naivePayload = 1024
	// naiveFrame is as long as a RoCE frame with that payload, under an EtherType for experiments.
	naiveFrame     = naivePayload + 58
	naiveEtherType = 0x88b5
)

// helper is one end of a measurement, run in a process of its own. Its TCP
// connection to the other end is the measured one, or says when to start and stop.
type helper struct {
	net.Conn
	server string
	time   time.Duration
	args   []string
}

func runHelper(name string, args []string) (err error) {
	h := helper{server: args[0], args: args[2:]}
	if h.time, err = time.ParseDuration(args[1]); err != nil {
		return err
	}
	all := map[string]func() error{
		"attached": h.attached, "copy": h.copy, "explore": h.explore, "memory": h.inMemory, "register": h.register,

		"connect-client": h.connectClient, "connect-server": h.connectServer,
		"idle-client": h.idleClient, "idle-server": h.idleServer,
		"naive-client": h.naiveClient, "naive-server": h.naiveServer,
		"pingpong-client": h.pingpongClient, "pingpong-server": h.pingpongServer,
		"rsocket-client": h.rsocketClient, "rsocket-server": h.rsocketServer,
		"tcpconnect-client": h.tcpConnectClient, "tcpconnect-server": h.tcpConnectServer,
		"udp-client": h.udpClient, "udp-server": h.udpServer,
	}
	for program := range verbsPrograms {
		all[program+"-client"] = func() error { return h.onInterface(program, true) }
		all[program+"-server"] = func() error { return h.onInterface(program, false) }
	}
	return all[name]()
}

func (h *helper) dial() (err error) {
	h.Conn, err = net.Dial("tcp", net.JoinHostPort(h.server, tcpPort))
	return err
}

func (h *helper) accept() error {
	l, err := net.Listen("tcp", net.JoinHostPort(h.server, tcpPort))
	if err != nil {
		return err
	}
	defer l.Close()
	h.Conn, err = l.Accept()
	return err
}

func (h *helper) pingpongClient() error {
	if err := h.dial(); err != nil {
		return err
	}
	return h.ping(h.Conn)
}

// ping prints the median round trip of 64 bytes, in microseconds.
func (h *helper) ping(c net.Conn) error {
	message := make([]byte, 64)
	return h.printMedian(func() error {
		if _, err := c.Write(message); err != nil {
			return err
		}
		_, err := io.ReadFull(c, message)
		return err
	})
}

func (h *helper) pingpongServer() error {
	if err := h.accept(); err != nil {
		return err
	}
	return pong(h.Conn)
}

func pong(c net.Conn) error {
	for message := make([]byte, 64); ; {
		if _, err := io.ReadFull(c, message); err != nil {
			return nil //nolint:nilerr // the client is done
		}
		if _, err := c.Write(message); err != nil {
			return err
		}
	}
}

func listenPacket() (*packet.Conn, error) {
	ifi, err := net.InterfaceByName(iface)
	if err != nil {
		return nil, err
	}
	return packet.Listen(ifi, packet.Datagram, naiveEtherType, nil)
}

// naiveClient makes one WriteTo for each packet, and does nothing else.
func (h *helper) naiveClient() error {
	conn, err := listenPacket()
	if err = errors.Join(err, h.dial()); err != nil {
		return err
	}
	frame, to := make([]byte, naiveFrame-14), &packet.Addr{HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 2}}
	for end := time.Now().Add(h.time); err == nil && time.Now().Before(end); {
		_, err = conn.WriteTo(frame, to)
	}
	return err
}

// naiveServer prints the millions of packets that arrive in a second.
func (h *helper) naiveServer() error {
	conn, err := listenPacket()
	if err = errors.Join(err, h.accept()); err != nil {
		return err
	}
	n, frame := 0, make([]byte, naiveFrame)
	for err = conn.SetReadDeadline(time.Now().Add(h.time + 200*time.Millisecond)); err == nil; n++ {
		_, _, err = conn.ReadFrom(frame)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	fmt.Println(float64(n) / h.time.Seconds() / 1e6)
	return nil
}
