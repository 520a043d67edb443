//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	qkey      = 0x11
	recvDepth = 1024
	// A stream is sent in lists of up to listLen messages and listBytes, of which
	// listsAhead may await the receiver's credit. One that is lost costs creditTimeout.
	listLen, listBytes, listsAhead = 64, 256 << 10, 4
	creditTimeout                  = 10 * time.Millisecond
)

// verbsPrograms are the two ends of measurements on a device. One of them prints the figure.
var verbsPrograms = map[string]func(*end) error{"stream": (*end).stream, "trips": (*end).trips, "busy": (*end).busy}

// end is one end of such a program. Its connection exchanges endpoints, and the client closes it when done.
type end struct {
	helper
	client bool
	dev    *rxe.Device

	ctx    context.Context
	cq     *rxe.CQ
	srq    *rxe.SRQ
	mr     *rxe.MR
	qps    []*rxe.QP
	send   rxe.SendWR // with the peer's address and memory
	recv   rxe.RecvWR
	polls  bool
	wcs    [listLen]rxe.WC
	filled [listLen]rxe.RecvWR
}

// offer is what an end tells the other.
type offer struct {
	Endpoints []rxe.Endpoint
	Memory    rxe.Remote
}

func (h *helper) onInterface(program string, client bool) error {
	connect := h.accept
	if client {
		connect = h.dial
	}
	if err := connect(); err != nil {
		return err
	}
	dev, err := rxe.Open(iface, rxe.Config{})
	if errors.Is(err, link.ErrInUse) {
		dev, err = rxe.Attach(iface, rxe.Config{})
	}
	if err != nil {
		return err
	}
	return verbsPrograms[program](&end{helper: *h, client: client, dev: dev})
}

// inMemory runs both ends of the program in the first argument.
func (h *helper) inMemory() error {
	network, done := link.NewNetwork(), make(chan error)
	near, far := net.Pipe()
	for i, conn := range []net.Conn{near, far} {
		dev, err := rxe.New(network.AddHost(strconv.Itoa(i), netip.MustParsePrefix(fmt.Sprintf("192.0.2.%d/24", i+1))), rxe.Config{})
		if err != nil {
			return err
		}
		e := &end{helper: helper{Conn: conn, time: h.time, args: h.args[1:]}, client: i == 0, dev: dev}
		go func() { done <- errors.Join(verbsPrograms[h.args[0]](e), conn.Close()) }()
	}
	return errors.Join(<-done, <-done)
}

// exchange sends mine and returns the other end's.
func (e *end) exchange(mine offer) (theirs offer, err error) {
	sent := make(chan error, 1)
	go func() { sent <- gob.NewEncoder(e).Encode(mine) }()
	err = gob.NewDecoder(byteReader{e}).Decode(&theirs)
	return theirs, errors.Join(err, <-sent)
}

// byteReader keeps a gob decoder from reading ahead.
type byteReader struct{ io.Reader }

func (r byteReader) ReadByte() (byte, error) {
	var b [1]byte
	_, err := io.ReadFull(r, b[:])
	return b[0], err
}

// connect makes n QPs for messages of a size, and returns once the other end's are ready too.
func (e *end) connect(service string, n, size int) error {
	mine, err := e.create(map[string]rxe.QPType{"RC": rxe.RC, "UC": rxe.UC, "UD": rxe.UD}[service], n, size)
	if err != nil {
		return err
	}
	theirs, err := e.exchange(mine)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	e.ctx, e.send = ctx, rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{e.mr.SGE(0, size)}, Remote: theirs.Memory, Flags: rxe.SendUnsignaled}
	if service == "UD" {
		err = e.address(theirs.Endpoints[0])
	}
	for i := 0; i < n && err == nil && service != "UD"; i++ {
		err = e.qps[i].Connect(ctx, mine.Endpoints[i], theirs.Endpoints[i])
	}
	if err == nil {
		_, err = e.exchange(offer{})
	}
	go func() {
		_, _ = io.Copy(io.Discard, e)
		cancel()
	}()
	return err
}

func (e *end) create(service rxe.QPType, n, size int) (mine offer, err error) {
	pd, err := e.dev.AllocPD()
	if err != nil {
		return mine, err
	}
	var errs [3]error
	e.cq, errs[0] = e.dev.CreateCQ(n + 2*recvDepth)
	e.srq, errs[1] = pd.CreateSRQ(rxe.SRQConfig{Depth: recvDepth})
	e.mr, errs[2] = pd.RegisterMR(make([]byte, roce.GRHLen+size), rxe.AccessLocalWrite|rxe.AccessRemote)
	if err := errors.Join(errs[:]...); err != nil {
		return mine, err
	}
	mine.Memory, e.recv.SGL = e.mr.Remote(0), []rxe.SGE{e.mr.SGE(0, roce.GRHLen+size)}
	gid := 0
	for _, entry := range e.dev.GIDs() {
		if entry.GID.Is4() {
			gid = entry.Index
		}
	}
	for range n {
		qp, err := pd.CreateQP(rxe.QPConfig{Type: service, SendCQ: e.cq, RecvCQ: e.cq, SRQ: e.srq, SendDepth: recvDepth})
		if err != nil {
			return mine, err
		}
		endpoint, err := qp.Endpoint(gid)
		if err != nil {
			return mine, err
		}
		e.qps, mine.Endpoints = append(e.qps, qp), append(mine.Endpoints, endpoint)
	}
	for i := range e.filled {
		e.filled[i] = e.recv
	}
	for range recvDepth / listLen {
		err = cmp.Or(err, e.srq.PostRecv(e.filled[:]...))
	}
	return mine, err
}

