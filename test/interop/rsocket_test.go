//go:build interop && linux

package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rsocket"
	"github.com/gorxe/gorxe/rxetest"
	"github.com/gorxe/gorxe/test/rig"
)

// rsocketBed is package rsocket on one host, and librdmacm's programs on another.
type rsocketBed struct {
	ctx         context.Context
	mgr         *cm.Manager
	here, there netip.Addr
	port        int
	scratch     string // a directory there whose files can be mapped for writing
	// start runs a command line there. Its result waits for the program's success, and returns its output.
	start func(t *testing.T, command string, listens bool) func() string
}

// connect starts a program, which either serves or is a client, and returns the connection with it.
func (b *rsocketBed) connect(t *testing.T, cfg rsocket.Config, command string, serves bool) (c net.Conn, finish func() string) {
	t.Helper()
	b.port++
	command = fmt.Sprintf("%s -p %d", command, b.port)
	var err error
	if serves {
		finish = b.start(t, command, true)
		c, err = cfg.Dial(b.ctx, b.mgr, netip.AddrPortFrom(b.there, uint16(b.port)).String())
	} else {
		l, failed := cfg.Listen(b.mgr, fmt.Sprint(":", b.port))
		orFatal(t, failed)
		defer l.Close()
		defer context.AfterFunc(b.ctx, func() { l.Close() })()
		finish = b.start(t, command, false)
		c, err = l.Accept()
	}
	orFatal(t, err)
	t.Cleanup(func() { c.Close() })
	deadline, _ := b.ctx.Deadline()
	c.SetDeadline(deadline)
	return c, finish
}

// rstreamCase is a run of rstream: iterations, in each of which each side sends count messages.
type rstreamCase struct {
	size, count, iterations int
	flags                   string
	cfg                     rsocket.Config
	// pause awaits a keep-alive before the last message, and halfClose follows that message.
	pause, halfClose bool
}

var rstreamCases = map[string]rstreamCase{
	"round trips":                {size: 64, count: 1, iterations: 60, halfClose: true},
	"more messages than credits": {size: 3, count: 900, iterations: 1},
	"long messages":              {size: 300_001, count: 2, iterations: 1},
	"keep-alives":                {size: 64, count: 1, iterations: 1, flags: "-k 1", pause: true},
	"small odd buffers":          {size: 5000, count: 2, iterations: 2, flags: "-B 2049", cfg: rsocket.Config{Buffer: 3333}},
}

// rstream plays the other side. With -T verify, each direction's bytes count upwards.
func (b *rsocketBed) rstream(t *testing.T, rc rstreamCase, serves bool) {
	command := fmt.Sprintf("rstream -T verify -T blocking -S %d -C %d -I %d %s", rc.size, rc.count, rc.iterations, rc.flags)
	if !serves {
		command += " -s " + b.here.String()
	} else if b.there.Is6() {
		command += " -b ::"
	}
	c, finish := b.connect(t, rc.cfg, command, serves)
	var sent, received byte
	counting := func(next *byte, size int) []byte {
		data := make([]byte, size)
		for i := range data {
			data[i], *next = *next, *next+1
		}
		return data
	}
	send := func(size, count int, last bool) {
		if last && rc.pause {
			time.Sleep(200 * time.Millisecond) // for the last ACK
			dev := b.mgr.Devices()[0]
			before := dev.Counters().PacketsReceived
			rig.Eventually(t, "rstream sends a keep-alive", func() bool { return dev.Counters().PacketsReceived > before })
		}
		for range count {
			_, err := c.Write(counting(&sent, size))
			orFatal(t, err)
		}
		if last && rc.halfClose {
			orFatal(t, c.(*rsocket.Conn).CloseWrite())
		}
	}
	exchange := func(size, count int, last bool) {
		if serves {
			send(size, count, last)
		}
		got := make([]byte, size*count)
		if n, err := io.ReadFull(c, got); err != nil || !bytes.Equal(got, counting(&received, len(got))) {
			t.Fatalf("got %d of %d bytes, or wrong ones: %v", n, len(got), err)
		}
		if !serves {
			send(size, count, last)
		}
	}
	exchange(16, 1, false)
	for i := range rc.iterations {
		exchange(rc.size, rc.count, i == rc.iterations-1)
	}
	// rstream ends with rshutdown. As a client it gets our last data only if Close delivers that.
	if serves {
		if n, err := c.Read(make([]byte, 1)); n != 0 || !errors.Is(err, io.EOF) {
			t.Errorf("at the end: %d bytes and %v", n, err)
		}
	}
	orFatal(t, c.Close())
	if out := finish(); !strings.Contains(out, "custom") || strings.Contains(out, "failed") {
		t.Errorf("rstream says:\n%s", out)
	}
}

// rcopyHeader starts each of rcopy's requests and answers, in the host's byte order.
type rcopyHeader struct {
	Version, Command uint8
	Length           uint16 // of the header and the arguments
	Value            uint32 // a file's mode, or in an answer errno
	ID               uint64
}

const (
	rcopyOpen, rcopyClose, rcopyWrite = 1, 2, 3
	rcopyAnswer                       = 0x80
	rcopyHeaderLen                    = 16
)

// rcopyFile makes a file that both hosts can read.
func rcopyFile(t *testing.T) (data []byte, path string) {
	data, path = make([]byte, 700_003), filepath.Join(rig.Dir(t), "original")
	rand.NewChaCha8([32]byte{}).Read(data)
	orFatal(t, os.WriteFile(path, data, 0o644))
	return data, path
}

