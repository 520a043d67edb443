//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/testbed"
)

const (
	idlePort  = ":7000"
	idleDepth = 16
)

// idleConfig gives each connection its own PD, CQ and MR, and fills its receive queue.
func idleConfig() cm.ConnConfig {
	buf := make([]byte, 64)
	return cm.ConnConfig{QP: rxe.QPConfig{SendDepth: idleDepth, RecvDepth: idleDepth}, Setup: func(c *cm.Conn) error {
		mr, err := c.RegisterMR(buf, rxe.AccessLocalWrite)
		for i := 0; err == nil && i < idleDepth; i++ {
			err = c.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, len(buf))}})
		}
		return err
	}}
}

func openManager() (*cm.Manager, error) {
	dev, err := rxe.Open(iface, rxe.Config{})
	if err != nil {
		return nil, err
	}
	return cm.New(cm.Config{}, dev)
}

func (h *helper) idleClient() error {
	if err := h.dial(); err != nil {
		return err
	}
	mgr, err := openManager()
	if err != nil {
		return err
	}
	cfg := idleConfig()
	return h.measureIdle(func() (*cm.Conn, error) { return mgr.Dial(context.Background(), h.server+idlePort, cfg) })
}

func (h *helper) idleServer() error {
	mgr, err := openManager()
	if err != nil {
		return err
	}
	l, err := mgr.Listen(idlePort, cm.ListenConfig{Conn: idleConfig()})
	if err == nil {
		err = h.accept()
	}
	if err == nil {
		err = h.measureIdle(func() (*cm.Conn, error) { return l.Accept(context.Background()) })
	}
	if err == nil {
		_, err = io.Copy(io.Discard, h)
	}
	return err
}

// measureIdle makes the number of connections in the first argument, and prints
// the figure that the second names.
func (h *helper) measureIdle(connect func() (*cm.Conn, error)) error {
	n, err := strconv.Atoi(h.args[0])
	if err != nil {
		return err
	}
	conns := make([]*cm.Conn, n+1)
	if conns[n], err = connect(); err != nil { // which waits for the other end, and for ARP
		return err
	}
	memory, begun := ownKiB(), time.Now()
	for i := range n {
		if conns[i], err = connect(); err != nil {
			return err
		}
	}
	switch h.args[1] {
	case "setup":
		fmt.Println(time.Since(begun).Seconds() * 1e6 / float64(n))
	case "memory":
		fmt.Println((ownKiB() - memory) / float64(n))
	case "cpu":
		runtime.GC()
		before := ownCPU()
		time.Sleep(h.time)
		fmt.Println(100 * (ownCPU() - before).Seconds() / h.time.Seconds())
	}
	runtime.KeepAlive(conns)
	return nil
}

func ownKiB() float64 {
	debug.FreeOSMemory()
	kib, _ := testbed.MemoryKiB(os.Getpid(), "VmRSS") // a process can read its own
	return kib
}

func ownCPU() time.Duration {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &ts) // the clock always exists
	return time.Duration(ts.Nano())
}