func (e *end) address(peer rxe.Endpoint) error {
	attr, err := e.dev.Resolve(e.ctx, netip.Addr{}, peer.GID)
	if err != nil {
		return err
	}
	e.send.DestQP, e.send.QKey = peer.QPN, qkey
	e.send.AH, err = e.qps[0].PD().CreateAH(e.ctx, attr)
	return errors.Join(err, e.qps[0].Activate(qkey))
}

// completions returns the next ones, or none if ctx has ended.
func (e *end) completions(ctx context.Context) (wcs []rxe.WC, err error) {
	n := 0
	for n == 0 && err == nil && ctx.Err() == nil {
		if e.polls {
			n, err = e.cq.Poll(e.wcs[:])
		} else if n, err = e.cq.Wait(ctx, e.wcs[:]); ctx.Err() != nil {
			err = nil
		}
	}
	for i := range n {
		err = cmp.Or(err, e.wcs[i].Err)
	}
	return e.wcs[:n], err
}

// received returns how many messages have come, and replaces their receives.
func (e *end) received(ctx context.Context) (int, error) {
	wcs, err := e.completions(ctx)
	return len(wcs), cmp.Or(err, e.srq.PostRecv(e.filled[:len(wcs)]...))
}

// stream prints the rate at which SENDs arrive. The arguments are the service and the size.
func (e *end) stream() error {
	size, err := strconv.Atoi(e.args[1])
	if err = cmp.Or(err, e.connect(e.args[0], 1, size)); err != nil {
		return err
	}
	list := make([]rxe.SendWR, min(listLen, max(listBytes/size, 1)))
	if !e.client {
		return e.takeStream(len(list), size)
	}
	for i := range list {
		list[i] = e.send
	}
	for credit, stop := listsAhead, time.Now().Add(e.time); err == nil && time.Now().Before(stop); {
		for ; credit > 0 && err == nil; credit-- {
			err = e.qps[0].PostSend(list...)
		}
		ctx, cancel := context.WithTimeout(e.ctx, creditTimeout)
		if n, failed := e.received(ctx); err == nil {
			credit, err = max(n, 1), failed
		}
		cancel()
	}
	return err
}

func (e *end) takeStream(perList, size int) error {
	credit, total := e.send, 0
	credit.SGL = nil
	for begun, credited := time.Now(), 0; ; {
		n, err := e.received(e.ctx)
		for total += n; total-credited >= perList && err == nil; credited += perList {
			err = e.qps[0].PostSend(credit)
		}
		if n == 0 || err != nil {
			fmt.Println(gbitPerS(total*size, time.Since(begun)))
			return err
		}
	}
}

func gbitPerS(bytes int, d time.Duration) float64 { return float64(bytes) * 8 / float64(d) }

// trips prints the median round trip of 64 bytes, in microseconds. The arguments are
// the service, and "wait" or "poll".
func (e *end) trips() error {
	err := e.connect(e.args[0], 1, 64)
	e.polls = e.args[1] == "poll"
	for err == nil && !e.client {
		var n int
		if n, err = e.received(e.ctx); n == 0 {
			return err
		}
		err = cmp.Or(err, e.qps[0].PostSend(e.send))
	}
	if err != nil {
		return err
	}
	return e.printMedian(func() error {
		if err := e.qps[0].PostSend(e.send); err != nil {
			return err
		}
		_, err := e.received(e.ctx)
		return err
	})
}

// busy prints the rate of 64 KiB WRITEs on the number of QPs in the argument. Each always has one posted.
func (e *end) busy() error {
	const size = 64 << 10
	n, err := strconv.Atoi(e.args[0])
	if err = cmp.Or(err, e.connect("RC", n, size)); err != nil {
		return err
	}
	if !e.client {
		<-e.ctx.Done()
		return nil
	}
	e.send.Op, e.send.Flags = rxe.OpWrite, 0
	for i := range max(n, listLen) {
		err = cmp.Or(err, e.qps[i%n].PostSend(e.send))
	}
	// Each QP's first message is left out, since it makes the queues.
	var begun time.Time
	done := -max(n, listLen)
	for err == nil && (done <= 0 || time.Since(begun) < e.time) {
		if done <= 0 {
			begun = time.Now()
		}
		var wcs []rxe.WC
		wcs, err = e.completions(e.ctx)
		for i := range wcs {
			err = cmp.Or(err, wcs[i].QP.PostSend(e.send))
		}
		done += len(wcs)
	}
	fmt.Println(gbitPerS(done*size, time.Since(begun)))
	return err
}