func (b *rsocketBed) rcopyTo(t *testing.T) {
	data, original := rcopyFile(t)
	path := filepath.Join(b.scratch, "copy")
	c, _ := b.connect(t, rsocket.Config{}, "rcopy", true)
	ask := func(command uint8, arguments, rest []byte) {
		h := rcopyHeader{Command: command, Length: uint16(rcopyHeaderLen + len(arguments)), Value: 0o644}
		orFatal(t, binary.Write(c, binary.NativeEndian, h))
		_, err := c.Write(append(arguments, rest...))
		orFatal(t, errors.Join(err, binary.Read(c, binary.NativeEndian, &h)))
		// The answer to a write has its length in place of 0.
		if h.Command != command|rcopyAnswer || command != rcopyWrite && h.Value != 0 {
			t.Fatalf("the answer to %d is %+v", command, h)
		}
	}
	ask(rcopyOpen, []byte(path+"\x00"), nil)
	ask(rcopyWrite, binary.NativeEndian.AppendUint64(nil, uint64(len(data))), data)
	ask(rcopyClose, nil, nil)
	// The server answers the end of our stream with that of its own.
	orFatal(t, c.(*rsocket.Conn).CloseWrite())
	if rest, err := io.ReadAll(c); len(rest) != 0 || err != nil {
		t.Errorf("at the end: %q and %v", rest, err)
	}
	b.start(t, fmt.Sprint("cmp ", original, " ", path), false)()
}

func (b *rsocketBed) rcopyFrom(t *testing.T) {
	data, path := rcopyFile(t)
	c, finish := b.connect(t, rsocket.Config{}, fmt.Sprintf("rcopy %s %v:copy", path, b.here), false)
	var got bytes.Buffer
	for {
		var h rcopyHeader
		err := binary.Read(c, binary.NativeEndian, &h)
		if errors.Is(err, io.EOF) {
			break
		}
		orFatal(t, err)
		arguments := make([]byte, h.Length-rcopyHeaderLen)
		if _, err = io.ReadFull(c, arguments); err == nil && h.Command == rcopyWrite {
			_, err = io.CopyN(&got, c, int64(binary.NativeEndian.Uint64(arguments)))
		}
		orFatal(t, errors.Join(err, binary.Write(c, binary.NativeEndian, rcopyHeader{Command: h.Command | rcopyAnswer, Length: rcopyHeaderLen})))
	}
	if out := finish(); !bytes.Equal(got.Bytes(), data) || !strings.Contains(out, fmt.Sprint(len(data), " bytes in")) {
		t.Errorf("got %d bytes, and rcopy says:\n%s", got.Len(), out)
	}
}

func (b *rsocketBed) inBothRoles(t *testing.T, name string, rc rstreamCase) {
	t.Run(name+" with a server", func(t *testing.T) { b.rstream(t, rc, true) })
	t.Run(name+" with a client", func(t *testing.T) { b.rstream(t, rc, false) })
}

func (b *rsocketBed) all(t *testing.T) {
	for name, rc := range rstreamCases {
		b.inBothRoles(t, name, rc)
	}
	t.Run("rcopy's server", b.rcopyTo)
	t.Run("rcopy's client", b.rcopyFrom)
}

func rsocketOnKernel(t *testing.T) (*rsocketBed, *rig.Rig) {
	r := rig.Shared(t)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	b := &rsocketBed{ctx: ctx, mgr: newManagedEnd(t, r).mgr, here: rig.HostIPv4, there: rig.GuestIPv4, port: 7600}
	b.scratch = strings.TrimSpace(r.Guest.Run(t, "mktemp -d"))
	b.start = func(t *testing.T, command string, listens bool) func() string {
		p := r.Guest.Start(t, "exec %s 2>&1", command)
		if listens {
			r.WaitListening(t, b.port)
		}
		return func() string { return p.Succeed(t) }
	}
	return b, r
}

func rsocketUnderExec(t *testing.T) (*rsocketBed, *rxetest.Network) {
	n := rxetest.NewNetwork(t)
	here, there := n.AddHost("go"), n.AddHost("c")
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	b := &rsocketBed{ctx: ctx, mgr: here.CM(), here: here.Addr(), there: there.Addr(), port: 7600, scratch: t.TempDir()}
	b.start = func(t *testing.T, command string, listens bool) func() string {
		words := strings.Fields(command)
		p := there.Start(netnstest.Tool(t, words[0]), words[1:]...)
		t.Cleanup(func() { p.Signal(os.Kill) })
		if listens {
			orFatal(t, p.WaitListening(ctx, uint16(b.port)))
		}
		return func() string {
			orFatal(t, p.Wait(ctx))
			return p.Output()
		}
	}
	return b, n
}

func TestRsocketOnKernel(t *testing.T) {
	b, _ := rsocketOnKernel(t)
	b.all(t)
	b.here, b.there = rig.HostIPv6, rig.GuestIPv6
	b.inBothRoles(t, "IPv6", rstreamCases["round trips"])
}

func TestRsocketUnderExec(t *testing.T) {
	b, _ := rsocketUnderExec(t)
	b.all(t)
}

func TestRsocketLossOnKernel(t *testing.T) {
	b, r := rsocketOnKernel(t)
	loss := r.Lose(t, 1)
	if b.all(t); loss.Dropped(t) == 0 {
		t.Error("no packet was lost")
	}
}

func TestRsocketLossUnderExec(t *testing.T) {
	b, n := rsocketUnderExec(t)
	loss := n.AddFault("drop rate=1% seed=1")
	if b.all(t); loss.Hits() == 0 {
		t.Error("no packet was lost")
	}
}
